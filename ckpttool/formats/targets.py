"""The names that `--to` takes, and which adapter speaks for an export."""

from __future__ import annotations

from ckpttool.formats import dcp, hf
from ckpttool.formats.adapter import Adapter
from ckpttool.formats.locate import ADAPTERS
from ckpttool.shards.checkpoint import Checkpoint

TARGETS = ADAPTERS | {dialect: adapter for adapter in ADAPTERS.values() for dialect in adapter.dialects}
_SPELLINGS = {"huggingface": "hf", "transformers": "hf", "h5": "hdf5", "pt": "torch", "pytorch": "torch"}


def target_name(typed: str) -> str:
    name = typed.strip().lower()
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
