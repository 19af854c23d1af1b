"""Finds a language model's head and embedding by their names, so that a tie between them can be recognised."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ckpttool.mapping.architecture import HEAD
from ckpttool.mapping.classes.table import class_name, class_of
from ckpttool.mapping.tables import usual_names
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
    if not config.get("tie_word_embeddings", True) or any(map(_HEAD.fullmatch, names)):
        return None
    if not (embedding := _only(usual_names.EMBEDDING, names)):
        return None
    kind, name = class_of(config, names), class_name(config)
    is_tied = config.get("tie_word_embeddings", kind and kind.is_tied_by_default)
    has_another = kind and name in ("", kind.name) and not (kind.has(HEAD, saved=True) or config.get("auto_map"))
    is_causal = not name or name.endswith(("ForCausalLM", "LMHeadModel"))
    return Tie(HEAD, embedding) if is_tied and is_causal and not has_another else None
