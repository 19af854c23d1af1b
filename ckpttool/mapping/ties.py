"""Finds a language model's head and embedding by their names, so that a tie between them can be recognised."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ckpttool.mapping.architecture import HEAD
from ckpttool.mapping.tables import traits, usual_names
from ckpttool.mapping.wrappers import unwrapped

_HEAD = re.compile(rf"{usual_names.HEAD.pattern}|output\.weight")


class Tie(NamedTuple):
    alias: str
    owner: str


def _only(pattern: re.Pattern[str], names: Collection[str]) -> str | None:
    found = [name for name in names if pattern.fullmatch(unwrapped(name))]
    return found[0] if len(found) == 1 else None


def possible_tie(names: Collection[str]) -> Tie | None:
    head, embedding = _only(_HEAD, names), _only(usual_names.EMBEDDING, names)
    return Tie(head, embedding) if head and embedding else None


def tied_head(config: Mapping[str, Any], names: Collection[str]) -> Tie | None:
    """Returns the head that a Hugging Face model has in memory and leaves out of its safetensors files."""
    tied = config.get("tie_word_embeddings", str(config.get("model_type")) in traits.TIED_UNLESS_SAID)
    has_head = any(
        re.search("ForCausalLM$|LMHeadModel$", name) for name in config.get("architectures") or ["ForCausalLM"]
    )
    embedding = _only(usual_names.EMBEDDING, names)
    if tied and has_head and embedding and not any(_HEAD.fullmatch(name) for name in names):
        return Tie(HEAD, embedding)
    return None
