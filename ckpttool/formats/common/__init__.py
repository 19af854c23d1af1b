"""Holds what several formats need."""
