"""Verifies one save or all saves of a run, and seals them."""
