"""Find and open the three files of every rank. Only rank 0's pickles are kept whole."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckpttool.containers.text import read_json
from ckpttool.core.errors import DamagedError, UnsupportedError, UsageError, damaged
from ckpttool.core.findings import Code, Finding, some_of
from ckpttool.core.limits import RANKS
from ckpttool.formats.common.reading import Reading, missing_rank_files, stop_at
from ckpttool.formats.fsdp import FACTS, KINDS, MODEL, OPTIMIZER, RANK_FILE, rank_file_name
from ckpttool.formats.fsdp.shares import Holder
from ckpttool.storage.files import File, Folder
from ckpttool.training.optimizers.low_bit import decoded


@dataclass(frozen=True)
class RankFiles:
    world: int
    facts: Mapping[str, Any]
    files: Mapping[str, list[File]]
    """By kind and rank. A kind that the job did not save is left out."""
    first: dict[str, Any] = field(default_factory=dict)
    """By kind: what rank 0 saved."""
    contents: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By kind and path, in the order of the ranks. Weights and optimizer state are `Share`s."""


def open_ranks(reading: Reading) -> RankFiles:
    ranks = _listed(reading.folder, KINDS if reading.options.optimizer else (MODEL,))
    faults: list[Finding] = []
    for kind, files in ranks.files.items():
        for rank, file in enumerate(files):
            try:
                saved = reading.open(file)
                if not isinstance(saved.value, Mapping):
                    raise UnsupportedError(f"{file.path} holds no state dict")
                content = _with_shares(kind, Holder(file, rank, ranks.world), saved.value)
            except DamagedError as error:
                faults += error.findings
                continue
            ranks.first.setdefault(kind, saved.value)
            ranks.contents.setdefault(kind, {})[file.path] = content
    stop_at(faults)
    reading.claim(reading.folder.files.get(FACTS))
    return ranks


def _listed(folder: Folder, kinds: Sequence[str]) -> RankFiles:
    facts = read_json(folder.files[FACTS]) if FACTS in folder.files else {}
    found = [match for name in folder.files if (match := RANK_FILE.fullmatch(name))]
    worlds = sorted({int(match[2]) for match in found})
    if not worlds:
        raise damaged(Code.SAVE_INCOMPLETE, "holds no rank's files; the save crashed or is still running", folder.path)
    world = facts.get("world_size", worlds[0])
    if world not in worlds:
        message = f"gives the world size {world!r}, and the files are of {some_of(worlds)}"
        raise damaged(Code.LAYOUT_MISMATCH, message, folder.path_of(FACTS))
    if len(worlds) > 1 and "world_size" not in facts:
        raise UsageError(f"{folder.path} holds files of the world sizes {some_of(worlds)}; give each save a folder")
    RANKS.check(world, folder.path)
    saved = {MODEL} | {match[1] for match in found if int(match[2]) == world}
    names = {kind: [rank_file_name(kind, world, rank) for rank in range(world)] for kind in kinds if kind in saved}
    stop_at(missing_rank_files(folder, (pair for own in names.values() for pair in enumerate(own)), world))
    return RankFiles(world, facts, {kind: [folder.files[name] for name in own] for kind, own in names.items()})


def _with_shares(kind: str, holder: Holder, saved: Mapping[str, Any]) -> Mapping[str, Any]:
    if kind != OPTIMIZER:
        return {name: holder.share(name, value) for name, value in saved.items()} if kind == MODEL else saved
    if not {"state", "param_groups"} <= saved.keys():
        raise UnsupportedError(f"{holder.file.path} does not hold the state dict of one torch optimizer")

    def opened(index: object, name: str, value: Any) -> Any:
        is_counter = name == "step" or getattr(value, "shape", None) == ()
        try:
            return value if is_counter else holder.share(f"{name} of parameter {index}", value)
        except UnsupportedError:
            return value  # the optimizer's reader sets it aside

    state = {i: {key: opened(i, key, v) for key, v in decoded(own).items()} for i, own in saved["state"].items()}
    return {**saved, "state": state}
