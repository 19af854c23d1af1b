"""Compares a save with those before it in its run, to find missing components and files that were left over."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ckpttool.checks.saves.previous import against_previous
from ckpttool.containers.pickle.plain import plain
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import CkpttoolError
from ckpttool.core.findings import Code, Finding
from ckpttool.core.state import TrainingState
from ckpttool.discovery.locate import locate
from ckpttool.discovery.saves.components import Component
from ckpttool.discovery.saves.pruned import pruned_from
from ckpttool.discovery.saves.save import Save, read_save
from ckpttool.engine.workers import Workers
from ckpttool.formats.base import ReadOptions
from ckpttool.storage.files import entry_at
from ckpttool.storage.urls import joined


def against_earlier_saves(
    save: Save, before: Sequence[str], read_data: bool, in_a_run: bool, workers: Workers
) -> list[Finding]:
    """Compares with the paths in `before`, the nearest first. One that cannot be read says nothing about this save.

    A mere copy of the save before is whole, and worth a warning only to someone who looks at the run.
    """
    try:
        previous = read_save(locate(before[0]), ReadOptions(resolve=False))
        lacking = list(_lacking(save, previous, before[1:])) if save.is_whole else []
    except CkpttoolError:
        return []
    if not read_data:
        return lacking
    earlier = {model.name: model.checkpoint for model in previous.models}
    by_model = [
        against_previous(model.checkpoint, earlier[model.name], workers) if model.name in earlier else []
        for model in save.models
        if model.checkpoint.tensors
    ]
    # A frozen model, such as a pipeline's VAE, repeats rightly.
    repeats = all(any(finding.code is Code.SAVE_REPEATED for finding in found) for found in by_model)
    pairs = [(model.checkpoint, earlier[model.name]) for model in save.models if model.name in earlier]
    repeats = repeats and (in_a_run or any(_has_moved_on(*pair) for pair in pairs))
    return [*lacking, *(f for found in by_model for f in found if repeats or f.code is not Code.SAVE_REPEATED)]


def _has_moved_on(checkpoint: Checkpoint, previous: Checkpoint) -> bool:
    now, before = checkpoint.state, previous.state
    if now.step_is_named:
        return _counters(now) != _counters(before)
    return now.step != before.step


def _counters(state: TrainingState) -> object:
    return plain([state.scheduler, state.per_rank, state.other], lambda array: None)


def _lacking(save: Save, previous: Save, older: Sequence[str]) -> Iterator[Finding]:
    """Reports components that earlier saves have and this one lacks, as when it stopped between two of them.

    One that has new components comes from a changed job, and what only one earlier save has was put there by hand.
    """
    own, theirs = ({c.name: c for c in each.components} for each in (save, previous))
    if (only := save.located.place.file) and not previous.located.place.file:
        own = {only.name: save.components[0]}  # it stopped after its first file
    if any(name not in theirs or c.located.format is not theirs[name].located.format for name, c in own.items()):
        return
    pruned = pruned_from(save.located.home)
    for name, component in theirs.items():
        if (
            name not in own.keys() | pruned
            and _is_needed(component, previous)
            and all(_has(path, component) for path in older)
        ):
            message = f"is missing, and {previous.located.home.name} has it; the save may have stopped early"
            yield Finding(Code.COMPONENT_MISSING, message, save.located.home.path_of(name))


def _is_needed(component: Component, save: Save) -> bool:
    exports = {model.head for model in save.models[1:]} - {model.head for model in save.further_models}
    return bool(component.parts) and component not in exports


def _has(path: str, component: Component) -> bool:
    return entry_at(joined(path, component.name.replace("*", "0"))) is not None
