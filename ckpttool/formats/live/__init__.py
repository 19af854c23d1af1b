"""Gives any checkpoint under the keys of a running job, whose state dict takes the place of `--like`."""
