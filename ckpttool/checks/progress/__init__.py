"""Compares a save with the one before it, to tell whether training can have led from one to the other."""
