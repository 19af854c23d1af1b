"""Describes a running job's state dict as the DCP checkpoint that the job would save."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.dtypes import dtype_named
from ckpttool.core.arrays.lazy import Array, Stored, constant
from ckpttool.core.arrays.records import InMemory, Record
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.formats.base import ReadOptions
from ckpttool.formats.common.dcp_store.read import Store
from ckpttool.formats.dcp.read.companions import Companions
from ckpttool.formats.dcp.read.reader import Native, StoredKey, dialect_of
from ckpttool.formats.state_dict.flatten import KeyPath, joined
from ckpttool.formats.state_dict.interpret import interpret
from ckpttool.formats.state_dict.optimizer import find_optimizers, split_path
from ckpttool.formats.state_dict.remainder import is_scheduler

BLANK = "(blank)"
"""Stands for a setting of which the job only holds the place. Where it comes back, the source has no value."""


@dataclass(frozen=True)
class Outline:
    """This is what all ranks are told of a tensor in the state dict."""

    dtype: str
    shape: Shape
    number: float = 0
    """The value of a scalar, such as a learning rate."""
    tied_to: KeyPath | None = None
    """An earlier leaf that has the same memory."""


@dataclass(frozen=True)
class Job:
    like: Checkpoint
    keys: Mapping[str, StoredKey]
    """By the dotted name under which DCP would store each leaf."""
    has_optimizer: bool
    has_numbers: bool
    """An optimizer lists its parameters by position, as `optimizer.state_dict()` does."""
    dp: int
    blank_groups: tuple[str, ...] = ()
    """The keys that should list a group's parameters, and only hold their place."""


class _InMemory(Store):
    def __init__(self, leaves: Mapping[str, Any]) -> None:
        self._leaves = leaves
        self.arrays = {key: value for key, value in leaves.items() if isinstance(value, Array)}

    def value(self, key: str) -> Any:
        return self._leaves[key]


def is_setting(path: KeyPath) -> bool:
    """Says whether a leaf's present value matters: an optimizer's and a scheduler's fill the gaps of a source."""
    return is_scheduler(path) or split_path(path) is not None


def lists_members(path: KeyPath) -> bool:
    return (parts := split_path(path)) is not None and parts[1::2] == ("param_groups", "params")


def job_of(outlines: Mapping[KeyPath, Any], dp: int) -> Job:
    """`outlines` has the leaves of all ranks, with an `Outline` for each tensor."""
    leaves = {path: _stand_in(own) if isinstance(own, Outline) else own for path, own in outlines.items()}
    leaves |= {path: leaves[own.tied_to] for path, own in outlines.items() if isinstance(own, Outline) and own.tied_to}
    leaves |= dict.fromkeys(_blank_settings(leaves), BLANK)
    store = _InMemory({joined(path): value for path, value in leaves.items()})
    # A state dict that was made from an index has None, or some other blank, for each value.
    blanks = [path for path, value in leaves.items() if lists_members(path) and not isinstance(value, list | tuple)]
    leaves |= dict.fromkeys(blanks, ())
    meaning = interpret(leaves, ReadOptions(resolve=False))
    keys = [StoredKey(store, joined(path), path, meaning.keys.get(path), meaning.owners.get(path)) for path in leaves]
    # A reader must guess that a head without optimizer state is tied. Here the memory tells.
    tensors = dict(meaning.checkpoint.tensors)
    for path, key in meaning.keys.items():
        if tensors[key].alias_of and tensors[key].array is not leaves[path]:
            tensors[key] = replace(tensors[key], array=leaves[path], alias_of=None)
    native = Native({"": store}, keys, Companions(None, {}, {}, None))
    like = replace(meaning.checkpoint, format="dcp", tensors=tensors, dialect=dialect_of(leaves), native=native)
    optimizers = find_optimizers(leaves)
    has_numbers = any(own.numbers for own in optimizers)
    return Job(like, {key.key: key for key in keys}, bool(optimizers), has_numbers, dp, tuple(map(joined, blanks)))


def _blank_settings(leaves: Mapping[KeyPath, Any]) -> list[KeyPath]:
    """A real optimizer's settings differ in type. A state dict that was made from an index has one blank for all."""
    paths = [p for p, own in leaves.items() if is_setting(p) and not (isinstance(own, Array) or lists_members(p))]
    of_optimizer = [path for path in paths if not is_scheduler(path)]
    # A scheduler alone may well start with zeros.
    return next((own for own in (paths, of_optimizer) if of_optimizer and _are_blank([leaves[p] for p in own])), [])


def _are_blank(values: list[Any]) -> bool:
    kinds = set(map(type, values))
    return kinds <= {type(None), str, bytes, io.BytesIO} or (kinds == {int} and not any(values))


def _stand_in(outline: Outline) -> Array:
    """Each has a record of its own, or two of one shape would pass for tied."""
    dtype = dtype_named(outline.dtype)
    if not outline.shape:
        return constant(np.array(outline.number, dtype.numpy))
    record = Record(InMemory(bytes(dtype.itemsize)), 0, dtype.itemsize)
    return Stored(dtype, outline.shape, record, strides=(0,) * len(outline.shape))
