"""Compares two checkpoints tensor by tensor, whatever their topology or format."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Literal

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UsageError
from ckpttool.core.findings import Finding, some_of
from ckpttool.core.grouping import firsts
from ckpttool.core.tensors import Role, Tensor
from ckpttool.discovery.locate import Located, Parts, file_alone, locate
from ckpttool.discovery.saves.save import Save
from ckpttool.engine.batches import Batch
from ckpttool.engine.distributed.team import CURRENT
from ckpttool.engine.gather import BAND, Gatherer
from ckpttool.engine.kernels import Deviation, Tolerance
from ckpttool.engine.workers import Progress, Workers
from ckpttool.formats.plan import Request
from ckpttool.operations.diff.angles import angles_between
from ckpttool.operations.diff.names import likely_causes, under_shared_names
from ckpttool.operations.diff.saves import as_compared, open_pair
from ckpttool.operations.diff.state import StateChange, compare_state
from ckpttool.operations.given_files import family_files, read_config
from ckpttool.operations.inspect.statistics import real_rows
from ckpttool.operations.opening import closing_files, ensure_unchanged, settled_checksums
from ckpttool.operations.results import Identity, PathLike, Result, identity
from ckpttool.storage.files import File, entry_at, folder_of
from ckpttool.training.optimizers.registry import slot_roles

STATE = "state"
Change = Literal["missing", "added", "reshaped", "dtype", "values"]


@dataclass(frozen=True)
class TensorChange:
    key: str
    change: Change
    """`missing` is only in the first checkpoint, `added` only in the second."""
    shapes: tuple[Shape | None, Shape | None]
    dtypes: tuple[str | None, str | None]
    elements: int | None = None
    """How many differ by more than the tolerance."""
    max_abs: float | None = None
    max_rel: float | None = None
    relative_l2: float | None = None
    """The norm of the difference over that of the first. With `cosine`, it is None where a norm is 0 or not finite."""
    cosine: float | None = None


@dataclass(frozen=True)
class DiffReport(Result):
    a: Identity
    b: Identity
    compared: int
    max_abs: float
    """The largest difference in any compared tensor, within the tolerance or not."""
    tensors: tuple[TensorChange, ...]
    state: tuple[StateChange, ...]
    not_compared: tuple[str, ...]
    likely_causes: tuple[str, ...]
    """Wrong layouts after which differing tensors are equal."""
    findings: tuple[Finding, ...]
    """Damage that was met on the way."""

    _derived = ("equal",)

    @property
    def equal(self) -> bool:
        return not (self.tensors or self.state or self.findings)


@closing_files()
def diff(
    a: PathLike,
    b: PathLike,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    only: str | Iterable[str] = (),
    tensors: str | Iterable[str] = (),
    component: str | None = None,
    parts: Parts = (),
    parts_b: Parts = (),
    config: PathLike | None = None,
    family: PathLike | Iterable[PathLike] = (),
    device: str = "auto",
    workers: int | None = None,
    progress: Progress | None = None,
) -> DiffReport:
    """Compares bit for bit, or within `atol + rtol * |b|`. `only` names roles, or "state" for what is no tensor.

    `tensors` are globs of the keys or names to compare, and leave the state out.

    `parts` are other nodes' folders of `a`, and `parts_b` of `b`. `component` picks one of each side that has several.
    """
    if not all(bound is None or bound >= 0 for bound in (atol, rtol)):
        raise UsageError("--atol and --rtol must not be negative")
    tolerance = None if atol is None and rtol is None else (atol or 0.0, rtol or 0.0)
    with (team := CURRENT.get()).together():
        pool = Workers.within(None, workers, progress, device, team, [a, b])
        places = locate(a, parts, team), locate(b, parts_b, team)
        if places[0].path == places[1].path:  # a file stands for its save, but not against that very save
            places = _alone(a, places[0]), _alone(b, places[1])
        request = Request(config=read_config(config), families=family_files(family))
        globs = [tensors] if isinstance(tensors, str) else list(tensors)
        return _diff(open_pair(*places, component), request, tolerance, only, globs, pool)


def _alone(path: PathLike, located: Located) -> Located:
    file = entry_at(os.fspath(path))
    alone = file_alone(file, folder_of(file)) if isinstance(file, File) else None
    return replace(alone, team=located.team) if alone else located


def _diff(
    saves: tuple[Save, Save],
    request: Request,
    tolerance: Tolerance,
    only: str | Iterable[str],
    globs: list[str],
    pool: Workers,
) -> DiffReport:
    stored, left_out = as_compared(*saves)
    first, second = under_shared_names(*stored, request)
    roles = _roles(only, first, second)
    left, right = _matching(globs, _side(first, second, roles), _side(second, first, roles))

    pairs = {key: _comparable(left[key], right[key]) for key in left if key in right}
    pool.team.agree("the tensors to compare", list(pairs))
    gatherers = pool.gatherer(), pool.gatherer()
    alike = [key for key, (one, two) in pairs.items() if one.shape == two.shape]
    found = _deviations({key: (left[key], right[key]) for key in alike}, tolerance, gatherers, pool)
    changes = [_change(key, left.get(key), right.get(key), found.get(key), tolerance) for key in left | right]
    angles = angles_between({key: pairs[key] for key, own in found.items() if own.elements}, gatherers, pool)
    moved = (replace(c, relative_l2=a[0], cosine=a[1]) if (a := angles.get(c.key)) else c for c in changes if c)
    state, not_compared = compare_state(first, second) if not (roles or globs) or STATE in roles else ((), ())
    findings = [f for side, g in zip(stored, gatherers, strict=True) for f in settled_checksums(side, g, pool)]
    ensure_unchanged(first)
    ensure_unchanged(second)
    wants_causes = pool.team.leads and any(each.elements for each in found.values())
    return DiffReport(
        a=Identity(**identity(saves[0])),
        b=Identity(**identity(saves[1])),
        compared=len(found),
        max_abs=max((each.largest for each in found.values()), default=0.0),
        tensors=tuple(moved),
        state=state,
        not_compared=(*not_compared, *left_out),
        likely_causes=likely_causes(*stored, request) if wants_causes else (),
        findings=tuple(findings),
    )


def _roles(only: str | Iterable[str], *checkpoints: Checkpoint) -> set[str]:
    roles = {role.strip() for text in ([only] if isinstance(only, str) else only) for role in text.split(",")}
    known = {tensor.role for checkpoint in checkpoints for tensor in checkpoint.tensors.values()} | {STATE}
    for role in roles - known:
        raise UsageError(f"--only {role}: neither checkpoint has that role; use {', '.join(sorted(known))}")
    return roles


def _side(own: Checkpoint, other: Checkpoint, roles: set[str]) -> dict[str, Tensor]:
    """A float32 run may or may not store its weights again as masters; where it does not, the weights stand in."""
    tensors, slots = dict(own.tensors), slot_roles(own.tensors)
    for name, master in other.role(Role.MASTER).items():
        weight, theirs = own.get(Role.MODEL, name), other.get(Role.MODEL, name)
        has_moments = any(own.get(role, name) for role in slots)
        if weight and theirs and has_moments and weight.dtype is master.dtype is theirs.dtype:
            tensors.setdefault(master.key, weight)
    return {key: tensor for key, tensor in tensors.items() if not roles or key.partition("/")[0] in roles}


def _matching(globs: list[str], *sides: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    def matches(tensor: Tensor, key: str, glob: str) -> bool:
        return fnmatchcase(key, glob) or fnmatchcase(tensor.name, glob)

    for glob in (g for g in globs if not any(matches(t, key, g) for side in sides for key, t in side.items())):
        raise UsageError(f"--tensors {glob} matches nothing; it must match a whole key, like {some_of(sides[0], 2)}")
    return [{k: t for k, t in own.items() if not globs or any(matches(t, k, g) for g in globs)} for own in sides]


def _comparable(first: Tensor, second: Tensor) -> tuple[Array, Array]:
    """Where only one side knows the true vocabulary, that goes for both."""
    rows = first.true_rows or second.true_rows
    if rows is None or not (first.shape and second.shape):
        return first.array, second.array
    return real_rows(first, first.true_rows or rows), real_rows(second, second.true_rows or rows)


def _deviations(
    tensors: Mapping[str, tuple[Tensor, Tensor]],
    tolerance: Tolerance,
    gatherers: tuple[Gatherer, Gatherer],
    pool: Workers,
) -> dict[str, Deviation]:
    """A pair of tied weights is compared once. If only one side ties them, a device gets only the first pair."""
    sides = [firsts({key: (pair[n].array, pair[n].true_rows) for key, pair in tensors.items()}) for n in range(2)]
    owners = firsts({key: (sides[0][key], sides[1][key]) for key in tensors})
    pairs = {key: _comparable(*tensors[key]) for key in owners.values()}
    mine = {key: pairs[key][0] for key in pool.team.share(pairs, lambda key: pairs[key][0].nbytes)}
    found, lock = dict.fromkeys(mine, Deviation(0, 0.0, 0.0)), threading.Lock()

    def note(key: str, new: Deviation) -> None:
        with lock:
            found[key] = found[key].joined(new)

    def compare(key: str, start: int, count: int, batch: Batch) -> None:
        (first, second), (one, two) = pairs[key], gatherers
        batch = batch if sides[0][key] == key == sides[1][key] else Batch(one.scratch)
        with batch.memory(first.dtype, count) as a, batch.memory(second.dtype, count) as b:
            one.fill_range(first, start, a)
            two.fill_range(second, start, b)
            batch.deviation(a, b, tolerance, partial(note, key))
        pool.progress.advance(count * first.dtype.itemsize)

    pool.progress.begin("diff", sum(first.nbytes for first in mine.values()))
    jobs = (
        (count * sum(array.dtype.itemsize for array in pairs[key]), partial(compare, key, start, count))
        for key, first in mine.items()
        for step in [BAND // max(array.dtype.itemsize for array in pairs[key])]
        for start in range(0, first.size, step)
        for count in [min(step, first.size - start)]
    )
    pool.run(gatherers[0].batched(jobs))
    pooled = dict(pool.team.pooled("deviations", found.items()))
    return {key: pooled[owner] for key, owner in owners.items()}


def _change(
    key: str, first: Tensor | None, second: Tensor | None, found: Deviation | None, tolerance: Tolerance
) -> TensorChange | None:
    shapes = (first.shape if first else None, second.shape if second else None)
    dtypes = (first.dtype.name if first else None, second.dtype.name if second else None)
    if found is None:
        return TensorChange(key, "added" if not first else "missing" if not second else "reshaped", shapes, dtypes)
    if dtypes[0] != dtypes[1] and tolerance is None:
        return TensorChange(key, "dtype", shapes, dtypes, *found)
    return TensorChange(key, "values", shapes, dtypes, *found) if found.elements else None
