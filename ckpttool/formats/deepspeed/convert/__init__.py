"""Translates a run between DeepSpeed and the neutral form."""
