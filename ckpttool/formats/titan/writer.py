"""Writes a save for another mesh. The keys, and all values that are not tensors, are carried over."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part
from ckpttool.formats.base import Place
from ckpttool.formats.common.dcp_store.sharding import MeshSettings
from ckpttool.formats.dcp.convert.titan_options import RELEASES
from ckpttool.formats.draft import Draft
from ckpttool.formats.plan import Plan, Request
from ckpttool.formats.state_dict.remainder import is_rng
from ckpttool.formats.titan import DATALOADER, TITLE, rank_file_name
from ckpttool.formats.titan.index import SHARD, Spread
from ckpttool.formats.titan.reader import Saved
from ckpttool.formats.titan.target import Target

_WORDS = RELEASES["0.4"]


def plan(source: Checkpoint, place: Place, request: Request) -> Plan:
    draft = Draft.of(request, TITLE, "torchtitan", ["dp", "tp", "pp", "ep"], MeshSettings)
    request.refuse(f"a reshard of {TITLE}", "config", "family")
    saved: Saved = source.native
    index, had = saved.index, source.topology.dp or saved.index.world
    target, home = Target.of(request, draft.given.replicate, had), place.folder.name if place.run else ""
    draft.launch = target.launch
    if target.dp != had:
        draft.launch[_WORDS.rank_batch] = f"{Fraction(had, target.dp)} x its old value"
    items = {item: dict(_content(source, item)) for item in index.items}
    spreads = {
        item: {
            key: target.spread(item, key, value, _fsdp_axis(index.items[item].get(key)))
            for key, value in content.items()
            if isinstance(value, Array)
        }
        for item, content in items.items()
    }
    prefix = f"{home}/" if home else ""
    files = [file for item in saved.files if item not in items for file in _copies(saved, item, target, prefix, draft)]
    return draft.plan([*files, *target.files(items, spreads, prefix)], target.topology, home)


def _content(source: Checkpoint, item: str) -> Iterator[tuple[str, Any]]:
    saved: Saved = source.native
    assert saved.meaning is not None
    for path, value in saved.leaves.items():
        if path[0] == item:
            if len(path) != 2 or not saved.index.is_flat:
                raise UnsupportedError(
                    f"{item} is nested or differs by rank, as none of torchtitan's does; use --to dcp"
                )
            tensor = source.tensors.get(saved.meaning.keys.get(path, ""))
            yield str(path[1]), tensor.array if tensor else value


def _fsdp_axis(spread: Spread | None) -> int | None:
    if spread is None or not any(spread.cuts):
        return None
    by_name = dict(zip(spread.mesh.names or (), spread.cuts, strict=False))
    return next(cut.axis for cut in (by_name.get(SHARD), *spread.cuts) if cut)


def _copies(saved: Saved, item: str, target: Target, prefix: str, draft: Draft[MeshSettings]) -> list[OutputFile]:
    """Each rank loads its own file of an item that the index does not list, so each new rank needs one."""
    files, index = saved.files[item], saved.index
    sources = [files[rank % len(files)] for rank in range(target.world)]
    if item == DATALOADER:
        by_dp_rank = {index.dp_rank(rank): file for rank, file in reversed(list(enumerate(files)))}
        if len(by_dp_rank) != target.dp:
            draft.dropped(f"each rank has its own; the job needs {_WORDS.excluded}={item}", Part.DATA)
            draft.launch[_WORDS.excluded] = item
            return []
        sources = [by_dp_rank[target.dp_rank(rank)] for rank in range(target.world)]
    elif item in saved.of_ranks and len(files) != target.world:
        if is_rng((item,)):
            draft.generators_in_turn(len(files))
        elif draft.request.allows_loss("all"):
            draft.assume(f"{item} is left out, so the job needs it in {_WORDS.excluded}")
            return []
        else:
            raise UsageError(f"{item} belongs to single ranks and cannot follow; --allow-loss all drops it")
    return [OutputFile.copy(prefix + rank_file_name(item, rank), file) for rank, file in enumerate(sources)]
