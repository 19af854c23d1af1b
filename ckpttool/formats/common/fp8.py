"""Finds the scales of FP8 weights: one for each block, each row, or the tensor. A value is `weight * scale`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.generated import grid_of
from ckpttool.core.arrays.lazy import files_of
from ckpttool.core.findings import Code, Finding
from ckpttool.core.tensors import Tensor

QUANTIZATION = "quantization_config"
_BY_BLOCK = "_scale_inv"
METHODS = (None, "fp8", "mxfp8", "fbgemm_fp8", "compressed-tensors", "modelopt")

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
        elif (stated := _stated_block(config)) and not block_of(weight, scale, config):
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


def block_of(weight: Tensor, scale: Tensor, config: Config) -> Shape | None:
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
