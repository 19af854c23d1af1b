"""Each file defines one command: it parses the options and prints the result."""
