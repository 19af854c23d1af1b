"""Lays out a DCP checkpoint at a new topology."""
