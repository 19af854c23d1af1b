"""Which names a language model's head and embedding go by, so that a tie between them can be recognised."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ckpttool.mapping.wrappers import unwrapped

_EMBEDDING = re.compile(r"(.+\.)?(embed_tokens|tok_embeddings|wte|word_embeddings)\.weight")
_HEAD = re.compile(r"(.+\.)?lm_head\.weight|output\.weight")
# transformers 4 left `tie_word_embeddings` out of a config when it was true, its default then.
_TIED_UNLESS_SAID = ("gpt2", "gpt_bigcode", "gpt_neo", "opt", "bloom", "gemma", "gemma2", "gemma3_text", "smollm3")


class Tie(NamedTuple):
    alias: str
    owner: str


def _only(pattern: re.Pattern[str], names: Collection[str]) -> str | None:
    found = [name for name in names if pattern.fullmatch(unwrapped(name))]
    return found[0] if len(found) == 1 else None


def possible_tie(names: Collection[str]) -> Tie | None:
    head, embedding = _only(_HEAD, names), _only(_EMBEDDING, names)
    return Tie(head, embedding) if head and embedding else None


def tied_head(config: Mapping[str, Any], names: Collection[str]) -> Tie | None:
    """The head that a Hugging Face model has in memory and leaves out of its safetensors files."""
    tied = config.get("tie_word_embeddings", config.get("model_type") in _TIED_UNLESS_SAID)
    has_head = any(
        re.search("ForCausalLM$|LMHeadModel$", name) for name in config.get("architectures") or ["ForCausalLM"]
    )
    embedding = _only(_EMBEDDING, names)
    if tied and has_head and embedding and not any(_HEAD.fullmatch(name) for name in names):
        return Tie("lm_head.weight", embedding)
    return None
