"""Reads the `fsdp_dtensor` and `torch_dcp` formats: an ordinary DCP store of the nested state dict, under module names.

They are read so that they can be checked, compared and exported as they are. Their names are not translated.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from ckpttool.containers.pickle.plain import plain
from ckpttool.core.grouping import nested
from ckpttool.engine.fetch import number
from ckpttool.formats.common.dcp_store.read import Store
from ckpttool.formats.common.reading import Reading
from ckpttool.formats.common.shards import Assembled
from ckpttool.formats.megatron.buffers.flat import role_of
from ckpttool.formats.megatron.layout.grid import Grid, grid_of
from ckpttool.formats.megatron.layout.job import Contents, Job, arguments
from ckpttool.formats.megatron.layout.objects import EXTRA_STATE, held
from ckpttool.formats.megatron.layout.optimizer import Layout, Optimizer, combined, saved_state
from ckpttool.formats.megatron.layout.parameters import describe
from ckpttool.formats.megatron.layout.settings import Settings, merged_settings
from ckpttool.formats.megatron.read.unknown_state import leave_optimizer_state, optimizer_tensors
from ckpttool.mapping.wrappers import unwrapped

FSDP_DIALECTS = ("fsdp_dtensor", "torch_dcp")


def read_fsdp(reading: Reading, store: Store, run_config: Settings | None) -> Contents:
    weights: dict[str, Assembled] = {}
    stored: dict[tuple[str, str], str] = {}
    rest: dict[Any, Any] = {}
    for key in store.keys:
        path, array = store.paths.get(key) or (key,), store.arrays.get(key)
        match path:
            case ("model", str(name)) if array is not None and unwrapped(name) not in weights:
                weights[unwrapped(name)] = Assembled(array)
            case ("optimizer", "state", str(name), slot) if array is not None and (role := role_of(slot)):
                stored[role, unwrapped(name)] = key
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
    parameters = describe({name: (array.dtype, array.shape) for name, (array, _) in weights.items()}, frozenset(), {})
    grid = grid_of(settings, parameters.values(), Grid(dp=store.ranks or 1))
    job = Job(common, settings, grid, parameters, _optimizer(optimizer, store.folder.path))
    rng = {(0, 0): [partial(held, generators)]} if generators else {}
    job = replace(job, rng=rng, obstacles=[f"it is in the {dialect} format"])
    leave_optimizer_state(reading, unplaced | optimizer_tensors(optimizer, "optimizer"))
    return Contents(dialect, job, weights, states)


def _optimizer(state: Any, file: str) -> Optimizer | None:
    """Each parameter has a copy of its group's settings."""
    by_parameter = state.get("param_to_group_meta") if isinstance(state, Mapping) else None
    if not by_parameter:
        return None
    groups = {repr(plain(group, number)): group for group in by_parameter.values()}
    return combined(Layout.NON_DISTRIBUTED, [saved_state({"param_groups": list(groups.values())}, file)])
