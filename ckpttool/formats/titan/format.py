"""Recognises the saves of torchtitan's own checkpointer. Its tensors have the names that they have in DCP."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.formats.base import Format, Origin, Place, ReadOptions
from ckpttool.formats.dcp import TORCHTITAN
from ckpttool.formats.dcp.format import Dcp
from ckpttool.formats.titan import INDEX, MODEL, NAME, RANK_FILE, SCHEDULER, TITLE, TRAIN_STATE
from ckpttool.storage.files import Folder

if TYPE_CHECKING:
    from ckpttool.formats.plan import Plan, Request
    from ckpttool.mapping.architecture import Model
    from ckpttool.training.counters import Counters


class TorchCheckpointing(Format):
    name, title = NAME, TITLE
    own_files = RANK_FILE
    markers = (INDEX,)
    needs_family = (TORCHTITAN,)

    def recognises(self, folder: Folder) -> bool:
        items = {match[1] for name in folder.files if (match := RANK_FILE.fullmatch(name))}
        # Many jobs save a `model_0.pt`, so a save that lacks its index must show torchtitan's other items.
        return MODEL in items and (INDEX in folder.files or {TRAIN_STATE, SCHEDULER} <= items)

    def read(self, place: Place, options: ReadOptions) -> Checkpoint:
        from ckpttool.formats.titan.reader import read

        return read(place, options)

    def model_of(self, source: Checkpoint, request: Request) -> Model:
        return Dcp().model_of(source, request)

    def counters_of(self, source: Checkpoint) -> Counters:
        return Dcp().counters_of(source)

    def state_dict_of(self, source: Checkpoint, origin: Origin, request: Request) -> Model:
        return Dcp().state_dict_of(source, origin, request)

    def keeps_layout(self, source: Checkpoint, request: Request) -> bool:
        return super().keeps_layout(source, request) and not (request.weights_only or request.dtype)

    def reshard(self, source: Checkpoint, place: Place, request: Request) -> Plan:
        from ckpttool.formats.titan.writer import plan

        return plan(source, place, request)

    def lay_out(self, source: Checkpoint, origin: Origin, request: Request) -> Plan:
        return super().lay_out(source, origin, replace(request, to=TORCHTITAN))

    def from_neutral(self, model: Model, counters: Counters, request: Request) -> Plan:
        from ckpttool.formats.titan.translator import plan

        return plan(model, counters, request)
