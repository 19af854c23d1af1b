"""Updates the saved arguments for the new job, in the common dict and in `run_config.yaml`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import yaml

from ckpttool.containers.pickle.inert import Inert, instance, named
from ckpttool.containers.pickle.plain import plain
from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT16
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UsageError
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role
from ckpttool.formats.common.opaque import other_entries
from ckpttool.formats.megatron.layout.job import SAMPLE_COUNTERS, SCHEDULERS, Job, arguments
from ckpttool.formats.megatron.layout.optimizer import Layout
from ckpttool.formats.megatron.layout.settings import DEGREES
from ckpttool.formats.megatron.layout.switches import ARGUMENTS
from ckpttool.formats.megatron.write.target import Target

_OTHER_MODEL = re.compile("vision|audio|project")
"""Such a section of `run_config.yaml` describes an encoder or its projector, whose topology is not the job's."""


def job_to_write(source: Checkpoint, launch: dict[str, Any]) -> Job:
    """Applies `--weights-only` and `--dtype` to the job, and adds the arguments that they call for to `launch`."""
    job: Job = source.native
    if job.optimizer and Part.OPTIMIZER not in source.parts:
        common = other_entries(job.common, (*SCHEDULERS, "optimizer_states"))
        job = replace(job, common=common, optimizer=None, rng={}, train_state=None, dataloaders={})
        job = _with_arguments(job, other_entries(arguments(common), SAMPLE_COUNTERS))
    if job.optimizer is None:
        launch["finetune"] = True

    dtypes = {name: weight.dtype for name, weight in source.role(Role.MODEL).items()}
    for dtype in {dtype for name, dtype in dtypes.items() if dtype is not job.parameters[name].dtype}:
        if job.optimizer and job.optimizer.remainders:
            raise UsageError("--dtype does not apply to masters that are stored as remainders of bf16 weights")
        launch |= (precision := {"bf16": dtype is BFLOAT16, "fp16": dtype is FLOAT16})
        parameters = {name: replace(parameter, dtype=dtypes[name]) for name, parameter in job.parameters.items()}
        job = replace(job, parameters=parameters, settings={**job.settings, **precision})
        job = _with_arguments(job, arguments(job.common) | precision | {"params_dtype": named("torch", dtype.name)})
    return job


def _with_arguments(job: Job, args: Mapping[str, Any]) -> Job:
    saved = {"args": instance("argparse", "Namespace", dict(args))} if "args" in job.common else {}
    return replace(job, common={**job.common, **saved})


def changed_arguments(job: Job, target: Target, has_rng: bool) -> dict[str, Any]:
    grid, layout = target.grid, target.layout
    changes = {name: value for name, value in target.settings.items() if job.settings.get(name) is not value}
    changes |= {name: getattr(grid, axis) for axis, name in DEGREES.items()}
    changes |= {name: getattr(grid, axis) for name, axis in ARGUMENTS["echoes"].items() if name in job.settings}
    changes |= {DEGREES["vpp"]: grid.vpp if grid.vpp > 1 else None, "rank": 0, "use_dist_ckpt": True}
    # Megatron asks for RNG and optimizer state unless these say that none was saved.
    changes |= {"no_save_rng": not has_rng, "no_save_optim": layout is None}
    changes["dist_ckpt_optim_fully_reshardable"] = layout is Layout.FULLY_RESHARDABLE
    if target.vocabulary_rows:
        changes["padded_vocab_size"] = target.vocabulary_rows
    if grid.tp == 1 and job.settings.get("sequence_parallel"):
        changes["sequence_parallel"] = False
    return changes


def common_state(job: Job, target: Target, changes: Mapping[str, Any], optimizer: Any) -> dict[str, Any]:
    # The rerun state machine's diagnostics belong to the old ranks.
    common = {key: value for key, value in job.common.items() if key not in ("optimizer", "rerun_state_machine")}
    if isinstance(args := common.get("args"), Inert):
        # 0.16 reads the data position from `args` alone, and cannot unpickle the CUDA graph classes of later releases.
        fields = {**args.fields, **changes, **job.sample_counters}
        common["args"] = args.with_fields()
        common["args"].state = {name: value for name, value in fields.items() if not _names_cuda_graph_class(value)}
    if "checkpoint_version" in common or optimizer is not None or target.version > 3.0:
        common["checkpoint_version"] = target.version
    saved = common.get("content_metadata") or {}
    metadata = {key: value for key, value in saved.items() if not key.startswith("distrib_optim_")}
    metadata |= {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    if optimizer is not None:
        common["optimizer"] = optimizer
    if target.layout in (Layout.FULLY_RESHARDABLE, Layout.DP_RESHARDABLE):
        metadata["distrib_optim_sharding_type"] = target.layout.value
    if target.layout is Layout.FULLY_RESHARDABLE:
        frugal = "distrib_optim_fully_reshardable_mem_efficient"
        metadata[frugal] = bool(saved.get(frugal))
    return common | {"content_metadata": metadata}


def _names_cuda_graph_class(value: Any) -> bool:
    return isinstance(value, Inert | list | tuple) and "CudaGraph" in repr(plain(value))


def run_config_text(config: Mapping[str, Any], changes: Mapping[str, Any]) -> str:
    """Megatron 0.21 believes this file before `args`."""
    changes = {**changes, "save_rng": not changes["no_save_rng"], "save_optim": not changes["no_save_optim"]}
    changes.pop("rank")

    def updated(section: Any) -> Any:
        if not isinstance(section, dict):
            return section
        own = {key: value if _OTHER_MODEL.search(str(key)) else updated(value) for key, value in section.items()}
        return {key: changes.get(ARGUMENTS["of_fields"].get(key, key), value) for key, value in own.items()}

    result = updated(dict(config))
    model = result.get("model")
    if isinstance(model, dict) and model.get("should_pad_vocab") is False and "padded_vocab_size" in changes:
        model["vocab_size"] = changes["padded_vocab_size"]
    return str(yaml.dump(result, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper)))
