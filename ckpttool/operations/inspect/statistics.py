"""Computes statistics and fingerprints in fixed row-major blocks, so no topology or worker count changes them."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import xxhash

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.views import narrow
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.grouping import firsts
from ckpttool.core.tensors import Role, Tensor, tensor_key
from ckpttool.engine.batches import Batch
from ckpttool.engine.gather import Gatherer
from ckpttool.engine.kernels import Sums
from ckpttool.engine.workers import Workers

FINGERPRINT_VERSION = 1
_BLOCK = 1 << 20  # bytes; part of the fingerprint's definition


@dataclass(frozen=True)
class Statistics:
    """A complex tensor's are those of its magnitudes. An empty tensor has no minimum or maximum."""

    norm: float
    min: float | None
    max: float | None
    zero_share: float


@dataclass(frozen=True)
class Fingerprint:
    version: int
    whole: str
    roles: Mapping[str, str]


def real_rows(tensor: Tensor, rows: int | None = None) -> Array:
    """Returns a tensor's array without the vocabulary's padding, where that is known."""
    rows = tensor.true_rows if rows is None else rows
    return tensor.array if rows is None or rows > tensor.shape[0] else narrow(tensor.array, 0, 0, rows)


def measure(
    for_statistics: Iterable[Tensor], for_digests: Iterable[Tensor], gatherer: Gatherer, workers: Workers
) -> tuple[dict[str, Statistics], dict[str, str]]:
    summed, hashed = ({tensor.key: tensor for tensor in group} for group in (for_statistics, for_digests))
    tensors = summed | hashed
    owners = firsts({key: (tensor.array, tensor.true_rows) for key, tensor in tensors.items()})  # of tied weights
    arrays = {key: real_rows(tensors[key]) for key in owners.values()}
    sums: dict[str, dict[int, Sums]] = {owners[key]: {} for key in summed}
    blocks: dict[str, dict[int, bytes]] = {owners[key]: {} for key in hashed}

    def read(key: str, array: Array, start: int, count: int, batch: Batch) -> None:
        with batch.memory(array.dtype, count) as values:
            gatherer.fill_range(array, start, values)
            if key in blocks:
                blocks[key][start] = xxhash.xxh3_128_digest(values.view(np.uint8).data)
            if key in sums:
                batch.sums(values, partial(sums[key].__setitem__, start))
        workers.progress.advance(count * array.dtype.itemsize)

    workers.progress.begin("read", sum(array.nbytes for array in arrays.values()))
    jobs = (
        (count * array.dtype.itemsize, partial(read, key, array, start, count))
        for key, array in arrays.items()
        for start in range(0, array.size, _BLOCK // array.dtype.itemsize)
        for count in [min(_BLOCK // array.dtype.itemsize, array.size - start)]
    )
    workers.run(gatherer.batched(jobs))
    statistics = {key: _statistics(list(own.values()), arrays[key].size) for key, own in sums.items()}
    digests = {key: _tensor_digest(arrays[key], own) for key, own in blocks.items()}
    return {key: statistics[owners[key]] for key in summed}, {key: digests[owners[key]] for key in hashed}


def _statistics(sums: Sequence[Sums], size: int) -> Statistics:
    if not sums:
        return Statistics(0.0, None, None, 0.0)
    squares, lows, highs, zeros = zip(*sums, strict=True)
    return Statistics(
        math.sqrt(sum(sorted(squares))), float(np.min(lows)), float(np.max(highs)), int(sum(zeros)) / size
    )


def _tensor_digest(array: Array, blocks: Mapping[int, bytes]) -> str:
    return _digest([array.dtype.name, array.shape, [blocks[start].hex() for start in sorted(blocks)]])


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, separators=(",", ":")).encode())


def fingerprint_of(checkpoint: Checkpoint, digests: Mapping[str, str]) -> Fingerprint:
    by_role: dict[str, list[tuple[str, str]]] = {}
    for key, tensor in checkpoint.tensors.items():
        # Whether a float32 run stores its weights again as masters depends on the layout alone.
        if tensor.role != Role.MASTER or digests[key] != digests.get(tensor_key(Role.MODEL, tensor.name)):
            by_role.setdefault(tensor.role, []).append((tensor.name, digests[key]))
    roles = {role: _digest(sorted(named)) for role, named in by_role.items()}
    return Fingerprint(FINGERPRINT_VERSION, _digest(sorted(roles.items())), roles)
