"""The universal layout: one folder for each parameter, with one whole tensor for each role.

From stages 1 and 2 a file is a dict with the tensor under `param`. From stage 3 it is the flat tensor alone.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from ckpttool.containers.pickle.walk import holds_tensors
from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.findings import some_of
from ckpttool.core.state import Part
from ckpttool.core.tensors import Kind, Role, Tensor
from ckpttool.engine.fetch import fetch
from ckpttool.formats.common.agreement import disagreements
from ckpttool.formats.common.opaque import UNREAD_ENTRIES, Unknown, other_entries
from ckpttool.formats.common.reading import mismatch, missing_files, stop_at
from ckpttool.formats.deepspeed import names
from ckpttool.formats.deepspeed.layout.job import Group, Wrapper
from ckpttool.formats.deepspeed.layout.optimizer_state import OptimizerState, torch_groups, unread_entries
from ckpttool.formats.deepspeed.layout.partitions import undo_round_robin
from ckpttool.formats.deepspeed.read.context import Reading, comparable, entry
from ckpttool.formats.deepspeed.read.grid import Grid
from ckpttool.formats.deepspeed.read.model_file import ModelFile, aliases_in, stage3_weights, whole_weights
from ckpttool.formats.deepspeed.read.ranks import Rank

MASTER_FILE, STEP_FILE = "fp32.pt", "step.pt"


def read_universal(reading: Reading, grid: Grid, models: Sequence[ModelFile]) -> Rank:
    """The whole model as if one rank held it. Weights are stored only in the copied model files, if at all."""
    model = models[0]
    if isinstance(model.saved.get("num_experts"), list):
        raise UnsupportedError(f"{reading.folder.path}: the universal layout of an MoE model is not supported")
    is_split = grid.tp > 1
    optimizer = _read_optimizer(reading, grid, models[:: grid.tp], is_split)
    shared, masters = model.saved.get("shared_params"), optimizer.masters
    if grid.is_stage3 and not is_split:
        return Rank(model, list(stage3_weights(reading, model, masters, shared)), optimizer)
    stored = {name: value for name, value in model.module.items() if isinstance(value, Array)}
    aliases = aliases_in(stored, shared)
    if not grid.is_pipeline and not is_split:
        if lost := [f"{Role.MODEL}/{name}" for name in masters if name not in stored]:
            raise mismatch("a trained parameter is not in the module", model.file, *lost)
        return Rank(model, list(whole_weights(model, stored, masters, aliases)), optimizer)

    buffers = set(model.saved.get("buffer_names") or ())
    if frozen := [name for name in stored if aliases.get(name, name) not in masters and name not in buffers]:
        raise UnsupportedError(f"the universal layout has only tensor-parallel shards of the frozen {some_of(frozen)}")
    usual = BFLOAT16 if model.settings.bf16.enabled else FLOAT16 if model.settings.fp16.enabled else FLOAT32
    weights = []
    for name in stored or masters:
        if (master := masters.get(aliases.get(name, name))) is None:
            weights.append(Tensor(Role.MODEL, name, stored[name], Kind.BUFFER))
        else:
            array = cast(master, stored[name].dtype if stored else usual)
            weights.append(Tensor(Role.MODEL, name, array, Kind.TRAINED, alias_of=aliases.get(name), derived=True))
    return Rank(model, weights, optimizer)


def _read_optimizer(reading: Reading, grid: Grid, stages: Sequence[ModelFile], is_split: bool) -> OptimizerState:
    index_file = reading.folder.require(f"{names.UNIVERSAL_FOLDER}/{names.UNIVERSAL_INDEX}")
    index = reading.load(index_file)
    wrapper = Wrapper.STAGE3 if grid.is_stage3 else Wrapper.ZERO if "loss_scaler" in index else Wrapper.BF16
    optimizer = OptimizerState.around(index, wrapper, index_file)
    reading.unknown += unread_entries(index, index_file)
    states = inner.get("state", {}) if isinstance(inner := index.get("optimizer_state_dict"), dict) else {}
    groups = torch_groups({"state": states, "param_groups": index.get("param_groups")}, index_file)
    if any(settings.get("use_muon") for settings, _ in groups):
        raise UnsupportedError(f"{index_file.path}: the universal layout of a job with Muon is not supported")
    tables = [stage.param_shapes or [] for stage in stages]
    for stage, listed in zip(stages, tables, strict=True):
        if len(listed) != sum(len(members) for _, members in groups):
            message = f"lists parameters for {len(listed)} groups, which {index_file.name} does not have"
            raise mismatch(message, stage.file)
    permuted = wrapper is Wrapper.ZERO and stages[0].asks_for_round_robin
    position, missing = 0, []
    roles = _roles(reading)
    for settings, members in groups:
        order: dict[str, Shape] = {}
        steps = {}
        for state in members:
            for table in (listed[position] for listed in tables):
                order |= {name: table[name] for name in (undo_round_robin(list(table), grid.dp) if permuted else table)}
            position += 1
            for name in order.keys() - optimizer.scalars.keys():
                optimizer.scalars[name] = {"step": _scalar(state["step"])} if "step" in state else {}
        for name, shape in order.items():
            paths = {file: f"{names.UNIVERSAL_FOLDER}/{name}/{file}" for file in roles}
            if absent := missing_files(reading.folder, paths.values()):
                missing += absent
                continue
            scalars = optimizer.scalars[name]
            if STEP_FILE in paths:
                file = reading.folder.require(paths.pop(STEP_FILE))
                step = reading.open(file).value
                scalars, steps[file.path] = {"step": _scalar(step)}, comparable(step)
            arrays = {_role(file): _tensor(reading, path, None if is_split else shape) for file, path in paths.items()}
            optimizer.add(name, arrays, scalars)
        reading.findings += disagreements("Adam step", steps)
        optimizer.groups.append(Group(settings, tuple(order)))
    stop_at(missing)
    return replace(optimizer, round_robin=bool(permuted))


def _roles(reading: Reading) -> list[str]:
    """The files that any parameter has, and so every one needs."""
    folders = reading.folder.folders[names.UNIVERSAL_FOLDER].folders.values()
    return list(dict.fromkeys([MASTER_FILE, *(name for f in folders for name in f.files if name.endswith(".pt"))]))


def _role(file_name: str) -> str:
    return Role.MASTER if file_name == MASTER_FILE else file_name.removesuffix(".pt")


def _scalar(value: Any) -> Any:
    return fetch(value) if isinstance(value, Array) else value


def _tensor(reading: Reading, path: str, shape: Shape | None) -> Array:
    """`shape` is None where the model files know only a shard's."""
    file = reading.folder.require(path)
    saved = reading.open(file).value
    array: Array = entry(saved if isinstance(saved, Mapping) else {"param": saved}, "param", Array, file)  # type: ignore[type-abstract]
    for key, value in other_entries(saved, ["param"]).items():
        if holds_tensors(value):
            name = f"{path.removesuffix('.pt').replace('/', '.')}.{key}"
            reading.unknown.append(Unknown(name, value, UNREAD_ENTRIES, Part.OPTIMIZER))
    if shape is not None and array.size != prod(shape):
        raise mismatch(f"has {array.size} elements, and its parameter has the shape {list(shape)}", file)
    return array if shape is None else reshape(array, shape)
