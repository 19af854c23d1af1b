"""Recognises DCP checkpoints, and says when `dcp.load` needs no reshard."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ckpttool.containers.safetensors import is_safetensors
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.state import Part
from ckpttool.formats.base import Origin, Place, ReadOptions
from ckpttool.formats.common.dcp_store import INDEX, is_store
from ckpttool.formats.dcp import HF_SHARD, STORE_FILE, TORCHTITAN, accelerate_stores
from ckpttool.formats.trainer.format import TrainerBackEnd
from ckpttool.storage.files import Folder

if TYPE_CHECKING:
    from ckpttool.formats.plan import Outcome, Plan, Request
    from ckpttool.mapping.architecture import Model
    from ckpttool.training.counters import Counters


class Dcp(TrainerBackEnd):
    name, title = "dcp", "PyTorch DCP"
    dialects = needs_family = (TORCHTITAN,)
    own_files = STORE_FILE
    markers = (".metadata", ".metadata.json")  # the second is OLMo-core's
    implied_degrees = ()  # the index may leave any axis out

    def recognises(self, folder: Folder) -> bool:
        return is_store(folder) or bool(accelerate_stores(folder)) or any(map(HF_SHARD.fullmatch, folder.files))

    def loads_as_saved(self, checkpoint: Checkpoint) -> bool:
        """torch cannot read a DCP of safetensors back. One writer serialises all chunks alike, so the first tells."""
        if checkpoint.dialect == "hf-shards":
            return False
        for store in checkpoint.native.stores.values():
            first = next((item for tensor in store.tensors.values() for item in tensor.items), None)
            if first is not None and is_safetensors(store.folder.require(first.file), first.offset):
                return False
        return True

    def loads_at(self, checkpoint: Checkpoint, request: Request, planned: Mapping[Part, Outcome]) -> bool:
        """`dcp.load` reads any tiling, given one index for all ranks. State of single ranks is what cannot follow."""
        has_one_index = all(INDEX in store.folder.files for store in checkpoint.native.stores.values())
        return has_one_index and all(outcome.is_unchanged for outcome in planned.values())

    def keeps_codes(self, library: str, request: Request, is_reshard: bool) -> bool:
        """bitsandbytes does not run under FSDP2, and torchtitan has neither library."""
        return is_reshard or (library == "torchao" and request.to != TORCHTITAN)

    def keeps_layout(self, source: Checkpoint, request: Request) -> bool:
        return super().keeps_layout(source, request) and not (request.weights_only or request.dtype)

    def reshards_edits(self, checkpoint: Checkpoint, request: Request) -> bool:
        """A reshard copies the files in which accelerate and Lightning keep their counters, and a model's config."""
        if checkpoint.dialect == "hf-shards" or request.like:
            return False
        return not (checkpoint.native.companions.dialect or checkpoint.state.model_config)

    def state_dict_of(self, source: Checkpoint, origin: Origin, request: Request) -> Model:
        from ckpttool.mapping.architecture import Model

        return Model(source.tensors, source.state.parameters)

    def read(self, place: Place, options: ReadOptions) -> Checkpoint:
        from ckpttool.formats.dcp.read.reader import read

        return read(place, options)

    def model_of(self, source: Checkpoint, request: Request) -> Model:
        from ckpttool.formats.dcp.convert.translator import model_of

        return model_of(source, request)

    def counters_of(self, source: Checkpoint) -> Counters:
        from ckpttool.formats.dcp.convert.translator import counters_of

        return counters_of(source)

    def reshard(self, source: Checkpoint, place: Place, request: Request) -> Plan:
        from ckpttool.formats.dcp.write.writer import plan

        return plan(source, place, request)

    def from_neutral(self, model: Model, counters: Counters, request: Request) -> Plan:
        from ckpttool.formats.dcp.convert.translator import plan

        return plan(model, counters, request)
