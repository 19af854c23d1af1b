"""Lays out a DeepSpeed checkpoint at a new topology."""
