"""Lays out a Megatron checkpoint at a new topology."""
