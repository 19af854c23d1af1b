"""Finds the scales of FP8 weights: one for each block, each row, or the tensor. A value is `weight * scale`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.dtypes import FLOAT32, UINT8, Values
from ckpttool.core.arrays.generated import grid_of
from ckpttool.core.arrays.lazy import Array, Computed, files_of
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import Code, Finding
from ckpttool.core.tensors import Tensor

QUANTIZATION = "quantization_config"
_BY_BLOCK = "_scale_inv"
METHODS = (None, "fp8", "mxfp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
OF_ACTIVATIONS = re.compile(r"[._](input_scale|input_scale_ub|activation_scale)$|\.(k|v|kv|q|prob)_scale$")

Config = Mapping[str, Any] | None


def scales_of(weights: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
    """Returns the scale of each FP8 weight, by the weight's name."""

    def scale(name: str) -> Tensor | None:
        names = (name + _BY_BLOCK, f"{name}_scale", f"{name.removesuffix('.weight')}.scale")
        return next((weights[candidate] for candidate in names if candidate in weights), None)

    narrow = (w for w in weights.values() if w.dtype.is_float and w.dtype.itemsize == 1)
    return {w.name: scale(w.alias_of or w.name) for w in narrow if "scale" not in w.name.rpartition(".")[2]}


def scale_faults(weights: Mapping[str, Tensor], config: Config) -> Iterator[Finding]:
    if method_of(config) not in METHODS:
        return

    def fault(code: Code, message: str, tensor: Tensor) -> Finding:
        return Finding(code, message, next(iter(files_of(tensor.array)), None), (tensor.key,))

    for name, scale in scales_of(weights).items():
        weight = weights[name]
        if scale is None:
            yield fault(Code.TENSOR_MISSING, "an FP8 weight has no scale", weight)
        elif (stated := _stated_block(config)) and not _block_of(weight, scale, config):
            message = f"scales of shape {list(scale.shape)} do not fit {list(weight.shape)} in blocks of {list(stated)}"
            yield fault(Code.LAYOUT_MISMATCH, message, scale)
    for scale in (tensor for name, tensor in weights.items() if name.endswith(_BY_BLOCK)):
        if (scaled := weights.get(scale.name.removesuffix(_BY_BLOCK))) is None:
            yield fault(Code.TENSOR_MISSING, "a scale has no weight", scale)
        elif scaled.dtype.is_float and scaled.dtype.itemsize > 1:
            yield fault(Code.FORMAT_REMARK, f"a {scaled.dtype} weight has a scale; it may be a bare cast", scaled)


def method_of(config: Config) -> Any:
    return _quantization(config).get("quant_method")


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


def _block_of(weight: Tensor, scale: Tensor, config: Config) -> Shape | None:
    """Returns the block that shares a scale. Shapes alone never give it: 300 rows are three of 100, and of 128."""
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


def factors_of(weight: Tensor, scale: Tensor, config: Config) -> tuple[Shape, Array]:
    """Returns the block that shares a scale, and the scales in float32 with an axis for each of the weight's."""
    block = _block_of(weight, scale, config)
    if block is None:
        remedy = "correct it in the model's config" if config else "give the model's config with --config FILE"
        raise UsageError(
            f"{weight.key} is {list(weight.shape)} with scales of {list(scale.shape)}, and no weight_block_size fits "
            f"them; {remedy}"
        )
    if not scale.dtype.is_float and scale.dtype is not UINT8:
        raise UnsupportedError(f"{scale.key} is {scale.dtype}, which is no known type for a scale")
    grid = Computed(FLOAT32, _power_of_two, scale.array) if scale.dtype is UINT8 else cast(scale.array, FLOAT32)
    return block, reshape(grid, grid_of(weight.shape, block))


def has_powers_of_two(scale: Tensor, config: Config) -> bool:
    return scale.dtype.itemsize == 1 or _quantization(config).get("scale_fmt") == "ue8m0"


def _power_of_two(out: Values, exponents: Values) -> None:
    """MXFP8 stores float8_e8m0fnu as plain bytes."""
    out[:] = exponents.view("float8_e8m0fnu")
