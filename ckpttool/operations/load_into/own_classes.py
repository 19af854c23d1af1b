"""Finds the classes that a job's own values have, and makes objects of them without calling any of their methods."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterable, Mapping
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import torch

_BASES = (tuple, dict, list, object)
_HOOKS = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__del__")


def names_in(values: Iterable[Any]) -> dict[str, Any]:
    """Returns the classes, functions and members of enums that these values hold, under a pickle's names for them."""
    found: dict[str, Any] = {}
    seen, waiting = dict[int, Any](), list(values)
    while waiting:
        if id(value := waiting.pop()) in seen or isinstance(value, ModuleType | torch.Tensor):
            continue
        seen[id(value)] = value
        if isinstance(value, type | FunctionType | BuiltinFunctionType):
            found[name := f"{value.__module__}.{value.__qualname__}"] = value
            if isinstance(value, type) and issubclass(value, Enum):
                found |= {f"{name}.{own}": member for own, member in value.__members__.items()}
            continue
        waiting += [type(value), *_attributes(value)]
        if isinstance(value, Mapping):
            waiting += [*value.keys(), *value.values()]
        elif isinstance(value, list | tuple | set | frozenset | deque):
            waiting += value
    return found


def is_only_data(kind: type) -> bool:
    """Tells whether an object is no more than its attributes and items, since its class has no hook to restore it."""
    hooks = {getattr(kind, hook) for hook in _HOOKS if getattr(kind, hook, None) is not getattr(object, hook, None)}
    return all(getattr(hook, "__module__", None) == "dataclasses" for hook in hooks)


def blank(kind: type, args: tuple[Any, ...]) -> Any:
    """Makes an object without its class's constructor. Only a named tuple has `args`."""
    base: Any = next(base for base in _BASES if issubclass(kind, base))
    if hasattr(kind, "_fields") and base is tuple and len(args) == len(kind._fields):
        return base.__new__(kind, args)
    return base.__new__(kind, *args) if base is tuple or not args else None


def set_attributes(made: Any, state: Any) -> None:
    """Passes by properties and `__setattr__`."""
    if isinstance(state, list):  # a frozen dataclass with slots
        state = None, dict(zip((field.name for field in dataclasses.fields(made)), state, strict=True))
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(made).update(attributes)
    for name, value in (slots or {}).items():
        _slots(type(made))[name].__set__(made, value)


def _slots(kind: type) -> dict[str, MemberDescriptorType]:
    members = (item for base in reversed(kind.__mro__) if "__slots__" in vars(base) for item in vars(base).items())
    return {name: member for name, member in members if isinstance(member, MemberDescriptorType)}


def _attributes(value: Any) -> list[Any]:
    own = vars(value).values() if type(value).__dictoffset__ else ()
    return [*own, *(getattr(value, name, None) for name in _slots(type(value)))]
