"""Translates a run between nanotron and the neutral form."""
