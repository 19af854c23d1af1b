"""The entries that the user's own code adds to a model file. They are carried without being understood."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from ckpttool.containers.pickle.walk import holds_tensors, subclass_name
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.state import Part
from ckpttool.formats.common.opaque import Unknown, held_by_ranks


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


def client_state(clients: Sequence[Sequence[Mapping[str, Any]]]) -> Iterator[Unknown]:
    """The entries that hold tensors. `clients` go by model-parallel rank, then by data-parallel rank."""
    ranks = {f"mp{mp}.dp{dp}": client for mp, by_dp in enumerate(clients) for dp, client in enumerate(by_dp)}
    distinct = {id(client): client for client in ranks.values()}
    for key in dict.fromkeys(key for client in distinct.values() for key in client if not is_rng(key)):
        if any(holds_tensors(client.get(key)) for client in distinct.values()):
            by_rank = {rank: client.get(key) for rank, client in ranks.items()}
            found = held_by_ranks(str(key), by_rank, "the job saved client state of its own")
            # A place in the data that differs between ranks is the writer's to report as lost.
            yield from (replace(state, portable=True) for state in found) if is_data_position(key) else found


def module_state(modules: Sequence[Mapping[str, Any]]) -> Iterator[Unknown]:
    """Entries of each model-parallel rank's state dict that hold tensors, and are none."""
    for name in dict.fromkeys(n for module in modules for n, value in module.items() if not isinstance(value, Array)):
        by_rank = {f"mp{mp}": module.get(name) for mp, module in enumerate(modules)}
        if kind := subclass_name(by_rank["mp0"]):
            yield from held_by_ranks(f"module.{name}", by_rank, f"a weight is stored as a {kind}", Part.WEIGHTS)
        else:
            yield from held_by_ranks(f"module.{name}", by_rank, "a module saved extra state")
