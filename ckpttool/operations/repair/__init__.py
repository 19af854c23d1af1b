"""Mends a damaged save, and writes the parity that helps with it. `command.py` is the place to start reading."""
