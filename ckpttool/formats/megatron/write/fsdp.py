"""Lays out the store of `fsdp_dtensor`: the job's nested state dict, as DCP flattens it.

A job asks for every leaf that it would save itself, and stops if one is absent. It passes over any other.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool.containers.torch.write import torch_segments
from ckpttool.core.arrays.boxes import even_split
from ckpttool.core.arrays.dtypes import FLOAT32
from ckpttool.core.arrays.lazy import Array, zeros
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role
from ckpttool.formats.common.dcp_store.write import Chunk, TensorEntry, ValueEntry, store_files
from ckpttool.formats.common.opaque import other_entries
from ckpttool.formats.common.shards import Arrays
from ckpttool.formats.draft import Draft
from ckpttool.formats.megatron import FSDP
from ckpttool.formats.megatron.layout.engine_layers import APART, ENGINE, LOCAL
from ckpttool.formats.megatron.layout.fsdp_order import require_plain_order
from ckpttool.formats.megatron.layout.job import FsdpKeys, Job
from ckpttool.formats.megatron.layout.objects import EXTRA_STATE
from ckpttool.formats.megatron.layout.optimizer import IS_EXPERT, Group, Optimizer, groups_for, loss_scale
from ckpttool.formats.megatron.layout.parameters import Parameter, Section
from ckpttool.formats.megatron.write.fsdp_names import Held, held_parameters
from ckpttool.formats.megatron.write.options import ReshardSettings
from ckpttool.formats.megatron.write.target import Target
from ckpttool.formats.state_dict.flatten import flattened, joined
from ckpttool.training.optimizers.builtin import ADAM
from ckpttool.training.optimizers.state import step_tensor

_SCHEDULER, _GROUPED = "opt_param_scheduler", "moe_grouped_gemm"
_LEAST_CHUNK = 1 << 22
"""Bytes. Every rank reads each chunk that it overlaps, and the index grows with their number."""
# What the groups of older releases lack.
_USUAL_GROUP = {"default_config": True, "is_decoupled_lr": False, "is_dsa_indexer": False, "lr_mult": 1.0}


class FsdpWriter:
    """`parameters` and `arrays` have the names of `torch_dist`. It adds what the new job needs to the draft."""

    def __init__(
        self,
        job: Job,
        parameters: Mapping[str, Parameter],
        arrays: Arrays,
        target: Target,
        draft: Draft[ReshardSettings],
    ) -> None:
        self._job, self._arrays, self._target, self._draft = job, arrays, target, draft
        like = draft.like(Job, "Megatron")
        self._keys = (like and like.fsdp) or job.fsdp or FsdpKeys()
        self._require_writable(parameters)
        self._held = list(held_parameters(parameters, target, self._layers(), self._is_grouped(parameters)))
        self._axes: dict[Array, tuple[int, int]] = {}
        """For a tensor that TP cuts: along which axis, and into how many parts."""
        self.generators = self._generators()

    def files(self, common: Mapping[str, Any], folder: str) -> list[OutputFile]:
        state = {"iteration": 0, "checkpoint_version": self._target.version}
        state |= other_entries(common, ("content_metadata", "model_state"))
        weights = self._stored({**self._arrays[Role.MODEL], **self._arrays.get(Role.MASTER, {})})
        model = {self._keys.model + name: array for name, array in weights.items()} | common.get("model_state", {})
        leaves = flattened(state | {"model": model, **self._training(common), "rng_state": self.generators})
        turns = Counter[tuple[int, int]]()
        entries = {
            joined(path): TensorEntry(leaf, list(self._chunks(leaf, turns)))
            if isinstance(leaf, Array)
            else ValueEntry(torch_segments(leaf))
            for path, leaf in leaves.items()
        }
        return store_files(entries, self._target.grid.world, folder, {joined(path): path for path in leaves})

    def _require_writable(self, parameters: Mapping[str, Parameter]) -> None:
        job, settings = self._job, self._target.settings
        if self._target.grid.pp > 1:
            raise UsageError(f"{FSDP} has no pipeline stages; add --pp 1")
        require_plain_order(parameters.values(), self._target.grid, settings)
        if not (settings.get("bf16") or settings.get("fp16") or self._keys.model != FsdpKeys.model):
            raise UsageError(f"{FSDP} is written for jobs in bf16 or fp16; convert with --dtype bfloat16")
        roles = self._arrays.keys() - {Role.MODEL, Role.MASTER}
        if job.optimizer and (settings.get("optimizer", "adam") != "adam" or (roles and roles != set(ADAM.roles))):
            raise UnsupportedError(f"{FSDP} is written for Adam alone; --weights-only leaves the optimizer out")
        unplaced = [*job.copied, *(key.name for key in job.objects if not key.name.endswith(EXTRA_STATE))]
        unplaced += (name for name, parameter in parameters.items() if parameter.section is Section.VISION)
        if unplaced:
            raise UnsupportedError(f"it is not known where {FSDP} keeps {some_of(unplaced)}")
        if settings.get("mla_down_proj_fusion") and job.optimizer:
            raise UnsupportedError(f"the optimizer of a job with mla_down_proj_fusion is not written as {FSDP}")
        if settings.get("fp8") and not job.fsdp:
            self._draft.assume(f"{FSDP} has no _extra_state, so FP8's scaling history starts anew")

    def _layers(self) -> list[str]:
        if self._job.for_both_layers and "transformer_impl" not in self._draft.launch:
            return [APART, ENGINE]
        return [APART if self._target.settings.get("transformer_impl") == LOCAL else ENGINE]

    def _is_grouped(self, parameters: Mapping[str, Parameter]) -> bool:
        experts, settings = [p for p in parameters.values() if p.is_expert], self._target.settings
        is_grouped = bool(settings.get(_GROUPED)) and settings.get("transformer_impl") != LOCAL
        if experts:
            self._draft.launch[_GROUPED] = is_grouped
        if is_grouped and self._target.grid.ep > 1 and any(p.leaf.endswith(".bias") for p in experts):
            raise UnsupportedError(f"under EP, {FSDP} confuses the biases of grouped experts; --set {_GROUPED}=false")
        return is_grouped

    def _generators(self) -> dict[str, Any]:
        """A job asks for one state for each tensor rank, whatever the checkpoint's arguments say."""
        job, old, new, draft = self._job, self._job.grid, self._target.grid, self._draft
        is_by_rank = job.settings.get("data_parallel_random_init") and old.dp != new.dp
        if is_by_rank or any((0, tp) not in job.rng for tp in range(new.tp)):
            draft.dropped("each rank's generators belong to its shard; the job seeds new ones", Part.RNG)
            draft.launch["no_load_rng"] = True
            return {}
        if (old.pp, old.tp, old.replicas) != (new.pp, new.tp, new.replicas):
            draft.remapped(Part.RNG, "each rank takes the generators of the first with its tensor rank")
        return {f"(0, {tp})": job.rng[0, tp][0]()[0] for tp in range(new.tp)}

    def _stored(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        stored, grid = dict[str, Array](), self._target.grid
        for held in self._held:
            stored |= (own := held.stored(arrays))
            if (axis := held.parameter.axis) is not None:
                cut = (axis, grid.tp) if held.expert is None else (axis - 1, grid.etp)
                self._axes |= dict.fromkeys(own.values(), cut)
        return stored

    def _training(self, common: Mapping[str, Any]) -> dict[str, Any]:
        if (optimizer := self._job.optimizer) is None:
            return {}
        moments = {role: self._arrays[role] for role in ADAM.roles if role in self._arrays}
        if not moments:  # saved before the first step
            own = self._arrays.get(Role.MASTER) or self._arrays[Role.MODEL]
            moments = {role: {name: zeros(FLOAT32, array.shape) for name, array in own.items()} for role in ADAM.roles}
        state: dict[str, dict[str, Any]] = {}
        for role, arrays in moments.items():
            for name, array in self._stored(arrays).items():
                state.setdefault(self._keys.optimizer + name, {})[role] = array
        if any("amsgrad" in group for group in optimizer.groups):  # torch's own Adam
            state = {name: {"step": step_tensor(optimizer.step or 0), **own} for name, own in state.items()}
        scheduler = self._scheduler(common.get(_SCHEDULER) or {}, optimizer)
        trained = (held for held in self._held if held.parameter.name in moments[ADAM.roles[0]])
        groups = {
            self._keys.optimizer + name: self._group(held, optimizer, scheduler)
            for held in trained
            for name in held.group_names
        }
        if scale := loss_scale(optimizer.scaler):
            self._draft.launch["initial_loss_scale"] = scale
            self._draft.remapped(Part.OPTIMIZER, f"{FSDP} has no loss scale, so the job is started with it")
        return {"optimizer": {"state": state, "param_to_group_meta": groups}, _SCHEDULER: scheduler}

    def _group(self, held: Held, optimizer: Optimizer, scheduler: Mapping[str, Any]) -> Group:
        saved = self._job.fsdp.groups if self._job.fsdp else {}
        known = [saved[name] for name in held.group_names if name in saved][:1]
        group, *others = known or groups_for(held.parameter, optimizer.groups, self._target.settings)
        if any({**other, IS_EXPERT: None} != {**group, IS_EXPERT: None} for other in others):
            raise UnsupportedError(
                f"the job has optimizer groups of its own, and does not record which has {held.name}"
            )
        rates = {key: scheduler[key] for key in ("max_lr", "min_lr") if key in scheduler}
        step = {} if "amsgrad" in group else {"step": optimizer.step or 0}
        is_apart = held.expert is not None and self._target.grid.separates_experts
        return {**_USUAL_GROUP, **rates, **group, **step, IS_EXPERT: is_apart}

    def _scheduler(self, saved: Mapping[str, Any], optimizer: Optimizer) -> Mapping[str, Any]:
        """`torch_dist` may leave out the schedule of the weight decay, whose length only the job knows."""
        if not saved or "start_wd" in saved:
            return saved
        decay, launch = max(group.get("weight_decay", 0) for group in optimizer.groups), self._draft.launch
        if not launch.get("override_opt_param_scheduler"):
            launch["use_checkpoint_opt_param_scheduler"] = True
        steps = saved.get("lr_decay_steps", 1)
        return {**saved, "start_wd": decay, "end_wd": decay, "wd_incr_style": "constant", "wd_incr_steps": steps}

    def _chunks(self, array: Array, turns: Counter[tuple[int, int]]) -> Iterator[Chunk]:
        """Cuts by TP and then by rows. The ranks that share a part take turns at saving."""
        grid, (axis, parts) = self._target.grid, self._axes.get(array, (0, 1))
        if not array.shape or not array.size:
            yield Chunk(array.box, 0)
            return
        sharers = grid.world // parts
        for part in range(parts):
            box = array.box.along(axis, *even_split(array.shape[axis], parts, part))
            count = min(sharers, box.shape[0], -(-array.nbytes // (parts * _LEAST_CHUNK)))
            for start, stop in (even_split(box.shape[0], count, index) for index in range(count)):
                rows = box.along(0, box.start[0] + start, box.start[0] + stop)
                yield Chunk(rows, part + parts * (turns[parts, part] % sharers))
                turns[parts, part] += 1
