"""Describes the blocks that models are made of: their neutral tensors, and the settings that give those a shape."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from math import prod
from typing import Any

import msgspec
from msgspec import Struct, field

from ckpttool.containers.text import read_yaml
from ckpttool.mapping.tables import table

LAYER, MTP_LAYER = "model.layers.{layer}.", "mtp.layers.{layer}."
"""In a table, a name that starts with `~` lies in each layer of both."""
ZERO_CENTRED = "zero_centred"
READ_OFF = ("ungated", "dense_layers", "norm_topk", "sliding_window", "mixed_windows", "no_rope")
"""The tensors or a Llama's own settings show these blocks."""

Length = int | str
"""A number, or a sum of products of numbers and sizes."""
_INDEX = re.compile(r"^(?:(?:model|mtp)\.layers\.\d+\.)(?!(?:[eh]norm|eh_proj|final_norm)\.)|(?<=\.)\d+(?=\.)")


class Block(Struct, frozen=True, forbid_unknown_fields=True):
    words: str = ""
    usual: bool = False
    """A Llama has it, so no family lists it."""
    place: str | None = None
    """Each layer has one block of each place."""
    base: str | None = field(default=None, name="with")
    """It is in the layers that have this block."""
    tensors: Mapping[str, tuple[Length, ...]] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Its config keys, with their usual values."""
    count: str | None = None
    """The size that counts the layers of a stack of its own."""
    biased: str | None = None
    """A pattern of those of its own weights that have a bias."""
    bias_of: str | None = None
    without: str | None = None
    shifts: str | None = None
    """These three are patterns of other blocks' weights: those that it gives a bias, leaves out, and stores less 1."""


@cache
def blocks() -> Mapping[str, Block]:
    return msgspec.convert(read_yaml(table("blocks")), dict[str, Block])


def template_of(name: str) -> str:
    """Returns a neutral name as the table of blocks spells it."""
    general = _INDEX.sub(lambda found: "{layer}" if found.start() else "~", name)
    return general.replace(".experts.{layer}.", ".experts.{expert}.")


def tensors_of(block: Block, features: Collection[str]) -> Iterator[tuple[str, tuple[Length, ...]]]:
    """Yields the tensors that a block has in a model with these features, each bias after its weight."""
    others = [blocks()[feature] for feature in features]
    biased = [block.biased, *(other.bias_of for other in others)]
    for template, shape in block.tensors.items():
        name = template.replace("~", LAYER)
        if not any(other.without and re.search(other.without, name) for other in others):
            yield template, shape
            if name.endswith(".weight") and any(pattern and re.search(pattern, name) for pattern in biased):
                yield template.removesuffix("weight") + "bias", shape[:1]


@cache
def _owners() -> dict[str, str | None]:
    """Maps each tensor to its block, or to None if several have one of that name."""
    owners: dict[str, str | None] = {}
    for name, block in blocks().items():
        owners |= {template: None if template in owners else name for template in block.tensors}
    return owners


@cache
def block_shown_by(template: str) -> str | None:
    """Returns the block that a model with this tensor must have."""
    if template.endswith(".bias"):
        weight = template.replace("~", LAYER).removesuffix("bias") + "weight"
        return next((name for name, block in blocks().items() if re.search(block.bias_of or "(?!)", weight)), None)
    return _owners().get(template)


@cache
def rows_of(part: str) -> Length | None:
    """Returns the first length of a rule's part, which may be a weight or a bias in any stack."""
    weight = re.sub(r"(bias|\{p\})$", "weight", part.replace(LAYER, "~").replace(MTP_LAYER, "~"))
    return next((block.tensors[weight][0] for block in blocks().values() if weight in block.tensors), None)


def measured(length: Length, sizes: Mapping[str, int]) -> int | None:
    """Returns None if one of its sizes is not known."""
    terms = [[factor.strip() for factor in term.split("*")] for term in str(length).split("+")]
    try:
        return sum(prod(int(factor) if factor.isdecimal() else sizes[factor] for factor in term) for term in terms)
    except KeyError:
        return None


def in_words(features: Collection[str]) -> str:
    return ", ".join(block.words for name, block in blocks().items() if name in features)


def is_set(name: str, settings: Mapping[str, Any]) -> bool:
    """Says whether the settings of a block without tensors change what the model computes."""
    if name == "expert_groups":
        return None not in settings.values() and settings["topk_group"] != settings["n_group"]
    return any(value not in (None, blocks()[name].settings[key]) for key, value in settings.items())
