"""Adds what a job with Transformer Engine's layers asks of a checkpoint, and one with local layers does not."""

from __future__ import annotations

import itertools
import pickle
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from ckpttool.core.arrays.lazy import constant
from ckpttool.formats.common.shards import Assembled, as_tiles
from ckpttool.formats.megatron.layout.objects import (
    EXTRA_STATE,
    Loader,
    ObjectKey,
    extra_state_key,
    held,
    stacked_layers,
)
from ckpttool.formats.megatron.layout.parameters import MODULES, Parameter, hybrid_pattern
from ckpttool.formats.megatron.layout.settings import Settings

LOCAL, ENGINE = "local", "transformer_engine"
APART = "apart"
"""A norm's name as a module of local layers, which `torch_dist` does not always keep."""
# Some releases refuse None as an extra state, and others an empty tensor. All take a pickle of None.
_NO_STATE = constant(np.frombuffer(pickle.dumps(None, protocol=2), np.uint8))


def norm_names(names: Collection[str], settings: Settings) -> dict[str, dict[str, str]]:
    """Finds the norms that come before a module, and gives the name that each has in both kinds of layers."""
    found, is_hybrid = {}, bool(hybrid_pattern(settings))
    for marker, starts in MODULES["norms"].items():
        for layer in (name.removesuffix(marker) for name in names if name.endswith(f".{marker}")):
            is_apart = is_hybrid or f"{layer}self_attention.linear_kv_up_proj.weight" in names
            local = starts[APART] if is_apart else starts.get(LOCAL, starts["engine"])
            # A layer of a hybrid model has one norm, which a translation names as the first.
            aliases = [*starts.values(), *["input_layernorm."] * (is_hybrid and "proj." not in marker)]
            for alias, leaf in itertools.product(aliases, ("weight", "bias")):
                if layer + alias + leaf in names:
                    own = {LOCAL: local, ENGINE: starts["engine"], APART: starts[APART]}
                    found[layer + alias + leaf] = {kind: layer + start + leaf for kind, start in own.items()}
    return found


def without_twins(tensors: Mapping[str, Assembled], norms: Mapping[str, Mapping[str, str]]) -> dict[str, Assembled]:
    """An output for both kinds of layers has some norms under two names. The second is then a replica."""
    joined = dict(tensors)
    for name, own in norms.items():
        twin = tensors.get(own[ENGINE]) if name in tensors and name == own[LOCAL] != own[ENGINE] else None
        if twin and (twin.array.dtype, twin.array.shape) == (tensors[name].array.dtype, tensors[name].array.shape):
            joined[name] = Assembled(tensors[name].array, tensors[name].replicas + as_tiles(twin.array))
            del joined[own[ENGINE]]
    return joined


def with_engine_states(
    objects: Mapping[ObjectKey, Loader], parameters: Mapping[str, Parameter], settings: Settings
) -> dict[ObjectKey, Loader]:
    """The objects of a job with local layers, and the idle `_extra_state` of each further module."""
    further = dict.fromkeys(_further_keys(parameters, settings), partial(held, _NO_STATE))
    loadable = cache(lambda load: partial(_loadable, load))
    return further | {key: loadable(load) if key.name.endswith(EXTRA_STATE) else load for key, load in objects.items()}


def _loadable(load: Loader) -> Any:
    value = load()
    return held(_NO_STATE) if isinstance(value, list) and all(one is None for one in value) else value


def _further_keys(parameters: Mapping[str, Parameter], settings: Settings) -> Iterator[ObjectKey]:
    """Free-standing norms have one, and in some releases attention has."""
    layers, norms = stacked_layers(parameters.values()), norm_names(parameters, settings)
    for name, parameter in parameters.items():
        module = (norms[name][ENGINE] if name in norms else name).removesuffix("weight")
        if module.endswith((".linear_proj.", "norm.")) and not module.startswith("vision_tower."):
            module = re.sub(r"linear_proj\.$", "core_attention.", module)
            yield extra_state_key(module + EXTRA_STATE, layers.get(parameter.stack), None)
