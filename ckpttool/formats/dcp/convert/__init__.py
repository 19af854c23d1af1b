"""Translates a run between DCP and the neutral form."""
