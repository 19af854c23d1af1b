"""Checks what trainers promise about a whole save: which files it has when complete, and which counters agree."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from ckpttool.containers.pickle.inert import Inert
from ckpttool.containers.torch.read import read_torch
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError, UnsupportedError
from ckpttool.core.findings import Code, Finding
from ckpttool.engine.fetch import number
from ckpttool.formats.common import trainer_files
from ckpttool.storage.files import File, Folder

_UNFINISHED = ".incomplete"
"""NeMo Automodel removes this file when a save is done."""


class _Needs(NamedTuple):
    """A save with a file for each pattern in `signs` should have one that matches `wanted`."""

    signs: tuple[str, ...]
    wanted: str
    shown: str
    code: Code
    why: str


_STATE, _ARGUMENTS = re.escape(trainer_files.STATE), re.escape(trainer_files.ARGUMENTS)
_OPTIMIZER = r"optimizer\.(pt|bin)|optimizer_0/.*|.*(optim|model)_states\.pt"
_NEEDS = (
    _Needs((_ARGUMENTS, r"scheduler\.pt"), _STATE, trainer_files.STATE, Code.SAVE_INCOMPLETE,
           "the Trainer writes it last, and would start again at step 0"),
    _Needs((_STATE, r"optimizer\.(pt|bin)"), r"scheduler\.pt", "scheduler.pt", Code.FORMAT_REMARK,
           "without it the Trainer does not load the optimizer either"),
    _Needs((_STATE, r"scheduler\.pt"), _OPTIMIZER, "optimizer.pt", Code.FORMAT_REMARK,
           "the Trainer would go on with a fresh optimizer"),
    _Needs((_STATE, r"optimizer\.(pt|bin)"), r"rng_state(_\d+)?\.pth", "rng_state.pth", Code.FORMAT_REMARK,
           "the Trainer would go on with fresh generators"),
    _Needs((_STATE, r"optimizer\.pt"), r".*model.*\.(safetensors|bin)", "model.safetensors", Code.FILE_MISSING,
           "the save has no weights"),
    _Needs((r"model_and_optim/.*", r"train/rank\d+\.pt"), r"\.metadata\.json", ".metadata.json", Code.SAVE_INCOMPLETE,
           "OLMo-core writes it last, and passes over a save without it"),
)  # fmt: skip


def absent_trainer_files(home: Folder, files: Mapping[str, File]) -> Iterator[Finding]:
    def has(pattern: str) -> bool:
        return any(map(re.compile(pattern).fullmatch, files))

    for rule in _NEEDS:
        if all(map(has, rule.signs)) and not has(rule.wanted):
            yield Finding(rule.code, f"is missing: {rule.why}", home.path_of(rule.shown))
    if _UNFINISHED in files:
        yield Finding(Code.SAVE_INCOMPLETE, "marks a save that was not finished", files[_UNFINISHED].path)


def step_faults(model: Checkpoint, files: Mapping[str, File], resumable: bool) -> Iterator[Finding]:
    """Compares the Trainer's counters. It steps its scheduler with its optimizer, and skips both on an overflow."""
    optimizer = files.get("optimizer.pt") or files.get("optimizer.bin") or files.get("optimizer_0/.metadata")
    state, scheduler = model.state, model.state.scheduler or {}
    if not (optimizer and trainer_files.STATE in files) or state.step is None:
        return
    updates = state.updates or None
    # A scheduler that follows a metric is stepped at evaluations.
    scheduled = None if "num_bad_epochs" in scheduler else number(scheduler.get("last_epoch"))
    counts = {"the optimizer": updates, "the scheduler": scheduled if type(scheduled) is int and scheduled else None}
    known = {what: count for what, count in counts.items() if count is not None}
    if not known or set(known.values()) == {state.step}:
        return
    told = ", ".join(f"{what} at {count}" for what, count in known.items())
    message = f"the Trainer is at step {state.step}, {told}"
    odd = optimizer if scheduled == state.step else files.get("scheduler.pt") if updates == state.step else None

    if len(set(known.values())) > 1 or max(known.values()) > state.step:
        yield Finding(Code.STEPS_DISAGREE, message, (odd or files[trainer_files.STATE]).path)
    elif not _scales_its_loss(files):
        cause = ": they are from an earlier save, or the run once resumed without them"
        yield Finding(Code.RESUME_PART_MISSING if resumable else Code.STEP_UNEXPECTED, message + cause, optimizer.path)


def _scales_its_loss(files: Mapping[str, File]) -> bool:
    """Tells whether the loss is scaled. Some releases of the Trainer save no scaler, and only its arguments tell."""
    with suppress(DamagedError, UnsupportedError):
        arguments = read_torch(files[trainer_files.ARGUMENTS]).value if trainer_files.ARGUMENTS in files else None
        return "scaler.pt" in files or (isinstance(arguments, Inert) and arguments.fields.get("fp16") is True)
    return False
