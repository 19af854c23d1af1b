"""Finds the run, the saves and the components that a path stands for."""
