"""Compares a model with the save before, to find files that were left from that save, and a save that repeats it.

Much repeats rightly: frozen weights, buffers, moments that are zero, experts and embedding rows that got no tokens, and
any weight at a learning rate of zero. So a file is called stale only if all of it repeats, and it holds something that
the other files show must have moved.

A healthy save costs three small reads of each file. Tensors are compared by their CRCs, or by samples without them.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import numpy as np

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.records import Record, Source, read_bytes
from ckpttool.core.arrays.views import crop
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import CkpttoolError
from ckpttool.core.findings import Code, Finding
from ckpttool.core.tensors import Kind, Role, Tensor
from ckpttool.engine.fetch import same_bits, sample
from ckpttool.engine.placements import Placement, place
from ckpttool.engine.workers import Workers
from ckpttool.training.optimizers.registry import moment_of

_HOLDS_NO_WEIGHTS = re.compile(r"\.(json|jinja|txt|md|ya?ml|py|model|metadata)$|training_args|rng_state|random_states")
_STEP_FOLDER = re.compile(r"(step|iter)_?\d+/")
SPARSELY_USED = re.compile(r"expert|emb|\bw[tp]e\b")
"""Such a parameter, or some of its rows, may get no gradient for any length of time."""
_GLIMPSE = 4096
_COMPARED_WHOLE = 256 << 20
_DECAYED = 1e-30
"""A moment without gradients shrinks until rounding holds it, among the subnormal numbers."""
_SURE_TO_MOVE = 0.01
"""Elements times learning rate. Above this, some weight is near enough to zero for a step to show in bfloat16."""
_TOO_MANY_FOR_CHANCE = 4


def against_previous(checkpoint: Checkpoint, previous: Checkpoint, workers: Workers) -> list[Finding]:
    """Compares one component of a save with the same component at an earlier step. Both need only their index.

    A frozen component, such as a pipeline's VAE, repeats rightly. So `SAVE_REPEATED` holds for a save of several
    components only if each has it. What cannot be read gives no finding here, since it is its own save's fault.
    """
    try:
        if _repeats_whole(checkpoint, previous):
            message = "holds the same weights and optimizer state as the save before, so nothing was learned in between"
            return [Finding(Code.SAVE_REPEATED, message)]
        twins = _twin_files(checkpoint.files, previous.files, workers)
        return list(_Comparison(checkpoint, previous).stale(twins)) if twins else []
    except CkpttoolError:
        return []


@dataclass(frozen=True)
class _Pair:
    """A pair is one stored piece of a tensor, as both saves have it."""

    tensor: Tensor
    file: str
    now: Array
    before: Array
    same_crc: bool | None

    @property
    def looks_same(self) -> bool:
        """Compares the CRCs, or else samples. Only the answer "no" is certain."""
        return sample(self.now).tobytes() == sample(self.before).tobytes() if self.same_crc is None else self.same_crc

    @property
    def has_moved(self) -> bool:
        """Tells whether training has changed it. A single changed element is damage, perhaps to the earlier save."""
        return not self.looks_same and int(np.count_nonzero(sample(self.now) != sample(self.before))) > 1

    @property
    def is_same(self) -> bool:
        return same_bits(self.now, self.before) if self.same_crc is None else self.same_crc


def _learned(checkpoint: Checkpoint) -> list[Tensor]:
    """Returns the tensors that training may change; optimizer state first, as it is the surest to."""
    opaque = {key for state in checkpoint.opaque for key in state.keys}
    tensors = [
        tensor
        for tensor in checkpoint.tensors.values()
        if tensor.is_stored and tensor.kind is not Kind.BUFFER and (tensor.role != Role.EXTRA or tensor.key in opaque)
    ]
    return sorted(tensors, key=lambda tensor: not tensor.is_optimizer_state)


def _pairs(tensor: Tensor, previous: Checkpoint) -> Iterator[_Pair]:
    earlier = previous.tensors.get(tensor.key)
    if earlier is None or (earlier.dtype, earlier.shape) != (tensor.dtype, tensor.shape):
        return
    before = {placement.piece.box: placement.piece.origin for placement in _own_pieces(earlier)}
    for _, _, piece, _ in _own_pieces(tensor):
        if isinstance(record := piece.origin, Record):
            old = before.get(piece.box)
            alike = isinstance(old, Record) and old.length == record.length and None not in (old.crc, record.crc)
            same_crc = old.crc == record.crc if alike and isinstance(old, Record) else None
            arrays = crop(tensor.array, piece.box), crop(earlier.array, piece.box)
            yield _Pair(tensor, record.source.path, *arrays, same_crc)


def _own_pieces(tensor: Tensor) -> Iterable[Placement]:
    return (placement for placement in place([tensor])[0] if not placement.is_replica)


def _repeats_whole(checkpoint: Checkpoint, previous: Checkpoint) -> bool:
    """Tells whether nothing was learned. Samples can miss a sparse update, so a small save is also compared whole."""
    tensors, pairs = _learned(checkpoint), []
    if {tensor.key for tensor in tensors} != {tensor.key for tensor in _learned(previous)}:
        return False
    for tensor in tensors:
        for pair in _pairs(tensor, previous):
            if not pair.looks_same:
                return False
            pairs.append(pair)
    is_large = sum(pair.now.nbytes for pair in pairs) > _COMPARED_WHOLE
    return bool(pairs) and (is_large or all(pair.is_same for pair in pairs))


def _twin_files(files: Sequence[Source], earlier: Sequence[Source], workers: Workers) -> set[str]:
    """Returns the paths of the files that have the size, the start, the middle and the end of their namesakes."""
    before, twins = _by_relative_path(earlier), set()

    def compare(file: Source, namesake: Source) -> None:
        length = min(_GLIMPSE, file.size)
        starts = ((file.size - length) * half // 2 for half in (2, 1, 0))
        if all(read_bytes(file, start, length) == read_bytes(namesake, start, length) for start in starts):
            twins.add(file.path)

    workers.run(
        partial(compare, file, before[name])
        for name, file in _by_relative_path(files).items()
        if name in before and 0 < file.size == before[name].size and not _HOLDS_NO_WEIGHTS.search(name)
    )
    return twins


def _by_relative_path(files: Sequence[Source]) -> dict[str, Source]:
    """Returns the files by their paths in the save, without folders that are named after the step."""
    folders = [file.path.split("/")[:-1] for file in files]
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))))
    return {_STEP_FOLDER.sub("/", file.path.split("/", shared)[-1]): file for file in files}


class _Comparison:
    def __init__(self, checkpoint: Checkpoint, previous: Checkpoint) -> None:
        self._now, self._before = checkpoint.state.parameters, previous.state.parameters
        self._is_scheduled = checkpoint.state.scheduler is not None
        self._by_file: dict[str, list[_Pair]] = {}
        self._changed_files: set[str] = set()
        self._changed_roles: dict[str, set[str]] = {}
        for pair in (pair for tensor in _learned(checkpoint) for pair in _pairs(tensor, previous)):
            self._by_file.setdefault(pair.file, []).append(pair)
            if not pair.looks_same:
                self._changed_files.add(pair.file)
                self._changed_roles.setdefault(pair.tensor.name, set()).add(pair.tensor.role)

    def stale(self, twins: set[str]) -> Iterator[Finding]:
        if not any(pair.has_moved for file in self._changed_files for pair in self._by_file[file]):
            return
        for file in sorted(twins & self._by_file.keys() - self._changed_files):
            pairs = self._by_file[file]
            proof = self._moments_that_must_decay(pairs) or self._weights_that_must_move(pairs)
            if proof and all(pair.is_same for pair in pairs):
                message = "is left from the save before: its tensors are that save's, while the other files' moved on"
                yield Finding(Code.FILE_STALE, message, file, tuple(dict.fromkeys(pair.tensor.key for pair in proof)))

    def _moments_that_must_decay(self, pairs: Sequence[_Pair]) -> list[_Pair]:
        """Returns first moments that an update has shrunk, as it does whatever the gradient and the learning rate."""
        return [
            p for p in pairs if moment_of(p.tensor.role) == 1 and self._was_updated(p.tensor.name) and _is_alive(p.now)
        ]

    def _was_updated(self, name: str) -> bool:
        now, before = self._now.get(name), self._before.get(name)
        if SPARSELY_USED.search(name):
            # A step may be that of the whole group. SparseAdam, which has no weight decay, passes over unused rows.
            return name in self._changed_roles and now is not None and "weight_decay" in now.settings
        return name in self._changed_roles or bool(now and before and (now.step or 0) > (before.step or 0) > 0)

    def _weights_that_must_move(self, pairs: Sequence[_Pair]) -> list[_Pair]:
        """Returns matrices whose optimizer state moved at a telling rate, or several whose other shards moved."""
        matrices = [
            pair
            for pair in pairs
            if pair.tensor.role in (Role.MODEL, Role.MASTER)
            and len(pair.tensor.shape) > 1
            and pair.tensor.name in self._changed_roles
            and not SPARSELY_USED.search(pair.tensor.name)
        ]
        driven = [pair for pair in matrices if pair.now.size * self._rate(pair.tensor.name) >= _SURE_TO_MOVE]
        sharded = [pair for pair in matrices if pair.tensor.role in self._changed_roles[pair.tensor.name]]
        if len(driven) >= min(_TOO_MANY_FOR_CHANCE, len(pairs)):
            return driven
        return sharded if len({pair.tensor.name for pair in sharded}) >= _TOO_MANY_FOR_CHANCE else []

    def _rate(self, name: str) -> float:
        """Returns the lower of the two saves' learning rates, or the earlier one's if a schedule has since run out."""
        rates = [states[name].settings.get("lr") if name in states else 0 for states in (self._now, self._before)]
        now, before = (rate if isinstance(rate, int | float) else 0.0 for rate in rates)
        return before if self._is_scheduled and not now else min(now, before)


def _is_alive(moment: Array) -> bool:
    """Tells whether a moment is far enough from zero to shrink. A quantised one may keep its codes as it shrinks."""
    if not moment.dtype.is_float or moment.dtype.itemsize == 1:
        return False
    least = 1e-6 if moment.dtype.name == "float16" else _DECAYED
    with np.errstate(invalid="ignore"):
        return bool((np.abs(sample(moment).astype(np.float64)) > least).any())
