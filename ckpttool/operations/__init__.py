"""These functions do what the commands do. Each returns a typed result, and prints nothing."""
