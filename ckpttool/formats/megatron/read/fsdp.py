"""Reads the `fsdp_dtensor` and `torch_dcp` formats: an ordinary DCP store of the nested state dict, under module names.

Tensors keep those names. `from_fsdp` gives them the keys of `torch_dist`, for a conversion or a reshard.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from ckpttool.containers.pickle.plain import plain
from ckpttool.core.findings import Code, Finding
from ckpttool.core.grouping import nested
from ckpttool.core.tensors import Role, tensor_key
from ckpttool.engine.fetch import number
from ckpttool.formats.common.dcp_store.read import Store
from ckpttool.formats.common.reading import Reading
from ckpttool.formats.common.shards import Assembled
from ckpttool.formats.megatron import FSDP
from ckpttool.formats.megatron.buffers.flat import role_of
from ckpttool.formats.megatron.layout.engine_layers import APART, ENGINE, LOCAL, norm_names, without_twins
from ckpttool.formats.megatron.layout.fsdp_order import HALVES, whole_of
from ckpttool.formats.megatron.layout.grid import Grid, grid_of
from ckpttool.formats.megatron.layout.job import Contents, FsdpKeys, Job, arguments
from ckpttool.formats.megatron.layout.objects import EXTRA_STATE, Loader, held
from ckpttool.formats.megatron.layout.optimizer import Layout, Optimizer, combined, saved_state
from ckpttool.formats.megatron.layout.parameters import describe
from ckpttool.formats.megatron.layout.settings import Settings, merged_settings
from ckpttool.formats.megatron.read.unknown_state import leave_optimizer_state, optimizer_tensors
from ckpttool.mapping.wrappers import unwrapped

FSDP_DIALECTS = (FSDP, "torch_dcp")
_RANK = re.compile(r"\((\d+), (\d+)\)")


def read_fsdp(reading: Reading, store: Store, run_config: Settings | None) -> Contents:
    weights: dict[str, Assembled] = {}
    stored: dict[tuple[str, str], str] = {}
    rest: dict[Any, Any] = {}
    wrappers: dict[str, str] = {}
    for key in store.keys:
        path, array = store.paths.get(key) or (key,), store.arrays.get(key)
        match path:
            case ("model", str(name)) if array is not None and unwrapped(name) not in weights:
                weights[unwrapped(name)] = Assembled(array)
                wrappers["model"] = name.removesuffix(unwrapped(name))
            case ("optimizer", "state", str(name), slot) if array is not None and (role := role_of(slot)):
                stored[role, unwrapped(name)] = key
                wrappers["optimizer"] = name.removesuffix(unwrapped(name))
            case _:
                parent = reduce(lambda inner, part: inner.setdefault(part, {}), path[:-1], rest)
                parent[path[-1]] = store.value(key) if array is None else array

    shapes = {name: array.shape for name, (array, _) in weights.items()}
    placed = {key: (role, name) for (role, name), key in stored.items() if shapes.get(name) == store.arrays[key].shape}
    states = nested((role, name, Assembled(store.arrays[key])) for key, (role, name) in placed.items())
    unplaced = {key: store.arrays[key] for key in stored.values() if key not in placed}
    optimizer, generators = rest.pop("optimizer", None), rest.pop("rng_state", None)
    of_model = {name: value for name, value in rest.pop("model", {}).items() if not str(name).endswith(EXTRA_STATE)}
    common = rest | ({"model_state": of_model} if of_model else {})
    settings = merged_settings(arguments(common), run_config)
    dialect = next((name for name in FSDP_DIALECTS if name == settings.get("ckpt_format")), FSDP_DIALECTS[0])
    found = norm_names(set(map(whole_of, weights)), settings)
    norms = {name: {LOCAL: own[APART], ENGINE: own[ENGINE]} for name, own in sorted(found.items())}
    weights, states = without_twins(weights, norms), {role: without_twins(own, norms) for role, own in states.items()}
    parameters = describe({name: (array.dtype, array.shape) for name, (array, _) in weights.items()}, frozenset(), {})
    grid = grid_of(settings, parameters.values(), Grid(dp=store.ranks or 1))
    job = Job(common, settings, grid, parameters, _optimizer(optimizer, store.folder.path))
    job = replace(job, rng=_rng(generators), for_both_layers=len(weights) < len(shapes))
    if dialect == FSDP:
        groups = {unwrapped(name): group for name, group in _groups(optimizer).items()}
        job = replace(job, fsdp=FsdpKeys(**wrappers, groups=groups))
    else:
        job = replace(job, obstacles=[f"it is in the {dialect} format"])
    reading.findings += _half_findings(weights, store.folder.path)
    leave_optimizer_state(reading, unplaced | optimizer_tensors(optimizer, "optimizer"))
    return Contents(dialect, job, weights, states)


def _half_findings(names: Collection[str], path: str) -> Iterator[Finding]:
    wholes = dict.fromkeys(whole for name in names if (whole := whole_of(name)) != name)
    if lacking := [
        tensor_key(Role.MODEL, whole + half) for whole in wholes for half in HALVES if whole + half not in names
    ]:
        yield Finding(Code.TENSOR_MISSING, "lacks one half of a SwiGLU matrix", path, tuple(lacking))


def _rng(saved: Any) -> dict[tuple[int, int], list[Loader]]:
    """`fsdp_dtensor` has a list of states under each "(pipeline rank, tensor rank)", which DCP has taken apart."""
    by_rank = saved.items() if isinstance(saved, Mapping) else ()
    lists = {(int(m[1]), int(m[2])): own for key, own in by_rank if (m := _RANK.fullmatch(str(key)))}
    if not lists or not all(isinstance(own, Mapping) for own in lists.values()):
        return {(0, 0): [partial(held, saved)]} if saved else {}
    return {rank: [partial(held, [own[at] for at in sorted(own)])] for rank, own in sorted(lists.items())}


def _groups(state: Any) -> Mapping[str, Any]:
    found = state.get("param_to_group_meta") if isinstance(state, Mapping) else None
    return found if isinstance(found, Mapping) else {}


def _optimizer(state: Any, file: str) -> Optimizer | None:
    """Each parameter has a copy of its group's settings. torch's own Adam counts steps beside the moments."""
    if not (by_parameter := _groups(state)):
        return None
    groups = {repr(plain(group, number)): group for group in by_parameter.values()}
    inner = {"param_groups": list(groups.values()), "state": state.get("state", {})}
    return combined(Layout.NON_DISTRIBUTED, [saved_state(inner, file)])
