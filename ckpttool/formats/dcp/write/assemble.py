"""Turns placed items into the files of their stores."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckpttool.containers.pickle.read import collector_paused
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.views import crop
from ckpttool.core.output_files import OutputFile, Segment
from ckpttool.formats.common.dcp_store.grid import EVERYWHERE, Mesh, Placed, Placement, assign_chunks
from ckpttool.formats.common.dcp_store.write import Chunk, TensorEntry, ValueEntry, store_files
from ckpttool.formats.state_dict.flatten import KeyPath
from ckpttool.formats.state_dict.optimizer import split_path
from ckpttool.training.optimizers.low_bit import RATES, TORCHAO, Coder, as_tensor

_SCHEDULED_RATES = ("base_lrs", "_last_lr")


@dataclass(frozen=True)
class Leaf:
    key: str
    path: KeyPath
    content: Array | Sequence[Segment]
    """A tensor, or the bytes of an item that is none."""
    placement: Placement = EVERYWHERE
    value: Any = None
    """What `content` was made from, for a writer that pickles many leaves together."""
    coder: Coder | None = None

    @property
    def placed(self) -> Placed:
        own = self.content
        return Placed(self.placement, own.shape, own.nbytes) if isinstance(own, Array) else Placed(self.placement)

    def entry(self, chunks: Sequence[Chunk]) -> TensorEntry | ValueEntry:
        own = self.content
        if not isinstance(own, Array):
            return ValueEntry(own, chunks[0].rank)
        parts = (crop(own, chunk.box) for chunk in chunks)
        return TensorEntry(own, chunks, self.coder.for_all(self.key, parts) if self.coder else None)


def coded(leaves: Iterable[Leaf], coder: Coder) -> Iterator[Leaf]:
    """Serves a job on torchao's optimizer, whose moments are codes and whose rates are tensors."""
    for leaf in leaves:
        _, section, _, name = (coder.library == TORCHAO and split_path(leaf.path)) or ((), "", "", "")
        if section == "state" and isinstance(leaf.content, Array):
            yield replace(leaf, coder=coder)
        elif section == "param_groups" and name in RATES and isinstance(leaf.value, float):
            yield replace(leaf, content=as_tensor(leaf.value))
        elif coder.library == TORCHAO and leaf.path[-1] in _SCHEDULED_RATES and isinstance(leaf.value, list):
            yield from (Leaf(f"{leaf.key}.{at}", (*leaf.path, at), as_tensor(v)) for at, v in enumerate(leaf.value))
        else:
            yield leaf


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
