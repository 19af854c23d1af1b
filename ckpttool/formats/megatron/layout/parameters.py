"""Reads from a tensor's name its layer, and how tensor parallelism cuts it.

A name is the `torch_dist` key with the layer's number in place of the layer axis. Experts keep their leading axis.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from ckpttool.containers.text import read_yaml
from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.dtypes import DType
from ckpttool.core.grouping import nested
from ckpttool.mapping.tables import table

MODULES = read_yaml(table("megatron_modules"))
EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "output_layer.weight"
EXPERTS = "mlp.experts.experts."
_MEGATRON_TOWER, LANGUAGE = "vision_model.", "language_model."
VISION = (_MEGATRON_TOWER, "vision_tower.", "multi_modal_projector.")
DEEPSTACK = "deepstack_merger_list."
MTP_LAYER = "transformer_layer."
HYBRID_PATTERN, OLD_HYBRID_PATTERN = "hybrid_layer_pattern", "hybrid_override_pattern"

_STACK = re.compile(r"((?:.*?\.)?(?:layers|deepstack_merger_list)\.)(?:(\d+)\.)?(.+)")
_PIECE = re.compile(r"(.+\.(?:in_proj|conv1d)\.(?:weight|bias))\.(\w+)")
_MTP_INNER = re.compile(r"^(transformer_layer|mtp_model_layer\.layers\.\d+)\.")
_WRAPPERS = re.compile(r"(?:module\.|language_model\.)*")
_KINDS = {kind: re.compile("|".join(patterns)).search for kind, patterns in MODULES["kinds"].items()}


class Section(IntEnum):
    """The parts of a model, in module order."""

    VISION = -1
    EMBEDDING = 0
    LAYERS = 1
    FINAL_NORM = 2
    MTP = 3
    OTHER = 4
    HEAD = 5


@dataclass(frozen=True)
class Parameter:
    """One model tensor, whole. It may turn out to be frozen, or a buffer."""

    name: str
    dtype: DType
    shape: Shape
    stack: str = ""
    """Such as `decoder.layers.`; empty outside the layers."""
    layer: int = 0
    leaf: str = ""
    """The name within its layer, or without wrappers."""
    stacked: bool = False
    """`torch_dist` stores all layers of it as one tensor."""
    axis: int | None = None
    """The axis that tensor parallelism cuts."""
    axis_known: bool = True
    gated: bool = False
    """Gate rows, then up rows: a rank holds its share of each half."""

    @property
    def key(self) -> str:
        return self.stack + self.leaf if self.stacked else self.name

    @property
    def whole(self) -> str:
        """The name of the module's parameter that it is, or that it is a piece of."""
        return split_piece(self.name)[0]

    @property
    def is_expert(self) -> bool:
        return _is_expert(self.leaf)

    @property
    def is_vector(self) -> bool:
        """A norm's weight or a bias, which Megatron leaves out of weight decay."""
        return len(self.shape) - self.is_expert == 1 or self.leaf.endswith(".bias")

    @property
    def is_linear(self) -> bool:
        """The matrix of a linear module within a layer or a vision tower."""
        return bool((self.stack or self.section is Section.VISION) and _KINDS["linear"](self.whole))

    @property
    def is_vocabulary(self) -> bool:
        return self.name.endswith((EMBEDDING, HEAD, "output_layer.bias"))

    @property
    def is_buffer(self) -> bool:
        return not self.dtype.is_float or bool(_KINDS["buffer"](self.name))

    @property
    def section(self) -> Section:
        if self.name.removeprefix("module.").startswith(VISION):
            return Section.VISION
        if self.stack:
            return Section.MTP if self.stack.endswith("mtp.layers.") else Section.LAYERS
        if "embedding." in self.leaf:
            return Section.EMBEDDING
        if "final_layernorm." in self.leaf or "final_norm." in self.leaf:
            return Section.FINAL_NORM
        return Section.HEAD if "output_layer." in self.leaf else Section.OTHER


def split_key(key: str) -> tuple[str, int | None, str]:
    """The stack, the layer and the rest. A key with a stack and no layer has a layer axis."""
    if match := _STACK.fullmatch(key):
        return match[1], None if match[2] is None else int(match[2]), match[3]
    return "", None, _WRAPPERS.sub("", key, count=1)


def within_layer(leaf: str) -> str:
    """An MTP layer holds an ordinary layer, or in a hybrid model several."""
    return _MTP_INNER.sub("", leaf)


def split_piece(name: str) -> tuple[str, str]:
    """Mamba and delta-net layers store the row ranges of one parameter under a key each, such as `in_proj.weight.z`."""
    match = _PIECE.fullmatch(name)
    return (match[1], match[2]) if match else (name, "")


def hybrid_pattern(settings: Mapping[str, Any]) -> str:
    """A letter for each layer's kind, `|` between stages and `/` before MTP layers. Empty for a plain transformer."""
    return str(settings.get(HYBRID_PATTERN) or settings.get(OLD_HYBRID_PATTERN) or "")


def stacks_of(tensors: Mapping[str, tuple[DType, Shape]], settings: Mapping[str, Any]) -> frozenset[str]:
    """The stacks that Megatron would store with a layer axis: those whose layers are alike by construction."""
    patterns = (settings.get(name) or 1 for name in ("moe_layer_freq", "linear_attention_freq"))
    apart = hybrid_pattern(settings) or settings.get("hetereogenous_dist_checkpoint")  # sic
    apart = apart or any(pattern != 1 for pattern in patterns) or any(".mixer." in name for name in tensors)
    layers = nested(((stack, n), leaf, form) for name, form in tensors.items() for stack, n, leaf in [split_key(name)])
    unlike = {stack for (stack, _), layer in layers.items() if layer != layers.get((stack, 0))}
    stacks = (stack for stack, _ in layers if stack and not stack.endswith("mtp.layers."))
    # A vision tower of Megatron's layers has a config of its own, and one of transformers' is never stacked.
    return frozenset(s for s in stacks if s.startswith(_MEGATRON_TOWER) or not (apart or s.startswith(VISION))) - unlike


def describe(
    tensors: Mapping[str, tuple[DType, Shape]], stacked: frozenset[str], cut_axes: Mapping[str, int | None]
) -> dict[str, Parameter]:
    """`stacked` lists stacks. `cut_axes` says where tensors were seen to be cut, for those that no rule covers."""
    described = {}
    for name, (dtype, shape) in tensors.items():
        stack, layer, leaf = split_key(name)
        axis, known = tensor_parallel_axis(name)
        if not known and name in cut_axes:
            axis, known = cut_axes[name], True
        if axis is not None and axis >= len(shape):
            axis, known = None, False
        gated = axis is not None and _is_gated(name, shape[axis], tensors)
        described[name] = Parameter(name, dtype, shape, stack, layer or 0, leaf, stack in stacked, axis, known, gated)
    return described


def tensor_parallel_axis(name: str) -> tuple[int | None, bool]:
    """The axis, and whether the name settles it."""
    if _KINDS["column_parallel"](name):
        return int(_is_expert(name)), True
    if _KINDS["row_parallel"](name):
        return int(_is_expert(name)) + 1, True
    return None, bool(_KINDS["replicated"](name) or _KINDS["buffer"](name))


def _is_expert(name: str) -> bool:
    return f"{EXPERTS}linear_fc" in name


def _is_gated(name: str, rows: int, tensors: Mapping[str, tuple[DType, Shape]]) -> bool:
    module, found, _ = name.rpartition("linear_fc1.")
    down = tensors.get(f"{module}linear_fc2.weight") if found else None
    return down is not None and down[1][-1:] == (rows / 2,)
