"""Knows how Megatron-FSDP stores fused parameters: SwiGLU's in halves, and any other in the order of its ranks."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ckpttool.core.errors import UnsupportedError
from ckpttool.formats.megatron.layout.grid import Grid
from ckpttool.formats.megatron.layout.parameters import Parameter
from ckpttool.formats.megatron.layout.settings import Settings

HALVES = ("_w", "_v")
"""The endings under which SwiGLU's gate rows and up rows are stored."""
_HALF = re.compile(rf"(.+\.linear_fc1\.(?:weight|bias)\d*)(?:{'|'.join(HALVES)})")


def whole_of(name: str) -> str:
    return match[1] if (match := _HALF.fullmatch(name)) else name


def is_halved(parameter: Parameter, settings: Settings) -> bool:
    return parameter.gated and bool(settings.get("swiglu"))


def require_plain_order(parameters: Iterable[Parameter], grid: Grid, settings: Settings) -> None:
    """`parameters` have the names of `torch_dist`."""
    if grid.pp > 1:
        raise UnsupportedError(
            f"in fsdp_dtensor every stage counts its layers from 0, so it cannot hold the stages of PP {grid.pp}"
        )
    for parameter in parameters:
        degree = grid.etp if parameter.is_expert else grid.tp
        is_fused = parameter.whole != parameter.name or (parameter.gated and not is_halved(parameter, settings))
        if is_fused and degree > 1:
            raise UnsupportedError(
                f"fsdp_dtensor has the parts of {parameter.whole} rank after rank, which is handled at TP 1 alone"
            )
