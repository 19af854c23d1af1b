"""Finds and reads what a write takes from its source, behind a guard that stops the write if that is damaged."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ckpttool.checks.saves.seal import SealCheck
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import NotACheckpointError, UsageError
from ckpttool.core.findings import Code, some_of
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role
from ckpttool.discovery.locate import locate
from ckpttool.discovery.saves.components import Component
from ckpttool.discovery.saves.save import Save
from ckpttool.engine.workers import Workers
from ckpttool.formats.base import Format, Origin, ReadOptions
from ckpttool.formats.common.lora.extract import recorded_config
from ckpttool.formats.common.lora.named_base import named_base
from ckpttool.formats.common.tokenizers import tokenizer_files
from ckpttool.formats.plan import Outcome, Request
from ckpttool.formats.registry import TARGETS, origin_of
from ckpttool.mapping.lora import has_lora
from ckpttool.operations.given_files import read_options
from ckpttool.operations.opening import open_save
from ckpttool.operations.results import PathLike
from ckpttool.operations.write.guard import Guard
from ckpttool.operations.write.options import WriteOptions
from ckpttool.operations.write.report import Salvage
from ckpttool.storage.files import File, Folder, entry_at, folder_of
from ckpttool.transforms.dequantise import unquantised


class Input(NamedTuple):
    save: Save
    checkpoint: Checkpoint


@dataclass(frozen=True)
class Source:
    save: Save
    target: Format
    is_reshard: bool
    """The save keeps its format and its layout, component by component. Otherwise its main model is translated."""
    takes_all: bool
    """It is a reshard that leaves no component out."""
    whole: Checkpoint
    """All that the write may take, as it is stored. The output is held against it, to tell what was lost."""
    guard: Guard
    """Its `checkpoint` is what the transforms start from."""
    components: Mapping[Component, Checkpoint]
    """The other components that a reshard takes along."""
    base: Input | None = None
    scheme: Input | None = None
    """The model of `--quantise-like`."""
    others: tuple[Input, ...] = ()
    """Further saves that a transform reads."""
    frozen: Input | None = None
    """The model from which frozen weights are filled in."""
    salvage: Salvage | None = None
    outcomes: Mapping[Part, Outcome] = field(default_factory=dict)
    """Those that are settled whatever is written."""

    @property
    def inputs(self) -> list[Input]:
        return [*self.others, Input(self.save, self.whole), *filter(None, [self.base, self.scheme, self.frozen])]

    def origin(self, checkpoint: Checkpoint) -> Origin:
        """Says where the transformed checkpoint's names and settings come from. After a merge that is the base."""
        return origin_of(checkpoint, (self.base.save if self.base else self.save).main.head.located.place)

    def completed(self, request: Request, config: PathLike | None, checkpoint: Checkpoint) -> Request:
        """Adds the scheme and the tokenizer, which lies beside the source, or `--config`, or a further input."""
        entry = entry_at(os.fspath(config)) if config is not None else None
        folders = [*_folders_of(self.save), folder_of(entry) if isinstance(entry, File) else entry]
        folders += (folder for further in self.inputs[1:] for folder in _folders_of(further.save))
        scheme = self.scheme.checkpoint if self.scheme else None
        if scheme and not (request.config or checkpoint.state.model_config):  # the job's model is the scheme's
            request = replace(request, config=unquantised(scheme.state.model_config))
        return replace(request, tokenizer_files=tokenizer_files(filter(None, folders)), scheme=scheme)


def open_source(
    path: PathLike, component: str | None, request: Request, options: WriteOptions, workers: Workers
) -> Source:
    named = TARGETS.get(request.to or "")
    # The lost factors of an adapter may still lie in the save's other components.
    tolerated = {Code.ADAPTER_EMPTY} if request.merges_lora else named.recovers if named else frozenset[Code]()
    located, reading = locate(path, options.get("parts", ()), workers.team), options.get("param_order")
    save = open_save(located, read_options(True, reading), component, tolerated, request.weights_only)
    head = save.main.head
    if named is None and save.only_exports:
        raise UsageError(
            f"{located.path} is a {head.located.format.title} export and has no topology; use convert --to"
        )
    target = named or head.located.format
    is_own = target is head.located.format and not (request.merges_lora or request.frozen_from or request.takes_a_part)
    if is_own and request.edits_run:  # the other components would be copied, without the edits
        is_own = len(save.main.components) == 1 and target.reshards_edits(save.main.checkpoint, request)
        is_own = is_own and not save.further_models
    is_reshard = named is None or (is_own and target.keeps_layout(save.main.checkpoint, request))
    takes_all = is_reshard and not request.weights_only
    whole = save.as_one(save.models[1:]) if takes_all else _models_for(target, save, request)

    others = [component for component in save.components if component is not head] if takes_all else []
    seals, own = SealCheck(save), head.checkpoint if is_reshard else whole
    assert own is not None
    own_files = set(save.files.values()) - {file for component in others for file in component.files}
    guard = Guard(seals.only(own_files), own, workers, not request.weights_only, heeds_masters(request))
    guarded = {c: guard.also(seals.only(c.files), c.checkpoint, whole=True) for c in others if c.checkpoint}
    return Source(save, target, is_reshard, takes_all, whole, guard, guarded)


def with_further(source: Source, request: Request, workers: Workers) -> Source:
    """Opens the other models that the request names."""
    path = request.base if request.merges_lora else request.frozen_from
    if request.merges_lora and path is None:
        path = named_base(recorded_config(source.save.main.head.located.place, request)[0])
    named = {"--base": path, "--quantise-like": request.quantise_like}
    base, scheme = (_further(option, path, source.guard, workers) for option, path in named.items())
    if base and has_lora(base.checkpoint.role(Role.MODEL)):
        raise UsageError(f"--base {base.save.located.path} holds an adapter itself; give the plain model")
    return (
        replace(source, base=base, scheme=scheme)
        if request.merges_lora
        else replace(source, frozen=base, scheme=scheme)
    )


def heeds_masters(request: Request) -> bool:
    """A user who takes the weights and gives up the optimizer may do so because its masters are damaged.

    A wide type takes its bits from them. Only the optimizer's own name gives those up, as users give `all` for trifles.
    """
    is_wide = request.dtype is not None and request.dtype.itemsize > 2
    gives_up = Part.OPTIMIZER.value in request.allow_loss if is_wide else request.allows_loss(Part.OPTIMIZER.value)
    return not (request.weights_only and gives_up)


def _models_for(target: Format, save: Save, request: Request) -> Checkpoint:
    """Joins the models that the target has room for, and names those that it has not."""
    further = save.further_models
    if not further or (not request.weights_only and target.room_for(further)):
        return save.as_one(further)
    save.require_one_model()
    names = some_of(model.name for model in further)
    if not (request.weights_only or request.allows_loss("all")):
        raise UsageError(
            f"{target.title} has no place for {names} beside {save.main.name}; "
            "--component NAME converts one, and --allow-loss all drops the others"
        )
    whole = save.as_one(())
    return replace(whole, assumptions=(*whole.assumptions, f"the model is {save.main.name}; left out: {names}"))


def _further(option: str, path: str | None, guard: Guard, workers: Workers) -> Input | None:
    """Opens another model from which the output takes values, so that the guard watches it too."""
    if path is None:
        return None
    try:
        save = open_save(locate(path, (), workers.team), ReadOptions(), weights_only=True)
    except NotACheckpointError as error:
        raise UsageError(f"{option} {error}; it must be a folder or a file, as nothing is downloaded") from error
    save.require_one_model()
    guard.also(SealCheck(save), weights := save.as_one(()), whole=False)
    return Input(save, weights)


def _folders_of(save: Save) -> list[Folder | None]:
    """Returns where the main model's tokenizer may lie: in its folder, or beside it, as in `policy/tokenizer`."""
    head, place = save.main.head, save.main.head.located.place
    if save.located.place.file:
        return []
    return [place.folder, place.run, place.folder.parent if head.scope else None, save.located.place.run]
