"""Reads and writes the byte formats that checkpoints are made of. No code that a file names is ever run."""
