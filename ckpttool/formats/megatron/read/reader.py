"""Reads a Megatron checkpoint in either storage format, with any optimizer layout."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT32
from ckpttool.core.arrays.tiling import Tile
from ckpttool.core.arrays.views import crop, stack
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import damaged
from ckpttool.core.findings import Code, Finding, some_of
from ckpttool.core.grouping import collected
from ckpttool.core.state import Part
from ckpttool.core.tensors import Kind, Role, Tensor, tensor_key
from ckpttool.formats.base import Place, ReadOptions
from ckpttool.formats.common.dcp_store import INDEX, is_store
from ckpttool.formats.common.dcp_store.read import Store
from ckpttool.formats.common.reading import Reading
from ckpttool.formats.common.shards import Assembled
from ckpttool.formats.megatron import BACKEND, RANK_FOLDER
from ckpttool.formats.megatron.buffers.resolve import Named, name_states
from ckpttool.formats.megatron.layout.job import Contents, Job
from ckpttool.formats.megatron.layout.optimizer import is_before_adam
from ckpttool.formats.megatron.layout.parameters import Parameter
from ckpttool.formats.megatron.layout.precision import has_stale_master
from ckpttool.formats.megatron.layout.remainders import are_remainders, completed
from ckpttool.formats.megatron.layout.settings import Settings, keeps_quantized_weights, true_vocabulary
from ckpttool.formats.megatron.layout.slots import has_known_place, module_position
from ckpttool.formats.megatron.read.completeness import completeness_findings
from ckpttool.formats.megatron.read.fsdp import FSDP_DIALECTS, read_fsdp
from ckpttool.formats.megatron.read.legacy import read_legacy
from ckpttool.formats.megatron.read.side_files import read_configs, second_pointer_findings, with_side_files
from ckpttool.formats.megatron.read.store import read_store
from ckpttool.formats.megatron.read.training_state import counter_findings, training_state
from ckpttool.formats.megatron.read.unknown_state import further_entries, larger_tensors, leave_over, outside_the_model
from ckpttool.training.optimizers.builtin import ADAM, MUON
from ckpttool.training.optimizers.registry import complete_table, must_fit_weight

_States = Mapping[str, Mapping[str, Assembled]]


def read(place: Place, options: ReadOptions) -> Checkpoint:
    reading, (run_config, nemo_config) = Reading(place.folder, options), read_configs(place.folder)
    contents = _contents(reading, run_config or nemo_config)
    job = with_side_files(replace(contents.job, run_config=run_config), place, reading)
    masters = [bucket[Role.MASTER] for buffer in contents.buffers for bucket in buffer.buckets]
    masters += [master.array for master in contents.states.get(Role.MASTER, {}).values()]
    remainders = are_remainders(masters, job.settings, options.resolve)
    are_stale = all(has_stale_master(p, job.settings) for p in job.parameters.values() if not p.is_buffer)
    named = name_states(contents, reading, not (remainders or are_stale))
    if job.optimizer:
        order = named.order or job.optimizer.order
        job = replace(job, optimizer=replace(job.optimizer, order=order, remainders=remainders))

    reading.findings += _state_findings(job, named.states, place)
    reading.findings += [*counter_findings(job, place.folder), *second_pointer_findings(place)]
    job = _without_foreign_tensors(job, contents, named, reading)
    # Under module names each stage counts its layers from 0.
    if not (job.unjoined or (contents.dialect in FSDP_DIALECTS and job.grid.pp > 1)):
        reading.findings += completeness_findings(job.parameters.values(), job.settings, place.folder.path)
    for name, entries in {"common": further_entries(job.common), "training": job.train_state or {}}.items():
        reason = f"the {name} state holds tensors of the job's own"
        leave_over(reading, reason, larger_tensors(entries, name), portable=True)
    # Values that hold no tensor are declared once for each reason.
    reasons = {unknown.reason for unknown in reading.unknown}
    reading.opaque = [opaque for opaque in dict.fromkeys(reading.opaque) if opaque.reason not in reasons]
    partly_known = Part.OPTIMIZER in [one.part for one in reading.unknown] + [one.part for one in reading.opaque]
    tensors = [*_tensors(job, contents.weights, named, remainders, partly_known), *named.nameless]
    weights = (t.name for t in tensors if t.role == Role.MODEL and t.kind is Kind.TRAINED)
    roles = {name: {role for role, own in named.states.items() if name in own} for name in weights}
    trained = {name: own for name, own in roles.items() if own - {Role.MASTER} or not partly_known}
    reading.assume(job.unjoined and f"not among the weights: {job.unjoined}")
    reading.assume(f"{some_of(job.copied)} is taken to be no part of the model" if job.copied else None)
    reading.unresolved |= bool(contents.buffers) and not options.resolve
    state, version = training_state(job, trained, contents.other), job.common.get("checkpoint_version")
    fields = {"dialect": contents.dialect, "version": None if version is None else str(version), "native": job}
    return reading.checkpoint("megatron", tensors, state, job.grid.topology, **fields)


def _without_foreign_tensors(job: Job, contents: Contents, named: Named, reading: Reading) -> Job:
    """Takes out of the model what a job stores beside it, such as an average. Only the optimizer shows that."""
    trained = {name for own in named.states.values() for name in own}
    is_shown = contents.dialect in ("torch_dist", "zarr") and trained and (named.order or not contents.buffers)
    apart = outside_the_model(job.parameters, trained) if is_shown else []
    by_stored_key = collected((parameter.key, contents.weights[parameter.name].array) for parameter in apart)
    tensors = {key: own[0] if key in contents.weights else stack(own) for key, own in by_stored_key.items()}
    parameters = {name: parameter for name, parameter in job.parameters.items() if parameter.key not in tensors}
    leave_over(reading, "the store holds tensors beside the model and the optimizer", tensors, portable=True)
    return replace(job, parameters=parameters, copied=tensors.keys())


def _contents(reading: Reading, config: Settings | None) -> Contents:
    folder = reading.folder
    # A store can have rank folders too, for the state of its dataloaders.
    if any(map(RANK_FOLDER.fullmatch, folder.folders)) and BACKEND not in folder.files and not is_store(folder):
        return read_legacy(reading, config)
    store = Store(folder, reading.options) if BACKEND not in folder.files and INDEX in folder.files else None
    if store and "checkpoint_version" in store.keys:
        return read_fsdp(reading, reading.add_store(store), config)
    return read_store(reading, config)


def _state_findings(job: Job, states: _States, place: Place) -> Iterator[Finding]:
    parameters = job.parameters
    for role, tensors in states.items():
        for name, (array, _) in tensors.items():
            if name not in parameters:
                message = "holds optimizer state for a weight that it lacks"
                raise damaged(Code.TENSOR_MISSING, message, place.folder.path, tensor_key(Role.MODEL, name))
            if array.shape != parameters[name].shape and must_fit_weight(role):
                message = f"the shape {list(array.shape)} is not the weight's {list(parameters[name].shape)}"
                raise damaged(Code.LAYOUT_MISMATCH, message, place.folder.path, tensor_key(role, name))
    # An optimizer such as Lion has only the first of Adam's moments, so the second shows that both are needed.
    roles = (complete_table(states.keys() - {Role.MASTER}) or ADAM).roles
    holders = {name for role in roles for name in states.get(role, ())}
    needed = dict.fromkeys(roles if states.get(roles[-1]) else (), holders)
    if needed and job.optimizer and is_before_adam(job.optimizer, job.settings) and MUON.roles[0] not in states:
        needed[roles[-1]] = {name for name in holders if parameters[name].is_vector or parameters[name].is_vocabulary}
    if states.get(Role.MASTER):
        needed = {Role.MASTER: {n for n in states.get(roles[0], ()) if parameters[n].dtype is not FLOAT32}, **needed}
    lacking = {role: names - states.get(role, {}).keys() for role, names in needed.items()}
    if keys := tuple(tensor_key(role, name) for role, names in lacking.items() for name in sorted(names)):
        yield Finding(Code.TENSOR_MISSING, "lacks a part of the optimizer's state", place.folder.path, keys)


def _tensors(
    job: Job, weights: Mapping[str, Assembled], named: Named, remainders: bool, partly_known: bool
) -> Iterator[Tensor]:
    ordered = sorted(job.parameters.values(), key=module_position)
    rows = {p.name: true_vocabulary(job.settings, p.shape[0]) for p in ordered if p.is_vocabulary and p.shape}
    for parameter in ordered:
        name, (array, replicas) = parameter.name, weights[parameter.name]
        kind, recast = _kind(parameter, named, partly_known), remainders or _is_recast(parameter, job.settings)
        yield Tensor(Role.MODEL, name, array, kind, replicas, recast=recast, true_rows=rows.get(name))
    for role, tensors in named.states.items():
        for parameter in (parameter for parameter in ordered if parameter.name in tensors):
            name, state = parameter.name, tensors[parameter.name]
            is_remainder = remainders and role == Role.MASTER and parameter.dtype is BFLOAT16
            array, replicas = _completed(weights[name], state) if is_remainder else state
            if role == Role.MASTER and has_stale_master(parameter, job.settings):
                array, replicas = weights[name].array, ()
            yield Tensor(role, name, array, replicas=replicas, true_rows=rows.get(name))


def _is_recast(parameter: Parameter, settings: Settings) -> bool:
    """Whether the weight or its master went through a narrower type on its way, or the master is not kept up."""
    if has_stale_master(parameter, settings):
        return True
    narrow_masters = settings.get("use_precision_aware_optimizer") and "16" in str(settings.get("main_params_dtype"))
    return bool(narrow_masters) or (keeps_quantized_weights(settings) and parameter.is_linear)


def _completed(weight: Assembled, remainder: Assembled) -> Assembled:
    copies = (Tile(tile.start, completed(crop(weight.array, tile.box), tile.array)) for tile in remainder.replicas)
    return Assembled(completed(weight.array, remainder.array), tuple(copies))


def _kind(parameter: Parameter, named: Named, partly_known: bool) -> Kind:
    """If the optimizer's state is only `partly_known`, a weight without any need not be frozen."""
    states = named.states
    if any(parameter.name in tensors for tensors in states.values()):
        return Kind.TRAINED
    if parameter.is_buffer:
        # No optimizer holds a router's bias, yet it is learned, and NaN in it ruins the model.
        return Kind.FROZEN if parameter.name.endswith("router.expert_bias") else Kind.BUFFER
    if named.nameless or not has_known_place(parameter) or (partly_known and states):
        return Kind.UNKNOWN
    # Before its first step an optimizer has masters, and so nothing for a parameter that is kept in fp32.
    return Kind.FROZEN if states.keys() - {Role.MASTER} or (states and parameter.dtype is not FLOAT32) else Kind.TRAINED
