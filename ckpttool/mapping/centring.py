"""Converts norms that store their weight less 1. Weights and masters move, and moments do not.

The sum is taken in float32, and a 16-bit type cannot hold every result. So a weight with a master is that master,
rounded anew, and one without is widened if the job casts it as it loads.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.dtypes import FLOAT32, DType, Values
from ckpttool.core.arrays.lazy import Array, Computed
from ckpttool.core.findings import some_of
from ckpttool.core.tensors import Role, tensor_key
from ckpttool.engine.fetch import same_bits
from ckpttool.mapping.architecture import EMBEDDING, Architecture, Model
from ckpttool.mapping.blocks import ZERO_CENTRED, blocks


def with_centring(architecture: Architecture, zero_centred: bool) -> Architecture:
    others = {name: settings for name, settings in architecture.blocks.items() if name != ZERO_CENTRED}
    return replace(architecture, blocks=others | ({ZERO_CENTRED: {}} if zero_centred else {}))


def recentred(model: Model, zero_centred: bool) -> Model:
    """Returns a neutral model that computes the same, with its norms stored in the given way."""
    assert model.architecture is not None
    if (ZERO_CENTRED in model.architecture.blocks) == zero_centred:
        return model
    norms = filter(re.compile(blocks()[ZERO_CENTRED].shifts or "").fullmatch, model.weights)
    moved = shifted(model, dict.fromkeys(norms, -1 if zero_centred else 1), widen=False)
    return replace(moved, architecture=with_centring(model.architecture, zero_centred))


def shifted(model: Model, amounts: Mapping[str, int], widen: bool) -> Model:
    """Adds an amount to each of these weights of a neutral model. Unless `widen`, it undoes an earlier widening."""
    if not amounts:
        return model
    tensors, rounded, usual = dict(model.tensors), [], model.weights[EMBEDDING].dtype
    for name, amount in amounts.items():
        weight, master = model.weights[name], tensors.get(tensor_key(Role.MASTER, name))
        exact, dtype = Computed(FLOAT32, partial(_add, amount), cast((master or weight).array, FLOAT32)), weight.dtype
        if master:
            tensors[master.key] = replace(master, array=cast(exact, master.dtype), replicas=())
        elif widen:
            dtype = FLOAT32
        elif dtype.itemsize < FLOAT32.itemsize:
            rounded.append(name)
        elif usual.itemsize < dtype.itemsize and _holds(usual, exact):
            dtype = usual
        tensors[weight.key] = replace(weight, array=cast(exact, dtype), replicas=())
    note = f"only one side stores {some_of(rounded, 2)} less 1, so they are rounded anew; --dtype float32 avoids that"
    return replace(model, tensors=tensors, assumptions=(*model.assumptions, *[note] * bool(rounded)))


def _add(amount: int, out: Values, values: Values) -> None:
    np.add(values, np.float32(amount), out=out)


def _holds(dtype: DType, array: Array) -> bool:
    return same_bits(cast(cast(array, dtype), FLOAT32), array)
