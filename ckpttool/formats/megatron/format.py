"""Recognises Megatron checkpoints, writes their tracker files, and says when a job needs no reshard."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from ckpttool.core.arrays.records import read_bytes
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError
from ckpttool.core.state import Part
from ckpttool.formats.base import DigestList, Format, Place, Pointer, ReadOptions
from ckpttool.formats.megatron import (
    BACKEND,
    COMMON,
    FSDP,
    INTEGRITY,
    LATEST_TRAIN_STATE,
    RANK_FOLDER,
    RUN_CONFIG,
    STEP_FOLDER,
    TRACKER,
    TRAIN_STATE,
    is_step_name,
    step_folder_name,
)
from ckpttool.formats.megatron.integrity import read_integrity
from ckpttool.storage.files import File, Folder

if TYPE_CHECKING:
    from ckpttool.formats.plan import Outcome, Plan, Request
    from ckpttool.mapping.architecture import Model
    from ckpttool.training.counters import Counters
    from ckpttool.training.revision import Revision


class Megatron(Format):
    name, title = "megatron", "Megatron"
    spellings = ("megatronlm", "megatroncore", "mcore")
    pointers = (Pointer(TRACKER, step_folder_name),)
    pointer_files = (TRACKER, LATEST_TRAIN_STATE)
    own_files = re.compile(r".*\.distcp|\.metadata|(common|model_optim_rng|distrib_optim)\.pt")
    twin_rank = re.compile(r"(?<=mp_rank_)\d\d(?=[\d_]*/model_optim_rng)")
    markers = (BACKEND, ".metadata")
    digest_list = DigestList(INTEGRITY, read_integrity)
    implied_degrees = ()  # the saved arguments may leave any axis out
    has_own_settings = True
    needs_family = (name,)

    def recognises(self, folder: Folder) -> bool:
        names = folder.files
        if any(map(RANK_FOLDER.fullmatch, folder.folders)) or (COMMON in names and BACKEND in names):
            return True
        if COMMON in names and any(".zarray" in inner.files for inner in folder.folders.values()):
            return True
        has_store = any(name == ".metadata" or name.endswith(".distcp") for name in names)
        if has_store and any(name in names for name in (BACKEND, COMMON, RUN_CONFIG)):
            return True
        # A save that crashed early has only its name, and the tracker file beside it, to show whose it is.
        return bool(STEP_FOLDER.fullmatch(folder.name)) and folder.parent.has(TRACKER)

    def wraps(self, folder: Folder) -> bool:
        """NeMo keeps the store in `weights/` and its configuration in `context/`."""
        return folder.has("context") and "weights" in folder.folders and "context" in folder.folders

    def pointer_targets(self, run: Folder) -> dict[str, str | None]:
        targets = super().pointer_targets(run)
        if file := run.files.get(LATEST_TRAIN_STATE):
            targets[file.name] = None
            with suppress(DamagedError):
                targets[file.name] = _step_recorded_in(file)
        return targets

    def can_point_at(self, name: str) -> bool:
        return is_step_name(name)

    def pointer_contents(self, run: Folder, step: Folder) -> dict[str, bytes | None]:
        match = STEP_FOLDER.fullmatch(step.name)
        contents: dict[str, bytes | None] = {TRACKER: (str(int(match[1])) if match else step.name).encode()}
        if LATEST_TRAIN_STATE in run.files:
            # Megatron 0.21 prefers this copy of the step's state to the tracker, and follows the step recorded in it.
            state = step.files.get(TRAIN_STATE)
            contents[LATEST_TRAIN_STATE] = (
                read_bytes(state) if state and _step_recorded_in(state) == step.name else None
            )
        return contents

    def pointed_name(self, name: str, step: int) -> str:
        return name if is_step_name(name) else step_folder_name(str(step))

    def loads_as_saved(self, checkpoint: Checkpoint) -> bool:
        from ckpttool.formats.megatron.write.target import loads_as_saved

        return loads_as_saved(checkpoint)

    def loads_at(self, checkpoint: Checkpoint, request: Request, planned: Mapping[Part, Outcome]) -> bool:
        from ckpttool.formats.megatron.write.target import loads_at

        return loads_at(checkpoint, request)

    def scales_moments(self, checkpoint: Checkpoint) -> bool:
        """The precision-aware optimizer saves float32, whatever it keeps."""
        from ckpttool.formats.megatron.layout.job import arguments
        from ckpttool.training.optimizers.builtin import ADAM

        kept = map(arguments(checkpoint.native.common).get, ADAM.frameworks[self.name].dtype_options)
        return any(re.search(r"\b(float16|fp16|fp8|uint8|float8)", str(dtype)) for dtype in kept)

    def comparable(self, checkpoint: Checkpoint, other: Checkpoint) -> Checkpoint:
        from ckpttool.formats.megatron.read.from_fsdp import as_torch_dist, in_job_precision

        if checkpoint.dialect != FSDP or other.format != self.name or other.dialect == FSDP:
            return checkpoint
        return in_job_precision(as_torch_dist(checkpoint))

    def read(self, place: Place, options: ReadOptions) -> Checkpoint:
        from ckpttool.formats.megatron.read.reader import read

        return read(place, options)

    def model_of(self, source: Checkpoint, request: Request) -> Model:
        from ckpttool.formats.megatron.convert.translator import model_of

        return model_of(source, request)

    def counters_of(self, source: Checkpoint) -> Counters:
        from ckpttool.formats.megatron.convert.translator import counters_of

        return counters_of(source)

    def reshards_edits(self, checkpoint: Checkpoint, request: Request) -> bool:
        return True

    def revised(self, checkpoint: Checkpoint, revision: Revision) -> Checkpoint:
        from ckpttool.formats.megatron.write.edits import revised

        return revised(checkpoint, revision)

    def with_vocabulary(self, checkpoint: Checkpoint, tokens: int) -> Checkpoint:
        from ckpttool.formats.megatron.write.edits import with_vocabulary

        return with_vocabulary(checkpoint, tokens)

    def reshard(self, source: Checkpoint, place: Place, request: Request) -> Plan:
        from ckpttool.formats.megatron.write.writer import plan

        return plan(source, place, request)

    def from_neutral(self, model: Model, counters: Counters, request: Request) -> Plan:
        from ckpttool.formats.megatron.convert.translator import plan

        return plan(model, counters, request)


def _step_recorded_in(train_state: File) -> str | None:
    from ckpttool.formats.megatron.read.side_files import folder_named_by

    return folder_named_by(train_state)
