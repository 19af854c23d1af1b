"""Reads what each model-parallel rank holds. To DeepSpeed each is a checkpoint of its own, of that rank's shards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.errors import UnsupportedError, UsageError, damaged
from ckpttool.core.findings import Code
from ckpttool.core.grouping import collected
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.common.agreement import disagreements
from ckpttool.formats.common.interleaving import Order
from ckpttool.formats.common.reading import mismatch
from ckpttool.formats.common.shards import with_copies
from ckpttool.formats.deepspeed import names
from ckpttool.formats.deepspeed.layout.experts import local_name, read_experts
from ckpttool.formats.deepspeed.layout.job import Experts, Group, Pipeline
from ckpttool.formats.deepspeed.layout.optimizer_state import OptimizerState, of_file
from ckpttool.formats.deepspeed.read.context import Reading, comparable, entry
from ckpttool.formats.deepspeed.read.grid import Grid
from ckpttool.formats.deepspeed.read.model_file import ModelFile, aliases_in, stage3_weights, whole_weights
from ckpttool.formats.deepspeed.read.nvme import swapped_in
from ckpttool.formats.deepspeed.read.pipeline import Layers, describe, find_stage_orders, find_ties, read_layers
from ckpttool.formats.deepspeed.read.slice_order import order_from_slices
from ckpttool.formats.deepspeed.read.stage0 import WholeOptimizer, join_expert_ranks, name_whole, read_whole
from ckpttool.formats.deepspeed.read.unnamed_state import Nameless, UnknownOrderError, find_order, settle
from ckpttool.formats.deepspeed.read.zero import Shapes, Shards, name_flat, name_stage3, read_shards
from ckpttool.training.optimizers.factors import fits_weight

Saved = Shards | WholeOptimizer
_ANONYMOUS = "(unnamed) "


@dataclass(frozen=True)
class Rank:
    model: ModelFile
    weights: Sequence[Tensor]
    optimizer: OptimizerState | None
    experts: Experts | None = None


def read_plain_rank(reading: Reading, grid: Grid, models: Sequence[ModelFile], mp: int) -> Rank:
    model, shared = models[mp], models[0].saved.get("shared_params")  # only global rank 0 lists ties
    if grid.is_stage3:
        optimizer = None
        if grid.optimizer_files[mp]:
            shards = read_shards(reading, grid.optimizer_files[mp])
            listed = _saved_shapes(model, shards) or []
            optimizer = name_stage3(swapped_in(reading, shards, listed, grid.tp, mp), listed)
        masters = optimizer.masters if optimizer else {}
        return Rank(model, list(stage3_weights(reading, model, masters, shared)), optimizer)

    dense = {name: value for name, value in model.module.items() if isinstance(value, Array)}
    experts, weights = read_experts(reading, model, mp, dense)
    aliases, buffers = aliases_in(weights, shared), set(model.saved.get("buffer_names") or ())
    candidates = {n: w for n, w in weights.items() if n not in aliases and n not in buffers and w.dtype.is_float}
    optimizer = None
    if experts and not grid.optimizer_files[mp] and reading.options.optimizer:
        optimizer = _read_expert_optimizers(reading, model, mp, experts, candidates)
    elif saved := _read_saved(reading, grid, model, mp):
        shapes, order = _saved_shapes(model, saved), model.notes.get("order")
        if isinstance(saved, Shards) and not shapes:
            order = order_from_slices(saved, candidates, experts, model.asks_for_round_robin)
        try:
            shapes = shapes or _find_shapes(reading, saved, order, candidates, experts)
            optimizer = _name(model, saved, shapes, list(weights), experts)
        except UnknownOrderError as error:
            optimizer = _as_unknown(reading, saved, error)
    return replace(_checked_rank(model, weights, aliases, optimizer), experts=experts)


def read_pipeline_ranks(reading: Reading, grid: Grid, models: Sequence[ModelFile]) -> tuple[Pipeline, list[Rank]]:
    ranks: dict[int, Rank] = {}
    pipelines = []
    for tp_rank, layers in enumerate(read_layers(reading, grid.tp)):
        mps = range(tp_rank, len(models), grid.tp)
        stages = [models[mp] for mp in mps]
        saved = [_read_saved(reading, grid, models[mp], mp) for mp in mps]
        optimizers = _pipeline_optimizers(reading, layers, stages, saved)
        buffers = (model.saved.get("buffer_names") or () for model in stages)
        held = [[*_trained(optimizer), *own] for optimizer, own in zip(optimizers, buffers, strict=True)]
        pipelines.append(describe(layers, held))
        copies = collected(layers.copies())
        for mp, owners, optimizer in zip(mps, pipelines[-1].stages, optimizers, strict=True):
            weights = layers.weights(owners)
            aliases = aliases_in(weights, models[0].saved.get("shared_params"))
            rank = _checked_rank(models[mp], weights, aliases, optimizer)
            ranks[mp] = replace(rank, weights=[with_copies(t, *copies.get(t.name, ())) for t in rank.weights])
    return pipelines[0], [ranks[mp] for mp in range(len(models))]


def _pipeline_optimizers(
    reading: Reading, layers: Layers, stages: Sequence[ModelFile], saved: Sequence[Saved | None]
) -> Sequence[OptimizerState | None]:
    layers.ties = {int(number): owner for number, owner in stages[0].notes.get("ties", {}).items()}
    present = [(model, state) for model, state in zip(stages, saved, strict=True) if state]
    if len(present) < len(stages):
        if present:
            raise mismatch("has no optimizer state, though other stages do", stages[saved.index(None)].file)
        return [None] * len(stages)
    module_order = [f"{number}.{key}" for number, layer in layers.by_number.items() for key in layer]
    listed = [_saved_shapes(model, state) for model, state in present]
    if all(listed):
        named = [_name(*pair, shapes or [], module_order, None) for pair, shapes in zip(present, listed, strict=True)]
        masters = {name: m for optimizer in reversed(named) for name, m in optimizer.masters.items() if m is not None}
        layers.ties = find_ties(reading, layers, masters)
        return named
    states = [state for _, state in present]
    orders: Sequence[Order | None] = [model.notes.get("order") for model in stages]
    try:
        if None in orders:
            paths = [model.file.path for model in stages]
            matches = find_stage_orders(reading, layers, list(map(_nameless, states)), paths)
            orders = [settle(reading, *pair) for pair in zip(matches or (), paths, strict=False)] or [None] * len(paths)
    except UnknownOrderError as error:
        return [_as_unknown(reading, state, error) for state in states]
    weights = layers.weights(map(layers.owner, layers.by_number))
    found = (_shapes(reading, state, order, weights) for state, order in zip(states, orders, strict=True))
    return [_name(*pair, shapes, module_order, None) for pair, shapes in zip(present, found, strict=True)]


def _as_unknown(reading: Reading, saved: Saved, error: UnknownOrderError) -> OptimizerState:
    """State that cannot be named is still checked, and the weights can still be exported."""
    if reading.options.param_order is not None:
        raise UsageError(f"the parameters in --param-order do not fit the state in {saved.file.path}") from error
    optimizer, reason = OptimizerState.around(saved.saved, saved.wrapper, saved.file), str(error)
    optimizer.groups = [Group(settings, ()) for settings, _ in saved.groups]
    if isinstance(saved, WholeOptimizer):
        states = [state for _, members in saved.groups for state in members]
        optimizer.unknown = [of_file(saved.file, number, state, reason) for number, state in enumerate(states)]
        if not any(states):  # plain SGD keeps nothing but its groups, and is no less an optimizer
            rates = enumerate(settings.get("lr") for settings, _ in saved.groups)
            optimizer.unknown = [of_file(saved.file, f"param_groups.{at}.lr", rate, reason) for at, rate in rates]
    else:
        for part in (part for by_rank in saved.partitions for part in by_rank):
            optimizer.unknown += part.as_unknown({Role.MASTER: part.master, **part.state}, reason)
    return optimizer


def _read_saved(reading: Reading, grid: Grid, model: ModelFile, mp: int) -> Saved | None:
    if grid.optimizer_files[mp]:
        return read_shards(reading, grid.optimizer_files[mp])
    if grid.is_universal or model.saved.get("optimizer") is None or not reading.options.optimizer:
        return None
    return read_whole(entry(model.saved, "optimizer", dict, model.file), model.file)


def _saved_shapes(model: ModelFile, saved: Saved) -> Shapes | None:
    return model.param_shapes or saved.param_shapes if isinstance(saved, Shards) else None


def _nameless(saved: Saved, experts: Experts | None = None) -> Nameless:
    if isinstance(saved, WholeOptimizer):
        return saved.nameless
    return Nameless(saved.joined_masters(experts), padding=2 * len(saved.partitions[0]) - 1)


def _find_shapes(
    reading: Reading, saved: Saved, noted: Order | None, weights: Mapping[str, Array], experts: Experts | None = None
) -> Shapes:
    if noted is not None and reading.options.param_order is None:
        return _shapes(reading, saved, noted, weights)
    match = find_order(reading, _nameless(saved, experts), weights)
    if match is None and reading.options.param_order is not None:
        raise UsageError(f"the parameters in --param-order do not fit the optimizer state in {saved.file.path}")
    if match is None and reading.options.resolve:
        raise UnknownOrderError(
            f"{saved.file.path} stores optimizer state without names, and it does not fit the weights in module "
            "order; list the trained parameters in the optimizer's order in --param-order FILE"
        )
    return _shapes(reading, saved, settle(reading, match, saved.file.path) if match else None, weights, experts)


def _shapes(
    reading: Reading, saved: Saved, order: Order | None, weights: Mapping[str, Array], experts: Experts | None = None
) -> Shapes:
    """Without an order, the state is listed by position, which serves an index and nothing else."""
    if order is not None:
        if lost := [f"{Role.MODEL}/{name}" for group in order for name in group if name not in weights]:
            raise damaged(Code.TENSOR_MISSING, "a trained weight is in no file", saved.file.path, *lost)
        return [{name: weights[name].shape for name in group} for group in order]
    reading.unresolved = True
    reading.assume("the optimizer state has no names, and only its values can give them")
    return [
        {f"{_ANONYMOUS}{saved.file.name} {g}": group.shape}
        if isinstance(group, Array)
        else {f"{_ANONYMOUS}{saved.file.name} {g}.{i}": slot.shape or () for i, slot in enumerate(group)}
        for g, group in enumerate(_nameless(saved, experts).groups)
    ]


def _trained(optimizer: OptimizerState | None) -> dict[str, Array | None]:
    """Returns the master of each trained parameter, or nothing if the state has no names."""
    is_named = optimizer and not next(iter(optimizer.scalars), "").startswith(_ANONYMOUS)
    return optimizer.masters if optimizer and is_named else {}


def _name(
    model: ModelFile, saved: Saved, shapes: Shapes, module_order: Sequence[str], experts: Experts | None
) -> OptimizerState:
    if isinstance(saved, WholeOptimizer):
        return name_whole(saved, shapes, is_alone=model.saved.get("mp_world_size") == 1)
    return name_flat(saved, shapes, module_order, experts, model.asks_for_round_robin)


def _read_expert_optimizers(
    reading: Reading, model: ModelFile, mp: int, experts: Experts, weights: Mapping[str, Array]
) -> OptimizerState | None:
    first = reading.folder.require(names.expert_optimizer_file(mp, 0))
    if (saved := reading.load(first).get("optimizer")) is None:
        return None
    sizes = {settings.get("name") for settings, _ in read_whole(saved, first).groups if settings.get("moe")}
    if len(sizes) > 1:
        raise UnsupportedError(f"{first.path}: stage 0 with MoE layers of different expert-parallel sizes")
    stated = str(sizes.pop()).removeprefix("ep_size_") if sizes else ""
    present = [m for m, _ in names.matching(names.EXPERT_OPTIMIZER, reading.folder) if int(m[2]) == mp]
    ep = int(stated) if stated.isdecimal() else 1 + max(int(match[1]) for match in present)
    if not ep or any(count % ep for count in experts.counts.values()):
        raise mismatch(f"is one of {ep} files, among which the experts do not divide", first)
    ranks, steps = [], {}
    for ep_rank in range(ep):
        file = reading.folder.require(names.expert_optimizer_file(mp, ep_rank))
        whole = read_whole(entry(reading.load(file), "optimizer", dict, file), file)
        own = {name: weight for name, weight in weights.items() if local_name(experts, name, ep, ep_rank)}
        noted = model.notes.get("order")
        noted = noted and [[name for name in group if local_name(experts, name, ep, ep_rank)] for group in noted]
        try:
            ranks.append(name_whole(whole, _find_shapes(reading, whole, noted, own), ep))
        except UnknownOrderError as error:
            ranks.append(_as_unknown(reading, whole, error))
        if len(ranks[-1].groups) != len(ranks[0].groups):
            raise mismatch(f"has other parameter groups than {first.name}", file)
        steps[file.path] = ranks[-1].adam_steps[-1:], comparable([group.settings for group in ranks[-1].groups])
    reading.findings += disagreements("Adam step and hyperparameters", steps)
    return join_expert_ranks(ranks)


def _checked_rank(
    model: ModelFile, weights: Mapping[str, Array], aliases: Mapping[str, str], optimizer: OptimizerState | None
) -> Rank:
    """Every trained parameter needs a weight of its shape."""
    trained = _trained(optimizer)
    for tensor in optimizer.tensors if optimizer and trained else ():
        key = f"{Role.MODEL}/{tensor.name}"
        if tensor.name not in weights:
            message = "a trained parameter has optimizer state, but no weight"
            raise damaged(Code.TENSOR_MISSING, message, model.file.path, key)
        if not fits_weight(tensor.role, tensor.shape, shape := weights[tensor.name].shape):
            raise mismatch(f"a weight of shape {list(shape)} is listed as {list(tensor.shape)}", model.file, key)
    return Rank(model, list(whole_weights(model, weights, trained, aliases)), optimizer)
