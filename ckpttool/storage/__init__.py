"""Lists, reads, writes and commits files. No other layer does."""
