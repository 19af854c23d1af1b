"""Reads and writes the state of torchao's and bitsandbytes' optimizers, which quantise it in blocks.

In between it is the values that the codes stand for, so that every view and every check applies to it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ckpttool.containers.pickle.walk import holds_tensors
from ckpttool.containers.torch.quantised import Blocks, Dequantised, as_torchao
from ckpttool.core.arrays.dtypes import UINT8
from ckpttool.core.arrays.lazy import Array, constant
from ckpttool.core.arrays.reshaping import flatten, reshape
from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.errors import OtherOptimizerError, UnsupportedError
from ckpttool.engine.fetch import number
from ckpttool.training.optimizers.builtin import ADAM, BITSANDBYTES_ADAM
from ckpttool.training.optimizers.registry import slot_roles
from ckpttool.training.optimizers.whole_blocks import CutBlockError, blocks_of

TORCHAO, BITSANDBYTES = "torchao", "bitsandbytes"
NESTED = "__bnb_optimizer_quant_state__"
"""Recent releases of bitsandbytes save their tensors under this key. Every release loads them without it."""
RATES = ("lr", "initial_lr")
"""torchao's optimizers keep these as tensors, and refuse a number."""
_BESIDE = dict(zip(BITSANDBYTES_ADAM.roles, (("absmax1", "qmap1"), ("absmax2", "qmap2")), strict=True))
_BLOCKS = (256, 2048)  # since bitsandbytes 0.44, and before


def library_of(checkpoint: Checkpoint) -> str | None:
    if BITSANDBYTES_ADAM.roles[0] in slot_roles(checkpoint.tensors):
        return BITSANDBYTES
    return TORCHAO if any(state.is_decoded for state in checkpoint.opaque) else None


def decoded(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns one parameter's state with bitsandbytes' codes as values. Any other state stays as it is."""
    if NESTED not in state and BITSANDBYTES_ADAM.roles[0] not in state:
        return state
    own = dict(state)
    own |= own.pop(NESTED) if isinstance(own.get(NESTED), Mapping) else {}
    for role, beside in _BESIDE.items():
        if values := _values(own.get(role), *map(own.get, beside)):
            own = {key: value for key, value in own.items() if key not in beside} | {role: values}
    slots = [value for key, value in own.items() if key != "step" and holds_tensors(value)]
    is_plain = all(isinstance(slot, Array) and slot.dtype.is_float and slot.shape == slots[0].shape for slot in slots)
    return own if is_plain and len(slots) == len(own.keys() & _BESIDE.keys()) else state


def _values(codes: Any, scales: Any, table: Any) -> Array | None:
    if not all(isinstance(part, Array) for part in (codes, scales, table)) or codes.dtype is not UINT8:
        return None
    block = next((block for block in _BLOCKS if scales.shape == (-(-codes.size // block),)), None)
    if not (block and codes.size and scales.dtype.is_float and table.dtype.is_float and table.shape == (256,)):
        return None
    return reshape(Dequantised(Blocks(codes.size, block, flatten(codes), scales, table)), codes.shape)


def as_adam(checkpoint: Checkpoint) -> Checkpoint:
    """Gives the moments of bitsandbytes' Adam the names that they have in every other."""
    if slot_roles(checkpoint.tensors) != set(BITSANDBYTES_ADAM.roles):
        raise OtherOptimizerError(
            "the optimizer is one of bitsandbytes' with a single state, which this job does not have; nothing records "
            "whether it is Lion, SGD, RMSprop or Adagrad, and --weights-only leaves it out"
        )
    roles = dict(zip(BITSANDBYTES_ADAM.roles, ADAM.roles, strict=True))
    tensors = (replace(tensor, role=roles.get(tensor.role, tensor.role)) for tensor in checkpoint.tensors.values())
    return replace(checkpoint, tensors=by_key(tensors))


@dataclass(frozen=True)
class Coder:
    """Spells optimizer state for a job that runs a library's optimizer. Without a library it changes nothing."""

    library: str | None = None
    may_cut: bool = False
    """The user has agreed that state whose blocks do not stay whole is written dequantised."""
    cut: dict[str, None] = field(default_factory=dict)
    """Names the state for which that was needed."""

    def tensor(self, label: str, array: Array) -> Any:
        """Returns what is pickled for one rank's part of a slot."""
        blocks = self._blocks(label, array) if self.library == TORCHAO else None
        return as_torchao(blocks, array.dtype, array.shape) if blocks else array

    def for_all(self, label: str, parts: Iterable[Array]) -> Callable[[Array], Any] | None:
        """Returns `tensor` for the parts of one slot, unless some must be dequantised. Then all of them are."""
        has_codes = [self._blocks(label, part) is not None for part in parts]
        return partial(self.tensor, label) if any(has_codes) and label not in self.cut else None

    def state(self, label: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what is pickled for one tensor that the optimizer updates, which may be a flat partition."""
        own = dict(fields)
        if self.library == TORCHAO:
            own = {key: self.tensor(label, v) if isinstance(v, Array) and v.shape else v for key, v in own.items()}
        elif self.library == BITSANDBYTES:
            found = {role: self._blocks(label, own[role]) for role in _BESIDE if isinstance(own.get(role), Array)}
            for role, blocks in found.items():
                if blocks and all(found.values()):
                    own[role] = reshape(blocks.codes, own[role].shape)
                    own |= zip(_BESIDE[role], (blocks.scales, blocks.table), strict=True)
        if self.library and "step" in own:
            own["step"] = as_tensor(own["step"]) if self.library == TORCHAO else int(number(own["step"]))
        return own

    def state_dict(self, saved: dict[str, Any], label: str | None = None) -> dict[str, Any]:
        """Applies `state` throughout a torch optimizer's state dict."""
        if not self.library:
            return saved
        groups = saved["param_groups"]
        names = {
            at: name for own in groups for at, name in zip(own["params"], own.get("param_names", ()), strict=False)
        }
        states = {at: self.state(label or names.get(at, f"parameter {at}"), own) for at, own in saved["state"].items()}
        if self.library == TORCHAO:
            groups = [own | {key: as_tensor(own[key]) for key in RATES if key in own} for own in groups]
        return saved | {"state": states, "param_groups": groups}

    def _blocks(self, label: str, array: Array) -> Blocks | None:
        try:
            blocks = blocks_of(array)
            if blocks and self.library == TORCHAO and blocks.size % blocks.block:  # it has no short last block
                raise CutBlockError
        except CutBlockError:
            if not self.may_cut:
                raise UnsupportedError(
                    f"{self.library} quantises the optimizer's state in blocks, and those of {label} do not stay whole "
                    "in this layout. --allow-loss optimizer writes such state dequantised, and the rest bit for bit"
                ) from None
            self.cut[label] = None
            return None
        return blocks


def as_tensor(value: Any) -> Array:
    return value if isinstance(value, Array) else constant(np.array(number(value), np.float32))
