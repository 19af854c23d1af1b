"""Reads and writes pickles without importing or running anything that they name."""
