"""A DCP run to and from the neutral form. The target is a plain FSDP job, torchtitan, or the job of `--like`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ckpttool.containers.torch.write import torch_file, torch_segments
from ckpttool.core.arrays.lazy import Array, constant
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role
from ckpttool.formats import torch_job
from ckpttool.formats.common.dcp_store.grid import EVERYWHERE, Mesh, Placement
from ckpttool.formats.common.dcp_store.sharding import OPTIONS, REPLICATE, mesh_of, shard_weights
from ckpttool.formats.common.neutral import STARTS_ANEW, Counters, require_family
from ckpttool.formats.common.own_names import model_from_names, under_target_names
from ckpttool.formats.dcp.convert.rekey import unfilled
from ckpttool.formats.dcp.convert.template import TORCHTITAN, Template, template_of
from ckpttool.formats.dcp.convert.titan_options import titan_options
from ckpttool.formats.dcp.write.assemble import Leaf, files_of_store, launch_settings
from ckpttool.formats.param_groups import steps_taken
from ckpttool.formats.plan import Fate, Outcome, Plan, Request, Setting, count, one_of
from ckpttool.formats.state_dict.flatten import KeyPath, joined
from ckpttool.formats.torch_job import Group
from ckpttool.mapping.architecture import Model, dimensions_of

VERSION = Setting("version", one_of("0.2", "0.4"))
SEQUENCE_LENGTH = Setting("sequence_length", count)
_FIRST_OF_GROUP = (
    "the job's optimizer patterns separate those groups; a group takes the saved settings of its first parameter"
)

counters_of = torch_job.counters_of


def model_of(source: Checkpoint, request: Request) -> Model:
    return model_from_names(Model(source.tensors, source.state.parameters), source.state.model_config, request)


def plan(model: Model, counters: Counters, request: Request) -> Plan:
    titan = request.to == "torchtitan" or bool(request.like and request.like.dialect == "torchtitan")
    request.accept_only(request.to or "DCP", OPTIONS, [REPLICATE, VERSION, SEQUENCE_LENGTH] if titan else [REPLICATE])
    mesh, template = mesh_of(request), TORCHTITAN if titan else Template()
    template = template_of(request.like, template) if request.like else template
    launch, assumptions = launch_settings(mesh, titan), []
    model, outcomes = torch_job.masters_as_weights(model, request, "DCP")
    naming = None
    if titan:
        naming = f"torchtitan-{request.get(VERSION) or '0.2'}"
        launch |= _titan_model(model, naming, request)
        assumptions += (
            [] if request.like or request.get(VERSION) else ["torchtitan 0.2; --set version=0.4 for its names"]
        )
    heads = {"num_key_value_heads": model.architecture.kv_heads} if model.architecture else None
    model = under_target_names(model, request, naming)
    sharding = shard_weights(model.weights, mesh, request, heads)

    words = titan_options(model.weights)
    values: dict[KeyPath, Any] = {}
    leaves = [leaf((*template.model, name), w.array, sharding.placements[name]) for name, w in model.weights.items()]
    if model.has_optimizer_state:
        of_like = torch_job.optimizer_roles(request.like.tensors if request.like else {})
        torch_job.require_same_optimizer(model, of_like - {Role.MASTER}, request)
        groups, assumed = torch_job.parameter_groups(
            model, counters, template.groups, template.group_fields, template.one_group
        )
        values = _counter_values(counters, groups, template, titan, request, mesh)
        if titan and words.groups_by_pattern and not request.like:
            groups, assumed = torch_job.parameter_groups(model, counters, None, template.group_fields)
            assumed += [_FIRST_OF_GROUP] * (len(groups) > 1)
        leaves += optimizer_leaves(model, groups, template, sharding.placements)
        assumptions += [*_assumed(counters, template, request), *assumed]
        if counters.consumed_samples is not None and template.accelerate:
            how = f"a Trainer finds it from the step; any other loop must skip {counters.consumed_samples} samples"
            outcomes[Part.DATA] = Outcome(Fate.REMAPPED, how)
        elif counters.consumed_samples is not None:
            outcomes[Part.DATA] = Outcome(Fate.REMAPPED, "as `consumed_samples`; the job must skip that many itself")
            launch["samples to skip"] = counters.consumed_samples
        if counters.global_batch:
            length = request.get(SEQUENCE_LENGTH) or counters.sequence_length
            launch |= (
                words.batch_of(counters.global_batch, length) if titan else {"global batch": counters.global_batch}
            )
        launch |= {words.excluded: "dataloader"} if titan else {}
    else:
        outcomes[Part.STEP] = STARTS_ANEW
        if model.parameters:
            outcomes |= torch_job.WITHOUT_MOMENTS
        launch |= words.enabled if titan else {"load": f"the weights alone, under {template.model}"}

    if request.like and model.has_optimizer_state:
        written = {*(own.key for own in leaves), *map(joined, values)}
        lacking = [key.key for key in request.like.native.keys if key.key not in written]
        lacking = [key for key in lacking if not (titan and key.startswith("dataloader."))]
        assumptions += [unfilled(lacking)] if lacking else []

    # torchtitan takes only the weights from step 0.
    home = f"step-{(counters.step or 0) if model.has_optimizer_state else 0}" if titan else ""
    files = _files(leaves, values, template, mesh, f"{home}/" if home else "")
    return Plan(files, mesh.topology, outcomes, home, (*model.assumptions, *assumptions, *sharding.assumptions), launch)


def _titan_model(model: Model, naming: str, request: Request) -> dict[str, Any]:
    """What the job's model must be set to, since its checkpoint records none of it."""
    architecture, size = require_family(model, "torchtitan"), dimensions_of(model)
    unusual = sorted(size.features) + [architecture.activation] * (architecture.activation != "silu")
    if architecture.heads * architecture.head_dim != size.hidden:
        unusual.append("heads x head size other than the hidden size")
    if size.tied and model.has_optimizer_state and naming.endswith("0.2") and not request.like:
        unusual.append("a tied head (try --set version=0.4)")
    if unusual:
        raise UnsupportedError(f"torchtitan's Llama 3 cannot express this model: {', '.join(unusual)}")
    return {
        "model rope_theta": architecture.rope_theta,
        "model rope scaling": dict(architecture.rope_scaling or {}) or "none (the default is Llama 3's)",
        "model norm_eps": architecture.norm_eps,
    } | ({"model weight tying": True} if size.tied else {})


def leaf(path: KeyPath, content: Any, placement: Placement = EVERYWHERE) -> Leaf:
    return Leaf(joined(path), path, content if isinstance(content, Array) else torch_segments(content), placement)


def optimizer_leaves(
    model: Model, groups: Sequence[Group], template: Template, placements: Mapping[str, Placement]
) -> Iterator[Leaf]:
    def path(*parts: str | int) -> KeyPath:
        return (*template.optimizer, joined(parts)) if template.flat_optimizer else (*template.optimizer, *parts)

    def stored(name: str) -> str:
        return template.optimizer_names.get(name, name)

    roles = dict.fromkeys(tensor.role for tensor in model.tensors.values() if tensor.is_optimizer_state)
    for name in (name for group in groups for name in group.names):
        tensors = [tensor for role in roles if (tensor := model.tensors.get(f"{role}/{name}"))]
        if tensors:
            step = constant(np.array(steps_taken(model, name), np.float32))
            yield leaf(path("state", stored(name), "step"), step, Placement(placements[name].stage))
            yield from (leaf(path("state", stored(name), t.role), t.array, placements[name]) for t in tensors)
    for index, group in enumerate(groups):
        if not template.flat_optimizer:
            fields = {**group.fields, "params": list(map(stored, group.names))}
            yield from (leaf(path("param_groups", index, key), value) for key, value in fields.items())
        for name in group.names if template.flat_optimizer else ():
            on_stage = Placement(placements[name].stage)
            yield from (
                leaf(path("param_groups", stored(name), key), value, on_stage) for key, value in group.fields.items()
            )


def _counter_values(
    counters: Counters, groups: Sequence[Group], template: Template, titan: bool, request: Request, mesh: Mesh
) -> dict[KeyPath, Any]:
    values: dict[KeyPath, Any] = {}
    if counters.position is not None:
        own = counters.schedule.torch_state if counters.schedule and not titan else None
        usual = {"_is_initial": False, "_get_lr_called_within_step": False, "lr_lambdas": [None] * len(groups)}
        state = torch_job.scheduler_for(groups, template.scheduler_fields or own or usual, counters.position)
        values |= {(*template.scheduler, key): value for key, value in state.items()}
    if counters.step is not None:
        values[template.step] = counters.step
    if counters.consumed_samples is not None:
        values["consumed_samples",] = counters.consumed_samples
    if titan:  # each rank counts its own tokens, for the log alone
        length = request.get(SEQUENCE_LENGTH) or counters.sequence_length or 0
        values["train_state", "ntokens_seen"] = (counters.consumed_samples or 0) * length // mesh.dp
    return values


def _assumed(counters: Counters, template: Template, request: Request) -> Iterator[str]:
    if not request.like:
        keys = ", ".join(
            joined(path) for path in (template.model, template.optimizer, template.scheduler, template.step) if path
        )
        yield f"the job uses AdamW, and the keys {keys}; --like PATH takes them from one of its checkpoints"
    if not template.scheduler_fields and not (counters.schedule and counters.schedule.torch_state):
        yield "the job's scheduler is a LambdaLR, whose shape is in the job's code"


def _files(
    leaves: list[Leaf], values: dict[KeyPath, Any], template: Template, mesh: Mesh, home: str
) -> list[OutputFile]:
    if not template.accelerate:
        return files_of_store([*leaves, *(leaf(path, value) for path, value in values.items())], mesh, home)
    weights = [own for own in leaves if own.path[0] != template.optimizer[0]]
    files = files_of_store(weights, mesh, f"{home}pytorch_model_fsdp_0/")
    if moments := leaves[len(weights) :]:
        scheduler = {path[-1]: value for path, value in values.items() if path[:-1] == template.scheduler}
        files += [*files_of_store(moments, mesh, f"{home}optimizer_0/"), torch_file(f"{home}scheduler.bin", scheduler)]
    return files
