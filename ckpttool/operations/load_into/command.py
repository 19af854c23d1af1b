"""Fills a job's state dict from any checkpoint, so that an elastic restart needs no second one."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ckpttool.checks.saves.seal import SealCheck
from ckpttool.containers.compressed import closing_streams
from ckpttool.containers.pickle.numpy_numbers import unboxed
from ckpttool.containers.pickle.read import collector_paused
from ckpttool.core.arrays.lazy import Array, constant
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError, UsageError, unless_malformed
from ckpttool.core.findings import Code
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role
from ckpttool.discovery.locate import Parts, locate
from ckpttool.engine.gather import Gatherer
from ckpttool.engine.workers import Workers
from ckpttool.formats.live.job import Job
from ckpttool.formats.live.match import Match, matched
from ckpttool.formats.plan import Request
from ckpttool.formats.registry import format_of, origin_of
from ckpttool.operations.given_files import ParamOrder, family_files, read_config, read_options
from ckpttool.operations.load_into.comparing import comparing_together
from ckpttool.operations.load_into.damage import blame_damage, prefers_crcs, takes_values
from ckpttool.operations.load_into.keys import Patterns, casts, missing_keys, require_keys
from ckpttool.operations.load_into.masters import doubts_masters
from ckpttool.operations.opening import closing_files, open_save, raise_failures
from ckpttool.operations.results import Identity, PathLike, Result, identity
from ckpttool.operations.write.guard import Guard
from ckpttool.operations.write.losses import allowed_losses
from ckpttool.storage.files import File
from ckpttool.transforms.dequantise import Dequantise

if TYPE_CHECKING:
    from ckpttool.engine.collective.windows import Target
    from ckpttool.operations.load_into.state_dict import StateDict

_WORDS = {
    r"--like PATH": "a state dict",
    r"--like": "the job",
    r"--config FILE": "config=",
    r"--param-order FILE": "param_order=",
    r"--allow-loss (\w+)": r'allow_loss="\1"',
    r"add --dtype \w+ to dequantise them": "they load, dequantised, only into a job with no 8-bit weights",
    r"(convert )?--weights-only": "a state dict without an optimizer",
}
"""Planning speaks of a conversion's options."""


@dataclass(frozen=True)
class LoadReport(Result):
    """All ranks get the same."""

    source: Identity
    missing: tuple[str, ...]
    """The job's keys that were left as they were."""
    unexpected: tuple[str, ...]
    """The source's keys that the job did not take."""
    assumptions: tuple[str, ...]
    launch: Mapping[str, Any]
    """What a job that comes from another framework must set itself, such as the samples to skip."""
    bytes_by_rank: tuple[int, ...]
    """The bytes of tensors that each rank read for the job."""


@closing_files()
@closing_streams()
@collector_paused()  # a full collection goes through all the job's objects, on one rank after another
def load_into(
    state_dict: MutableMapping[str, Any],
    path: PathLike,
    *,
    process_group: Any = None,
    allow_missing: Patterns = (),
    allow_unexpected: Patterns = (),
    allow_loss: str | Iterable[str] = (),
    compare_masters: bool = False,
    config: PathLike | None = None,
    family: PathLike | Iterable[PathLike] = (),
    param_order: ParamOrder = None,
    settings: Mapping[str, object] | None = None,
    component: str | None = None,
    parts: Parts = (),
    workers: int | None = None,
) -> LoadReport:
    """Fills a state dict in place from a checkpoint of any format and topology. Call it as `dcp.load`, on every rank.

    An error is raised on every rank. If it is a `DamagedError`, the tensors may already hold some of the damage.
    """
    from ckpttool.engine.collective.computed import Computer, computations
    from ckpttool.engine.collective.fill import fill
    from ckpttool.engine.collective.reader import Reader
    from ckpttool.engine.collective.team import GroupTeam
    from ckpttool.operations.load_into.state_dict import StateDict

    with (team := GroupTeam(process_group)).together():
        # Find and read.
        job = (state := StateDict(state_dict, team.device or "cpu")).whole_job(team)
        given = {key: str(value) for key, value in (settings or {}).items()}
        request = Request(settings=given, config=read_config(config), families=family_files(family))
        request = replace(request, allow_loss=allowed_losses(allow_loss))
        team.agree("the arguments", (given, request.allow_loss, bool(compare_masters), component))
        tolerated = () if any(key.is_tensor for key in job.keys.values()) else (Code.TENSOR_MISSING,)
        with comparing_together(team):
            save = open_save(locate(path, parts), read_options(True, param_order), component, tolerated)
            save.require_one_model()
            source = _without_lost_masters(stored := save.as_one(()), job, request)
        files = sorted({file for file in source.files if isinstance(file, File)}, key=lambda file: file.path)
        team.agree("the checkpoint's files", _digest([(file.path, file.size) for file in files]))
        pool = Workers.within(wanted=workers, team=team, paths=[path])
        raise_failures((seals := SealCheck(save)).findings)
        team.agree("the checkpoint's seals", _digest(sorted((e.file.path, repr(e.sealed)) for e in seals.expectations)))

        # Match the keys.
        unlike: list[Array] = []
        with team.on_failure(partial(blame_damage, seals, stored, pool, unlike)), comparing_together(team, unlike):
            with _in_these_words(), unless_malformed(f"a setting of {save.located.path} cannot be carried over"):
                taken, request = _unquantised(source, job, request)
                origin = origin_of(taken, save.main.head.located.place)
                match = matched(taken, origin, job, request, bool(allow_missing or allow_unexpected))
            require_keys(job, match, allow_missing, allow_unexpected)

        # Prepare the checks and the reads.
        heed_masters = compare_masters or doubts_masters(source, team)
        guard = Guard(seals, source, pool, whole=False, heed_masters=heed_masters, trusts_checksums=True)
        targets, computer = list(_targets(state, match)), Computer(guard.gatherer.ledger)
        computed = computations((match.contents.get(key) for key in job.keys), computer)
        team.agree("what to load", _digest([*sorted(match.contents), *(own.size for own in computed)]))

        # Load.
        guard.seals.expect_job(stored, takes_values(job, match))
        digests = guard.seals.running_digests(prefers_crcs(match, files, computed))
        with guard.watching(), closing(Reader([*files, *computed], guard.gatherer, digests, pool.count)) as reader:
            values = _values(state, match, guard.gatherer)
            read = fill(targets, reader, team) + computer.surplus
        notes = tuple(map(_reworded, dict.fromkeys([*match.assumptions, *casts(job, match)])))
        keys = missing_keys(job, match), tuple(match.unexpected)
        report = LoadReport(Identity(**identity(save)), *keys, notes, match.launch, tuple(team.exchange("read", read)))
    state.finish(values)
    return report


def _digest(values: list[Any]) -> bytes:
    return hashlib.sha256(repr(values).encode()).digest()


def _without_lost_masters(source: Checkpoint, job: Job, request: Request) -> Checkpoint:
    """As in a conversion, only the optimizer's own name gives its masters up."""
    if job.has_optimizer or Part.OPTIMIZER.value not in request.allow_loss:
        return source
    return replace(source, tensors={key: own for key, own in source.tensors.items() if own.role != Role.MASTER})


def _unquantised(source: Checkpoint, job: Job, request: Request) -> tuple[Checkpoint, Request]:
    is_wide = all(weight.dtype.itemsize > 1 for weight in job.like.role(Role.MODEL).values() if weight.is_parameter)
    if not (is_wide and format_of(source).is_quantised(source)):
        return source, request
    transform = Dequantise(request.config, follows_files=True)
    return transform(source), transform.answered(request)


def _values(state: StateDict, match: Match, gatherer: Gatherer) -> dict[str, Any]:
    """Makes this rank's values that are not filled in place. A counter stays a number, however the source keeps it."""
    from ckpttool.operations.load_into.values import Values

    own = {key: leaf.value for key, leaf in state.leaves.items() if leaf.shards is None}
    maker, values = Values(own.values(), gatherer), {}
    for key in (key for key in own if key in match.contents):
        value = maker.alive(key, found := match.contents[key])
        is_counter = isinstance(found, Array) and found.size == 1 and isinstance(own[key], int | float)
        values[key] = value.item() if is_counter else value
    return values | {key: leaf.value for key, leaf in state.leaves.items() if leaf.is_new and key in match.contents}


def _targets(state: StateDict, match: Match) -> Iterator[Target]:
    from ckpttool.engine.collective.windows import Target

    for key, leaf in state.leaves.items():
        if leaf.shards is None or key not in match.contents or state.ties.get(key) in match.contents:
            continue
        content, shape = unboxed(match.contents[key]), tuple(leaf.value.size())
        if not isinstance(content, Array):
            if not isinstance(content, int | float) or np.prod(shape) != 1:
                raise UsageError(f"{key} is a tensor in the job, and a {type(content).__name__} in the source")
            content = constant(np.array(content))
        yield from (Target(reshape(content, shape), box, tensor) for box, tensor in leaf.shards)


def _reworded(text: str) -> str:
    for option, words in _WORDS.items():
        text = re.sub(option, words, text)
    return text


@contextmanager
def _in_these_words() -> Iterator[None]:
    try:
        yield
    except (UsageError, UnsupportedError) as error:
        raise type(error)(_reworded(str(error))) from error
