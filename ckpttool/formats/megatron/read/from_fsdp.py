"""Presents a Megatron-FSDP save as the `torch_dist` checkpoint that its job would have saved without FSDP."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.tiling import concatenate
from ckpttool.core.arrays.views import stack
from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.errors import UnsupportedError, damaged
from ckpttool.core.findings import Code, some_of
from ckpttool.core.grouping import collected, grouped
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.common.neutral import with_masters
from ckpttool.formats.megatron import FSDP, TORCH_DIST
from ckpttool.formats.megatron.layout.engine_layers import LOCAL, with_engine_states
from ckpttool.formats.megatron.layout.fsdp_order import HALVES, require_plain_order, whole_of
from ckpttool.formats.megatron.layout.job import Job
from ckpttool.formats.megatron.layout.objects import idle_extra_states
from ckpttool.formats.megatron.layout.optimizer import Layout, state_of
from ckpttool.formats.megatron.layout.parameters import describe, stacks_of
from ckpttool.formats.megatron.layout.slots import module_position
from ckpttool.formats.megatron.read.module_names import Entry, entries
from ckpttool.mapping.architecture import Model


def as_torch_dist(source: Checkpoint) -> Checkpoint:
    """Gives the tensors their keys. The weights stay as stored, which for a trained one is the master."""
    if source.dialect != FSDP:
        return source
    job: Job = source.native
    weights = _joined(source.role(Role.MODEL))
    roles = dict.fromkeys(tensor.role for tensor in source.tensors.values() if tensor.role != Role.EXTRA)
    tensors = [t for role in roles for t in _under_keys(_joined(source.role(role)), weights, job)]
    shapes = {t.name: (t.dtype, t.shape) for t in tensors if t.role == Role.MODEL}
    parameters = describe(shapes, stacks_of(shapes, job.settings), {})
    require_plain_order(parameters.values(), job.grid, job.settings)
    tensors.sort(key=lambda tensor: (tensor.role != Role.MODEL, module_position(parameters[tensor.name])))

    objects = idle_extra_states(parameters.values())
    if job.settings.get("transformer_impl") != LOCAL and not job.for_both_layers:
        objects = with_engine_states(objects, parameters, job.settings)
    optimizer = job.optimizer and replace(job.optimizer, layout=Layout.FULLY_RESHARDABLE)
    trained = collected((tensor.name, tensor.role) for tensor in tensors if tensor.is_optimizer_state)
    states = {n: state_of(parameters[n], own, optimizer, job.settings) for n, own in trained.items() if optimizer}
    return replace(
        source,
        tensors=by_key([*tensors, *source.role(Role.EXTRA).values()]),
        state=replace(source.state, parameters=states),
        dialect=TORCH_DIST,
        native=replace(job, parameters=parameters, optimizer=optimizer, objects=objects),
    )


def in_job_precision(source: Checkpoint, asked: DType | None = None, needs_masters: bool = True) -> Checkpoint:
    """Rounds the weights as the job does to compute, beside their masters. `asked` is a type that they already have."""
    job: Job = source.native
    if job.fsdp is None:
        return source
    own = BFLOAT16 if job.settings.get("bf16") else FLOAT16 if job.settings.get("fp16") else FLOAT32
    if needs_masters and Part.OPTIMIZER in source.parts:
        source = replace(source, tensors=with_masters(Model(source.tensors, {}), asked or own).tensors)
    dtypes = {name: own if weight.dtype is asked else weight.dtype for name, weight in source.role(Role.MODEL).items()}
    parameters = {name: replace(parameter, dtype=dtypes[name]) for name, parameter in job.parameters.items()}
    return replace(source, native=replace(job, parameters=parameters))


def _joined(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Puts SwiGLU's halves together."""
    joined = {}
    for name, own in grouped(tensors, whole_of).items():
        halves = [tensors[name + half] for half in HALVES if name + half in own]
        if halves and (len(own) != 2 or len(halves) != 2 or not _are_alike(half.array for half in halves)):
            raise damaged(Code.TENSOR_MISSING, "a SwiGLU matrix has not two equal halves", None, halves[0].key)
        whole = concatenate([half.array for half in halves]) if halves else None
        joined[name] = replace(halves[0], name=name, array=whole, replicas=()) if whole else tensors[name]
    return joined


def _under_keys(tensors: Mapping[str, Tensor], weights: Mapping[str, Tensor], job: Job) -> Iterator[Tensor]:
    """The weights show what kind of layer each tensor is in, also where that is partly frozen."""
    arrays = {name: tensor.array for name, tensor in {**weights, **tensors}.items()}
    own = (entry for entry in entries(arrays, 0, 0, job.settings) if entry.key in tensors)
    for name, parts in grouped(own, lambda entry: entry.name).items():
        array = _stacked(parts, job) if parts[0].experts or parts[0].transposed else parts[0].value
        if len(parts) > 1 and not parts[0].experts:
            raise UnsupportedError(f"{some_of([part.key for part in parts])} would all be {name} in torch_dist")
        yield replace(tensors[parts[0].key], name=name, array=array, replicas=())


def _stacked(parts: list[Entry], job: Job) -> Array:
    by_expert = {part.experts[0]: part.value for part in parts if len(part.experts) == 1}
    count = job.settings.get("num_experts") or len(parts)
    if sorted(by_expert) != list(range(len(parts))) or len(parts) != count or not _are_alike(by_expert.values()):
        raise UnsupportedError(f"{parts[0].key} is not stored once and alike for each of {count} experts")
    return stack([by_expert[expert] for expert in range(count)])


def _are_alike(arrays: Iterable[Array]) -> bool:
    forms = {(array.dtype, array.shape) for array in arrays}
    return len(forms) == 1 and bool(forms.pop()[1])
