"""Reads the `torch_dist` and `zarr` formats: a store of whole tensors and sharded objects, and a common dict."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from ckpttool.containers.text import read_json
from ckpttool.containers.torch.read import TorchFile
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.arrays.views import permute, select
from ckpttool.core.checkpoint import Opaque
from ckpttool.core.errors import DamagedError, damaged
from ckpttool.core.findings import Code, Finding
from ckpttool.core.grouping import collected
from ckpttool.core.limits import LAYERS
from ckpttool.core.state import Part
from ckpttool.formats.common.dcp_store import INDEX
from ckpttool.formats.common.dcp_store.read import Store
from ckpttool.formats.common.opaque import other_entries
from ckpttool.formats.common.reading import Reading
from ckpttool.formats.common.shards import Assembled
from ckpttool.formats.megatron import BACKEND, COMMON
from ckpttool.formats.megatron.buffers.flat import role_of
from ckpttool.formats.megatron.layout.engine_layers import norm_names, without_twins
from ckpttool.formats.megatron.layout.grid import Grid, grid_of
from ckpttool.formats.megatron.layout.job import Contents, Job, arguments
from ckpttool.formats.megatron.layout.objects import (
    COMMON_STATE,
    EXTRA_STATE,
    RERUN_STATE,
    RNG_STATE,
    Loader,
    ObjectKey,
    missing_objects,
)
from ckpttool.formats.megatron.layout.parameters import Parameter, describe, split_key
from ckpttool.formats.megatron.layout.settings import Settings, merged_settings
from ckpttool.formats.megatron.read.nemo_config import NEMO_PREFIX, config_beside
from ckpttool.formats.megatron.read.store_optimizer import StoredOptimizer, is_optimizer_key, stored_state
from ckpttool.formats.megatron.read.unknown_state import (
    OPTIMIZER_ENTRIES,
    UNKNOWN_OPTIMIZER_STATE,
    leave_optimizer_state,
    leave_over,
    optimizer_tensors,
    tensors_in,
)
from ckpttool.formats.megatron.read.zarr_store import ZarrStore
from ckpttool.storage.files import Folder
from ckpttool.training.optimizers.builtin import NORMUON

_STORES: Mapping[str, type[Store]] = {"torch_dist": Store, "zarr": ZarrStore}
_TRUE_SHAPE = "nd_reformulated_orig_global_shape"
_STATE_KEY = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.(\w+)\.(.+)")


def read_store(reading: Reading, run_config: Settings | None) -> Contents:
    backend = _backend_of(folder := reading.folder)
    prefix = NEMO_PREFIX if config_beside(folder) else ""
    store = reading.add_store(_STORES[backend](folder, reading.options, prefix))
    objects = {parsed: key for key in store.value_keys if (parsed := ObjectKey.parse(key))}
    common_file = reading.open(folder.files[COMMON]) if COMMON in folder.files else None
    common = _common(store, common_file) if reading.options.optimizer else _common_of_weights(store, common_file)
    settings = merged_settings(arguments(common), run_config)

    model_keys = [key for key in store.arrays if not is_optimizer_key(key)]
    as_stored = {name: Assembled(array) for key in model_keys for name, array in _layers(store, key, key)}
    norms = norm_names(as_stored, settings)
    weights = without_twins(as_stored, norms)
    has_twins = len(weights) < len(as_stored)
    stacked = frozenset(stack for stack, layer, _ in map(split_key, model_keys) if stack and layer is None)
    parameters = describe({name: (a.dtype, a.shape) for name, (a, _) in weights.items()}, stacked, {})
    rng_grid = next((key.grid for key in objects if key.name == RNG_STATE and len(key.grid) >= 2), None)
    stored = StoredOptimizer(store, objects, common, common_file.source.path if common_file else folder.path)
    grid = grid_of(settings, parameters.values(), _apparent_grid(store, settings, rng_grid, stored))
    if grid.tp > 1:
        parameters = _with_seen_axes(store, parameters, stacked)

    states: dict[str, dict[str, Assembled]] = {}
    taken = {*model_keys, *stored.keys}
    for key in store.arrays:
        if (match := _STATE_KEY.fullmatch(key)) and (
            role := match[1] if match[1] in NORMUON.roles else role_of(match[1])
        ):
            by_name = states.setdefault(role, {})
            layers = {name: Assembled(array) for name, array in _layers(store, key, match[2])}
            # Two optimizers of a chain may each hold state for one weight. The second is then left over.
            if by_name.keys().isdisjoint(layers):
                by_name.update(layers)
                taken.add(key)

    loaders: dict[ObjectKey, Loader] = {parsed: partial(store.value, key) for parsed, key in objects.items()}
    own = (COMMON_STATE, RNG_STATE, RERUN_STATE)
    taken |= {key for parsed, key in objects.items() if parsed.name in own or parsed.name.endswith(EXTRA_STATE)}
    kept = {key: load for key, load in loaders.items() if key.name not in own and _belongs_to_no_rank(key)}
    job = Job(common, settings, grid, parameters, stored.optimizer, kept, _rng(loaders), for_both_layers=has_twins)
    buffers = stored.buffers(grid)
    other = _leave_over(reading, store, [key for key in store.keys if key not in taken])
    leave_optimizer_state(reading, stored.tensors_beside(buffers))
    for entry in OPTIMIZER_ENTRIES:
        leave_optimizer_state(reading, optimizer_tensors(common.get(entry), f"common.{entry}"))
    reading.claim(folder.files[BACKEND])
    reading.findings += (*stored.findings, *_object_gaps(objects, settings, folder))
    states = {role: without_twins(own, norms) for role, own in states.items()}
    return Contents(backend, job, weights, states, buffers, other)


def _belongs_to_no_rank(key: ObjectKey) -> bool:
    """The grid of any other object may be one of ranks."""
    is_whole = key.name.endswith(EXTRA_STATE) or prod(key.grid) == 1
    return is_whole and not is_optimizer_key(key.name)


def _leave_over(reading: Reading, store: Store, keys: Sequence[str]) -> dict[str, Any]:
    """Declares what lies under these keys, and returns the values that are no tensors."""
    leave_optimizer_state(reading, {key: stored_state(store, key) for key in keys if key in store.arrays})
    values = {key: store.value(key) for key in keys if key not in store.arrays}
    for key, value in values.items():
        parsed = ObjectKey.parse(key)
        reason = f"the object {parsed.name if parsed else key} is the job's own"
        what = Opaque((), reason, None, parsed is not None and _belongs_to_no_rank(parsed))
        what = Opaque((), UNKNOWN_OPTIMIZER_STATE, Part.OPTIMIZER) if is_optimizer_key(key) else what
        reading.opaque.append(what)
        leave_over(reading, what.reason, tensors_in(value, key), what.part, what.portable)
    return values


def _backend_of(folder: Folder) -> str:
    if BACKEND not in folder.files:
        message = "is missing: Megatron writes it after the data, so the save crashed or is still running"
        raise damaged(Code.SAVE_INCOMPLETE, message, folder.path_of(BACKEND))
    backend = read_json(folder.files[BACKEND]).get("sharded_backend")
    if not isinstance(backend, str) or backend not in _STORES:
        raise damaged(Code.FILE_CORRUPT, f"names the unknown backend {backend!r}", folder.path_of(BACKEND))
    return backend


def _common(store: Store, file: TorchFile | None) -> dict[str, Any]:
    """`common.pt` wins over the stored object, as it does in Megatron."""
    key = str(ObjectKey(COMMON_STATE))
    if file is None and key not in store.value_keys:
        raise damaged(Code.FILE_MISSING, "is missing", store.folder.path_of(COMMON))
    match [file.value] if file else store.value(key):
        case [dict() as common]:
            return common
    raise damaged(Code.FILE_CORRUPT, "holds no common state", file.source.path if file else store.folder.path)


def _common_of_weights(store: Store, file: TorchFile | None) -> dict[str, Any]:
    """The weights are whole tensors under their own names, so they can do without it."""
    with suppress(DamagedError):
        return other_entries(_common(store, file), OPTIMIZER_ENTRIES)
    return {}


def _layers(store: Store, key: str, model_key: str) -> Iterator[tuple[str, Array]]:
    """A stored tensor under its names: one for each layer, if it has a layer axis."""
    array, (stack, layer, leaf) = _unflattened(store, key), split_key(model_key)
    if not stack or layer is not None or array.shape in ((), (0,)):
        yield model_key, array
        return
    for layer in range(LAYERS.check(array.shape[0], f"{store.files[0].path}: {key}")):
        yield f"{stack}{layer}.{leaf}", select(array, 0, layer)


def _unflattened(store: Store, key: str) -> Array:
    """`fully_sharded_model_space` stores a grid of chunks, each flattened along one last axis."""
    array, notes = store.arrays[key], store.attributes.get("mcore_data")
    note = notes.get(key) if isinstance(notes, dict) else None
    if not isinstance(note, dict) or _TRUE_SHAPE not in note:
        return array
    try:
        shape, cells = tuple(note[_TRUE_SHAPE]), array.shape[:-1]
        chunk = [size // count for size, count in zip(shape, cells, strict=True)]
        interleaved = [axis + half for axis in range(len(cells)) for half in (0, len(cells))]
        return reshape(permute(reshape(array, (*cells, *chunk)), interleaved), shape)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        message = f"gives a flattened tensor of shape {list(array.shape)} the true shape {note[_TRUE_SHAPE]}"
        raise damaged(Code.LAYOUT_MISMATCH, message, store.files[0].path, key) from error


def _with_seen_axes(store: Store, described: dict[str, Parameter], stacked: frozenset[str]) -> dict[str, Parameter]:
    """Where no rule says how a tensor is divided among ranks, its chunks do."""
    axes: dict[str, int | None] = {}
    for parameter in described.values():
        if not parameter.axis_known and parameter.key in store.tensors:
            cut = [bool(axis.any()) for axis in store.tensors[parameter.key].starts.T][parameter.stacked :]
            axes[parameter.name] = cut.index(True) if True in cut else None
    return describe({name: (p.dtype, p.shape) for name, p in described.items()}, stacked, axes) if axes else described


def _apparent_grid(store: Store, settings: Settings, rng: tuple[int, ...] | None, stored: StoredOptimizer) -> Grid:
    """For checkpoints without `args`."""
    projections = (t for key, t in store.tensors.items() if key.endswith("linear_proj.weight") and t.shape)
    tp = rng[1] if rng else max((len(set(t.starts[:, -1].tolist())) for t in projections), default=1)
    pp = rng[0] if rng else max(stored.rank_count(experts=False) // tp, 1)
    ep = max(stored.rank_count(experts=True) // (pp * tp), 1)
    dp = max((store.ranks or 1) // (tp * pp * (settings.get("context_parallel_size") or 1)), 1)
    recorded = "tensor_model_parallel_size" in settings
    return Grid(tp, pp, dp, ep=ep, vpp=1 if recorded else stored.chunk_count)


def _rng(loaders: Mapping[ObjectKey, Loader]) -> dict[tuple[int, int], list[Loader]]:
    """Our own output has the state in both releases' forms; the one with a data-parallel axis says more."""
    keys = [key for key in loaders if key.name == RNG_STATE and len(key.cell) >= 2]
    axes = max((len(key.cell) for key in keys), default=0)
    return collected(((key.cell[0], key.cell[1]), loaders[key]) for key in sorted(keys) if len(key.cell) == axes)


def _object_gaps(keys: Iterable[ObjectKey], settings: Settings, folder: Folder) -> Iterator[Finding]:
    optional = settings.get("ckpt_drop_redundant_extra_state")
    needed = (key for key in keys if key.name == RNG_STATE or (key.name.endswith(EXTRA_STATE) and not optional))
    index = folder.files.get(INDEX) or folder
    gap = Finding(Code.TENSOR_MISSING, "lacks an object that Megatron asks for when it loads", index.path)
    return (replace(gap, tensors=(str(key),)) for key in missing_objects(needed))
