"""Casts the weights to the type that `--dtype` names."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ckpttool.core.arrays.casting import Cast, cast, cast_into
from ckpttool.core.arrays.dtypes import FLOAT16, DType, Values
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.checkpoint import Checkpoint, by_key, updated_names
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.tensors import Role, Tensor
from ckpttool.engine.kernels import NUMPY
from ckpttool.formats.common.narrowing import left_as_they_are
from ckpttool.transforms.base import Transform


@dataclass(frozen=True)
class CastWeights(Transform):
    """Takes a wider type from the masters, where there are any."""

    dtype: DType
    goes_on: bool
    """A job resumes from the result. Then every type is taken from the masters, and a narrowed weight becomes one."""

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        dtype, goes_on = self.dtype, self.goes_on
        if not dtype.is_float or dtype.itemsize == 1:
            raise UsageError(f"--dtype {dtype}: use float32, bfloat16, float16 or float64")
        weights = checkpoint.role(Role.MODEL)
        exact = left_as_they_are(weights, dtype)
        if goes_on:
            trained = updated_names(checkpoint.tensors, checkpoint.state.parameters)
            narrowed = (w for name, w in weights.items() if name in trained and w.dtype.itemsize > dtype.itemsize)
            masters = by_key(Tensor(Role.MASTER, weight.name, weight.array) for weight in narrowed)
            checkpoint = replace(checkpoint, tensors={**checkpoint.tensors, **masters, **checkpoint.tensors})
        arrays: dict[Array, Tensor] = {}

        def converted(weight: Tensor) -> Tensor:
            is_kept = weight.name in exact or (goes_on and not weight.is_parameter)
            if is_kept or not weight.dtype.is_float or weight.dtype is dtype:
                return weight
            if weight.dtype.itemsize == 1:
                raise UnsupportedError(f"{weight.key} is {weight.dtype}; a cast without its scales would be wrong")
            if weight.alias_of in weights:
                owner = converted(weights[weight.alias_of])
                return replace(weight, array=owner.array, recast=owner.recast, replicas=())
            if weight.array not in arrays:
                source = master_of(weight, checkpoint) if goes_on or dtype.itemsize > weight.dtype.itemsize else weight
                array = checked_cast(source.array, dtype, weight)
                arrays[weight.array] = replace(weight, array=array, recast=source is weight, replicas=())
            return replace(arrays[weight.array], name=weight.name)

        tensors = {key: converted(t) if t.role == Role.MODEL else t for key, t in checkpoint.tensors.items()}
        notes = (
            f"--dtype leaves {some_of([name for name in exact if exact[name] == reason], 2)} as stored: {reason}"
            for reason in dict.fromkeys(exact.values())
        )
        return replace(checkpoint, tensors=tensors, assumptions=(*checkpoint.assumptions, *notes))


def master_of(weight: Tensor, checkpoint: Checkpoint) -> Tensor:
    """Returns the weight itself if it has no master of its shape."""
    master = checkpoint.get(Role.MASTER, weight.name)
    return master if master and master.shape == weight.shape else weight


def checked_cast(array: Array, dtype: DType, weight: Tensor) -> Array:
    if dtype is FLOAT16 and weight.is_parameter:
        return Cast(dtype, partial(_cast_in_range, weight.key), array)
    return cast(array, dtype)


def _cast_in_range(key: str, out: Values, values: Values) -> None:
    cast_into(out, values)
    if not NUMPY.extremes(out).finite and np.isfinite(values[np.isinf(out)].astype(np.float64)).any():
        raise UsageError(f"{key} has values beyond the range of float16; use --dtype bfloat16 or float32")
