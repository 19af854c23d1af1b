"""Makes the source of a write from what is whole in a damaged save, for `convert --salvage`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ckpttool.checks.saves.seal import SealCheck
from ckpttool.core.arrays.records import Record
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Code, Finding, merged, some_of
from ckpttool.core.state import Part, TrainingState
from ckpttool.core.tensors import Role, Tensor
from ckpttool.discovery.parts import part_paths
from ckpttool.discovery.saves.save import Save
from ckpttool.engine.distributed.team import ALONE
from ckpttool.engine.placements import place
from ckpttool.engine.workers import Workers
from ckpttool.formats.base import FileFormat
from ckpttool.formats.plan import Fate, Outcome, Request
from ckpttool.formats.registry import TARGETS
from ckpttool.operations.given_files import read_options
from ckpttool.operations.repair.command import findings_of, home_of
from ckpttool.operations.repair.plan import BY_SEAL, Mending
from ckpttool.operations.results import PathLike
from ckpttool.operations.salvage.reading import Remnant, read_remnant
from ckpttool.operations.salvage.sorting import sort_tensors
from ckpttool.operations.write.guard import Guard
from ckpttool.operations.write.options import WriteOptions
from ckpttool.operations.write.report import Lost, Salvage
from ckpttool.operations.write.source import Source, heeds_masters
from ckpttool.storage.urls import plain_path


def salvage_source(
    path: PathLike, component: str | None, request: Request, options: WriteOptions, workers: Workers
) -> tuple[Source, Request]:
    """Also returns the request that is left, since no job may resume from a part of its optimizer's state."""
    parts, order, alone = part_paths(options.get("parts", ())), options.get("param_order"), replace(workers, team=ALONE)
    home, reading = home_of(plain_path(path), parts), read_options(True, order)
    mending, found = Mending(home, (), reading, alone), findings_of(path, parts, order, workers.count, None)
    damage, left = tuple(finding for finding in found if finding.failed), mending.run(found)
    mended = {path: draft.file for path, draft in mending.drafts.items() if not draft.unmet}
    remnant = read_remnant(home, mended, reading, component)
    if isinstance((save := remnant.save).components[0].error, DamagedError):
        raise DamagedError(*damage, _nothing_left(save))
    save.require_one_model()

    stored = save.as_one(())
    unmended = [f for f in (*damage, *left, *stored.findings) if f.failed and not mended.keys() & home.paths_of([f])]
    tensors = sort_tensors(stored, unmended, _doubts(mending), alone)
    if not any(tensor.role == Role.MODEL for tensor in tensors.whole.values()):
        raise DamagedError(*damage, _nothing_left(save))
    lost = {**_never_indexed(stored), **tensors.lost}
    unread = [Lost(own.name, str(own.error)) for own in save.components if own.error]
    if remnant.lacks_optimizer:
        unread.append(Lost(Part.OPTIMIZER.value, some_of(str(replace(f, tensors=())) for f in merged(unmended))))
    wanted = [Lost(key, cause) for key, cause in lost.items() if _role(key) == Role.MODEL or not request.weights_only]
    repaired = tuple(file.path for file in mended.values())
    report = Salvage(damage, (*wanted, *unread), tensors.from_masters, repaired)

    target, own_paths = TARGETS[request.to or ""], {file.path for file in stored.files}
    whole = replace(
        stored,
        tensors=tensors.whole,
        state=_trusted_state(stored, remnant),
        files=[file for file in home.files.values() if file.path in own_paths],
        containers=(),
        findings=(),
        assumptions=(*stored.assumptions, *_unproved(tensors.whole.values(), mending)),
        opaque=tuple(replace(own, keys=tuple(k for k in own.keys if k not in lost)) for own in stored.opaque),
    )
    is_partial = any(_role(key) != Role.EXTRA for key in lost) or Part.OPTIMIZER not in stored.parts
    if damage and is_partial and not isinstance(target, FileFormat):
        request = replace(request, weights_only=True)
    if any(_role(key) == Role.MODEL for key in lost):  # no family's table fits it now, so it keeps its names
        request = replace(request, has_new_values=True)
    guard = Guard(SealCheck(save).excused(), whole, workers, not request.weights_only, heeds_masters(request))
    outcomes = dict(_outcomes((own.name for own in wanted), bool(unread) and Part.OPTIMIZER not in stored.parts))
    # A save that is whole again keeps what only its own format has a place for.
    is_whole = (
        not (report.lost or remnant.has_borrowed or request.frozen_from or request.edits) and len(save.components) == 1
    )
    is_reshard = is_whole and target is save.main.head.located.format and target.keeps_layout(whole, request)
    takes_all = is_reshard and not request.weights_only
    return Source(save, target, is_reshard, takes_all, whole, guard, {}, salvage=report, outcomes=outcomes), request


def _outcomes(lost: Iterable[str], lacks_optimizer: bool) -> Iterator[tuple[Part, Outcome]]:
    """No part that has lost a tensor is called kept."""
    roles = Counter(_role(key) for key in lost if "/" in key and _role(key) != Role.EXTRA)
    for part, count in (Part.WEIGHTS, roles.pop(Role.MODEL, 0)), (Part.OPTIMIZER, roles.total()):
        if count:
            yield part, Outcome(Fate.DROPPED, f"{count} of its tensors are lost")
    if lacks_optimizer:
        yield Part.OPTIMIZER, Outcome(Fate.DROPPED, "lost")


def _role(key: str) -> str:
    return key.partition("/")[0]


def _nothing_left(save: Save) -> Finding:
    return Finding(Code.TENSOR_MISSING, "has no weight that can be shown to be whole", save.located.path)


def _doubts(mending: Mending) -> Iterator[Finding]:
    for draft in (draft for draft in mending.drafts.values() if draft.proved_by == BY_SEAL):
        for start, stop, _ in draft.unmet:
            yield Finding(Code.SEAL_FILE_CHANGED, "does not match the seal", draft.file.path, (), (start, stop))


def _never_indexed(stored: Checkpoint) -> dict[str, str]:
    """Returns the causes, by key, for the weights and the values that a reader knows by name alone."""
    return {
        key: str(replace(finding, tensors=()))
        for finding in stored.findings
        for key in finding.tensors
        if key not in stored.tensors and finding.failed
        if finding.code is Code.TENSOR_MISSING or _role(key) == Role.MODEL
    }


def _trusted_state(stored: Checkpoint, remnant: Remnant) -> TrainingState:
    """A schedule or a group that lacks some of its values would pass for another."""
    if any(_role(key) != Role.MODEL for key in _never_indexed(stored)):
        return TrainingState(step=stored.state.step, model_config=stored.state.model_config)
    return replace(stored.state, rng=None, per_rank={}) if remnant.has_borrowed else stored.state


def _unproved(tensors: Iterable[Tensor], mending: Mending) -> Iterator[str]:
    sealed = {file.path for path, file in mending.home.files.items() if path in mending.sealed}
    records = ((own.tensor.key, own.piece.origin) for own in place(tensors)[0] if not own.is_replica)
    if keys := {key: None for key, r in records if isinstance(r, Record) and not (r.crc or r.source.path in sealed)}:
        yield f"no seal or CRC vouches for {some_of(keys, 2)}, so a changed value in those would not show"
