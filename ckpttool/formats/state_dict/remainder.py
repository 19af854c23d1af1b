"""Sorts the leaves of a state dict that are neither weights nor optimizer state, by their usual names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.state import Part, TrainingState
from ckpttool.engine.fetch import number
from ckpttool.formats.state_dict.flatten import KeyPath, joined
from ckpttool.training.revision import SAMPLE_NAMES, STEP_NAMES

_RNG = re.compile(r"(^|_)(rng|random_states?)(_|$)")
_SCHEDULER = re.compile(r"(^|_)sched(ulers?)?(_|$)")
_DATALOADER = re.compile(r"(^|_)(data_?loaders?|sampler|combined_loader|dl_state_dict)(_|$)")
_OF_ONE_RANK = re.compile(r"(?:^|_)rank_?(\d+)$")


def _under(pattern: re.Pattern[str], path: KeyPath) -> bool:
    """A part with dots in it is a parameter's name, which may hold any word."""
    return any(isinstance(part, str) and "." not in part and pattern.search(part) for part in path)


def is_rng(path: KeyPath) -> bool:
    return _under(_RNG, path)


def is_dataloader(path: KeyPath) -> bool:
    return _under(_DATALOADER, path)


def part_of(path: KeyPath) -> Part | None:
    return Part.DATA if is_dataloader(path) else Part.RNG if is_rng(path) else None


def is_scheduler(path: KeyPath) -> bool:
    """Says whether a leaf lies inside a scheduler's state."""
    return _under(_SCHEDULER, path[:-1])


def scheduler_depth(path: KeyPath) -> int:
    """Counts the parts of a leaf's path that name its scheduler."""
    return next(i + 1 for i in range(len(path)) if _under(_SCHEDULER, path[i : i + 1]))


def owning_rank(path: KeyPath) -> int | None:
    return next((int(match[1]) for part in path if (match := _OF_ONE_RANK.search(str(part)))), None)


def is_training_state(path: KeyPath, array: Array) -> bool:
    """Says whether a tensor is a counter, or part of the RNG's, the scheduler's or a dataloader's state."""
    is_counter = array.size == 1 and path[-1] in (*STEP_NAMES, *SAMPLE_NAMES)
    is_generator = is_rng(path) and not array.dtype.is_float
    return is_counter or is_generator or is_dataloader(path[:-1]) or is_scheduler(path)


def training_state(leaves: Mapping[KeyPath, Any]) -> TrainingState:
    rng, scheduler, per_rank, other = {}, {}, {}, {}
    for path, value in leaves.items():
        if is_rng(path) and not is_dataloader(path):
            rng[joined(path)] = value
        elif owning_rank(path) is not None or (is_dataloader(path) and path[-1] == "world_size"):
            per_rank[joined(path)] = value
        elif is_scheduler(path):
            scheduler[joined(path[scheduler_depth(path) :])] = value
        else:
            other[path] = value
    step, samples = _take_counter(other, STEP_NAMES), _take_counter(other, SAMPLE_NAMES)
    return TrainingState(
        step,
        scheduler=scheduler or None,
        consumed_samples=samples,
        rng=rng or None,
        per_rank=per_rank,
        has_dataloader=any(map(is_dataloader, leaves)),
        other={joined(path): value for path, value in other.items()},
    )


def _take_counter(leaves: dict[KeyPath, Any], names: tuple[str, ...]) -> int | None:
    """Removes and returns the counter nearest the top."""
    found = [path for path in leaves if path and path[-1] in names and not is_dataloader(path)]
    for path in sorted(found, key=lambda path: (len(path), names.index(path[-1]))):
        value = number(leaves[path])
        if type(value) is int or (isinstance(value, float) and value.is_integer()):
            del leaves[path]
            return int(value)
    return None
