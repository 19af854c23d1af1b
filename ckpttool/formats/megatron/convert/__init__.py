"""Translates a run between Megatron and the neutral form."""
