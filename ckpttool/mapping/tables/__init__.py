"""Holds every model's names, as data.

    families.yaml        the families that convert, and their names in transformers and in torchtitan's Llama
    blocks.yaml          the blocks that models are made of, under their neutral names
    frontier.yaml        the families that list their blocks
    megatron.yaml        their names in Megatron, and nanotron.yaml those in nanotron
    megatron_*.yaml      Megatron's own modules and arguments, whatever the family
    torchtitan.yaml      torchtitan's other models, from their names to those of their Hugging Face files
    classes.jsonl        what each class of transformers holds and saves; written by scripts/learn_classes.py
    usual_names.py       what a name means in almost any model

The last two are no YAML, since `verify` reads them, and a YAML parser would lengthen its start.
"""

from __future__ import annotations

from ckpttool.core.arrays.records import InMemory


def table(name: str) -> InMemory:
    from importlib import resources  # slow to import

    return InMemory(resources.files(__name__).joinpath(f"{name}.yaml").read_bytes(), f"{name}.yaml")
