"""Lists the formats: those that ship, and those that other packages add through an entry point."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from importlib.metadata import entry_points
from typing import cast

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UsageError
from ckpttool.formats.base import FileFormat, Format, Origin, Place
from ckpttool.formats.dcp.format import Dcp
from ckpttool.formats.deepspeed.format import DeepSpeed
from ckpttool.formats.fsdp.format import Fsdp
from ckpttool.formats.hf.format import HuggingFace
from ckpttool.formats.megatron.format import Megatron
from ckpttool.formats.nanotron.format import Nanotron
from ckpttool.formats.nemo.format import Nemo
from ckpttool.formats.orbax.format import Orbax
from ckpttool.formats.peft.format import Peft
from ckpttool.formats.single.format import Hdf5, OneFile, Safetensors, Torch
from ckpttool.formats.titan.format import TorchCheckpointing
from ckpttool.formats.trainer.format import Trainer
from ckpttool.storage.files import File


def _added() -> Iterator[Format]:
    """Yields the formats of other packages. One that is broken must not stop the commands on all the others."""
    for entry in entry_points(group="ckpttool.formats"):
        try:
            yield entry.load()()
        except Exception as error:
            warnings.warn(f"the format {entry.name} is left out, as it fails to load: {error!r}", stacklevel=1)


# Specific before general: a Megatron folder is a DCP folder too, and a Trainer's holds a Hugging Face model.
_SHARDED = (Fsdp, Megatron, DeepSpeed, Nanotron, Dcp, TorchCheckpointing, Orbax)
_SHIPPED = (*_SHARDED, HuggingFace, Peft, Nemo, Safetensors, Torch, Hdf5, Trainer)
FORMATS = (*_added(), *(kind() for kind in _SHIPPED))
TARGETS = {name: format for format in FORMATS for name in (format.name, *format.dialects)}
"""The formats by the names that `--to` knows."""
WRITTEN = [name for name, format in TARGETS.items() if not format.is_read_only]
MODEL_FOLDER, PLAIN_EXPORT = HuggingFace.name, Safetensors.name
"""The formats that hold a model for `from_pretrained`, and any model under its own names."""
_FILE_FORMATS = [format for format in FORMATS if isinstance(format, FileFormat)]


def target_name(typed: str) -> str:
    """Returns the key in `TARGETS` for a format as a user typed it."""
    names = {_letters(name): name for name in TARGETS} | {word: f.name for f in FORMATS for word in f.spellings}
    if _letters(typed) not in names:
        raise UsageError(f"unknown format {typed!r}; use one of {', '.join(WRITTEN)}")
    TARGETS[names[_letters(typed)]].require_written()
    return names[_letters(typed)]


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def format_of(checkpoint: Checkpoint) -> Format:
    return TARGETS[checkpoint.format]


def variant_of(checkpoint: Checkpoint) -> str:
    return format_of(checkpoint).variant_of(checkpoint)


def format_by_suffix(file: File) -> FileFormat | None:
    return next((f for f in _FILE_FORMATS if file.name.rpartition(".")[2].lower() in f.suffixes), None)


def format_of_file(file: File) -> FileFormat | None:
    """Tells by content. The suffix decides only for a file too damaged to tell, so that it is reported as damaged."""
    return next((format for format in _FILE_FORMATS if format.recognises_file(file)), None) or format_by_suffix(file)


def format_of_state_file(name: str) -> OneFile:
    """Returns the format of a file that a trainer saved beside its model."""
    return cast(OneFile, TARGETS[Safetensors.name if name.endswith(".safetensors") else Torch.name])


def namer_of(checkpoint: Checkpoint) -> Format:
    """Returns the format whose names the tensors have. An export keeps those of the format that it came from."""
    return TARGETS.get(checkpoint.names_from or "", format_of(checkpoint))


def origin_of(checkpoint: Checkpoint, place: Place) -> Origin:
    own = format_of(checkpoint)
    # A user's own `torch.save` keeps its counters as DCP does.
    return Origin(place, own, namer_of(checkpoint), TARGETS[Dcp.name] if own.is_export else own)
