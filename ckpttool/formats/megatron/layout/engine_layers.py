"""Adds what a job with Transformer Engine's layers asks of a checkpoint, and one with local layers does not."""

from __future__ import annotations

import pickle
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from ckpttool.core.arrays.lazy import constant
from ckpttool.formats.common.shards import Assembled, as_tiles
from ckpttool.formats.megatron.layout.grid import layer_count
from ckpttool.formats.megatron.layout.objects import EXTRA_STATE, Loader, ObjectKey, extra_state_key, held
from ckpttool.formats.megatron.layout.parameters import Parameter

# The start of the name of the norm before an MoE layer.
MOE_NORMS = {"local": "mlp.linear_fc1.layer_norm_", "transformer_engine": "pre_mlp_layernorm."}
# Some releases refuse None as an extra state, and others an empty tensor. All take a pickle of None.
_NO_STATE = constant(np.frombuffer(pickle.dumps(None, protocol=2), np.uint8))


def engine_name(name: str) -> str:
    """Of the norm before an MoE layer, from its name in local layers."""
    return name.replace(MOE_NORMS["local"], MOE_NORMS["transformer_engine"])


def moe_norms(parameters: Collection[Parameter]) -> list[Parameter]:
    moe_layers = {(p.stack, p.layer) for p in parameters if p.is_expert}
    norms = (p for p in parameters if any(name in p.leaf for name in MOE_NORMS.values()))
    return [p for p in norms if (p.stack, p.layer) in moe_layers]


def without_twins(tensors: Mapping[str, Assembled]) -> dict[str, Assembled]:
    """An output for both kinds of layers has the norm before each MoE layer twice. The second is then a replica."""
    joined = dict(tensors)
    for name, (array, replicas) in tensors.items():
        twin = tensors.get(engine_name(name)) if MOE_NORMS["local"] in name else None
        if twin and (twin.array.dtype, twin.array.shape) == (array.dtype, array.shape):
            joined[name] = Assembled(array, replicas + as_tiles(twin.array))
            del joined[engine_name(name)]
    return joined


def with_engine_states(
    objects: Mapping[ObjectKey, Loader], parameters: Collection[Parameter]
) -> dict[ObjectKey, Loader]:
    """The objects of a job with local layers, and the idle `_extra_state` of each further module."""
    further = dict.fromkeys(_further_keys(parameters), partial(held, _NO_STATE))
    return further | {
        key: partial(_loadable, load) if key.name.endswith(EXTRA_STATE) else load for key, load in objects.items()
    }


def _loadable(load: Loader) -> Any:
    value = load()
    return held(_NO_STATE) if isinstance(value, list) and all(one is None for one in value) else value


def _further_keys(parameters: Collection[Parameter]) -> Iterator[ObjectKey]:
    """Free-standing norms have one, and in some releases attention has."""
    layers, before_moe = layer_count(parameters), set(moe_norms(parameters))
    for parameter in parameters:
        name = engine_name(parameter.name) if parameter in before_moe else parameter.name
        module = name.removesuffix("weight")
        if module.endswith((".linear_proj.", "norm.")):
            module = module.replace(".linear_proj.", ".core_attention.")
            yield extra_state_key(module + EXTRA_STATE, layers if parameter.stacked else None, None)
