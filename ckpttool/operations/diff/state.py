"""Compares the training state that is not in tensors."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import xxhash

from ckpttool.containers.pickle.plain import plain
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError
from ckpttool.engine.fetch import fetch
from ckpttool.formats.common.json_state import from_json, to_json
from ckpttool.formats.registry import variant_of

_NEUTRAL = ("step", "parameters", "loss_scale", "consumed_samples")
_IN_OWN_WORDS = ("scheduler", "model_config", "other")
_OF_RANKS = ("rng", "per_rank")
_EXPORTED = ("scheduler", "rng")
"""What an export keeps of a Trainer's state, beside the neutral parts."""
_ABSENT = "(absent)"
NOT_COMPARED = "not compared: "
"""Starts the assumption by which a side tells of tensors that it has left out of the comparison."""


@dataclass(frozen=True)
class StateChange:
    path: str
    a: Any
    b: Any


def compare_state(first: Checkpoint, second: Checkpoint) -> tuple[tuple[StateChange, ...], tuple[str, ...]]:
    """Returns the changes, and the parts that cannot be compared.

    Two formats share only the neutral parts that both have. Two topologies share nothing that belongs to a rank.
    """
    # One of our exports keeps only the neutral parts, also where its source was a file of the same format.
    same_format = len({(variant_of(c), c.names_from is None) for c in (first, second)}) == 1
    same_origin = len({c.names_from or c.format for c in (first, second)}) == 1
    changes: list[StateChange] = []
    notes = (note for side in (first, second) for note in side.assumptions)
    skipped = [note.removeprefix(NOT_COMPARED) for note in notes if note.startswith(NOT_COMPARED)]
    for name in (*_NEUTRAL, *_IN_OWN_WORDS, *_OF_RANKS):
        a, b = getattr(first.state, name), getattr(second.state, name)
        present = [value not in (None, {}) for value in (a, b)]
        if name in _EXPORTED and (first.names_from or second.names_from):
            comparable = same_origin and all(present) and (name == "scheduler" or set(a) == set(b))
            with suppress(UnsupportedError):
                a, b = (from_json(to_json(value)) for value in (a, b))
        elif name in _OF_RANKS:
            comparable = same_format and first.topology == second.topology and all(present)
        else:
            comparable = same_format or (name in _NEUTRAL and all(present))
        if not comparable:
            skipped += [name] * any(present)
        elif name == "parameters":
            changes += _parameter_changes(a, b, same_format)
        else:
            changes += _changes(name, a, b)
    return tuple(changes), tuple(skipped)


def _parameter_changes(first: Any, second: Any, same_format: bool) -> list[StateChange]:
    """Returns one line for each change, however many parameters share it."""
    names: dict[tuple[str, str, str], tuple[list[str], Any, Any]] = {}
    for name in (name for name in first if name in second):
        a, b = ({"step": side[name].step, **side[name].scalars, **side[name].settings} for side in (first, second))
        for key in a | b:
            old, new = a.get(key), b.get(key)
            if repr(old) != repr(new) and old != new and (same_format or None not in (old, new)):
                names.setdefault((key, repr(old), repr(new)), ([], old, new))[0].append(name)
    return [
        StateChange(f"optimizer.{key} of {found[0]}" + (f" and {len(found) - 1} more" if found[1:] else ""), old, new)
        for (key, _, _), (found, old, new) in names.items()
    ]


def _tensor(array: Array) -> Any:
    values = fetch(array)
    if array.size == 1:
        return values.item()
    return f"{array.dtype} {list(array.shape)} {xxhash.xxh3_64_hexdigest(values.tobytes())}"


def _changes(name: str, first: Any, second: Any) -> list[StateChange]:
    a, b = plain(first, _tensor), plain(second, _tensor)
    if a == b:
        return []
    from deepdiff import DeepDiff
    from deepdiff.helper import notpresent

    tree = DeepDiff(
        a, b, view="tree", ignore_nan_inequality=True, threshold_to_diff_deeper=0, zip_ordered_iterables=True
    )
    levels = [level for kind in tree.values() for level in kind]
    changes = [
        StateChange(
            ".".join(map(str, [name, *level.path(output_format="list")])),
            *(_ABSENT if value is notpresent else value for value in (level.t1, level.t2)),
        )
        for level in levels
    ]
    return sorted(changes, key=lambda change: change.path)
