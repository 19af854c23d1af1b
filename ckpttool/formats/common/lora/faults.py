"""Finds what can be wrong with an adapter whose files are whole."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping

from ckpttool.containers.safetensors import read_safetensors
from ckpttool.containers.torch.read import read_torch
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.findings import Code, Finding
from ckpttool.formats.common.lora import ENTRY_FILES
from ckpttool.formats.common.lora.config import Config, rank_of
from ckpttool.mapping.lora import bare, factor_named
from ckpttool.storage.files import File, Folder


def is_empty(arrays: Mapping[str, Array]) -> bool:
    """Under ZeRO-3 a parameter that was not gathered is saved with no elements, or left out."""
    return not arrays or any(not array.size for name, array in arrays.items() if factor_named(name))


def empty_file(file: File, run: str | None = None) -> Finding:
    """Reports an adapter file without weights. `run` is the checkpoint that still holds them."""
    command = f"ckpttool convert {shlex.quote(run) if run else 'CHECKPOINT'} OUT --to peft"
    message = f"lacks the adapter's weights; recover them from the training checkpoint with `{command}`"
    return Finding(Code.ADAPTER_EMPTY, message, file.path)


def empty_files_beside(home: Folder) -> Iterator[Finding]:
    """Checks a trainer's folder, which has the adapter once for peft and once in the engine's own files."""
    for file in (home.files[name] for name in ENTRY_FILES if name in home.files):
        if not file.size:
            yield empty_file(file, home.path)
            continue
        saved = read_safetensors(file).arrays if file.name.endswith(".safetensors") else read_torch(file).value
        if isinstance(saved, Mapping) and is_empty({k: v for k, v in saved.items() if isinstance(v, Array)}):
            yield empty_file(file, home.path)


def factor_faults(arrays: Mapping[str, Array], config: Config, path: str | None) -> Iterator[Finding]:
    """Each factor of plain LoRA needs its partner, and the rank that the config gives it."""
    factors = {factor: (name, a) for name, a in arrays.items() if (factor := factor_named(bare(name)))}
    for factor, (name, array) in factors.items():
        axis, rank = int(factor.letter == "B"), rank_of(config, factor.module)
        if factor.partner not in factors:
            yield Finding(Code.TENSOR_MISSING, f"a LoRA factor lacks its {factor.partner.letter}", path, (name,))
        elif len(array.shape) < 2 or rank not in (None, array.shape[axis]):
            message = f"a LoRA factor of shape {list(array.shape)} does not have the config's rank, {rank!r}"
            yield Finding(Code.LAYOUT_MISMATCH, message, path, (name,))
