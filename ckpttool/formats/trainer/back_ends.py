"""The files in which each of the Trainer's back ends keeps the weights and the optimizer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckpttool.containers.safetensors import safetensors_segments
from ckpttool.containers.torch.write import torch_file
from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT16
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Topology
from ckpttool.core.tensors import Role
from ckpttool.formats import trainer
from ckpttool.formats.common.dcp_store.sharding import MeshSettings, mesh_of, shard_weights
from ckpttool.formats.common.lora import CONFIG, ENTRY_FILES
from ckpttool.formats.common.opaque import other_entries
from ckpttool.formats.dcp.convert import translator as dcp_neutral
from ckpttool.formats.dcp.convert.template import Template
from ckpttool.formats.dcp.read.reader import Native
from ckpttool.formats.dcp.write.assemble import coded, files_of_store, launch_settings
from ckpttool.formats.deepspeed.convert import translator as deepspeed_neutral
from ckpttool.formats.deepspeed.write.launch import ACCUMULATION, MICRO
from ckpttool.formats.draft import Draft
from ckpttool.formats.hf.translator import ShardSettings, weight_files
from ckpttool.formats.plan import Plan, Request
from ckpttool.formats.trainer.batch import Batch
from ckpttool.formats.trainer.saved import OPTIMIZER, TrainerSave
from ckpttool.mapping.architecture import Model
from ckpttool.mapping.lora import as_saved, has_lora, in_base
from ckpttool.mapping.tables import usual_names
from ckpttool.training.counters import Counters
from ckpttool.training.groups import Group, numbered_state, torch_state
from ckpttool.training.optimizers.factors import refuse_factors

_PRECISIONS = {"bf16": BFLOAT16, "fp16": FLOAT16}


@dataclass(frozen=True)
class Run:
    """The run that goes on."""

    model: Model
    """Under the names that it has in memory."""
    groups: Sequence[Group]
    counters: Counters
    batch: Batch
    source: TrainerSave


@dataclass(frozen=True)
class BackEnd:
    plan: Callable[[Run, Request], Plan]
    wraps_optimizer: bool = False
    """It drops empty groups, and scales the loss itself."""


def _single(run: Run, request: Request) -> Plan:
    draft = Draft.of(request, trainer.TITLE, "torch", ["dp"], ShardSettings)
    request.refuse(trainer.TITLE, "like")
    draft.adopt_optimizer(run.model)
    model = draft.masters_as_weights(run.model, "a Trainer without DeepSpeed")
    files, assumptions = _weight_files(model, run.source, request)
    saved = _optimizer_state(model, run.groups, draft.optimizer.roles)
    files.append(torch_file(OPTIMIZER, request.coder.state_dict(saved)))
    dp = request.dp or 1
    return Plan(files, Topology(dp=dp, ranks=dp), draft.outcomes, "", assumptions, {"world_size": dp}, files[0].path)


def _weight_files(model: Model, source: TrainerSave, request: Request) -> tuple[list[OutputFile], list[str]]:
    arrays = {name: weight.array for name, weight in model.weights.items() if not weight.alias_of}
    # Of the frozen model, an adapter file holds at most the embeddings.
    of_base = (in_base(name) for name in arrays if in_base(name) != name and "embed" not in name)
    has_base = not all(map(usual_names.BY_TOKEN.fullmatch, of_base))
    if has_lora(arrays) and CONFIG in source.files and not has_base:
        segments = safetensors_segments({as_saved(name): array for name, array in arrays.items()}, {"format": "pt"})
        return [OutputFile.of(ENTRY_FILES[0], segments)], []
    *shards, index = weight_files(arrays, request)
    if not has_lora(arrays):
        return [*shards, index] if len(shards) > 1 else shards, []
    # With an index, the Trainer would take a peft model for one whose adapter file is lost.
    whole = OutputFile.of("model.safetensors", safetensors_segments(arrays, {"format": "pt"}))
    why = "the frozen model" if has_base else f"no {CONFIG}"
    return [whole], [f"the source has {why}, so the adapter is in {whole.path}, which the Trainer loads as well"]


def _optimizer_state(model: Model, groups: Sequence[Group], roles: Sequence[str]) -> dict[str, Any]:
    """torch loads by position, and ignores `param_names`. They let a later reader name the state of any model."""
    saved = numbered_state(groups, [[torch_state(model, name, roles) for name in group.names] for group in groups])
    for listed, group in zip(saved["param_groups"], groups, strict=True):
        listed["param_names"] = list(group.names)
    return saved


def _fsdp(run: Run, request: Request) -> Plan:
    draft = Draft.of(request, "a Trainer under FSDP2", "torch", ["dp", "tp"], MeshSettings)
    draft.like(Native, "DCP")
    draft.adopt_optimizer(run.model)
    refuse_factors(draft.optimizer, run.model.tensors, "FSDP2")
    model = draft.masters_as_weights(run.model, "DCP")
    mesh = mesh_of(request)
    sharding = shard_weights(model.weights, mesh, request, request.config or run.source.checkpoint.state.model_config)
    placed = sharding.placements
    weights = [dcp_neutral.leaf(("model", as_saved(n)), w.array, placed[n]) for n, w in model.weights.items()]
    moments = list(coded(dcp_neutral.optimizer_leaves(model, run.groups, Template(), placed), request.coder))
    files = [*files_of_store(weights, mesh, "pytorch_model_fsdp_0/"), *files_of_store(moments, mesh, "optimizer_0/")]
    launch = launch_settings(mesh, titan=False) | {"fsdp_config.state_dict_type": "SHARDED_STATE_DICT"}
    return Plan(files, mesh.topology, draft.outcomes, "", sharding.assumptions, launch)


def _zero(run: Run, request: Request) -> Plan:
    """Without DeepSpeed, `bf16=True` leaves the weights in float32. With it, they and the files' names change."""
    arguments, assumptions = run.source.arguments, []
    if not (request.dtype or request.like):
        request = replace(request, dtype=next((d for flag, d in _PRECISIONS.items() if arguments.get(flag)), None))
        if not arguments and not any(tensor.role == Role.MASTER for tensor in run.model.tensors.values()):
            assumptions.append("the job computes in the weights' own type; under bf16=True, add --dtype bf16")
    if not request.like:
        assumptions.append("ds_config names no optimizer, so the Trainer makes its groups; --like PATH gives others")
    request = replace(request, config=request.config or run.source.checkpoint.state.model_config)
    plan = deepspeed_neutral.plan(run.model, run.counters, request, run.groups, run.batch.per_device)
    launch = other_entries(plan.launch, (MICRO, ACCUMULATION))
    launch |= {flag: True for flag, dtype in _PRECISIONS.items() if request.dtype is dtype}
    return replace(plan, home="", launch=launch, assumptions=[*plan.assumptions, *assumptions])


BACK_ENDS = {
    trainer.NAME: BackEnd(_single),
    "dcp": BackEnd(_fsdp),
    "deepspeed": BackEnd(_zero, wraps_optimizer=True),
}
"""By the names that `--to` takes."""
