"""The list of formats, and the way from a name or a checkpoint to its adapter and that adapter's modules."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, cast

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.formats import dcp, deepspeed, fsdp, hf, megatron, nanotron, peft, single, trainer
from ckpttool.formats.base import Adapter, Reader, Writer
from ckpttool.formats.common.given_order import MindingOrder

if TYPE_CHECKING:
    from ckpttool.formats.common.neutral import Translator

# Specific before general: a Megatron folder is a DCP folder too, and a Trainer's holds a Hugging Face model.
FOLDER_ADAPTERS: tuple[Adapter, ...] = tuple(
    package.ADAPTER for package in (fsdp, megatron, deepspeed, nanotron, dcp, hf, peft)
)
ADAPTERS = {adapter.name: adapter for adapter in (*FOLDER_ADAPTERS, *single.ADAPTERS)}
_DIALECTS = {dialect: adapter for adapter in ADAPTERS.values() for dialect in adapter.dialects}
TARGETS = ADAPTERS | _DIALECTS | {trainer.ADAPTER.name: trainer.ADAPTER}
"""By the names that `--to` takes."""
_SPELLINGS = {
    **dict.fromkeys(("huggingface", "transformers"), "hf"),
    **dict.fromkeys(("megatronlm", "megatroncore", "mcore"), "megatron"),
    **dict.fromkeys(("pt", "pth", "pytorch"), "torch"),
    "h5": "hdf5",
    "safetensor": "safetensors",
}


def _module(adapter: Adapter, folder: str, name: str) -> str:
    is_nested = adapter.name in ("dcp", "deepspeed", "megatron", "nanotron")
    return f"{adapter.package}.{folder}.{name}" if is_nested else f"{adapter.package}.{name}"


def reader_of(adapter: Adapter) -> Reader:
    return MindingOrder(cast(Reader, importlib.import_module(_module(adapter, "read", "reader"))))


def writer_of(adapter: Adapter) -> Writer:
    return cast(Writer, importlib.import_module(_module(adapter, "write", "writer")))


def translator_of(adapter: Adapter) -> Translator:
    return cast("Translator", importlib.import_module(_module(adapter, "convert", "translator")))


def target_name(typed: str) -> str:
    name = "".join(filter(str.isalnum, typed.lower()))
    return _SPELLINGS.get(name, name)


def variant_of(checkpoint: Checkpoint) -> str:
    return ADAPTERS[checkpoint.format].variant_of(checkpoint)


def namer_of(checkpoint: Checkpoint) -> Adapter:
    """An export is named as the format that it came from names things, and a user's own file as transformers does."""
    adapter = ADAPTERS.get(checkpoint.names_from or "", ADAPTERS[checkpoint.format])
    return hf.ADAPTER if adapter.is_one_file else adapter


def counter_of(checkpoint: Checkpoint) -> Adapter:
    """A user's own `torch.save` keeps its counters as DCP does."""
    adapter = ADAPTERS[checkpoint.format]
    return dcp.ADAPTER if adapter.is_export else adapter
