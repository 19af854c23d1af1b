"""Chooses the components and files of two saves that `diff` compares."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.core.arrays.lazy import raw_bytes
from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role, Tensor
from ckpttool.discovery.locate import Located
from ckpttool.discovery.saves.save import Save, read_save
from ckpttool.formats.base import ReadOptions
from ckpttool.operations.opening import open_save


def open_pair(first: Located, second: Located, component: str | None) -> tuple[Save, Save]:
    """Opens both saves. One with a single model is compared whole with the `component` of one that has several."""
    picks = [component, component]
    if component:
        saves = [read_save(side, ReadOptions(resolve=False)) for side in (first, second)]
        whole = [len(save.models) == 1 and not save.named(component) for save in saves]
        picks = picks if all(whole) else [None if is_whole else component for is_whole in whole]
    return open_save(first, ReadOptions(), picks[0]), open_save(second, ReadOptions(), picks[1])


def as_compared(first: Save, second: Save) -> tuple[tuple[Checkpoint, Checkpoint], list[str]]:
    """Returns each save as one checkpoint, and the names of what only one side has and no job resumes from."""
    (one, left), (two, right) = _side(first, second), _side(second, first)
    return (one, two), [*left, *right]


def _side(own: Save, other: Save) -> tuple[Checkpoint, list[str]]:
    further, theirs = own.further_models, {model.name for model in other.models}
    models = [model for model in own.models[1:] if model in further or model.name in theirs]
    whole, head = own.as_one(models), own.main.head
    both_resume = _resumes(own) and _resumes(other) and head.located.format is other.main.head.located.format
    files = [path for path in own.unchecked if both_resume or path in other.files]
    extras = [Tensor(Role.EXTRA, path, raw_bytes(own.files[path])) for path in files]
    left_out = [model.name for model in own.models[1:] if model not in models]
    beside = [c for c in own.main.components[1:] if own.is_published and not c.is_understood]
    left_out += [component.name for component in beside if not other.named(component.name)]
    shared = (c.checkpoint for c in beside if c.checkpoint and other.named(c.name))
    extras += (tensor for checkpoint in shared for tensor in checkpoint.tensors.values())
    whole = replace(whole, tensors=by_key([*whole.tensors.values(), *extras]))
    return whole, [*left_out, *(path for path in own.unchecked if path not in files)]


def _resumes(save: Save) -> bool:
    return Part.OPTIMIZER in save.main.checkpoint.parts
