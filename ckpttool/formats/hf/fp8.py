"""FP8 weights and their scales: one for each block, each row, or the whole tensor. A value is `weight * scale`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.dtypes import FLOAT32, UINT8, Values
from ckpttool.core.arrays.generated import grid_of, repeated
from ckpttool.core.arrays.lazy import Array, Computed, files_of
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import Code, Finding
from ckpttool.core.tensors import Role, Tensor

QUANTIZATION = "quantization_config"
_BY_BLOCK = "_scale_inv"
_METHODS = (None, "fp8", "mxfp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
_OF_ACTIVATIONS = re.compile(r"[._](input_scale|input_scale_ub|activation_scale)$|\.(k|v|kv|q|prob)_scale$")
_OF_WEIGHTS = re.compile(r"_scale_inv$|weight_(scale|zero_point|packed)")

Config = Mapping[str, Any] | None


def scales_of(weights: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
    """The scale of each FP8 weight, by the weight's name."""

    def scale(name: str) -> Tensor | None:
        names = (name + _BY_BLOCK, f"{name}_scale", f"{name.removesuffix('.weight')}.scale")
        return next((weights[candidate] for candidate in names if candidate in weights), None)

    narrow = (w for w in weights.values() if w.dtype.is_float and w.dtype.itemsize == 1)
    return {w.name: scale(w.alias_of or w.name) for w in narrow if "scale" not in w.name.rpartition(".")[2]}


def scale_faults(weights: Mapping[str, Tensor], config: Config) -> Iterator[Finding]:
    if _quantization(config).get("quant_method") not in _METHODS:
        return

    def fault(code: Code, message: str, tensor: Tensor) -> Finding:
        return Finding(code, message, next(iter(files_of(tensor.array)), None), (tensor.key,))

    for name, scale in scales_of(weights).items():
        weight = weights[name]
        if scale is None:
            yield fault(Code.TENSOR_MISSING, "an FP8 weight has no scale", weight)
        elif (stated := _stated_block(config)) and not _block(weight, scale, config):
            message = f"scales of shape {list(scale.shape)} do not fit {list(weight.shape)} in blocks of {list(stated)}"
            yield fault(Code.LAYOUT_MISMATCH, message, scale)
    for scale in (tensor for name, tensor in weights.items() if name.endswith(_BY_BLOCK)):
        if (scaled := weights.get(scale.name.removesuffix(_BY_BLOCK))) is None:
            yield fault(Code.TENSOR_MISSING, "a scale has no weight", scale)
        elif scaled.dtype.is_float and scaled.dtype.itemsize > 1:
            yield fault(Code.FORMAT_REMARK, f"a {scaled.dtype} weight has a scale; it may be a bare cast", scaled)


def dequantised(source: Checkpoint, given: Config = None) -> Checkpoint:
    """With float32 in place of each scaled weight, and no scales. A `given` config stands in for the source's."""
    weights, config = source.role(Role.MODEL), given or source.state.model_config
    scales = {name: scale for name, scale in scales_of(weights).items() if scale}
    if not scales:
        return source
    if (method := _quantization(config).get("quant_method")) not in _METHODS:
        raise UnsupportedError(f"the model is quantised with {method}, which ckpttool does not undo")
    used = {scale.name for scale in scales.values()}
    kept = {name: w for name, w in weights.items() if name not in used and not _OF_ACTIVATIONS.search(name)}
    for name, weight in kept.items():
        if _OF_WEIGHTS.search(name) or (weight.dtype.name in ("int8", "uint8") and weight.is_parameter):
            raise UnsupportedError(f"{weight.key} belongs to another quantisation than scaled FP8")
    kept |= {name: replace(kept[name], array=_scaled(kept[name], s, config), replicas=()) for name, s in scales.items()}
    others = (tensor for tensor in source.tensors.values() if tensor.role != Role.MODEL)
    state = replace(source.state, model_config=unquantised(config))
    return replace(source, tensors=by_key([*kept.values(), *others]), state=state)


def unquantised(config: Config) -> Config:
    return config and {key: value for key, value in config.items() if key != QUANTIZATION}


def _quantization(config: Config) -> Mapping[str, Any]:
    found = (config or {}).get(QUANTIZATION)
    return found if isinstance(found, Mapping) else {}


def _stated_block(config: Config) -> Shape | None:
    settings = _quantization(config)
    groups = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    for block in (settings.get("weight_block_size"), *(group.get("block_structure") for group in groups)):
        if isinstance(block, list | tuple) and len(block) == 2 and all(type(n) is int and n > 0 for n in block):
            return tuple(block)
    return None


def _block(weight: Tensor, scale: Tensor, config: Config) -> Shape | None:
    """The shapes alone never give a block's size: 300 rows are three blocks of 100, and three of 128."""
    shape, stated = weight.shape, _stated_block(config)
    if stated and len(shape) >= 2:
        block = (1,) * (len(shape) - 2) + stated
        if grid_of(shape, block) == scale.shape:
            return block
        if scale.name.endswith(_BY_BLOCK):
            return None
    if scale.array.size == 1:
        return tuple(max(size, 1) for size in shape)
    if len(scale.shape) == len(shape) and all(n in (1, size) for n, size in zip(scale.shape, shape, strict=True)):
        return tuple(max(size, 1) if n == 1 else 1 for n, size in zip(scale.shape, shape, strict=True))
    return None


def _scaled(weight: Tensor, scale: Tensor, config: Config) -> Array:
    block = _block(weight, scale, config)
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
