"""Translates a DCP run to and from the neutral form, for a plain FSDP job, torchtitan, or the job of `--like`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any, Literal

import msgspec

from ckpttool.containers.torch.write import torch_file, torch_segments
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part
from ckpttool.formats.common.dcp_store.grid import EVERYWHERE, Mesh, Placement
from ckpttool.formats.common.dcp_store.sharding import OPTIONS, MeshSettings, mesh_of, shard_weights
from ckpttool.formats.common.neutral import STARTS_ANEW
from ckpttool.formats.common.own_names import config_for_tp, model_from_names, under_target_names
from ckpttool.formats.dcp.convert.rekey import unfilled
from ckpttool.formats.dcp.convert.template import TORCHTITAN, Template, template_of
from ckpttool.formats.dcp.convert.titan import into_titan, out_of_titan
from ckpttool.formats.dcp.convert.titan_options import TitanOptions
from ckpttool.formats.dcp.read.reader import Native
from ckpttool.formats.dcp.write.assemble import Leaf, coded, files_of_store, launch_settings
from ckpttool.formats.draft import Draft
from ckpttool.formats.plan import Plan, Request
from ckpttool.formats.state_dict.flatten import KeyPath, joined, opened
from ckpttool.mapping.architecture import Model
from ckpttool.training.counters import Counters, torch_counters
from ckpttool.training.groups import (
    Group,
    Grouping,
    optimized_names,
    scheduler_for,
    steps_taken,
    torch_groups,
    torch_state,
    with_empty_state,
)
from ckpttool.training.optimizers.low_bit import Coder
from ckpttool.training.schedules import PER_GROUP
from ckpttool.training.settings import Count, Settings

_FIRST_OF_GROUP = (
    "the job's optimizer patterns separate those groups; a group takes the saved settings of its first parameter"
)


class _ScheduleSettings(MeshSettings, frozen=True):
    peak_lr: float | None = msgspec.field(default=None, name="lr")


class JobSettings(_ScheduleSettings, frozen=True):
    param_groups: Grouping | None = None


class TitanSettings(_ScheduleSettings, frozen=True):
    version: Literal["0.2", "0.4"] | None = None
    sequence_length: Count | None = None


counters_of = torch_counters


def model_of(source: Checkpoint, request: Request) -> Model:
    stored, config = Model(source.tensors, source.state.parameters), source.state.model_config
    return out_of_titan(stored, request.config or config, request) or model_from_names(stored, config, request)


Files = Callable[[Sequence[Leaf], Mapping[KeyPath, Any], str], list[OutputFile]]
"""Stores a state dict's leaves and counters below a folder, in another way than DCP does."""


def plan(model: Model, counters: Counters, request: Request, files: Files | None = None) -> Plan:
    titan = request.to == "torchtitan" or bool(request.like and request.like.dialect == "torchtitan")
    framework, settings = ("torchtitan", TitanSettings) if titan else ("torch", JobSettings)
    draft = Draft.of(request, request.to or "DCP", framework, (*OPTIONS, "ep") if titan else OPTIONS, settings)
    mesh, template, like = mesh_of(request), TORCHTITAN if titan else Template(), draft.like(Native, "DCP")
    template = template_of(request.like, template) if request.like else template
    draft.launch = launch_settings(mesh, titan)
    model = draft.masters_as_weights(model, "DCP")
    config = config_for_tp(model, request)
    model, words = into_titan(model, draft) if titan else (under_target_names(model, request), None)
    draft.assumptions[:0] = model.assumptions
    draft.launch |= words.experts_of(model.weights, mesh, request.ep) if words else {}
    sharding = shard_weights(model.weights, mesh, request, config)
    values: dict[KeyPath, Any] = {}
    leaves = [leaf((*template.model, name), w.array, sharding.placements[name]) for name, w in model.weights.items()]
    if model.has_optimizer_state:
        model = with_empty_state(model, request.like.state.parameters if request.like else None)
        counters = replace(counters, sequence_length=draft.settle("sequence_length", source=counters.sequence_length))
        groups, scheduled = groups_of(draft, model, counters, template, words)
        values = counter_values(counters, scheduled, template, titan, mesh)
        leaves += coded(optimizer_leaves(model, groups, template, sharding.placements), request.coder)
        _data_position(draft, counters, template, words)
        written = {*(own.key for own in leaves), *map(joined, values)}
        lacking = [key.key for key in like.keys if key.key not in written] if like else []
        if lacking := [key for key in lacking if not (titan and key.startswith("dataloader."))]:
            draft.assume(unfilled(lacking))
    else:
        draft.outcomes[Part.STEP] = STARTS_ANEW
        draft.launch |= words.enabled if words else {"load": f"the weights alone, under {template.model}"}
    draft.assume(*sharding.assumptions)
    # torchtitan takes only the weights from step 0.
    home = f"step-{(counters.step or 0) if model.has_optimizer_state else 0}" if titan else ""
    folder = f"{home}/" if home else ""
    stored = files(leaves, values, folder) if files else _files(leaves, values, template, mesh, folder, request.coder)
    return draft.plan(stored, mesh.topology, home)


def groups_of(
    draft: Draft[Settings], model: Model, counters: Counters, template: Template, words: TitanOptions | None
) -> tuple[list[Group], list[Group]]:
    """Returns the optimizer's groups and the scheduler's, of which torchtitan has only one."""
    draft.adopt_optimizer(model, draft.like_tensors, mixes=not words or words.groups_by_pattern)
    if not draft.has_like:
        keys = filter(None, (template.model, template.optimizer, template.scheduler, template.step))
        used = " and then ".join(dict.fromkeys(table.name for table in (*draft.optimizers.values(), draft.optimizer)))
        uses = f"the job uses {used}, and the keys {', '.join(map(joined, keys))}"
        draft.assume(f"{uses}; --like PATH takes them from one of its checkpoints")
    if not template.scheduler_fields and not (counters.schedule and counters.schedule.torch_state):
        draft.assume("the job's scheduler is a LambdaLR, whose shape is in the job's code")
    optimized = optimized_names(model)
    members = template.groups or ([[name for name in model.weights if name in optimized]] if words else None)
    if not (words and words.groups_by_pattern) or draft.has_like:
        groups = torch_groups(draft, model, counters, members, template.group_fields)
        return groups, groups
    groups = torch_groups(draft, model, counters)
    draft.assumptions += [_FIRST_OF_GROUP] * (len(groups) > 1)
    if draft.optimizers:
        return groups, groups[:1]
    return groups, torch_groups(replace(draft, assumptions=[]), model, counters, members)


def _data_position(draft: Draft[Settings], counters: Counters, template: Template, words: TitanOptions | None) -> None:
    samples, batch = counters.consumed_samples, counters.global_batch
    if samples is not None and template.accelerate:
        draft.remapped(Part.DATA, f"a Trainer finds it from the step; any other loop must skip {samples} samples")
    elif samples is not None:
        draft.remapped(Part.DATA, "as `consumed_samples`; the job must skip that many itself")
        draft.launch["samples to skip"] = samples
    if batch:
        draft.launch |= words.batch_of(batch, counters.sequence_length) if words else {"global batch": batch}
    if words:
        draft.launch[words.excluded] = "dataloader"


def leaf(path: KeyPath, content: Any, placement: Placement = EVERYWHERE) -> Leaf:
    stored = content if isinstance(content, Array) else torch_segments(content)
    return Leaf(joined(path), path, stored, placement, content)


def optimizer_leaves(
    model: Model, groups: Sequence[Group], template: Template, placements: Mapping[str, Placement]
) -> Iterator[Leaf]:
    return (leaf(*entry) for entry in optimizer_entries(model, groups, template, placements))


def optimizer_entries(
    model: Model, groups: Sequence[Group], template: Template, placements: Mapping[str, Placement]
) -> Iterator[tuple[KeyPath, Any, Placement]]:
    def path(*parts: str | int) -> KeyPath:
        return (*template.optimizer, joined(parts)) if template.flat_optimizer else (*template.optimizer, *parts)

    def stored(name: str) -> str:
        return template.optimizer_names.get(name, name)

    roles = dict.fromkeys(tensor.role for tensor in model.tensors.values() if tensor.is_optimizer_state)
    for name in (name for group in groups for name in group.names):
        for key, array in torch_state(model, name, roles).items():
            is_cut = key != "step" and array is not None and array.shape == model.weights[name].shape
            placement = placements[name] if is_cut else Placement(placements[name].stage)
            content = steps_taken(model, name) if key == "step" and template.has_plain_steps else array
            yield path("state", stored(name), key), content, placement
    for index, group in enumerate(groups):
        if not template.flat_optimizer:
            fields = {**group.settings, "params": list(map(stored, group.names))}
            yield from ((path("param_groups", index, key), value, EVERYWHERE) for key, value in fields.items())
        for name in group.names if template.flat_optimizer else ():
            for key, value in group.settings.items():
                yield path("param_groups", stored(name), key), value, Placement(placements[name].stage)


def counter_values(
    counters: Counters, groups: Sequence[Group], template: Template, titan: bool, mesh: Mesh
) -> dict[KeyPath, Any]:
    values: dict[KeyPath, Any] = {}
    if counters.position is not None:
        own = {} if titan else counters.schedule_or_step.state_for([group.settings["lr"] for group in groups])
        usual = {"_is_initial": False, "_get_lr_called_within_step": False, "lr_lambdas": [None] * len(groups)}
        state = scheduler_for(groups, template.scheduler_fields or own or usual, counters)
        for key, value in state.items():
            # A list by group stays whole: DCP would drop one of empty dicts, which a job with lambdas asks for.
            entry: dict[KeyPath, Any] = {(*template.scheduler, key): value}
            values |= entry if template.accelerate or key in PER_GROUP else opened(entry)
    if counters.step is not None:
        values[template.step] = counters.step
    if counters.consumed_samples is not None:
        values["consumed_samples",] = counters.consumed_samples
    if titan:  # each rank counts its own tokens, for the log alone
        length = counters.sequence_length or 0
        values["train_state", "ntokens_seen"] = (counters.consumed_samples or 0) * length // mesh.dp
    return values


def _files(
    leaves: list[Leaf], values: dict[KeyPath, Any], template: Template, mesh: Mesh, home: str, coder: Coder
) -> list[OutputFile]:
    if not template.accelerate:
        return files_of_store([*leaves, *coded(starmap(leaf, values.items()), coder)], mesh, home)
    weights = [own for own in leaves if own.path[0] != template.optimizer[0]]
    files = files_of_store(weights, mesh, f"{home}pytorch_model_fsdp_0/")
    if moments := leaves[len(weights) :]:
        scheduler = {path[-1]: value for path, value in values.items() if path[:-1] == template.scheduler}
        files += [*files_of_store(moments, mesh, f"{home}optimizer_0/"), torch_file(f"{home}scheduler.bin", scheduler)]
    return files
