"""Recognises Hugging Face model folders, and chooses how to write one."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ckpttool.core.arrays.records import read_bytes
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UsageError
from ckpttool.formats.base import ModelFolder, Origin, Place, ReadOptions
from ckpttool.formats.hf import CONFIG, ENTRY_FILES, OWN_FILES, SHARD, WEIGHT_SUFFIXES, is_document
from ckpttool.storage.files import Folder

if TYPE_CHECKING:
    from ckpttool.formats.plan import Plan, Request
    from ckpttool.mapping.architecture import Model
    from ckpttool.training.counters import Counters


class HuggingFace(ModelFolder):
    name, title = "hf", "Hugging Face"
    spellings = ("huggingface", "transformers")
    own_files = OWN_FILES
    needs_family = (name,)

    def recognises(self, folder: Folder) -> bool:
        if any(SHARD.fullmatch(name) or (name in ENTRY_FILES and name.endswith(".json")) for name in folder.files):
            return True
        if any(name in folder.files for name in ENTRY_FILES):
            return CONFIG in folder.files or "generation_config.json" in folder.files
        # A model's config with no weights anywhere near is a folder that has lost them.
        config = folder.files.get(CONFIG)
        bare = not folder.folders and not any(name.endswith(WEIGHT_SUFFIXES) for name in folder.files)
        return bool(bare and config and b'"model_type"' in read_bytes(config, 0, min(config.size, 1 << 20)))

    def settle(self, request: Request) -> Request:
        if request.quantise_like and request.dtype:
            raise UsageError("--quantise-like gives each weight its type, so --dtype does not apply")
        return replace(super().settle(replace(request, quantise_like=None)), quantise_like=request.quantise_like)

    def lay_out(self, source: Checkpoint, origin: Origin, request: Request) -> Plan:
        """A folder keeps its names if it is of no known family, or if its values were merged or dequantised."""
        from ckpttool.formats.hf.writer import as_it_is, needs_no_family

        if origin.names is not self or not (
            request.has_new_values or request.scheme or needs_no_family(source, request)
        ):
            return super().lay_out(source, origin, request)
        self.admit(source, origin, request)
        return as_it_is(source, request)

    def describes_model(self, file_name: str) -> bool:
        return is_document(file_name) and not file_name.endswith(".index.json")

    def model_of(self, source: Checkpoint, request: Request) -> Model:
        from ckpttool.formats.common.own_names import stored_model

        return stored_model(source, request, is_saved=True)

    def read(self, place: Place, options: ReadOptions) -> Checkpoint:
        from ckpttool.formats.hf.reader import read

        return read(place, options)

    def from_neutral(self, model: Model, counters: Counters, request: Request) -> Plan:
        from ckpttool.formats.hf import translator, writer

        return writer.of_own_class(model, request) if model.config else translator.plan(model, counters, request)
