"""The common dict and `run_config.yaml` of the output: the source's, with the new job's arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpttool.containers.pickle.inert import Inert
from ckpttool.containers.pickle.plain import plain
from ckpttool.formats.megatron.layout.job import Job
from ckpttool.formats.megatron.layout.optimizer import Layout
from ckpttool.formats.megatron.layout.settings import ARGUMENT_NAMES, DEGREES
from ckpttool.formats.megatron.layout.training_state import sample_counters
from ckpttool.formats.megatron.write.target import Target

# Arguments that Megatron derives from the degrees.
_ECHOES = {
    "transformer_pipeline_model_parallel_size": "pp",
    "tensor_parallel_num_weight_shards": "tp",
    "expert_tensor_parallel_num_weight_shards": "etp",
    "batch_parallel_size": "dp",
}


def changed_arguments(job: Job, target: Target, has_rng: bool) -> dict[str, Any]:
    grid, layout = target.grid, target.layout
    changes = {name: value for name, value in target.settings.items() if job.settings.get(name) is not value}
    changes |= {name: getattr(grid, axis) for axis, name in DEGREES.items()}
    changes |= {name: getattr(grid, axis) for name, axis in _ECHOES.items() if name in job.settings}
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
        fields = {**args.fields, **changes, **sample_counters(job)}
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
    import yaml

    changes = {**changes, "save_rng": not changes["no_save_rng"], "save_optim": not changes["no_save_optim"]}
    changes.pop("rank")

    def updated(section: Any) -> Any:
        if not isinstance(section, dict):
            return section
        return {key: changes.get(ARGUMENT_NAMES.get(key) or key, updated(value)) for key, value in section.items()}

    result = updated(dict(config))
    model = result.get("model")
    if isinstance(model, dict) and model.get("should_pad_vocab") is False and "padded_vocab_size" in changes:
        model["vocab_size"] = changes["padded_vocab_size"]
    return str(yaml.dump(result, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper)))
