"""Plans a reshard of a whole save: each sharded component at the new topology, and other files as they are."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction

from ckpttool.containers.pickle.plain import plain
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part, Topology
from ckpttool.core.tensors import Role
from ckpttool.discovery.locate import locate
from ckpttool.discovery.runs.pointers import MARKERS
from ckpttool.discovery.saves.components import Component
from ckpttool.discovery.saves.file_kinds import FileKind
from ckpttool.discovery.saves.save import Save, read_save
from ckpttool.engine.fetch import fetch
from ckpttool.formats.base import ReadOptions
from ckpttool.formats.common import trainer_files
from ckpttool.formats.common.trainer_files import rank_of, with_rank
from ckpttool.formats.common.translation import require_understood
from ckpttool.formats.plan import Fate, Outcome, Plan, Request
from ckpttool.formats.registry import FORMATS
from ckpttool.operations.results import PathLike
from ckpttool.operations.write.source import Source
from ckpttool.storage.files import File
from ckpttool.training.optimizers.registry import slot_roles
from ckpttool.training.optimizers.state import require_same_optimizer, require_same_slots
from ckpttool.training.settings import Settings

_WORST_LAST = (Fate.ABSENT, Fate.KEPT, Fate.REMAPPED, Fate.COPIED, Fate.DROPPED)


def plan_save(source: Source, main: Checkpoint, request: Request, like: PathLike | None) -> Plan:
    """Plans all components. `main` is what the transforms have made of the main one."""
    save, weights_only = source.save, request.weights_only
    taken, request_for = {save.main.head: main, **source.components}, _requests(save, request, like)
    for component, checkpoint in taken.items():
        require_understood(checkpoint, request, same_format=True)
        if job := request_for(component).like:
            require_same_optimizer(checkpoint.state.parameters, job.state.parameters)
            require_same_slots(slot_roles(checkpoint.tensors), slot_roles(job.tensors))
    laid_out = ((c, c.located.format.reshard(own, c.located.place, request_for(c))) for c, own in taken.items())
    plans = {component: plan for component, plan in laid_out if plan}
    for component in plans.keys() - {save.main.head} if request.dtype else ():
        raise UsageError(f"--dtype takes one model, and the save also has {component.name}; add --component NAME")
    first = next(iter(plans.values()), None) or _unsharded(save, request_for(save.main.head))
    place = save.located.place
    home = place.folder.name if place.run else ""
    home = next((plan.home for component, plan in plans.items() if component.is_root), home)
    home = "" if save.located.home is place.run else home

    placed = [plan if c.is_root else _below(posixpath.join(home, c.name), plan) for c, plan in plans.items()]
    copied = [_copy(save, c, first.topology, home) for c in taken if c not in plans]
    whole = _joined([*(placed or [first]), *copied])
    planned = {file.path for file in whole.files}
    left_out = {c.name for c in save.components if c not in taken}
    rest = [
        _copied(posixpath.join(home, path), save.files[path])
        for path, kind in save.loose.items()
        if _goes_along(kind, weights_only) and not any(path.startswith(f"{name}/") for name in left_out)
    ]
    if place.pointer and save.is_whole and all(p.name != place.pointer.name for p in save.located.format.pointers):
        rest.append(replace(OutputFile.copy(place.pointer.name, place.pointer), commits=True))
    files = [*whole.files, *(file for file in rest if file.path not in planned)]
    # What completes a component comes before what completes the save, and the run's pointer last.
    files.sort(key=lambda file: (file.commits, -file.path.count("/") * (len(taken) > 1 and file.commits)))
    unknown = [] if weights_only else [*(c.name for c in taken if c.is_file and not c.is_understood), *save.unchecked]
    notes = [f"{some_of(unknown)}: not understood, and copied as they are"] * bool(unknown)
    whole = replace(whole, files=files, home=home, assumptions=(*whole.assumptions, *notes))
    for format in FORMATS if source.takes_all else ():
        whole = format.after_reshard(source.whole, whole)
    return whole


def _requests(save: Save, request: Request, like: PathLike | None) -> Callable[[Component], Request]:
    """`--like` speaks of each component through its own of the same name, and `--config` of the main model alone."""
    theirs = read_save(locate(like), ReadOptions()).components if like and len(save.components) > 1 else ()
    by_name = {component.name: component.checkpoint for component in theirs}

    def request_for(component: Component) -> Request:
        if component is save.main.head:
            return replace(request, like=by_name.get(component.name, request.like))
        return replace(request, like=by_name.get(component.name), config=None)

    return request_for


def _goes_along(kind: FileKind, weights_only: bool) -> bool:
    return kind is FileKind.DOCUMENT if weights_only else kind is not FileKind.LEFTOVER


def _unsharded(save: Save, request: Request) -> Plan:
    """Under DDP every rank loads the same files, apart from its generators."""
    request.accept_only("a save that is not sharded", ["dp"], Settings)
    request.refuse("a save that is not sharded", "like", "config", "family")
    generators = [c for c in save.components if c.parts == {Part.RNG}]
    saved = len(generators[0].files) if generators else None
    dp = request.dp or saved
    launch: dict[str, object] = {"world_size": dp} if dp else {}
    if dp and saved and dp != saved:
        launch["batch size per rank"] = f"{Fraction(saved, dp)} x its old value"
    return Plan([], Topology(dp=dp, ranks=dp), launch=launch)


def _below(folder: str, plan: Plan) -> Plan:
    files = [replace(file, path=posixpath.join(folder, file.path)) for file in plan.files]
    return replace(plan, files=files, keystone=plan.keystone and posixpath.join(folder, plan.keystone))


def _joined(plans: Sequence[Plan]) -> Plan:
    """Joins the components' plans. The first gives the topology, and each part has the worst of its fates."""
    outcomes: dict[Part, Outcome] = {}
    for part, outcome in (item for plan in plans for item in plan.outcomes.items()):
        if part not in outcomes or _WORST_LAST.index(outcome.fate) > _WORST_LAST.index(outcomes[part].fate):
            outcomes[part] = outcome
    return replace(
        plans[0],
        files=list({file.path: file for plan in plans for file in plan.files}.values()),
        # A component's writer does not know what the others hold.
        outcomes={part: o for part, o in outcomes.items() if o.fate is not Fate.ABSENT},
        assumptions=tuple(dict.fromkeys(text for plan in plans for text in plan.assumptions)),
        launch={key: value for plan in reversed(plans) for key, value in plan.launch.items()} | dict(plans[0].launch),
    )


def _copy(save: Save, component: Component, topology: Topology, home: str) -> Plan:
    own = {file.path for file in component.files}
    files = [_copied(posixpath.join(home, path), file) for path, file in save.files.items() if file.path in own]
    name, saved = component.files[0].name, len(component.files)
    ranks = (topology.dp if "dp_rank" in name else topology.ranks) or _world_size(topology) or saved
    is_of_ranks = component.is_file and (rank_of(name) is not None or trainer_files.RNG_FILE.fullmatch(name))
    if not is_of_ranks or ranks == saved:
        return Plan(files)
    if component.parts == {Part.RNG} and component.is_understood:
        remapped = Outcome(Fate.REMAPPED, f"rank r takes the state of rank r % {saved}")
        copies = _generators(component.files, ranks, posixpath.join(home, component.scope))
        return Plan(list(copies), outcomes={Part.RNG: remapped})
    # Anything else of one rank is never given to another.
    why = f"{component.name} is copied for {saved} ranks, and the new job has {ranks}"
    outcomes = dict.fromkeys(component.parts & {Part.RNG, Part.DATA}, Outcome(Fate.COPIED, why))
    if Part.DATA in outcomes and not _same_on_all_ranks(component):
        outcomes[Part.DATA] = Outcome(Fate.DROPPED, f"each rank has its own, and {why}")
    return Plan(files, outcomes=outcomes, assumptions=[f"{why}; the job must allow for that"])


def _world_size(topology: Topology) -> int | None:
    return topology.dp and topology.dp * (topology.tp or 1) * (topology.pp or 1)


def _generators(saved: Sequence[File], ranks: int, folder: str) -> Iterator[OutputFile]:
    ordered = sorted(saved, key=lambda file: rank_of(file.name) or 0)
    if trainer_files.RNG_FILE.fullmatch(ordered[0].name):
        yield from trainer_files.rng_copies(ordered, ranks, folder)
    else:
        for rank in range(ranks):
            yield OutputFile.copy(folder + with_rank(ordered[0].name, rank), ordered[rank % len(ordered)])


def _same_on_all_ranks(component: Component) -> bool:
    """Says whether a dataloader counts for the whole job, as OLMo-core's does."""
    assert component.checkpoint is not None
    states = [
        repr(plain([value for key, value in own.items() if "loader" in key], lambda array: fetch(array).tolist()))
        for own in component.checkpoint.state.per_rank.values()
    ]
    return len(states) > 1 and len(set(states)) == 1 and not component.checkpoint.role(Role.EXTRA)


def _copied(path: str, file: File) -> OutputFile:
    return replace(OutputFile.copy(path, file), commits=file.name in MARKERS)
