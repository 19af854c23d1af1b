"""Multiplies FP8 weights by their scales."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.dtypes import FLOAT32, UINT8, Values
from ckpttool.core.arrays.generated import grid_of, repeated
from ckpttool.core.arrays.lazy import Array, Computed
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.common.fp8 import METHODS, QUANTIZATION, Config, block_of, method_of, scales_of
from ckpttool.formats.plan import Request
from ckpttool.transforms.base import Transform

_OF_ACTIVATIONS = re.compile(r"[._](input_scale|input_scale_ub|activation_scale)$|\.(k|v|kv|q|prob)_scale$")
_OF_WEIGHTS = re.compile(r"_scale_inv$|weight_(scale|zero_point|packed)")


@dataclass(frozen=True)
class Dequantise(Transform):
    """Puts float32 in place of each scaled weight, and drops the scales."""

    config: Config = None
    """That of `--config`, which stands in for the checkpoint's own."""

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        weights, config = checkpoint.role(Role.MODEL), self.config or checkpoint.state.model_config
        scales = {name: scale for name, scale in scales_of(weights).items() if scale}
        if not scales:
            return checkpoint
        if (method := method_of(config)) not in METHODS:
            raise UnsupportedError(f"the model is quantised with {method}, which ckpttool does not undo")
        used = {scale.name for scale in scales.values()}
        kept = {name: w for name, w in weights.items() if name not in used and not _OF_ACTIVATIONS.search(name)}
        for name, weight in kept.items():
            if _OF_WEIGHTS.search(name) or (weight.dtype.name in ("int8", "uint8") and weight.is_parameter):
                raise UnsupportedError(f"{weight.key} belongs to another quantisation than scaled FP8")
        kept |= {
            name: replace(kept[name], array=_scaled(kept[name], s, config), replicas=()) for name, s in scales.items()
        }
        others = (tensor for tensor in checkpoint.tensors.values() if tensor.role != Role.MODEL)
        state = replace(checkpoint.state, model_config=_unquantised(config))
        return replace(checkpoint, tensors=by_key([*kept.values(), *others]), state=state)

    def answered(self, request: Request) -> Request:
        return replace(request, config=_unquantised(request.config), has_new_values=True)


def _unquantised(config: Config) -> Config:
    return config and {key: value for key, value in config.items() if key != QUANTIZATION}


def _scaled(weight: Tensor, scale: Tensor, config: Config) -> Array:
    block = block_of(weight, scale, config)
    if block is None:
        remedy = "correct it in the model's config" if config else "give the model's config with --config FILE"
        raise UsageError(
            f"{weight.key} is {list(weight.shape)} with scales of {list(scale.shape)}, and no weight_block_size fits "
            f"them; {remedy}"
        )
    if not scale.dtype.is_float and scale.dtype is not UINT8:
        raise UnsupportedError(f"{scale.key} is {scale.dtype}, which is no known type for a scale")
    grid = Computed(FLOAT32, _power_of_two, scale.array) if scale.dtype is UINT8 else cast(scale.array, FLOAT32)
    factors = repeated(reshape(grid, grid_of(weight.shape, block)), block, weight.shape)
    table = np.arange(256, dtype=np.uint8).view(weight.dtype.numpy).astype(np.float32)
    return Computed(FLOAT32, partial(_multiply, table), weight.array, factors)


def _power_of_two(out: Values, exponents: Values) -> None:
    """MXFP8 stores float8_e8m0fnu as plain bytes."""
    out[:] = exponents.view("float8_e8m0fnu")


def _multiply(table: Values, out: Values, weight: Values, factors: Values) -> None:
    with np.errstate(all="ignore"):
        np.multiply(table.take(weight.view(np.uint8)), factors, out=out)
