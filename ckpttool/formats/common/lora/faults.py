"""Finds what can be wrong with an adapter whose files are whole."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping

from ckpttool.containers.safetensors import read_safetensors
from ckpttool.containers.torch.read import read_torch
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.findings import Code, Finding
from ckpttool.formats.common.lora import ENTRY_FILES
from ckpttool.formats.common.lora.config import Config, parameters_targeted_in, rank_of
from ckpttool.mapping.lora import Factor, bare, factor_named, in_base, magnitude_named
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
    """Each factor needs its partner, the rank that the config gives it, and under DoRA a magnitude."""
    factors = {factor: (name, a) for name, a in arrays.items() if (factor := factor_named(bare(name)))}
    for factor, (name, array) in factors.items():
        axis, rank = int(factor.letter == "B"), rank_of(config, factor.module)
        if factor.partner not in factors:
            yield Finding(Code.TENSOR_MISSING, f"a LoRA factor lacks its {factor.partner.letter}", path, (name,))
        elif len(array.shape) < 2 or not _has_rank(factor.module, array.shape[axis], config):
            message = f"a LoRA factor of shape {list(array.shape)} does not have the config's rank, {rank!r}"
            yield Finding(Code.LAYOUT_MISMATCH, message, path, (name,))
    yield from _magnitude_faults(arrays, factors, config, path)


def _has_rank(module: str, size: int, config: Config) -> bool:
    """The factors of stacked experts have the rank once for each expert."""
    ranks = (rank_of(config, name) for name in parameters_targeted_in(config, in_base(module)))
    return rank_of(config, module) in (None, size) or any(type(r) is int and r > 0 and not size % r for r in ranks)


def _magnitude_faults(
    arrays: Mapping[str, Array], factors: Mapping[Factor, tuple[str, Array]], config: Config, path: str | None
) -> Iterator[Finding]:
    magnitudes = {found[0]: (name, a) for name, a in arrays.items() if (found := magnitude_named(bare(name)))}
    outputs = {factor.module: named for factor, named in factors.items() if factor.letter == "B"}
    for module, (name, array) in magnitudes.items():
        if module not in outputs:
            yield Finding(Code.TENSOR_MISSING, "a DoRA magnitude lacks its factors", path, (name,))
        elif "peft_type" in config and not config.get("use_dora"):
            yield Finding(Code.LAYOUT_MISMATCH, "use_dora is off, so peft would skip a DoRA magnitude", path, (name,))
        elif (array.size,) != outputs[module][1].shape[:1]:
            message = f"a DoRA magnitude of shape {list(array.shape)} has not one value for each output"
            yield Finding(Code.LAYOUT_MISMATCH, message, path, (name,))
    if config.get("use_dora", bool(magnitudes)):
        code = Code.TENSOR_MISSING if magnitudes else Code.LAYOUT_MISMATCH  # without any, the config is the odd one
        for name, _ in (named for module, named in outputs.items() if module not in magnitudes):
            yield Finding(code, "a factor lacks the magnitude that DoRA needs", path, (name,))
