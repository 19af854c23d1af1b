"""Finds which ranks wrote a checkpoint, and whether the files of all of them are there."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckpttool.containers.torch.read import read_torch
from ckpttool.core.arrays.dtypes import BFLOAT16
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.errors import UnsupportedError, damaged
from ckpttool.core.findings import Code, Finding
from ckpttool.core.limits import RANKS
from ckpttool.formats.common.reading import mismatch, missing_rank_files, stop_at
from ckpttool.formats.deepspeed import names
from ckpttool.formats.deepspeed.config import SavedLayout, decoded
from ckpttool.formats.deepspeed.read.context import Reading, as_mapping, entry
from ckpttool.storage.files import File, Folder


@dataclass(frozen=True)
class Grid:
    dp: int
    tp: int
    pp: int
    is_pipeline: bool
    is_stage3: bool
    is_universal: bool
    model_files: list[list[File]]
    """By model-parallel rank; then by data-parallel rank at stage 3, and otherwise just one."""
    optimizer_files: list[list[File]]
    """By model-parallel and data-parallel rank. The inner lists are empty if the optimizer is not sharded."""


def find_grid(reading: Reading) -> Grid:
    folder = reading.folder
    optimizers = {(bool(m[1]), int(m[3]), int(m[2])): file for m, file in names.matching(names.OPTIMIZER, folder)}
    is_universal = names.UNIVERSAL_FOLDER in folder.folders and not optimizers
    first = _first_model_file(folder, optimizers)
    saved, is_stage3 = as_mapping(read_torch(first).value, first), bool(names.RANK_MODEL.fullmatch(first.name))
    dp, mp = entry(saved, "dp_world_size", int, first), entry(saved, "mp_world_size", int, first)
    if min(dp, mp) < 1:
        raise mismatch(f"records {dp} data-parallel and {mp} model-parallel ranks", first)
    RANKS.check(dp * mp, first.path)
    settings = decoded(saved.get("ds_config"), SavedLayout, first.path)
    _refuse_other_layouts(saved, settings.zero_optimization.mics_shard_size, folder, first)
    tp = _tensor_parallel_size(saved, folder, first)

    is_sharded = not is_universal and (saved.get("param_shapes") is not None or _has_shards(saved, optimizers))
    bf16 = _prefix(saved, settings, optimizers)
    stored = {place: file.name for place, file in optimizers.items()}  # old releases spell them otherwise
    model_names = [[names.model_file(m, d) for d in (range(dp) if is_stage3 else [None])] for m in range(mp)]
    holders = range(dp if is_sharded and reading.options.optimizer else 0)
    shard_names = [[stored.get((bf16, m, d)) or names.optimizer_file(m, d, bf16) for d in holders] for m in range(mp)]
    wanted = ((m, d, name) for own in (model_names, shard_names) for m in range(mp) for d, name in enumerate(own[m]))
    stop_at(missing_rank_files(folder, (((m // tp * dp + d) * tp + m % tp, n) for m, d, n in sorted(wanted)), dp * mp))
    models, shards = ([list(map(folder.require, row)) for row in own] for own in (model_names, shard_names))
    reading.findings += _stale_model_files(folder, is_stage3, mp)
    return Grid(dp, tp, mp // tp, saved.get("module") is None, is_stage3, is_universal, models, shards)


def _first_model_file(folder: Folder, optimizers: Mapping[tuple[bool, int, int], File]) -> File:
    shared, by_rank = ([file for _, file in names.matching(own, folder)] for own in (names.MODEL, names.RANK_MODEL))
    is_stage3 = bool(by_rank) and not shared
    if optimizers and bool(shared) == bool(by_rank):  # saved over another stage's files, or both kinds are lost
        file = max(optimizers.values(), key=lambda file: file.modified_ns)
        is_stage3 = "fp32_flat_groups" in entry(read_torch(file).value, "optimizer_state_dict", dict, file)
    if files := by_rank if is_stage3 else shared:
        return files[0]
    if not folder.files:
        raise damaged(Code.SAVE_INCOMPLETE, "holds no model file; the save did not finish", folder.path)
    raise damaged(Code.FILE_MISSING, "is missing", folder.path_of(names.model_file(0, 0 if is_stage3 else None)))


def _refuse_other_layouts(saved: Mapping[str, Any], shard_size: int, folder: Folder, file: File) -> None:
    unsupported = {
        "AutoEP": saved.get("ds_autoep_layers") or saved.get("autoep_layers"),
        "MiCS": 0 < shard_size < saved["dp_world_size"],
        "the first MoE layout (expert_N files)": names.OLD_EXPERT_FILE in folder.files,
    }
    for what in filter(unsupported.get, unsupported):
        raise UnsupportedError(f"{file.path} was saved with {what}, which ckpttool does not read")


def _tensor_parallel_size(saved: Mapping[str, Any], folder: Folder, file: File) -> int:
    mp: int = saved["mp_world_size"]
    if (degrees := saved.get("checkpoint_parallel_dimensions")) is not None:
        tp = entry(degrees, "tp_degree", int, file)
        if tp < 1 or tp * entry(degrees, "pp_degree", int, file) != mp:
            raise UnsupportedError(f"{file.path} was saved with Ulysses sequence parallelism, which is not supported")
        return tp
    if saved.get("module") is not None:
        return mp
    # Old releases do not record how a pipeline's ranks divide. Its layer files are numbered by tensor-parallel rank.
    seen = 1 + max((int(match[2] or 0) for match, _ in names.matching(names.LAYER, folder)), default=0)
    return next((tp for tp in range(seen, mp) if mp % tp == 0), mp)


def _has_shards(saved: Mapping[str, Any], optimizers: Mapping[tuple[bool, int, int], File]) -> bool:
    """Without `param_shapes`: an early release, or a bf16 pipeline at stage 0, which repeats rank 0's shard here."""
    optimizer = saved.get("optimizer")
    return "base_optimizer_state" in optimizer if isinstance(optimizer, Mapping) else bool(optimizers)


def _prefix(saved: Mapping[str, Any], settings: SavedLayout, optimizers: Mapping[tuple[bool, int, int], File]) -> bool:
    """Whether the optimizer files start with `bf16_`. DeepSpeed tries the kind of its own dtype first."""
    found = {bf16 for bf16, _, _ in optimizers}
    if len(found) == 1:
        return found.pop()
    module = saved.get("module")
    weights = module.values() if isinstance(module, Mapping) else ()
    is_bf16 = any(isinstance(weight, Array) and weight.dtype is BFLOAT16 for weight in weights)
    return is_bf16 or settings.bf16.enabled


def _stale_model_files(folder: Folder, is_stage3: bool, mp: int) -> list[Finding]:
    """DeepSpeed finds model files by pattern, and takes their number for the model-parallel size."""
    pattern = names.RANK_MODEL if is_stage3 else names.MODEL
    message = f"is left from another save: this one has {mp} model-parallel ranks, and DeepSpeed counts these files"
    stale = (file for match, file in names.matching(pattern, folder) if int(match.groups()[-1]) >= mp)
    return [Finding(Code.FILE_STALE, message, file.path) for file in stale]
