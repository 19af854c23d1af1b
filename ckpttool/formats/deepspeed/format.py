"""Recognises DeepSpeed checkpoints, and writes their pointer files."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from typing import TYPE_CHECKING

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.formats.base import Place, Pointer, ReadOptions
from ckpttool.formats.deepspeed import names
from ckpttool.formats.trainer.format import TrainerBackEnd
from ckpttool.storage.files import Folder

if TYPE_CHECKING:
    from ckpttool.formats.plan import Plan, Request
    from ckpttool.mapping.architecture import Model
    from ckpttool.training.counters import Counters
    from ckpttool.training.revision import Revision

_TRAINER_FILES = ("trainer_state.json", "training_args.bin", "rng_state.pth", "rng_state_0.pth", "random_states_0.pkl")


class DeepSpeed(TrainerBackEnd):
    name, title = "deepspeed", "DeepSpeed"
    pointers = (Pointer(names.POINTER), Pointer(names.UNIVERSAL_POINTER))
    own_files = re.compile("|".join(pattern.pattern for pattern in names.ALL))
    twin_rank = re.compile(r"(?<=zero_pp_rank_)\d+(?=_mp_rank_\d+_model_states)")

    def recognises(self, folder: Folder) -> bool:
        if any(map(self.own_files.fullmatch, folder.files)):
            return True
        if folder.find(f"{names.UNIVERSAL_FOLDER}/{names.UNIVERSAL_INDEX}"):
            return True
        # A save that crashed before its first file.
        only_universal = folder.folders.keys() <= {names.UNIVERSAL_FOLDER}
        return bool(names.DEFAULT_TAG.fullmatch(folder.name)) and not folder.files and only_universal

    def wraps(self, folder: Folder) -> bool:
        """transformers' Trainer and accelerate give each save a folder of its own, with DeepSpeed's inside."""
        return any(map(folder.has, _TRAINER_FILES)) and any(map(self.recognises, folder.folders.values()))

    def is_copy(self, step: Folder) -> bool:
        """DeepSpeed resumes its universal layout only on request, and through a pointer of its own."""
        return names.UNIVERSAL_FOLDER in step.folders

    def can_point_at(self, name: str) -> bool:
        return name == name.strip()

    def pointer_contents(self, run: Folder, step: Folder) -> dict[str, bytes | None]:
        return {names.UNIVERSAL_POINTER if self.is_copy(step) else names.POINTER: os.fsencode(step.name)}

    def pointed_name(self, name: str, step: int) -> str:
        return name.strip()

    def loads_as_saved(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.dialect != "universal"

    def read(self, place: Place, options: ReadOptions) -> Checkpoint:
        from ckpttool.formats.deepspeed.read.reader import read

        return read(place, options)

    def model_of(self, source: Checkpoint, request: Request) -> Model:
        from ckpttool.formats.deepspeed.convert.translator import model_of

        return model_of(source, request)

    def counters_of(self, source: Checkpoint) -> Counters:
        from ckpttool.formats.deepspeed.convert.translator import counters_of

        return counters_of(source)

    def reshards_edits(self, checkpoint: Checkpoint, request: Request) -> bool:
        """A reshard copies a Trainer's files, and keeps the cuts of tensor parallelism."""
        job = checkpoint.native
        return job.trainer is None and (request.resize_vocab is None or job.layout.tp == 1)

    def revised(self, checkpoint: Checkpoint, revision: Revision) -> Checkpoint:
        from ckpttool.formats.deepspeed.write.edits import revised

        return replace(checkpoint, native=revised(checkpoint.native, revision))

    def keeps_codes(self, library: str, request: Request, is_reshard: bool) -> bool:
        """The universal layout holds plain tensors alone."""
        from ckpttool.formats.deepspeed.write.settings import ZeroSettings

        return not ZeroSettings.decode(request.settings).universal

    def reshard(self, source: Checkpoint, place: Place, request: Request) -> Plan:
        from ckpttool.formats.deepspeed.write.writer import plan

        return plan(source, place, request)

    def from_neutral(self, model: Model, counters: Counters, request: Request) -> Plan:
        from ckpttool.formats.deepspeed.convert.translator import plan

        return plan(model, counters, request)
