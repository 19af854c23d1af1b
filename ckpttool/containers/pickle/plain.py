"""Turns unpickled state into ordinary data that compares by value."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ckpttool.containers.pickle.inert import COUNTER, Global, Inert, LargeTuple
from ckpttool.containers.pickle.numpy_numbers import unboxed
from ckpttool.containers.pickle.read import Builder
from ckpttool.core.arrays.lazy import Array


def counts_of(value: Any) -> Any:
    """Returns the dict in a `collections.Counter`, and anything else as it is."""
    return value.args[0] if type(value) is COUNTER and value.args else value


def plain(value: Any, tensor: Callable[[Array], Any] = repr, _above: frozenset[int] = frozenset()) -> Any:
    """Turns objects into dicts with a `class` entry, names into strings, and tensors into what `tensor` returns."""
    value = counts_of(unboxed(value))
    if isinstance(value, Array):
        return tensor(value)
    if isinstance(value, Global) or (type(value) is LargeTuple and value.is_opaque):
        return repr(value)
    if isinstance(value, Builder):
        return ".".join(value.name)
    if not isinstance(value, Inert | Mapping | list | tuple | set | frozenset):
        return value
    if id(value) in _above:
        return "(itself)"

    def inner(part: Any) -> Any:
        return plain(part, tensor, _above | {id(value)})

    if isinstance(value, Inert):
        parts = {name: getattr(value, name) for name in ("args", "kwargs", "state", "items", "entries")}
        return {"class": repr(value.origin)} | {name: inner(part) for name, part in parts.items() if part}
    if isinstance(value, Mapping):
        return {key if isinstance(key, str | int) else repr(inner(key)): inner(part) for key, part in value.items()}
    members = [inner(part) for part in value]
    return sorted(members, key=repr) if isinstance(value, set | frozenset) else members
