"""Finds every tensor in an unpickled value: in dicts, lists, tuples, objects and tensor subclasses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ckpttool.containers.pickle.inert import Inert, LargeTuple
from ckpttool.containers.torch.tensors import Storage
from ckpttool.core.arrays.lazy import Array, Stored

_HOLDERS = (Array, Storage, Mapping, list, tuple, set, frozenset, Inert)
_WITHOUT_STATE = ("DeviceMesh",)
"""Classes whose tensors only describe the job: a mesh lists its ranks in one."""

Steps = tuple[str, ...]


def tensors_in(value: Any) -> Iterator[tuple[Steps, Array]]:
    """Yields each tensor once, with the keys, positions and attributes that lead to it."""
    seen: dict[int, Any] = {}  # it holds each value, so that no id is used again
    waiting: list[tuple[Steps, Any]] = [((), value)]
    while waiting:
        steps, value = waiting.pop()
        if not isinstance(value, _HOLDERS) or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Array):
            yield steps, value
        elif isinstance(value, Storage):
            yield steps, Stored(value.dtype, (value.record.length // value.dtype.itemsize,), value.record)
        else:
            waiting += reversed([(steps + step, part) for step, part in _parts(value) if isinstance(part, _HOLDERS)])


def holds_tensors(value: Any) -> bool:
    return next(tensors_in(value), None) is not None


def subclass_name(value: Any) -> str | None:
    """Returns the class of a pickled tensor subclass, such as `DTensor` or torchao's `OptimState8bit`."""
    if isinstance(value, Inert) and value.origin.name == "_rebuild_from_type_v2" and len(value.args) == 4:
        return str(getattr(value.args[1], "name", "tensor subclass"))
    return None


def is_tensor_object(value: Any) -> bool:
    """Recognises a tensor that is not read as one: a subclass or a sparse tensor, even if it is a `Parameter`."""
    return isinstance(value, Inert) and value.origin.name.startswith("_rebuild_")


def _parts(value: Any) -> Iterable[tuple[Steps, Any]]:
    if isinstance(value, Mapping):
        named = enumerate(value.items())
        entries = [((str(key if isinstance(key, str | int) else at),), part) for at, (key, part) in named]
        return [*entries, ((), getattr(value, "__dict__", None) or None)]
    if isinstance(value, Inert):
        if value.origin.name in _WITHOUT_STATE:
            return ()
        if subclass_name(value):
            return (((), value.args[2]), *_attributes(value.args[3]))
        made_from = (value.args, value.kwargs, value.items, value.entries)
        return (*(((), part) for part in made_from if part), *_attributes(value.state))
    if type(value) is LargeTuple and value.is_opaque:
        return ()
    return (((str(at),), part) for at, part in enumerate(value))


def _attributes(state: Any) -> Iterable[tuple[Steps, Any]]:
    """Yields an object's attributes. One with slots saves them as a pair of dicts."""
    has_slots = isinstance(state, tuple) and all(isinstance(part, dict | None) for part in state)
    return (((), part) for part in (state if has_slots else (state,)))
