"""Lays a neutral model out for torchtitan's own checkpointer. The state dict is that of its DCP, cut into items."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UsageError
from ckpttool.core.grouping import nested
from ckpttool.core.output_files import OutputFile
from ckpttool.formats.common.dcp_store.read import Store
from ckpttool.formats.common.dcp_store.sharding import MeshSettings
from ckpttool.formats.dcp.convert import translator
from ckpttool.formats.dcp.read.companions import Companions
from ckpttool.formats.dcp.read.reader import Native, StoredKey
from ckpttool.formats.dcp.write.assemble import Leaf
from ckpttool.formats.plan import Plan, Request
from ckpttool.formats.state_dict.flatten import KeyPath, joined
from ckpttool.formats.titan import MODEL, OPTIMIZER, TITLE, TRAIN_STATE
from ckpttool.formats.titan.reader import Saved
from ckpttool.formats.titan.target import Target
from ckpttool.mapping.architecture import Model
from ckpttool.training.counters import Counters

_RELEASE = "0.4"
_ASSUMED_MESHES = (
    "the job shards its parameters as torchtitan's Llama does; if not, it loads the tensors alone, and takes its first "
    "step at the wrong rate. --like PATH gives its meshes"
)


def plan(model: Model, counters: Counters, request: Request) -> Plan:
    if request.settings.get("version", _RELEASE) != _RELEASE or request.pp_layout:
        raise UsageError(f"{TITLE} is that of release {_RELEASE}, and takes a pipeline's layout from --like")
    target = Target.of(request, MeshSettings.decode(request.settings).replicate, 1)
    like, settings = request.like and _as_dcp(request.like), {**request.settings, "version": _RELEASE}
    as_fsdp = replace(request, like=like, settings=settings, dp=target.dp, tp=None, pp=None, ep=None)
    planned = translator.plan(model, counters, as_fsdp, partial(_files, target))
    assumptions = (*planned.assumptions, *[_ASSUMED_MESHES] * (model.has_optimizer_state and not like))
    return replace(
        planned, topology=target.topology, launch={**planned.launch, **target.launch}, assumptions=assumptions
    )


def _files(target: Target, leaves: Sequence[Leaf], values: Mapping[KeyPath, Any], home: str) -> list[OutputFile]:
    placed = [(*_item_and_key(leaf.path, MODEL), leaf) for leaf in leaves]
    counters = [(*_item_and_key(path, TRAIN_STATE), value) for path, value in values.items()]
    items = nested([*((item, key, leaf.value) for item, key, leaf in placed), *counters])
    spreads = nested(
        (item, key, target.spread(item, key, leaf.value, _fsdp_axis(key, leaf)))
        for item, key, leaf in placed
        if item in (MODEL, OPTIMIZER) and isinstance(leaf.value, Array)
    )
    return list(target.files(items, spreads, home))


def _item_and_key(path: KeyPath, at_the_top: str) -> tuple[str, str]:
    return (str(path[0]), joined(path[1:])) if len(path) > 1 else (at_the_top, joined(path))


def _fsdp_axis(key: str, leaf: Leaf) -> int | None:
    """torchtitan cuts the rows of stacked projections, and not the stack."""
    axis, dimensions = leaf.placement.shard_axis, len(leaf.value.shape)
    return dimensions - 2 if axis is not None and dimensions > 2 and ".w13." in key else axis


@dataclass(frozen=True, eq=False)
class _Values:
    """This is as much of a DCP store as a `StoredKey` asks for."""

    arrays: Mapping[str, Array]
    others: Mapping[str, Any]

    def value(self, key: str) -> Any:
        return self.others[key]


def _as_dcp(like: Checkpoint) -> Checkpoint:
    saved: Saved = like.native
    assert saved.meaning is not None
    by_key, meaning = {joined(path): value for path, value in saved.leaves.items()}, saved.meaning
    store = cast(Store, _Values({key: value for key, value in by_key.items() if isinstance(value, Array)}, by_key))
    keys = [
        StoredKey(store, joined(path), path, meaning.keys.get(path), meaning.owners.get(path)) for path in saved.leaves
    ]
    return replace(like, native=Native({}, keys, Companions(None, {}, {}, None)))
