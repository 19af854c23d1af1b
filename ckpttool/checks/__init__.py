"""Judges checkpoints, with one check in each file. `base.py` defines a check, and `suite.py` lists them all."""
