"""Recognises nanotron checkpoints, and writes their pointer file."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.formats.base import Format, Place, Pointer, ReadOptions
from ckpttool.formats.nanotron import METADATA, MODEL_CONFIG, OPTIMIZER_CONFIG, POINTER, RUN_CONFIG
from ckpttool.storage.files import Folder

if TYPE_CHECKING:
    from ckpttool.formats.plan import Plan, Request
    from ckpttool.mapping.architecture import Model
    from ckpttool.training.counters import Counters
    from ckpttool.training.revision import Revision


class Nanotron(Format):
    name = title = "nanotron"
    pointers = (Pointer(POINTER, lambda text: str(int(text))),)
    own_files = re.compile(r".*-\d+-of-\d+.*\.(pt|safetensors)")
    markers = (MODEL_CONFIG,)
    has_own_settings = True
    needs_family = (name,)

    def recognises(self, folder: Folder) -> bool:
        model = folder.folders.get("model")
        return bool(
            (model and "model" in model.folders)  # every parameter's name begins with "model."
            or (METADATA in folder.files and (model or MODEL_CONFIG in folder.files))
            or folder.find(OPTIMIZER_CONFIG)
            # A save that crashed after its first file.
            or (folder.name.isdecimal() and list(folder.files) == [RUN_CONFIG] and not folder.folders)
        )

    def can_point_at(self, name: str) -> bool:
        return name.isdecimal() and name == str(int(name))

    def pointer_contents(self, run: Folder, step: Folder) -> dict[str, bytes | None]:
        return {POINTER: step.name.encode()}

    def read(self, place: Place, options: ReadOptions) -> Checkpoint:
        from ckpttool.formats.nanotron.read.reader import read

        return read(place, options)

    def model_of(self, source: Checkpoint, request: Request) -> Model:
        from ckpttool.formats.nanotron.convert.translator import model_of

        return model_of(source, request)

    def counters_of(self, source: Checkpoint) -> Counters:
        from ckpttool.formats.nanotron.convert.translator import counters_of

        return counters_of(source)

    def reshards_edits(self, checkpoint: Checkpoint, request: Request) -> bool:
        return True

    def revised(self, checkpoint: Checkpoint, revision: Revision) -> Checkpoint:
        from ckpttool.formats.nanotron.write.edits import revised

        return revised(checkpoint, revision)

    def with_vocabulary(self, checkpoint: Checkpoint, tokens: int) -> Checkpoint:
        from ckpttool.formats.nanotron.write.edits import with_vocabulary

        return with_vocabulary(checkpoint, tokens)

    def reshard(self, source: Checkpoint, place: Place, request: Request) -> Plan:
        from ckpttool.formats.nanotron.write.writer import plan

        return plan(source, place, request)

    def from_neutral(self, model: Model, counters: Counters, request: Request) -> Plan:
        from ckpttool.formats.nanotron.convert.translator import plan

        return plan(model, counters, request)
