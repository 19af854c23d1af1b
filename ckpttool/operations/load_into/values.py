"""Turns what was unpickled inertly into the objects that a job expects.

An object is made if its class is in `MAKERS`, or if the job's own state holds one of that class. Nothing is imported.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import cached_property
from typing import Any

import torch

from ckpttool.containers.pickle.inert import Global, Inert, Size
from ckpttool.containers.pickle.read import Builder
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.errors import UnsupportedError, unless_malformed
from ckpttool.engine.collective.windows import Target, fill_alone
from ckpttool.engine.gather import Gatherer
from ckpttool.operations.load_into.makers import MAKERS, MENTIONS, Parts, Unmade
from ckpttool.operations.load_into.own_classes import blank, is_only_data, names_in, set_attributes

_RENAMED = {r"^__builtin__\.": "builtins.", r"^numpy\._core\.": "numpy.core.", r"^pathlib\._local\.": "pathlib."}
"""Between protocols and releases."""


class Values:
    def __init__(self, of_job: Iterable[Any], gatherer: Gatherer) -> None:
        """Tensors are read through `gatherer`, so that its guard judges them too."""
        self._of_job, self._gatherer = of_job, gatherer
        self._objects: dict[Inert, Any] = {}

    def alive(self, key: str, value: Any) -> Any:
        try:
            with unless_malformed(f"{key} has a value that cannot be rebuilt"):
                return self._alive(value)
        except Unmade as error:
            name, why = error.args
            raise UnsupportedError(
                f"{key} holds a pickled {name}, {why}, and no code of a checkpoint is run; "
                "take that key out of the state dict"
            ) from None

    @cached_property
    def _own_names(self) -> Mapping[str, Any]:
        return names_in(self._of_job)

    def _alive(self, value: Any) -> Any:
        if isinstance(value, Array):
            tensor = torch.empty(value.shape, dtype=getattr(torch, value.dtype.name), device="cpu")
            if value.size:
                fill_alone(Target(value, value.box, tensor), self._gatherer)
            return tensor
        if isinstance(value, Inert):
            if value not in self._objects:
                self._objects[value] = self._made(value)
            return self._objects[value]
        if isinstance(value, Global | Builder):
            return MENTIONS[name] if (name := _name(value)) in MENTIONS else self._own(name)
        if isinstance(value, Size):
            return torch.Size(value)
        if isinstance(value, Mapping):
            kind = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
            return kind((self._alive(key), self._alive(inner)) for key, inner in value.items())
        plain = next((kind for kind in (list, tuple, set, frozenset) if isinstance(value, kind)), None)
        return plain(map(self._alive, value)) if plain else value

    def _own(self, name: str) -> Any:
        if name not in self._own_names:
            raise Unmade(name, "of which the job's state has none")
        return self._own_names[name]

    def _made(self, saved: Inert) -> Any:
        if (name := _name(saved.origin)) in MAKERS:
            return MAKERS[name](Parts(*self._alive((saved.args, saved.state, saved.items, saved.entries))))
        if isinstance(kind := self._own(name), type) and issubclass(kind, Enum):
            return kind(*self._alive(saved.args[:1]))
        is_plain = isinstance(kind, type) and is_only_data(kind) and not (saved.called or saved.kwargs)
        if not is_plain or (made := blank(kind, self._alive(saved.args))) is None:
            raise Unmade(name, "which only its own code can restore")
        self._objects[saved] = made  # an attribute may lead back to it
        state, items, entries = self._alive((saved.state, saved.items, saved.entries))
        set_attributes(made, state)
        if items:
            list.extend(made, items)
        if entries:
            dict.update(made, entries)
        return made


def _name(value: Global | Builder) -> str:
    name = repr(value) if isinstance(value, Global) else ".".join(value.name)
    for old, new in _RENAMED.items():
        name = re.sub(old, new, name)
    return name
