"""Opens the legacy format's `mp_rank_*` folders, and checks that all are there and belong together."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool.containers.pickle.plain import plain
from ckpttool.containers.torch.read import TorchFile, read_torch
from ckpttool.core.checkpoint import Opaque
from ckpttool.core.errors import UnsupportedError, damaged
from ckpttool.core.findings import Code, Finding
from ckpttool.engine.fetch import number
from ckpttool.formats.common.agreement import disagreements
from ckpttool.formats.common.reading import Reading, missing_rank_files, stop_at
from ckpttool.formats.megatron import RANK_FOLDER
from ckpttool.formats.megatron.layout.grid import Grid, grid_of
from ckpttool.formats.megatron.layout.job import arguments
from ckpttool.formats.megatron.layout.settings import Settings, merged_settings
from ckpttool.formats.megatron.read.unknown_state import further_entries, larger_tensors, leave_over
from ckpttool.storage.files import File, Folder

MODEL_FILE = "model_optim_rng.pt"
OPTIMIZER_FILE = "distrib_optim.pt"
_MODEL_KEY = re.compile(r"model(\d*)")
_PER_RANK = ("optimizer", "rng_state", "rerun_state_machine")
_COUNTERS = ("iteration", "opt_param_scheduler", "checkpoint_version", "num_floating_point_operations_so_far")
_SHARED_ARGUMENTS = ("consumed_train_samples", "tensor_model_parallel_size", "pipeline_model_parallel_size")


@dataclass(frozen=True)
class RankFile:
    tp: int
    pp: int
    ep: int
    folder: Folder
    file: File
    chunks: Sequence[Mapping[str, Any]]
    """One state dict for each virtual stage."""
    optimizer: Any
    rng: Any
    rank: Any
    """Of the process that wrote it."""
    counters: Mapping[str, Any]
    """What all ranks must agree on."""
    further: Mapping[str, Any]
    """The entries beside the model, the optimizer, the generators and `args`."""


def rank_folder_name(grid: Grid, tp: int, pp: int, ep: int) -> str:
    return f"mp_rank_{tp:02d}" + f"_{pp:03d}" * (grid.pp > 1) + f"_{ep:03d}" * (grid.ep > 1)


def read_rank_files(reading: Reading, run_config: Settings | None) -> tuple[dict[str, Any], Grid, list[RankFile]]:
    """The common dict, the grid without its stages, and the files by stage, expert rank and tensor rank."""
    folder = reading.folder
    names = [name for name in folder.folders if RANK_FOLDER.fullmatch(name)]
    first = next((file for name in names if (file := folder.find(f"{name}/{MODEL_FILE}"))), None)
    saved = _checked(read_torch(first or folder.require(f"{names[0]}/{MODEL_FILE}")))
    common = {key: value for key, value in saved.items() if key not in _PER_RANK and not _MODEL_KEY.fullmatch(key)}
    grid = grid_of(merged_settings(arguments(common), run_config), (), _apparent_grid(names))
    if grid.etp != grid.tp:
        raise UnsupportedError(f"{folder.path} is a legacy checkpoint whose expert TP is not its TP")

    cells = [(tp, pp, ep) for pp, ep, tp in itertools.product(range(grid.pp), range(grid.ep), range(grid.tp))]
    paths = [f"{rank_folder_name(grid, *cell)}/{MODEL_FILE}" for cell in cells]
    stop_at(missing_rank_files(folder, enumerate(paths), len(paths)))
    return common, grid, [_rank_file(reading, folder.folders[rank_folder_name(grid, *cell)], *cell) for cell in cells]


def _apparent_grid(names: Sequence[str]) -> Grid:
    matches = [match for name in names if (match := RANK_FOLDER.fullmatch(name))]
    tp, pp, ep = (max(int(match[group] or 0) for match in matches) + 1 for group in (1, 2, 3))
    return Grid(tp, pp, ep=ep)


def _checked(loaded: TorchFile) -> dict[str, Any]:
    saved, file = loaded.value, loaded.source
    if not isinstance(saved, dict) or not all(isinstance(key, str) for key in saved) or not _chunks(saved):
        raise damaged(Code.LAYOUT_MISMATCH, "holds no model", file.path)
    if any("language_model" in chunk for chunk in _chunks(saved)):
        raise UnsupportedError(
            f"{file.path} holds a model of Megatron-LM from before Megatron Core (--use-legacy-models), which is not "
            "read; Megatron's tools/checkpoint/convert.py brings it up to date"
        )
    return saved


def _chunks(saved: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    numbered = {int(match[1] or 0): saved[key] for key in saved if (match := _MODEL_KEY.fullmatch(key))}
    return [chunk for _, chunk in sorted(numbered.items()) if isinstance(chunk, dict)]


def _rank_file(reading: Reading, folder: Folder, tp: int, pp: int, ep: int) -> RankFile:
    file = folder.require(MODEL_FILE)
    saved = _checked(reading.open(file))
    args = arguments(saved)
    counters = {"iteration": saved.get("iteration"), "scheduler": plain(saved.get("opt_param_scheduler"), number)}
    counters |= {name: args.get(name) for name in _SHARED_ARGUMENTS}
    optimizer, rng = saved.get("optimizer"), saved.get("rng_state")
    rank, further = args.get("rank"), further_entries(saved)
    return RankFile(tp, pp, ep, folder, file, _chunks(saved), optimizer, rng, rank, counters, further)


def entries_of_ranks(files: Sequence[RankFile], reading: Reading) -> dict[str, dict[str, Any]]:
    """Declares the further entries that may be each rank's own, and returns their values by key and name."""
    found = {}
    for key in dict.fromkeys(key for file in files for key in file.further if len(files) > 1 and key not in _COUNTERS):
        values = {f"{file.folder.name}.{key}": file.further[key] for file in files if key in file.further}
        tensors = {path: array for name, own in values.items() for path, array in larger_tensors(own, name).items()}
        if tensors or len(values) < len(files) or len({repr(plain(own, number)) for own in values.values()}) > 1:
            found[key], reason = values, f"each rank saves its own {key}"
            reading.opaque.append(Opaque((), reason))
            leave_over(reading, reason, tensors)
    return found


def rank_findings(files: Sequence[RankFile], grid: Grid, settings: Settings) -> Iterator[Finding]:
    for name in files[0].counters:
        # A file from another step differs in most counters, and is one fault.
        if found := list(disagreements(name, {rank.file.path: rank.counters[name] for rank in files})):
            yield from found
            break
    yield from disagreements("having an optimizer", {rank.file.path: bool(rank.optimizer) for rank in files})
    # Offline converters write every file from one process, so only distinct ranks mean something.
    if all(type(rank.rank) is int for rank in files) and len({rank.rank for rank in files}) == len(files) > 1:
        for rank in files:
            stage = rank.pp if settings.get("use_tp_pp_dp_mapping") else rank.rank // grid.stage_ranks
            expert = rank.ep if grid.ep == 1 else rank.rank // grid.tp % grid.ep
            if (rank.rank % grid.tp, stage, expert) != (rank.tp, rank.pp, rank.ep):
                message = f"was written by rank {rank.rank}, which belongs in another folder"
                yield Finding(Code.LAYOUT_MISMATCH, message, rank.file.path)
