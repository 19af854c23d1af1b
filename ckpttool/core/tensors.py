"""Defines a logical tensor: what it is to the training run, and the array that holds it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from typing import Final

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.dtypes import DType
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.tiling import Tile

_PARAMETER_NAME = re.compile(r"(weight|bias|_proj|\bw\d+|\blora_\w+|embed\w*|kernel|gamma|beta)(\.default|_l\d+|\d*)$")
_MASK_NAME = re.compile(r"(attn|attention)\.(masked_)?bias$|expert_bias$")


class Role:
    """These roles exist in any run. An optimizer's own state has the name of its slot for a role."""

    MODEL: Final = "model"
    MASTER: Final = "master"
    EXTRA: Final = "extra"


class Kind(str, Enum):
    """The kind says what a `model` tensor is, as far as the checkpoint tells."""

    TRAINED = "trained"
    FROZEN = "frozen"
    BUFFER = "buffer"
    UNKNOWN = "unknown"


@lru_cache(maxsize=1 << 12)
def _is_named_as_parameter(ending: str) -> bool:
    return bool(_PARAMETER_NAME.search(ending)) and not _MASK_NAME.search(ending)


def tensor_key(role: str, name: str) -> str:
    return f"{role}/{name}"


@dataclass(frozen=True, slots=True)
class Tensor:
    role: str
    name: str
    array: Array
    kind: Kind = Kind.UNKNOWN
    replicas: tuple[Tile, ...] = ()
    """Further stored copies of parts of `array`, which must equal it bit for bit."""
    alias_of: str | None = None
    """The name, in the same role, under which a tied tensor is owned."""
    derived: bool = False
    """Computed from another tensor and not stored, as ZeRO-3 weights are from their masters."""
    recast: bool = False
    """Cast from the weight that was trained, so that its master need not round to it."""
    true_rows: int | None = None
    """Rows of axis 0 that are real vocabulary, where the rest is known to be padding."""
    key: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", tensor_key(self.role, self.name))

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def is_stored(self) -> bool:
        return self.alias_of is None and not self.derived

    @property
    def is_parameter(self) -> bool:
        """Tells a weight from a buffer. Where the checkpoint does not say, the name decides."""
        if self.role != Role.MODEL or self.kind is not Kind.UNKNOWN:
            return self.role == Role.MODEL and self.kind is not Kind.BUFFER
        return _is_named_as_parameter(".".join(self.name.rsplit(".", 2)[-2:]))

    @property
    def is_optimizer_state(self) -> bool:
        return self.role not in (Role.MODEL, Role.EXTRA)
