"""Holds every model's names, as data.

    families.yaml        the families that convert, and their names in transformers and torchtitan
    megatron.yaml        their names in Megatron, and nanotron.yaml those in nanotron
    megatron_*.yaml      Megatron's own modules and arguments, whatever the family
    module_orders.yaml   the order of parameters, for an optimizer that stores no names
    usual_names.py       what a name means in almost any model
    traits.py            what is true of particular model types

The last two are Python, since `verify` reads them, and a YAML parser would lengthen its start.
"""

from __future__ import annotations

from ckpttool.core.arrays.records import InMemory


def table(name: str) -> InMemory:
    from importlib import resources  # slow to import

    return InMemory(resources.files(__name__).joinpath(f"{name}.yaml").read_bytes(), f"{name}.yaml")
