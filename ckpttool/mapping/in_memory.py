"""Restores what `save_pretrained` loses of a model in memory: the order of its parameters, and its fused experts."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from ckpttool.containers.text import read_yaml
from ckpttool.core.arrays.tiling import concatenate
from ckpttool.core.arrays.views import stack
from ckpttool.core.checkpoint import by_key
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.grouping import nested
from ckpttool.mapping.architecture import Model
from ckpttool.mapping.lora import as_in_memory, as_saved, has_lora
from ckpttool.mapping.tables import table
from ckpttool.mapping.ties import tied_head
from ckpttool.mapping.translate import renamed

_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)\.weight")
_FUSED = {"gate_up_proj": (("gate_proj", "w1"), ("up_proj", "w3")), "down_proj": (("down_proj", "w2"),)}
"""The parts of each fused tensor, under their usual names and under Mixtral's."""


@cache
def _table() -> Any:
    return read_yaml(table("module_orders"))


def _orders_of(config: Mapping[str, Any]) -> list[Any]:
    """A model with code of its own may have any order, whatever its type."""
    known = [order for order in _table()["orders"] if config.get("model_type") in order["model_types"].split()]
    return [] if config.get("auto_map") else known


def module_orders(names: Collection[str], config: Mapping[str, Any]) -> Iterator[list[str]]:
    """Yields the parameters among `names` in each order that the model may have.

    `config` is the model's or an adapter's, which may be for any model.
    """
    names = [name for name in names if not re.search(_table()["buffers"], name)]
    is_exception = re.search(_table()["exceptions"], str(config.get("base_model_name_or_path")))
    is_any = config.get("peft_type") == "LORA" and not is_exception
    for order in _table()["orders"] if is_any else _orders_of(config):
        ranks = {word: rank for rank, word in enumerate(f"{_table()['in_every_model']} {order['words']}".split())}
        places = {name: _place(name.split("."), ranks) for name in names}
        if not any(-1 in place for place in places.values()):
            yield sorted(names, key=places.__getitem__)


def _place(parts: list[str], ranks: Mapping[str, int]) -> list[int]:
    scoped = {part: ranks[key] for scope in parts for part in parts if (key := f"{scope}/{part}") in ranks}
    return [int(part) if part.isdecimal() else scoped.get(part, ranks.get(part, -1)) for part in parts]


def as_trained(model: Model, config: Mapping[str, Any]) -> Model:
    """Undoes what transformers 5 changes as it saves: it gives some modules their old names, and splits the experts."""
    if str(config.get("transformers_version") or "4.").startswith("4.") or not _orders_of(config):
        return model
    for old, new in _orders_of(config)[0].get("saved_as", {}).items():
        model = renamed(model, {name: re.sub(old, new, name) for name in model.weights})
    return _with_fused_experts(model)


def _with_fused_experts(model: Model) -> Model:
    found = [(match, weight) for name, weight in model.weights.items() if (match := _EXPERT.fullmatch(name))]
    if not found or any(weight.name in model.parameters for _, weight in found):
        return model
    blocks = nested((match[1], (int(match[2]), match[3]), weight) for match, weight in found)
    tensors = dict(model.tensors)
    for block, apart in blocks.items():
        for name, parts in _FUSED.items():
            rows = [[apart.get((e, a)) or apart.get((e, b)) for a, b in parts] for e in range(len(apart) // 3)]
            weights = [tensors.pop(weight.key) for row in rows for weight in row if weight]
            if len(weights) != len(rows) * len(parts) or len({(w.dtype, w.shape) for w in weights}) != 1:
                return model
            array = stack([concatenate([weight.array for weight in row if weight]) for row in rows])
            tensors |= by_key([replace(weights[0], name=f"{block}.{name}", array=array, replicas=())])
    fused = replace(model, tensors=tensors)
    return renamed(fused, {name: name.replace(".block_sparse_moe.", ".mlp.") for name in fused.weights})


def in_memory(model: Model, config: Mapping[str, Any], adapter_config: Mapping[str, Any]) -> Model:
    """Returns the model of a Trainer's save, of any back end, under the names of its state dict."""
    weights = model.weights
    if not has_lora(weights):
        return _with_tied_head(model, config)
    if len(set(map(as_saved, weights))) < len(weights):
        raise UnsupportedError("the model has several adapters, and a Trainer's folder is written for one")
    held = {as_saved(name): name for name in model.parameters if name not in weights}
    copied = adapter_config.get("modules_to_save") or ()
    return renamed(model, {name: held.get(name) or as_in_memory(name, copied) for name in weights})


def _with_tied_head(model: Model, config: Mapping[str, Any]) -> Model:
    """`save_pretrained` leaves a tied head out, and DeepSpeed and FSDP want every key of the state dict."""
    classes = config.get("architectures") or ()
    if _orders_of(config):  # those that also see have their head where a language model has it
        classes = [name.replace("ConditionalGeneration", "CausalLM") for name in classes]
    tie = tied_head({"tie_word_embeddings": True, **config, "architectures": classes}, model.weights)
    if not (classes and tie):
        return model
    head = replace(model.weights[tie.owner], name=tie.alias, alias_of=tie.owner, replicas=())
    return replace(model, tensors={**model.tensors, head.key: head})
