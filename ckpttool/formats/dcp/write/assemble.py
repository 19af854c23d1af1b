"""Turns placed items into the files of their stores."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool.containers.pickle.read import collector_paused
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.output_files import OutputFile, Segment
from ckpttool.formats.common.dcp_store.grid import EVERYWHERE, Mesh, Placed, Placement, assign_chunks
from ckpttool.formats.common.dcp_store.write import Chunk, TensorEntry, ValueEntry, store_files
from ckpttool.formats.state_dict.flatten import KeyPath


@dataclass(frozen=True)
class Leaf:
    key: str
    path: KeyPath
    content: Array | Sequence[Segment]
    """A tensor, or the bytes of an item that is none."""
    placement: Placement = EVERYWHERE
    value: Any = None
    """What `content` was made from, for a writer that pickles many leaves together."""

    @property
    def placed(self) -> Placed:
        own = self.content
        return Placed(self.placement, own.shape, own.nbytes) if isinstance(own, Array) else Placed(self.placement)

    def entry(self, chunks: Sequence[Chunk]) -> TensorEntry | ValueEntry:
        own = self.content
        return TensorEntry(own, chunks) if isinstance(own, Array) else ValueEntry(own, chunks[0].rank)


def entries_of(leaves: Iterable[Leaf], mesh: Mesh) -> dict[str, TensorEntry | ValueEntry]:
    contents = {leaf.key: leaf for leaf in leaves}
    placed = assign_chunks({key: leaf.placed for key, leaf in contents.items()}, mesh)
    return {key: contents[key].entry(chunks) for key, chunks in placed.items()}


@collector_paused()
def files_of_store(
    leaves: Sequence[Leaf],
    mesh: Mesh,
    folder: str,
    with_paths: bool = True,
    attributes: Mapping[str, Any] | None = None,
    old_names: bool = False,
) -> list[OutputFile]:
    paths = {leaf.key: leaf.path for leaf in leaves} if with_paths else None
    return store_files(entries_of(leaves, mesh), mesh.ranks, folder, paths, attributes, old_names)


def launch_settings(mesh: Mesh, titan: bool) -> dict[str, Any]:
    shards = mesh.dp // mesh.replicate
    if not titan:
        sizes = {"pp": mesh.pp, "dp_replicate": mesh.replicate, "dp_shard": shards, "tp": mesh.tp}
        return {"world_size": mesh.ranks} | {axis: n for axis, n in sizes.items() if n > 1 or axis == "dp_shard"}
    return {
        "NGPU": mesh.ranks,
        "parallelism.data_parallel_shard_degree": shards,
        "parallelism.data_parallel_replicate_degree": mesh.replicate,
        "parallelism.tensor_parallel_degree": mesh.tp,
        "parallelism.pipeline_parallel_degree": mesh.pp,
    }
