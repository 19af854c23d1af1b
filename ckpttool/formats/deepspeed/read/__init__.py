"""Reads a DeepSpeed checkpoint as lazy arrays, and reports its faults."""
