"""Reads and writes DCP's unconsolidated safetensors shards. They hold weights, with offsets in each file's header.

Nothing records a global shape. It is taken to be the furthest corner of any chunk.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from ckpttool.containers.nesting import parse_json
from ckpttool.containers.safetensors import read_safetensors, safetensors_segments
from ckpttool.core.arrays.boxes import Box
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.tiling import Tile
from ckpttool.core.arrays.views import crop
from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.errors import DamagedError, damaged
from ckpttool.core.findings import Code, Finding
from ckpttool.core.limits import FILES, RANKS, check_shape
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Topology, TrainingState
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.common.agreement import missing_ranks
from ckpttool.formats.common.shards import Assembled
from ckpttool.formats.dcp import HF_SHARD
from ckpttool.storage.files import File, Folder

if TYPE_CHECKING:
    from ckpttool.formats.common.dcp_store.write import TensorEntry

DIALECT = "hf-shards"
_OFFSETS = "DCP_SHARDING_INFO"


def shard_files(folder: Folder) -> dict[tuple[int, int, int], File]:
    """Returns the files by rank, part and number of parts."""
    matches = ((HF_SHARD.fullmatch(name), file) for name, file in folder.files.items())
    return {(int(match[1]) - 1, int(match[2]), int(match[3])): file for match, file in matches if match}


def _name(rank: int, part: int, parts: int) -> str:
    return f"shard-{rank + 1:05}-model-{part:05}-of-{parts:05}.safetensors"


def read(folder: Folder) -> Checkpoint:
    files = shard_files(folder)
    ranks, parts = max(rank for rank, _, _ in files) + 1, max(parts for _, _, parts in files)
    FILES.check(RANKS.check(ranks, folder.path) * parts, folder.path)
    present = {rank for rank, _, _ in files}
    if absent := [(rank, folder.path_of(_name(rank, 1, parts))) for rank in range(ranks) if rank not in present]:
        raise DamagedError(*missing_ranks(absent, ranks))
    tiles: dict[str, list[Tile]] = {}
    for file in files.values():
        image = read_safetensors(file)
        try:
            offsets = parse_json(image.metadata[_OFFSETS], file.path)
            for name, array in image.arrays.items():
                tiles.setdefault(name, []).append(Tile(tuple(map(int, offsets[name]["saved_offsets"])), array))
                if len(tiles[name][-1].start) != len(array.shape):
                    raise ValueError(name)
                check_shape(tiles[name][-1].box.stop, f"{file.path}: {name}")
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise damaged(Code.FILE_CORRUPT, f"has damaged {_OFFSETS}: {error}", file.path) from error
    return Checkpoint(
        "dcp",
        by_key(_tensor(name, found) for name, found in tiles.items()),
        TrainingState(),
        Topology(ranks=ranks),
        list(files.values()),
        dialect=DIALECT,
        findings=tuple(_absent_parts(folder, files, ranks, parts)),
        assumptions=("shapes are as far as the shards reach; the files record none",),
    )


def _absent_parts(
    folder: Folder, files: Mapping[tuple[int, int, int], File], ranks: int, parts: int
) -> Iterator[Finding]:
    """Without pipeline stages each rank writes every part. With them, no rank does."""
    grid = [(rank, part, parts) for rank in range(ranks) for part in range(1, parts + 1)]
    whole_ranks = ranks - len({at[0] for at in grid if at not in files})
    present = {part for _, part, _ in files}
    for at in grid:
        if at not in files and (whole_ranks or at[1] not in present):
            yield Finding(Code.FILE_MISSING, "is missing", folder.path_of(_name(*at)))


def _tensor(name: str, tiles: list[Tile]) -> Tensor:
    shape = tuple(map(max, zip(*(tile.box.stop for tile in tiles), strict=True)))
    array, replicas = Assembled.of(tiles[0].array.dtype, shape, tiles)
    return Tensor(Role.MODEL, name, array, replicas=replicas)


def shard_layout(entries: Mapping[str, TensorEntry], ranks: int, folder: str) -> list[OutputFile]:
    held: list[dict[str, tuple[Box, Array]]] = [{} for _ in range(ranks)]
    for name, entry in entries.items():
        for box, rank in entry.chunks:
            held[rank][name] = (box, crop(entry.array, box))
    files = []
    for rank, chunks in enumerate(held):
        offsets = json.dumps({name: {"saved_offsets": box.start} for name, (box, _) in chunks.items()})
        metadata = {_OFFSETS: offsets, "DCP_VERSION": "1.0", "format": "pt"}
        segments = safetensors_segments({name: array for name, (_, array) in chunks.items()}, metadata)
        files.append(OutputFile.of(folder + _name(rank, 1, 1), segments))
    return files
