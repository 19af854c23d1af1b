"""What a Trainer's save holds besides its tensors, whichever back end wrote it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from ckpttool.containers.pickle.inert import Inert
from ckpttool.containers.text import read_json
from ckpttool.containers.torch.read import read_torch
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.formats.common.trainer_files import ARGUMENTS, RNG_FILE, STATE
from ckpttool.formats.dcp.read.reader import Native
from ckpttool.formats.deepspeed.layout.job import Job
from ckpttool.storage.files import File
from ckpttool.training.groups import Group
from ckpttool.training.revision import UNCHANGED, Revision

SCHEDULER, SCALER, OPTIMIZER = "scheduler.pt", "scaler.pt", "optimizer.pt"


@dataclass(frozen=True)
class TrainerSave:
    checkpoint: Checkpoint
    files: Mapping[str, File]
    """Those beside `trainer_state.json`, by name. Empty if no Trainer saved the checkpoint."""
    revision: Revision = UNCHANGED
    """The user's edits, which the files do not have."""

    @staticmethod
    def of(checkpoint: Checkpoint, revision: Revision = UNCHANGED) -> TrainerSave:
        files = [file for file in checkpoint.files if isinstance(file, File)]
        home = min((os.path.dirname(file.path) for file in files if file.name == STATE), key=len, default=None)
        own = {file.name: file for file in files if os.path.dirname(file.path) == home}
        return TrainerSave(checkpoint, own, revision)

    def json(self, name: str) -> dict[str, Any]:
        return read_json(self.files[name]) if name in self.files else {}

    def pickled(self, name: str) -> Any:
        return self.revision(read_torch(self.files[name]).value) if name in self.files else None

    @cached_property
    def arguments(self) -> Mapping[str, Any]:
        """Empty under FSDP's sharded state dict, where the Trainer saves none."""
        saved = self.pickled(ARGUMENTS)
        return saved.fields if isinstance(saved, Inert) else {}

    @property
    def generators(self) -> list[File]:
        """In the order of the ranks."""
        names = filter(RNG_FILE.fullmatch, self.files)
        return [self.files[name] for name in sorted(names, key=lambda name: (len(name), name))]

    @cached_property
    def groups(self) -> Sequence[Group]:
        """The optimizer's own. Settings cannot tell them apart: without weight decay, the Trainer's two are alike."""
        native = self.checkpoint.native
        if isinstance(native, Job):
            return native.groups
        if isinstance(native, Native):
            stored: dict[int, dict[str, Any]] = {}
            for key in native.keys:
                if len(key.path) == 4 and key.path[1] == "param_groups" and key.key not in key.store.arrays:
                    stored.setdefault(int(key.path[2]), {})[str(key.path[3])] = key.store.value(key.key)
            return [
                Group(self.revision(fields), tuple(fields.get("params", ()))) for _, fields in sorted(stored.items())
            ]
        saved = self.pickled(OPTIMIZER) or self.pickled("optimizer.bin") or {}
        names = iter(self.checkpoint.state.parameters)
        return [Group(own, tuple(islice(names, len(own["params"])))) for own in saved.get("param_groups", ())]
