"""Turns what a reader does not understand into tensors under `extra/`, which `Checkpoint.opaque` declares."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from ckpttool.containers.pickle.numpy_numbers import unboxed
from ckpttool.containers.pickle.plain import plain
from ckpttool.containers.pickle.walk import Steps, holds_tensors, tensors_in
from ckpttool.containers.torch.quantised import is_quantised
from ckpttool.core.arrays.lazy import Array, constant
from ckpttool.core.arrays.records import Record
from ckpttool.core.checkpoint import Opaque
from ckpttool.core.errors import DamagedError
from ckpttool.core.grouping import grouped
from ckpttool.core.limits import NAME_LENGTH
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role, Tensor
from ckpttool.engine.fetch import fetch
from ckpttool.training.optimizers.builtin import ADAM, BITSANDBYTES_ADAM

NOT_BY_ELEMENT = "the optimizer is not known, and its state is not one value for each element, as under Shampoo"
OWN_SCALARS = "the optimizer keeps scalars whose meaning is not known"
UNREAD_ENTRIES = "the optimizer's file has entries that are not known"


@dataclass(frozen=True)
class Unknown:
    """This is a stored value that has no role. The last three fields are those of `Opaque`."""

    name: str
    """It must tell the rank, if the value belongs to one."""
    value: Any
    reason: str
    part: Part | None = None
    portable: bool = False


def as_extras(unknown: Iterable[Unknown], taken: Collection[str] = ()) -> tuple[list[Tensor], tuple[Opaque, ...]]:
    """Returns every tensor in these values as an extra, and their declaration. A `taken` name gets a suffix."""
    tensors, uses = [], Counter(taken)
    keys: dict[tuple[str, Part | None, bool], list[str]] = {}
    for state in unknown:
        for steps, array in _arrays(state.value):
            name = ".".join(filter(None, (state.name, *steps))) or "tensor"
            NAME_LENGTH.check(len(name), "a state dict")
            uses[name] += 1
            tensors.append(Tensor(Role.EXTRA, name if uses[name] == 1 else f"{name}#{uses[name]}", array))
            keys.setdefault((state.reason, state.part, state.portable), []).append(tensors[-1].key)
    return tensors, tuple(Opaque(tuple(own), *why) for why, own in keys.items())


def held_by_ranks(name: str, by_rank: Mapping[str, Any], reason: str, part: Part | None = None) -> list[Unknown]:
    """Declares an entry that each rank saves. If all agree it belongs to none of them; otherwise each has its own."""
    if not any(map(holds_tensors, by_rank.values())):
        return []
    if len(set(map(fingerprint, by_rank.values()))) == 1:
        value = next(iter(by_rank.values()))
        return [Unknown(name, value, reason, part, not any(is_quantised(array) for _, array in tensors_in(value)))]
    reason += ", and differs between ranks"
    return [Unknown(f"{rank}.{name}", value, reason, part) for rank, value in by_rank.items()]


def entries_of_ranks(
    prefix: str, ranks: Sequence[Mapping[Any, Any]], reason: str, part: Part | None = None
) -> Iterator[Unknown]:
    """Applies `held_by_ranks` for each entry of a dict that every rank saves."""
    for key in dict.fromkeys(key for own in ranks for key in own):
        by_rank = {f"rank_{rank}": own.get(key) for rank, own in enumerate(ranks)}
        yield from held_by_ranks(f"{prefix}{key}", by_rank, reason, part)


def quantised_moments(tensors: Iterable[Tensor]) -> tuple[Opaque, ...]:
    """Declares the moments that are stored as codes. A write must keep those, or have consent to dequantise them.

    An optimizer goes by a tensor's size, so one of each shape is opened.
    """
    roles = (*ADAM.roles, *BITSANDBYTES_ADAM.roles)
    alike = grouped((tensor for tensor in tensors if tensor.role in roles), lambda tensor: tensor.shape)
    keys: list[str] = []
    for same in alike.values():
        with suppress(DamagedError, StopIteration):  # a broken or absent chunk is for the checks to report
            keys += [tensor.key for tensor in same] if is_quantised(same[0].array) else []
    reason = "torchao or bitsandbytes keeps these moments quantised; they are read as the values that they stand for"
    return (Opaque(tuple(keys), reason, Part.OPTIMIZER, is_decoded=True),) if keys else ()


def fingerprint(value: Any) -> str:
    """Returns a text that is equal for equal state. A tensor that has checksums is not read."""

    def checksums(array: Array) -> Any:
        pieces = list(array.pieces(array.box)) if array.size else []
        sums = [piece.origin.crc if isinstance(piece.origin, Record) else None for piece in pieces]
        if None in sums:
            return [repr(array), xxhash.xxh3_64_hexdigest(fetch(array).tobytes())]
        # `torch.save` stores all that lies under a view, so each rank's slice of one tensor has the same CRC.
        return [repr(array), sums, [(piece.offset, piece.strides) for piece in pieces]]

    return repr(plain(value, checksums))


def other_entries(saved: Any, known: Collection[Any]) -> dict[Any, Any]:
    """Returns what a dict holds besides the entries that its reader takes."""
    return {key: value for key, value in saved.items() if key not in known} if isinstance(saved, Mapping) else {}


def _arrays(value: Any) -> Iterator[tuple[Steps, Array]]:
    """A bare number counts as a tensor, so that it is checked and compared as one."""
    value = unboxed(value)
    if isinstance(value, float | np.ndarray) or (isinstance(value, int) and value.bit_length() < 64):
        return iter([((), constant(np.asarray(value)))])
    return tensors_in(value)
