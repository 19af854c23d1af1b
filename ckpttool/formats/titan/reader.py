"""Joins the ranks' files of each item into one state dict."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckpttool.containers.pickle.plain import plain
from ckpttool.containers.pickle.read import collector_paused
from ckpttool.containers.pickle.walk import subclass_name
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.tiling import Tile
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError, UnsupportedError, damaged
from ckpttool.core.findings import Code, Finding
from ckpttool.core.grouping import nested
from ckpttool.engine.fetch import number
from ckpttool.formats.base import Place, ReadOptions
from ckpttool.formats.common.agreement import disagreements
from ckpttool.formats.common.opaque import fingerprint
from ckpttool.formats.common.reading import Reading, mismatch, missing_rank_files, stop_at
from ckpttool.formats.common.shards import Assembled
from ckpttool.formats.fsdp.shares import DTENSOR, attributes
from ckpttool.formats.fsdp.shares import field as mesh_field
from ckpttool.formats.state_dict.flatten import KeyPath, flattened, joined
from ckpttool.formats.state_dict.interpret import Meaning, interpret
from ckpttool.formats.titan import DATALOADER, INDEX, MODEL, NAME, RANK_FILE, SCHEDULER, TRAIN_STATE, rank_file_name
from ckpttool.formats.titan.index import Index, Spread, read_index
from ckpttool.storage.files import File

_SAME_ON_ALL_RANKS = re.compile(
    r"optimizer\.(state\..*\.step|param_groups\..*)|train_state\.step|lr_scheduler\.last_epoch"
)


@dataclass
class Saved:
    index: Index
    files: dict[str, Sequence[File]] = field(default_factory=dict)
    """By item and rank."""
    leaves: dict[KeyPath, Any] = field(default_factory=dict)
    replicas: dict[KeyPath, tuple[Tile, ...]] = field(default_factory=dict)
    of_ranks: set[str] = field(default_factory=set)
    """The items in which each rank has state of its own, besides a dataloader's."""
    meaning: Meaning | None = None


@collector_paused()
def read(place: Place, options: ReadOptions) -> Checkpoint:
    folder, reading = place.folder, Reading(place.folder, options)
    if INDEX not in folder.files:
        raise damaged(Code.SAVE_INCOMPLETE, "is missing: the save crashed or is still running", folder.path_of(INDEX))
    reading.claim(folder.files[INDEX])
    saved = Saved(read_index(folder.files[INDEX]))
    world = saved.index.world
    counts = Counter(
        match[1] for name in folder.files if (match := RANK_FILE.fullmatch(name)) and int(match[2]) < world
    )
    # A user's own file may have such a name too, as `sample_0.pt` does.
    found = (
        item for item, count in counts.items() if item in (TRAIN_STATE, SCHEDULER, DATALOADER) or 2 * count > world
    )
    items = dict.fromkeys((*saved.index.items, *found)) if options.optimizer else [MODEL]
    wanted = ((rank, rank_file_name(item, rank)) for item in items for rank in range(world))
    stop_at(missing_rank_files(folder, wanted, world))
    for item in items:
        saved.files[item] = [folder.files[rank_file_name(item, rank)] for rank in range(world)]
        _add_item(reading, saved, item)

    saved.meaning = interpret(saved.leaves, options, saved.replicas)
    whole = saved.meaning.checkpoint
    reading.findings += whole.findings
    reading.assume(*whole.assumptions)
    reading.unresolved, reading.opaque = whole.unresolved, list(whole.opaque)
    return reading.checkpoint(NAME, whole.tensors.values(), whole.state, saved.index.topology, native=saved)


def _add_item(reading: Reading, saved: Saved, item: str) -> None:
    files, spreads = saved.files[item], saved.index.items.get(item, {})
    held = nested(_leaves_of(reading, files))
    if lost := sorted(spreads.keys() - set(map(joined, held))):
        raise damaged(
            Code.TENSOR_MISSING, f"lists tensors that no {item} file holds", reading.folder.path_of(INDEX), *lost
        )
    for inner, by_rank in held.items():
        path, spread, first = (item, *inner), spreads.get(joined(inner)), next(iter(by_rank.values()))
        if spread and not spread.is_plain:
            saved.leaves[path], saved.replicas[path] = _assembled(joined(path), spread, by_rank, files)
        elif spread is None and subclass_name(first) == DTENSOR:
            if item not in saved.index.items:
                raise UnsupportedError(f"{files[0].path} holds DTensors, and the index does not place this item")
            raise damaged(Code.TENSOR_MISSING, "does not place a tensor", reading.folder.path_of(INDEX), joined(path))
        elif _SAME_ON_ALL_RANKS.fullmatch(joined(path)):
            copies = {files[rank].path: plain(value, number) for rank, value in by_rank.items()}
            reading.findings += disagreements(joined(path), copies)
            saved.leaves[path] = first
        elif item in saved.index.items and isinstance(first, Array):
            # Under pipeline parallelism only one stage has a plain tensor, whatever the index says.
            tiles = [Tile(copy.box.start, copy) for copy in by_rank.values()]
            if any((tile.array.dtype, tile.array.shape) != (first.dtype, first.shape) for tile in tiles):
                raise damaged(
                    Code.LAYOUT_MISMATCH, "the ranks differ in a tensor's shape", reading.folder.path, joined(path)
                )
            saved.leaves[path], saved.replicas[path] = first, tuple(tiles[1:])
        elif item in (TRAIN_STATE, DATALOADER) or len(set(map(fingerprint, by_rank.values()))) == 1:
            saved.leaves[path] = first  # each rank counts its own tokens, and a dataloader's keys name their rank
        else:
            saved.of_ranks.add(item)
            saved.leaves |= {(item, f"rank_{rank}", *inner): value for rank, value in by_rank.items()}


def _leaves_of(reading: Reading, files: Sequence[File]) -> Iterator[tuple[KeyPath, int, Any]]:
    faults: list[Finding] = []
    for rank, file in enumerate(files):
        try:
            yield from ((path, rank, value) for path, value in flattened(reading.open(file).value).items())
        except DamagedError as error:
            faults += error.findings
    stop_at(faults)


def _assembled(name: str, spread: Spread, by_rank: Mapping[int, Any], files: Sequence[File]) -> Assembled:
    tiles = []
    for rank in dict.fromkeys((*spread.mesh.ranks, *by_rank)):
        if rank not in by_rank:
            raise damaged(Code.TENSOR_MISSING, "lacks a tensor that the index gives it", files[rank].path, name)
        if rank not in spread.mesh.positions:
            raise mismatch("holds a tensor that the index gives to other ranks", files[rank], name)
        local, box = _local(by_rank[rank], spread.mesh.positions[rank], files[rank], name), spread.box_of(rank)
        if local.dtype is not spread.dtype or (local.shape != box.shape and (local.size or box.size)):
            message = f"holds {local.dtype} {list(local.shape)} where the index expects {spread.dtype} {box}"
            raise mismatch(message, files[rank], name)
        tiles += [Tile(box.start, local)] if box.size else []
    return Assembled.of(spread.dtype, spread.shape, tiles)


def _local(value: Any, position: tuple[int, ...], file: File, name: str) -> Array:
    """A DTensor that the job pickled records where its rank lies in the mesh, which shows swapped files."""
    if subclass_name(value) == DTENSOR:
        own = attributes(value.args[3])
        value, spec = own["_local_tensor"], own.get("_spec")
        recorded = mesh_field(spec.fields["mesh"], "coordinate_on_dim") if spec else None
        if recorded is not None and tuple(recorded) != position:
            raise mismatch(f"was written by the rank at {list(recorded)} of the mesh, not {list(position)}", file, name)
    if not isinstance(value, Array):
        raise UnsupportedError(f"{file.path} holds {name} as a {subclass_name(value) or 'value'}, which is not read")
    return value
