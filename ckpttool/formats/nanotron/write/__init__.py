"""Lays out a nanotron checkpoint at a new topology."""
