"""The entries that the user's own code adds to a model file. They are carried without being understood."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

from ckpttool.shards.arrays import Array
from ckpttool.shards.tensors import Role, Tensor


def is_rng(key: object) -> bool:
    return "rng" in str(key).lower().split("_")


def is_data_position(key: object) -> bool:
    return any(word in str(key).lower() for word in ("data", "sampler", "loader"))


def map_arrays(value: Any, path: str, change: Callable[[str, Array], Array]) -> Any:
    """A copy of nested dicts and lists, with `change` applied to each tensor and its dotted path."""
    if isinstance(value, Array):
        return change(path, value)
    if isinstance(value, dict):
        changed = copy(value)
        changed.update({key: map_arrays(part, f"{path}.{key}", change) for key, part in value.items()})
        return changed
    if type(value) in (list, tuple):
        return type(value)(map_arrays(part, f"{path}.{index}", change) for index, part in enumerate(value))
    return value


def extra_tensors(client: Mapping[str, Any]) -> list[Tensor]:
    found: list[Tensor] = []

    def collect(path: str, array: Array) -> Array:
        found.append(Tensor(Role.EXTRA, path, array))
        return array

    for key, value in client.items():
        if not is_rng(key):
            map_arrays(value, str(key), collect)
    return found
