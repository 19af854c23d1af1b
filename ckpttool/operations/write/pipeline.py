"""Write a checkpoint again: at another topology, in another format, or as an export."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from typing_extensions import Unpack

from ckpttool.checks.saves.seal import SealCheck
from ckpttool.core.errors import StorageError, UsageError, unless_malformed
from ckpttool.core.findings import Code, Finding
from ckpttool.core.state import Part, Topology
from ckpttool.core.tensors import Role
from ckpttool.discovery.locate import locate
from ckpttool.discovery.runs.listing import saves_in
from ckpttool.discovery.saves.components import Component
from ckpttool.discovery.saves.placeholders import unread_placeholders
from ckpttool.discovery.saves.save import Save, read_save
from ckpttool.engine.distributed.team import CURRENT, Team, bytes_by_rank
from ckpttool.engine.workers import Workers
from ckpttool.formats.base import Adapter, ReadOptions
from ckpttool.formats.common.given_order import NO_OPTIMIZER
from ckpttool.formats.common.tokenizers import tokenizer_files
from ckpttool.formats.hf.fp8 import dequantised, scales_of, unquantised
from ckpttool.formats.plan import Outcome, Request
from ckpttool.formats.registry import TARGETS, target_name, writer_of
from ckpttool.formats.trainer.folder import after_reshard, for_trainer
from ckpttool.operations.given_files import read_options
from ckpttool.operations.opening import closing_files, open_save
from ckpttool.operations.results import Identity, PathLike, Result, identity
from ckpttool.operations.write.commit import carry_out, ensure_apart, job_of, owners_of
from ckpttool.operations.write.guard import Guard
from ckpttool.operations.write.losses import outcomes_of, require_consent, require_understood
from ckpttool.operations.write.merging import merged_into, open_base, require_choice
from ckpttool.operations.write.options import WriteOptions, request_of, shaping_options
from ckpttool.operations.write.selecting import only_weights, with_weight_dtype
from ckpttool.operations.write.translating import translated
from ckpttool.operations.write.whole_save import plan_save, whole_source
from ckpttool.storage.commit.staging import ensure_vacant, free_space
from ckpttool.storage.files import File, Folder, entry_at, folder_of
from ckpttool.storage.urls import plain_path


@dataclass(frozen=True)
class _Conversion:
    """What is taken from the source, and what it becomes. `reshard` gives only the component."""

    component: str | None = None
    to: str | None = None
    dtype: object = None
    weights_only: bool = False
    merge_lora: bool = False
    base: PathLike | None = None


@dataclass(frozen=True)
class WrittenFile:
    path: str
    bytes: int


@dataclass(frozen=True)
class WriteReport(Result):
    source: Identity
    destination: str
    format: str
    topology: Topology
    dry_run: bool
    files: tuple[WrittenFile, ...]
    bytes: int
    free_bytes: int | None
    """None in an object store."""
    memory_bytes: int
    resume: Mapping[Part, Outcome]
    assumptions: tuple[str, ...]
    launch: Mapping[str, Any]
    warnings: tuple[Finding, ...]
    bytes_by_rank: tuple[int, ...] = ()
    kept_files: tuple[str, ...] = ()
    """Those that an interrupted run of the same command had finished."""
    replaces: tuple[str, ...] = ()
    """With `force`: the saves in the destination, which go."""


def reshard(
    source: PathLike, destination: PathLike, *, component: str | None = None, **options: Unpack[WriteOptions]
) -> WriteReport:
    """Write a checkpoint at another topology, in its own format. Raises `DamagedError` rather than copy damage."""
    return _write(source, plain_path(destination), _Conversion(component), options)


def convert(
    source: PathLike,
    destination: PathLike,
    to: str,
    *,
    dtype: object = None,
    weights_only: bool = False,
    merge_lora: bool = False,
    base: PathLike | None = None,
    component: str | None = None,
    **options: Unpack[WriteOptions],
) -> WriteReport:
    """Write a checkpoint in the format `to`. `dtype` is a name such as "bf16", and affects the weights only.

    `merge_lora` folds the source's adapter into the model at `base`.
    """
    conversion = _Conversion(component, target_name(to), dtype, weights_only, merge_lora, base)
    return _write(source, plain_path(destination), conversion, options)


@closing_files()
def _write(path: PathLike, destination: str, conversion: _Conversion, options: WriteOptions) -> WriteReport:
    if unknown := options.keys() - WriteOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    with (team := CURRENT.get()).together():
        return _write_as(team, path, destination, conversion, options)


def _write_as(
    team: Team, path: PathLike, destination: str, conversion: _Conversion, options: WriteOptions
) -> WriteReport:
    to, dtype = conversion.to, conversion.dtype
    request, force = request_of(to, dtype, options), options.get("force", False)
    limits = (options.get("max_memory"), options.get("workers"), options.get("progress"), options.get("device", "auto"))
    workers = Workers.within(*limits, team, [path, destination, *filter(None, [conversion.base])])
    located = locate(path, options.get("parts", ()), team)
    named = _named_target(to)
    takes_adapter = conversion.base is not None or bool(named and named.is_lora)
    weights_only = conversion.weights_only or takes_adapter or bool(named and named.is_model_folder)
    rescued = [Code.ADAPTER_EMPTY] if takes_adapter else []
    reading = read_options(True, options.get("param_order"))
    save = open_save(located, reading, conversion.component, rescued, weights_only)
    head, target = save.main.head, named or _own_format(save)
    base = open_base(conversion.merge_lora, conversion.base, target, team)
    in_place = base is None and _keeps_format(save, target, request, as_it_is=not (weights_only or request.dtype))
    source, notes = whole_source(save, target, request, in_place, weights_only)
    if reading.param_order is not None and not any(Part.OPTIMIZER in c.parts for c in save.components):
        notes += (NO_OPTIMIZER,)
    ensure_apart(located, source, destination)
    if base:
        ensure_apart(base.located, base.checkpoint, destination)
    else:
        require_choice(source, target, request)
    if team.leads:
        ensure_vacant(destination, force)

    heed_masters = not (weights_only and request.allows_loss("optimizer"))
    seals, own = SealCheck(save), head.checkpoint if in_place else source
    assert own is not None
    others = [c for c in save.components if c is not head] if in_place and not weights_only else []
    theirs = {file for component in others for file in component.files}
    guard = Guard(seals.only(set(save.files.values()) - theirs), own, workers, not weights_only, heed_masters)
    taken = guard.checkpoint if heed_masters else only_weights(guard.checkpoint)
    origin = head.located
    if base:
        base_save = read_save(base.located, ReadOptions(resolve=False))
        guard.also(SealCheck(base_save), base.checkpoint, whole=False)
        taken, request = merged_into(base, taken, origin.place, request)
        origin = base_save.main.head.located
    is_scaled = not in_place and origin.adapter.is_export and any(scales_of(taken.role(Role.MODEL)).values())
    if is_scaled and request.dtype:
        taken, request = dequantised(taken, request.config), replace(request, config=unquantised(request.config))
    elif is_scaled and not target.is_one_file:
        raise UsageError("the weights are FP8 with scales; add --dtype bfloat16 to dequantise them")
    if request.dtype:
        taken = with_weight_dtype(taken, request.dtype, not (target.is_export or weights_only))
    if weights_only:
        taken = only_weights(taken)
    if target.is_model_folder or (not in_place and for_trainer(taken, request)[0]):
        places = _tokenizer_places(_folders_of(save), options.get("config")) + (
            _tokenizer_places(_folders_of(base_save), None) if base else []
        )
        request = replace(request, tokenizer_files=tokenizer_files(places))
    with unless_malformed(f"a setting of {located.path} has a value that cannot be carried over"):
        if in_place:
            guarded = {c: guard.also(seals.only(c.files), c.checkpoint, whole=True) for c in others if c.checkpoint}
            plan = plan_save(save, {head: taken} | guarded, _requests(save, request, options), weights_only)
            plan, taken = (plan, taken) if weights_only else (after_reshard(source, plan), source)
        elif (
            target.is_lora
            or target.is_one_file
            or (target is origin.adapter and (base or is_scaled) and target.is_model_folder)
        ):
            plan = writer_of(target).plan(taken, origin.place, request)
        else:
            require_understood(taken, same_format=False)
            plan = translated(taken, target, request)
    outcomes = outcomes_of(source, taken, plan)
    if not weights_only and (in_place or not target.is_export):
        require_consent(outcomes, source, request)

    sizes, kept = [file.size for file in plan.files], tuple[str, ...]()
    size, room = sum(sizes), free_space(destination) if team.leads else None
    replaces = saves_in(destination) if force and team.leads else ()
    if not options.get("dry_run"):
        if room is not None and size > room:
            raise StorageError(f"no room: {destination} needs {size} bytes, and its file system has {room} free")
        inputs = replace(source, files=[*source.files, *(base.checkpoint.files if base else ())])
        job = job_of(
            plan, inputs, (to, str(dtype), weights_only, conversion.component, shaping_options(options)), destination
        )
        kept = carry_out(plan, destination, job, guard, workers, force)
    return WriteReport(
        source=Identity(**identity(save)),
        destination=destination,
        format=to or target.name,
        topology=plan.topology,
        dry_run=options.get("dry_run", False),
        files=tuple(WrittenFile(file.path or os.path.basename(destination), file.size) for file in plan.files),
        bytes=size,
        free_bytes=room,
        memory_bytes=workers.memory,
        resume=outcomes,
        assumptions=tuple(dict.fromkeys((*source.assumptions, *notes, *taken.assumptions, *plan.assumptions))),
        launch=plan.launch,
        warnings=tuple(dict.fromkeys((*source.findings, *unread_placeholders(request.tokenizer_files.values())))),
        bytes_by_rank=bytes_by_rank(sizes, owners_of(plan, destination, team.size), team.size),
        kept_files=kept,
        replaces=replaces,
    )


def _named_target(to: str | None) -> Adapter | None:
    if to is not None and to not in TARGETS:
        raise UsageError(f"unknown format {to!r}; use one of {', '.join(TARGETS)}")
    return None if to is None else TARGETS[to]


def _own_format(save: Save) -> Adapter:
    adapter, is_alone = save.main.head.located.adapter, save.located.place.file is not None
    if all(c.located.adapter.is_export for c in save.components) and (
        is_alone or all(Part.OPTIMIZER not in model.checkpoint.parts for model in save.models)
    ):
        raise UsageError(f"{save.located.path} is a {adapter.title} export and has no topology; use convert --to")
    return adapter


def _keeps_format(save: Save, target: Adapter, request: Request, as_it_is: bool) -> bool:
    """Within one format and dialect the source's own layout is carried over. Otherwise the run is translated."""
    head = save.main.head
    if request.to is None:
        return True
    is_same = target is head.located.adapter and request.to == target.variant_of(save.main.checkpoint)
    return is_same and not target.is_export and (as_it_is or target.writes_weights_only)


def _requests(save: Save, request: Request, options: WriteOptions) -> Callable[[Component], Request]:
    """`--like` speaks of each component through its own of the same name, and `--config` of the main model alone."""
    like = options.get("like")
    theirs = read_save(locate(like), ReadOptions()).components if like and len(save.components) > 1 else ()
    by_name = {component.name: component.checkpoint for component in theirs}

    def request_for(component: Component) -> Request:
        if component is save.main.head:
            return replace(request, like=by_name.get(component.name, request.like))
        if request.dtype and not component.located.adapter.is_export:
            raise UsageError(f"--dtype takes one model, and the save also has {component.name}; add --component NAME")
        return replace(request, like=by_name.get(component.name), config=None)

    return request_for


def _folders_of(save: Save) -> list[Folder | None]:
    """Where the main model's tokenizer may lie: in its folder, or beside it, as in `policy/tokenizer`."""
    head, place = save.main.head, save.main.head.located.place
    if save.located.place.file:
        return []
    return [place.folder, place.run, place.folder.parent if head.scope else None, save.located.place.run]


def _tokenizer_places(places: list[Folder | None], config: PathLike | None) -> list[Folder]:
    if config is not None and (entry := entry_at(os.fspath(config))):
        places.append(folder_of(entry) if isinstance(entry, File) else entry)
    return list(filter(None, places))
