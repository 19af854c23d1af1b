"""Reads a nanotron checkpoint as lazy arrays, and reports its faults."""
