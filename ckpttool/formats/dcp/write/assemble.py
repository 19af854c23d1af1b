"""From placed items to the files of their stores."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool.containers.pickle.read import collector_paused
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.output_files import OutputFile, Segment
from ckpttool.formats.common.dcp_store.grid import EVERYWHERE, Mesh, Placed, Placement, assign_chunks
from ckpttool.formats.common.dcp_store.write import TensorEntry, ValueEntry, store_files
from ckpttool.formats.state_dict.flatten import KeyPath


@dataclass(frozen=True)
class Leaf:
    key: str
    path: KeyPath
    content: Array | Sequence[Segment]
    """A tensor, or the bytes of an item that is none."""
    placement: Placement = EVERYWHERE


def entries_of(leaves: Iterable[Leaf], mesh: Mesh) -> dict[str, TensorEntry | ValueEntry]:
    contents = {leaf.key: leaf for leaf in leaves}
    placed = {
        key: Placed(leaf.placement, leaf.content.shape, leaf.content.nbytes)
        if isinstance(leaf.content, Array)
        else Placed(leaf.placement)
        for key, leaf in contents.items()
    }
    return {
        key: TensorEntry(content, chunks)
        if isinstance(content := contents[key].content, Array)
        else ValueEntry(content, chunks[0].rank)
        for key, chunks in assign_chunks(placed, mesh).items()
    }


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
