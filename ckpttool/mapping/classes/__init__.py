"""Knows how each class of transformers differs between its files and its memory.

`scripts/learn_classes.py` infers that from models that transformers has saved, and writes `tables/classes.jsonl`.
"""
