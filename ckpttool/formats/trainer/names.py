"""The names that a Trainer's model has in memory, and those under which peft saves an adapter."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ckpttool.core.errors import UnsupportedError
from ckpttool.mapping.architecture import HEAD, Model
from ckpttool.mapping.lora import copy_named, factor_named, has_lora
from ckpttool.mapping.translate import renamed

_ADAPTER = "default"
_MAGNITUDE = re.compile(r"(.+\.lora_magnitude_vector)(\.[^.]+\.weight)?")
_EMBEDDING = re.compile(r".*\.(embed_tokens|wte)\.weight")


def as_saved(name: str) -> str:
    """Without the adapter's name, as in an adapter file and in FSDP's sharded weights."""
    if factor := factor_named(name):
        return factor.saved_name
    if copy := copy_named(name):
        return f"{copy[0]}.{copy[2]}"
    return match[1] if (match := _MAGNITUDE.fullmatch(name)) else name


def in_memory(model: Model, config: Mapping[str, Any], adapter_config: Mapping[str, Any]) -> Model:
    """From a Trainer's save of any back end."""
    weights = model.weights
    if not has_lora(weights):
        return _with_tied_head(model, config)
    if len(set(map(as_saved, weights))) < len(weights):
        raise UnsupportedError("the model has several adapters, and a Trainer's folder is written for one")
    held = {as_saved(name): name for name in model.parameters if name not in weights}
    copied = adapter_config.get("modules_to_save") or ()
    return renamed(model, {name: held.get(name) or _with_adapter(name, copied) for name in weights})


def _with_adapter(name: str, copied: Collection[str]) -> str:
    if as_saved(name) != name:
        return name
    if factor := factor_named(name):
        return f"{name}.{_ADAPTER}" if factor.of_embedding else f"{name.removesuffix('.weight')}.{_ADAPTER}.weight"
    if _MAGNITUDE.fullmatch(name):
        return f"{name}.{_ADAPTER}.weight"
    for module in (module for module in copied if f".{module}." in name and ".original_module." not in name):
        return name.replace(f".{module}.", f".{module}.modules_to_save.{_ADAPTER}.", 1)
    return name


def _with_tied_head(model: Model, config: Mapping[str, Any]) -> Model:
    """`save_pretrained` leaves a tied head out, and DeepSpeed and FSDP want every key of the state dict."""
    has_head = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.get("architectures") or ())
    embeddings = [weight for name, weight in model.weights.items() if _EMBEDDING.fullmatch(name)]
    if not has_head or HEAD in model.weights or len(embeddings) != 1 or not config.get("tie_word_embeddings", True):
        return model
    head = replace(embeddings[0], name=HEAD, alias_of=embeddings[0].name, replicas=())
    return replace(model, tensors={**model.tensors, head.key: head})
