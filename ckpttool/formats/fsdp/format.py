"""Recognises per-rank FSDP files, and writes the tracker files of their trainers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.formats.base import Format, Place, Pointer, ReadOptions
from ckpttool.formats.fsdp import (
    ACTOR,
    FACTS,
    HUGGING_FACE,
    RANK_FILE,
    SKYRL_TRACKER,
    STEP_FOLDER,
    TRACKER,
    holds_ranks,
    step_folder_name,
)
from ckpttool.formats.megatron import is_step_name
from ckpttool.storage.files import Folder

if TYPE_CHECKING:
    from ckpttool.formats.plan import Plan, Request
    from ckpttool.mapping.architecture import Model
    from ckpttool.training.counters import Counters


def _is_run(run: Folder) -> bool:
    """The tracker has the name of Megatron's, so the folders beside it tell whose it is."""
    return not any(map(is_step_name, run.folders)) and any(map(STEP_FOLDER.fullmatch, run.folders))


class Fsdp(Format):
    name, title = "fsdp", "per-rank FSDP"
    pointers = (
        Pointer(TRACKER, step_folder_name, _is_run, any_format=True),
        Pointer(SKYRL_TRACKER, step_folder_name, any_format=True),
    )
    own_files = RANK_FILE

    def recognises(self, folder: Folder) -> bool:
        if holds_ranks(folder):
            return True
        if folder.folders.keys() - {HUGGING_FACE} or folder.files.keys() - {FACTS}:
            return False
        # A save that crashed early has only its name, and the tracker file beside it, to show whose it is.
        step = folder.parent if folder.name == ACTOR else folder
        return FACTS in folder.files or (self.can_point_at(step.name) and step.parent.has(TRACKER))

    def can_point_at(self, name: str) -> bool:
        return bool(STEP_FOLDER.fullmatch(name))

    def pointer_contents(self, run: Folder, step: Folder) -> dict[str, bytes | None]:
        present = [name for name in self.pointer_files if name in run.files]
        return dict.fromkeys(present or [TRACKER], step.name.rpartition("_")[2].encode())

    def read(self, place: Place, options: ReadOptions) -> Checkpoint:
        from ckpttool.formats.fsdp.reader import read

        return read(place, options)

    def model_of(self, source: Checkpoint, request: Request) -> Model:
        from ckpttool.formats.fsdp.translator import model_of

        return model_of(source, request)

    def counters_of(self, source: Checkpoint) -> Counters:
        from ckpttool.formats.fsdp.translator import counters_of

        return counters_of(source)

    def keeps_codes(self, library: str, request: Request, is_reshard: bool) -> bool:
        return True

    def reshard(self, source: Checkpoint, place: Place, request: Request) -> Plan:
        from ckpttool.formats.fsdp.writer import plan

        return plan(source, place, request)

    def from_neutral(self, model: Model, counters: Counters, request: Request) -> Plan:
        from ckpttool.formats.fsdp.translator import plan

        return plan(model, counters, request)
