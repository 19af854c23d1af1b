"""Recognises PEFT adapter folders."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import TYPE_CHECKING

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UsageError
from ckpttool.core.findings import Code
from ckpttool.core.tensors import Role
from ckpttool.formats.base import ModelFolder, Origin, Place, ReadOptions
from ckpttool.formats.common.lora import CONFIG, ENTRY_FILES
from ckpttool.formats.hf import WEIGHT_SUFFIXES
from ckpttool.storage.files import Folder

if TYPE_CHECKING:
    from ckpttool.formats.plan import Plan, Request


class Peft(ModelFolder):
    name, title = "peft", "PEFT"
    own_files = re.compile("|".join(map(re.escape, ENTRY_FILES)))
    recovers = frozenset({Code.ADAPTER_EMPTY})

    def recognises(self, folder: Folder) -> bool:
        if any(name in folder.files for name in ENTRY_FILES):
            return True
        # An adapter's config with no weights anywhere near is a folder that has lost them.
        others = folder.files.keys() - {"training_args.bin"}
        return CONFIG in others and not folder.folders and not any(name.endswith(WEIGHT_SUFFIXES) for name in others)

    def adapter_in(self, checkpoint: Checkpoint) -> Collection[str]:
        return checkpoint.role(Role.MODEL).keys()

    def settle(self, request: Request) -> Request:
        if request.merges_lora:
            raise UsageError("--merge-lora gives a whole model, and --to peft the adapter alone; choose one")
        return super().settle(request)

    def lay_out(self, source: Checkpoint, origin: Origin, request: Request) -> Plan:
        from ckpttool.formats.peft.writer import plan

        origin.format.require_unquantised(source)
        return plan(source, origin.place, request)

    def read(self, place: Place, options: ReadOptions) -> Checkpoint:
        from ckpttool.formats.peft.reader import read

        return read(place, options)
