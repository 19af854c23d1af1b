"""Handles a run that has its final model at the top, beside its periodic saves."""

from __future__ import annotations

import re
from contextlib import suppress

from ckpttool.containers.text import read_json
from ckpttool.core.errors import DamagedError, UsageError
from ckpttool.discovery.recognition import holds_a_save
from ckpttool.discovery.runs.names import named_step
from ckpttool.formats.base import Place
from ckpttool.formats.common import trainer_files
from ckpttool.storage.files import Folder

_WEIGHTS = re.compile(r"model.*\.(safetensors|bin|pt)$|\.distcp$")


def require_final(final: Place) -> None:
    """Refuses a final model that is out of date, because the run went on after it was saved."""
    run, steps = final.home, _steps_inside(final)
    weights = [file for name, file in final.folder.files.items() if _WEIGHTS.search(name)]
    if not (steps and weights):
        return
    newest, progress = steps[max(steps)], run.files.get(trainer_files.STATE)
    saved_at = min(file.modified_ns for file in weights)
    is_old = any(file.modified_ns > saved_at for _, file in newest.walk() if _WEIGHTS.search(file.name))
    if progress and progress.modified_ns >= saved_at:
        with suppress(DamagedError):
            is_old = step < max(steps) if type(step := read_json(progress).get("global_step")) is int else is_old
    if is_old:
        raise UsageError(
            f"{run.path} holds a final model, and a save that is newer; "
            f"name {newest.path} for that save, or {weights[0].path} for the model"
        )


def _steps_inside(save: Place) -> dict[int, Folder]:
    """Returns the periodic saves that lie in a save's own folder, by their steps."""
    named = ((named_step(name), folder) for name, folder in save.home.folders.items())
    own = named_step(save.folder.name) if save.wrapped else None
    return {step: folder for step, folder in named if step is not None and step != own and holds_a_save(folder)}
