"""Finds what `inspect --show KEY` names: a tensor's corner, or a value of the training state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from ckpttool.containers.pickle.plain import plain
from ckpttool.core.arrays.boxes import Box, Shape
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.tensors import Role, Tensor
from ckpttool.engine.fetch import fetch, number
from ckpttool.engine.workers import Workers
from ckpttool.operations.inspect.statistics import Statistics, measure
from ckpttool.operations.opening import raise_failures, settled_checksums

_CORNER = 6


@dataclass(frozen=True)
class Shown:
    key: str
    value: Any
    """Of a tensor, the first few elements along its last two axes."""
    dtype: str | None = None
    shape: Shape | None = None
    stats: Statistics | None = None


def shown(checkpoint: Checkpoint, key: str, pool: Workers) -> Shown:
    """`key` is a tensor's, a weight's name, or a dotted path such as `scheduler.last_epoch`."""
    if tensor := checkpoint.tensors.get(key) or checkpoint.get(Role.MODEL, key):
        return _of_tensor(tensor, checkpoint, pool)
    state = {own.name: getattr(checkpoint.state, own.name) for own in fields(checkpoint.state) if own.repr}
    state["parameters"] = {name: {"step": own.step, **own.settings} for name, own in state["parameters"].items()}
    values = dict(_paths({**state.pop("other"), **state}))
    if key in values:
        return Shown(key, plain(values[key], lambda array: number(array) if array.size == 1 else repr(array)))
    from difflib import get_close_matches

    known = [*checkpoint.tensors, *values]
    near = [path for path in known if path.endswith(f".{key}")] or get_close_matches(key, known) or state
    raise UsageError(f"--show {key}: there is no such tensor or value; try {some_of(near)}")


def _paths(values: Mapping[Any, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        yield f"{above}{name}", value
        if isinstance(value, Mapping):
            yield from _paths(value, f"{above}{name}.")


def _of_tensor(tensor: Tensor, checkpoint: Checkpoint, pool: Workers) -> Shown:
    gatherer, leading = pool.gatherer(), max(0, len(tensor.shape) - 2)
    stats = measure([tensor], [], gatherer, pool)[0].get(tensor.key)
    raise_failures(settled_checksums(checkpoint, gatherer, pool))
    box = Box.whole(tuple(min(size, _CORNER if axis >= leading else 1) for axis, size in enumerate(tensor.shape)))
    corner = fetch(tensor.array, box) if box.size else np.empty(0)
    values = corner.astype(np.float64) if tensor.dtype.is_float else corner
    return Shown(tensor.key, values.reshape(values.shape[-2:]).tolist(), tensor.dtype.name, tensor.shape, stats)
