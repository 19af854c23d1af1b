"""Reads a Megatron checkpoint as lazy arrays, and reports its faults."""
