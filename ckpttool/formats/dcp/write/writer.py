"""Reshards DCP: it puts the same keys and values in the chunks and files of another mesh."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from ckpttool.containers.torch.write import torch_segments
from ckpttool.core.arrays.lazy import Array, constant
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.grouping import collected
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role
from ckpttool.engine.fetch import number
from ckpttool.formats.base import Place
from ckpttool.formats.common.dcp_store.grid import Mesh, Placement
from ckpttool.formats.common.dcp_store.read import Store
from ckpttool.formats.common.dcp_store.sharding import OPTIONS, MeshSettings, mesh_of, shard_weights
from ckpttool.formats.common.dcp_store.write import TensorEntry
from ckpttool.formats.common.trainer_files import rng_copies
from ckpttool.formats.dcp.convert import translator as neutral
from ckpttool.formats.dcp.convert.rekey import NotOnlyKeysError, Value, rekeyed
from ckpttool.formats.dcp.convert.titan_options import TitanOptions, titan_options
from ckpttool.formats.dcp.read import hf_shards
from ckpttool.formats.dcp.read.companions import RNG_FILE, Companions
from ckpttool.formats.dcp.read.reader import Native, StoredKey
from ckpttool.formats.dcp.write.assemble import Leaf, coded, entries_of, files_of_store, launch_settings
from ckpttool.formats.draft import Draft
from ckpttool.formats.plan import Fate, Outcome, Plan, Request
from ckpttool.formats.state_dict.remainder import is_dataloader, owning_rank, part_of
from ckpttool.mapping.catalog import builtin
from ckpttool.training.optimizers.builtin import ADAM
from ckpttool.training.optimizers.factors import spread
from ckpttool.training.optimizers.low_bit import TORCHAO
from ckpttool.training.revision import UNCHANGED, Revision
from ckpttool.training.settings import Settings

_STATE_FIELDS = ("step", *ADAM.roles)


def plan(source: Checkpoint, place: Place, request: Request) -> Plan:
    options = (*OPTIONS, "ep") if source.dialect == "torchtitan" else OPTIONS
    draft = Draft.of(request, "DCP", "torch", options, MeshSettings)
    draft.like(Native, "DCP")
    mesh = _mesh(source, draft)
    try:
        return _with_own_values(source, place, mesh, replace(draft, assumptions=[*draft.assumptions]))
    except NotOnlyKeysError:
        return _translated(source, replace(request, dp=mesh.dp), draft.assumptions)


def _with_own_values(source: Checkpoint, place: Place, mesh: Mesh, draft: Draft[Settings]) -> Plan:
    request, weights = draft.request, source.role(Role.MODEL)
    sharding = shard_weights(weights, mesh, request, request.config or source.state.model_config)
    home = f"{request.revision.folder(place.folder.name)}/" if place.run else ""
    titan = source.dialect == "torchtitan"
    draft.launch = launch_settings(mesh, titan) | _batch(source, mesh, titan)
    draft.launch |= _titan(source).experts_of(weights, mesh, request.ep) if titan else {}
    draft.assume(*sharding.assumptions)
    if mesh.tp == 1:
        draft.not_needed("a reshard of DCP takes only the heads from it, for --tp", "config")
    if request.families and request.catalog.recognise(weights) == builtin().recognise(weights):
        draft.not_needed("none of its tables names these tensors", "family")
    if source.dialect == hf_shards.DIALECT:
        if request.like:
            raise NotOnlyKeysError
        leaves = [Leaf(name, (name,), weight.array, sharding.placements[name]) for name, weight in weights.items()]
        entries = {key: entry for key, entry in entries_of(leaves, mesh).items() if isinstance(entry, TensorEntry)}
        return draft.plan(hf_shards.shard_layout(entries, mesh.ranks, home), mesh.topology, home.rstrip("/"))

    native: Native = source.native
    lost = _cannot_follow(source, mesh)
    files = list(_companion_files(native.companions, mesh, home, draft))
    _note_losses(source, lost, draft)
    keys = _in_state_dict_order([key for key in native.keys if key not in lost], sharding.placements)
    contents: Mapping[StoredKey, StoredKey | Value] = {key: _revised(key, request.revision) for key in keys}
    if request.like:
        found = rekeyed(source, keys, request.like, draft)
        position = {key: index for index, key in enumerate(keys)}
        place_of = {key: position[own] if isinstance(own, StoredKey) else len(keys) for key, own in found.items()}
        contents = {key: found[key] for key in sorted(found, key=place_of.__getitem__)}
    stores: Mapping[str, Store] = (request.like or source).native.stores
    prefixes = {store: prefix for side in (native.stores, stores) for prefix, store in side.items()}
    for prefix, store in stores.items():
        own = (item for item in contents.items() if prefixes[item[0].store] == prefix)
        leaves = [_leaf_under(key, content, source, sharding.placements) for key, content in own]
        attributes = {"version": store.attributes["version"]} if "version" in store.attributes else None
        leaves = list(coded(leaves, request.coder))
        files += files_of_store(leaves, mesh, home + prefix, bool(store.paths), attributes, store.old_names)
    if titan and lost:
        draft.launch[_titan(source).excluded] = ",".join(dict.fromkeys(str(key.path[0]) for key in lost))
    return draft.plan(files, mesh.topology, home.rstrip("/"))


def _revised(key: StoredKey, revision: Revision) -> StoredKey | Value:
    if revision is UNCHANGED or key.tensor or part_of(key.path):
        return key
    name, saved = str(key.path[-2] if isinstance(key.path[-1], int) else key.path[-1]), key.content
    value = revision({name: saved})[name]
    return key if value is saved else Value(value)


def _translated(source: Checkpoint, request: Request, assumed: Sequence[str]) -> Plan:
    """Serves a job that fuses or groups its parameters in another way. Only the neutral form's state follows."""
    unread = (state for state in source.opaque if not (state.is_decoded and request.coder.library == TORCHAO))
    for state in (state for state in unread if state.part or not request.allows_loss("all")):
        cause = f"--like differs from the source in more than its keys, and {some_of(state.keys, 2)} cannot be remapped"
        raise UnsupportedError(f"{cause}: {state.reason}")
    tensors = {key: tensor for key, tensor in source.tensors.items() if tensor.role != Role.EXTRA}
    counters = neutral.counters_of(source)
    planned = neutral.plan(neutral.model_of(spread(replace(source, tensors=tensors)), request), counters, request)
    lost = [Part.RNG, *[Part.DATA] * (counters.consumed_samples is None), *[Part.SCHEDULER] * (not counters.schedule)]
    outcomes = dict.fromkeys(lost, Outcome(Fate.DROPPED, "--like differs from the source in more than its keys"))
    left_out = [f"left out: {some_of(extras)}"] if (extras := sorted(source.tensors.keys() - tensors.keys())) else []
    assumptions = (*assumed, *planned.assumptions, *left_out)
    return replace(planned, outcomes={**planned.outcomes, **outcomes}, assumptions=assumptions)


def _mesh(source: Checkpoint, draft: Draft[Settings]) -> Mesh:
    request, dp, ranks = draft.request, source.topology.dp, source.topology.ranks or 1
    if not (request.dp or dp):
        others = mesh_of(replace(request, settings={})).ranks
        dp = 1 if ranks % others else ranks // others
        draft.assume(f"DP {dp}, as DCP records only that {ranks} ranks saved; --dp sets it")
    return mesh_of(request, dp or 1)


def _titan(source: Checkpoint) -> TitanOptions:
    return titan_options(source.role(Role.MODEL))


def _batch(source: Checkpoint, mesh: Mesh, titan: bool) -> dict[str, Any]:
    """No batch size is recorded, so this can only say how it must change."""
    key = _titan(source).rank_batch if titan else "batch size per rank"
    if source.topology.dp is None:
        return {key: f"the global batch / {mesh.dp}"}
    return {key: f"{Fraction(source.topology.dp, mesh.dp)} x its old value"} if source.topology.dp != mesh.dp else {}


def _cannot_follow(source: Checkpoint, mesh: Mesh) -> dict[StoredKey, Part | None]:
    """Finds state of single ranks where the new job has other ranks, and with it the rest of that dataloader's."""
    keys: list[StoredKey] = source.native.keys
    owners = collected((k.path[0], r) for k in keys if k.tensor is None and (r := owning_rank(k.path)) is not None)
    by_dp = {key.path[0] for key in keys if "dp_rank" in key.key}
    stale = {top for top, ranks in owners.items() if len(set(ranks)) != (mesh.dp if top in by_dp else mesh.ranks)}
    lost = [k for k in keys if k.path[0] in stale and (is_dataloader(k.path) or owning_rank(k.path) is not None)]
    # Without collectives each rank has its own copy of every value. One index can keep only one.
    lost += [k for k in keys if (k.tensor or Role.EXTRA).startswith(Role.EXTRA) and k.store.differs_by_rank(k.key)]
    return {key: part_of(key.path) for key in lost}


def _note_losses(source: Checkpoint, lost: Mapping[StoredKey, Part | None], draft: Draft[Settings]) -> None:
    if (unknown := [key.key for key, part in lost.items() if part is None]) and not draft.request.allows_loss("all"):
        raise UsageError(f"{some_of(unknown)} belong to single ranks and cannot follow; --allow-loss all drops them")
    advice = f"; the job needs {_titan(source).excluded}=dataloader" if source.dialect == "torchtitan" else ""
    for part in set(filter(None, lost.values())):
        draft.dropped("each rank has its own" + advice * (part is Part.DATA), part)


def _in_state_dict_order(keys: list[StoredKey], placements: Mapping[str, Placement]) -> list[StoredKey]:
    """The index lists keys by the rank that wrote them. Who writes a replicated item depends on their first order."""
    position = {name: index for index, name in enumerate(placements)}
    sections = {section: index for index, section in enumerate(dict.fromkeys(_section(key) for key in keys))}

    def order(key: StoredKey) -> tuple[int, ...]:
        field = key.key.rpartition(".")[2]
        in_state = _STATE_FIELDS.index(field) if key.parameter and field in _STATE_FIELDS else len(_STATE_FIELDS)
        name = key.parameter or (key.tensor or "").partition("/")[2]
        return sections[_section(key)], position.get(name, len(position)), in_state

    return sorted(keys, key=order)


def _section(key: StoredKey) -> str | int:
    return key.path[0] if key.weight is None else Role.MODEL


def _leaf_under(
    key: StoredKey, content: StoredKey | Value, source: Checkpoint, placements: Mapping[str, Placement]
) -> Leaf:
    """The job loads a key as a tensor or as a pickle, whichever it saves itself."""
    path = key.store.paths.get(key.key, key.path)
    if isinstance(content, StoredKey) and key.is_tensor == content.is_tensor:
        return replace(_leaf(content, source, placements), key=key.key, path=path)
    value = content.value if isinstance(content, Value) else content.content
    if not key.is_tensor:
        return Leaf(key.key, path, torch_segments(number(value)))
    wanted = key.store.arrays[key.key]
    if not isinstance(value, Array):
        value = constant(np.full(wanted.shape, number(value), wanted.dtype.numpy))
    return Leaf(key.key, path, value)


def _leaf(key: StoredKey, source: Checkpoint, placements: Mapping[str, Placement]) -> Leaf:
    store, path = key.store, key.store.paths.get(key.key, key.path)
    tensor = source.tensors.get(key.tensor or "")
    group_of = re.search(r"param_groups\.(.+)\.\w+$", key.key)
    name = key.parameter or (tensor.name if tensor and tensor.role == Role.MODEL else group_of and group_of[1])
    of_weight, weight = placements.get(name or "", Placement()), source.get(Role.MODEL, name or "")
    placement = Placement(of_weight.stage, dp_rank=owning_rank(key.path) if "dp_rank" in key.key else None)
    if not key.is_tensor:
        return Leaf(key.key, path, [store.raw(key.key)], placement)
    array: Array = tensor.array if tensor else store.arrays[key.key]
    if tensor and weight and weight.shape == tensor.shape:
        placement = of_weight
    if len(store.tensors[key.key].items) > 1 and placement.shard_axis is None and array.shape:
        placement = replace(placement, shard_axis=0)  # it was sharded, so it is no buffer whatever its name
    return Leaf(key.key, path, array, placement)


def _companion_files(companions: Companions, mesh: Mesh, home: str, draft: Draft[Settings]) -> Iterator[OutputFile]:
    numbered = {(int(m[2]), name): file for name, file in companions.files.items() if (m := RNG_FILE.fullmatch(name))}
    if numbered and len(numbered) != mesh.ranks:
        draft.generators_in_turn(len(numbered))
    yield from rng_copies([numbered[key] for key in sorted(numbered)], mesh.ranks, home)
    for name, file in companions.files.items():
        if name == "rng_state.pth":
            yield from rng_copies([file], mesh.ranks, home)
        elif not RNG_FILE.fullmatch(name):
            yield OutputFile.copy(home + name, file)
