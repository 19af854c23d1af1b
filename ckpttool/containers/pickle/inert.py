"""Stand-ins for the classes and functions that a pickle names. They record what was asked, and do none of it."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any

from ckpttool.core.limits import ARGUMENTS, KEY_VALUES


class Global(type):
    """A global is a name in a pickle, such as `torch.float16`. It is a class because NEWOBJ accepts nothing else."""

    module: str
    name: str

    def __call__(cls, *args: Any) -> Any:
        made = Inert.__new__(cls, *args)  # type: ignore[arg-type]
        made.called = True
        return made

    def __setattr__(cls, name: str, value: Any) -> None:
        raise TypeError("a pickle tried to change a class")

    def __repr__(cls) -> str:
        return f"{cls.module}.{cls.name}"


class Inert:
    """This stands for an object of a pickled class, or for a pickled call's result. It can be written back unchanged.

    Compared by identity, as it may be a dict key before its state is set.
    """

    __slots__ = ("args", "called", "entries", "items", "kwargs", "state")

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    called: bool
    """Made by calling the name (REDUCE), not by its `__new__` (NEWOBJ)."""
    state: Any
    items: list[Any]
    entries: list[tuple[Any, Any]]

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Inert:
        ARGUMENTS.check(len(args) + len(kwargs), "a pickle")
        self = object.__new__(cls)
        self.args, self.kwargs, self.called, self.state, self.items, self.entries = args, kwargs, False, None, [], []
        return self

    @property
    def origin(self) -> Global:
        return type(self)  # type: ignore[return-value]

    @property
    def fields(self) -> dict[str, Any]:
        """Returns the object's attributes, whether its class keeps them in a dict or in slots."""
        parts = self.state if isinstance(self.state, tuple) else (self.state,)
        return {name: value for part in parts if isinstance(part, dict) for name, value in part.items()}

    def with_fields(self, **changes: Any) -> Inert:
        """Returns a copy with some attributes changed."""
        copy = Inert.__new__(type(self), *self.args, **self.kwargs)
        copy.called, copy.items, copy.entries = self.called, self.items, self.entries
        copy.state = {**self.fields, **changes}
        return copy

    def __setstate__(self, state: Any) -> None:
        self.state = state
        if type(self) is _DEVICE_MESH and type(state) is dict:
            for ranks in map(state.get, _MESH_RANKS):
                if type(ranks) is LargeTuple:
                    ranks.is_opaque = ranks.is_integers

    def __call__(self, *args: Any) -> Any:
        return CALL(self, *args)

    def extend(self, items: Iterable[Any]) -> None:
        self.items.extend(items)

    def append(self, item: Any) -> None:
        self.items.append(item)

    add = append

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        return f"{self.origin!r}{self.args!r}" + ("" if self.state is None else f" with {self.state!r}")


@cache
def named(module: str, name: str) -> Global:
    """Returns the one stand-in for a name. Calling it describes a call: `named("torch", "Size")((2, 3))`."""
    return Global("Inert", (Inert,), {"module": module, "name": name, "__slots__": ()})


CALL = Global("Inert", (Inert,), {"module": "operator", "name": "call", "__slots__": ()})
"""Records a call of another record, such as a bound method, which is its first argument. No pickle can name it."""

COUNTER = named("collections", "Counter")
_DEVICE_MESH = named("torch.distributed.device_mesh", "DeviceMesh")
_MESH_RANKS = ("_flatten_rank_map", "_flatten_mesh_list")


def instance(module: str, name: str, state: Any = None) -> Inert:
    """Describes an ordinary object, whose state is usually the dict of its attributes."""
    made = Inert.__new__(named(module, name))  # type: ignore[arg-type]
    made.state = state
    return made


class Size(tuple[int, ...]):
    """This tuple stands for a `torch.Size`, and is written back under that name."""

    __slots__ = ()


class LargeTuple(tuple[Any, ...]):
    """This tuple is too large or too deep to hash freely. In all else it is a tuple."""

    depth: int
    """How many of these lie one inside the other, this one included."""
    reach: int
    """How many values a hash visits, at most."""
    is_opaque = False
    """Walks take it for one value. Every DTensor of a file refers to its mesh, which lists all ranks of the job."""

    @cached_property
    def is_integers(self) -> bool:
        return set(map(type, self)) == {int}

    @cached_property
    def _hash(self) -> int:
        return tuple.__hash__(self)

    def __hash__(self) -> int:
        KEY_VALUES.check(self.reach, "a pickle")
        return self._hash

    def __repr__(self) -> str:
        return f"({len(self)} integers, hash {self._hash:x})" if self.is_opaque else tuple.__repr__(self)

    def __setstate__(self, state: Any) -> None:
        raise TypeError("a pickle tried to change a tuple")
