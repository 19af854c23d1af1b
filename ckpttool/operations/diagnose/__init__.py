"""Finds the save at which a run went wrong. `history.py` is the place to start reading."""
