"""Reads a DCP checkpoint as lazy arrays, and reports its faults."""
