"""Implements `reshard` and `convert`. `pipeline.py` is the place to start reading."""
