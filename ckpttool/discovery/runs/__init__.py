"""Finds the saves of a run, their order, and the pointer files that name one."""
