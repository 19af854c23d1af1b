"""Puts the documents of version 1.2 (nanotron 0.4 on PyPI) in the words of 1.5, and the other way round."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from importlib import resources
from typing import Any

import yaml

from ckpttool.core.errors import UsageError
from ckpttool.core.findings import some_of
from ckpttool.formats.common.opaque import other_entries
from ckpttool.formats.nanotron.layout.documents import BY_FOLDER, SAMPLES, STAGES, STEP, TOKENS, Document, setting
from ckpttool.training.optimizers.builtin import ADAM
from ckpttool.training.optimizers.state import keeps_moments

OLD, NEW = VERSIONS = "1.2", "1.5"

SETTINGS = yaml.safe_load(resources.files(__package__).joinpath("settings.yaml").read_bytes())
_IMPLIED = SETTINGS["implied_by_old_llama"]
_WORDS = ADAM.frameworks["nanotron"]
_ADAM = (*_WORDS.arguments(ADAM.hyperparameters), "torch_adam_is_fused")
_KNOWN_METAS = (STEP, SAMPLES, TOKENS, STAGES, "last_stage_idx")
STAGE_NAME = "Stable Training Stage"
"""What nanotron's examples call their first data stage."""


def with_implied_settings(model_config: Mapping[str, Any]) -> Document:
    implied = _IMPLIED if model_config.get("is_llama_config") else {}
    return {**model_config, **other_entries(implied, model_config)}


def old_model_config(model_config: Mapping[str, Any]) -> Document:
    """The caller has interleaved the RoPE rows."""
    if model_config.get("is_qwen2_config"):
        raise UsageError(f"nanotron {OLD} has no Qwen2 class; use --set version={NEW}")
    for key in ("rope_theta", "z_loss_enabled"):
        if model_config.get(key, _IMPLIED[key]) != _IMPLIED[key]:
            needs = f"this model has {key} {model_config[key]}, and nanotron {OLD} always uses {_IMPLIED[key]}"
            raise UsageError(f"{needs}; use --set version={NEW}")
    return other_entries(model_config, _IMPLIED)


def custom_metas(metadata: Mapping[str, Any]) -> Document:
    """The user's own entries: 1.2 has them among the counters."""
    own = metadata.get("custom_metas")
    return other_entries(metadata.get("metas"), _KNOWN_METAS) | (own if isinstance(own, dict) else {})


def neutral_progress(metadata: Mapping[str, Any]) -> tuple[int | None, int | None, Document]:
    """Returns the step, the samples, and whatever those two do not imply."""
    metas = metadata.get("metas", {})
    stages = metas.get(STAGES) or []
    is_mixed = len(stages) > 1 or any(len(stage.get(BY_FOLDER) or ()) > 1 for stage in stages)
    other = {STAGES: is_mixed and stages, "custom_metas": custom_metas(metadata)}
    return metas.get(STEP), metas.get(SAMPLES), {key: value for key, value in other.items() if value}


def old_metadata(metadata: Mapping[str, Any]) -> Document:
    counters = {key: value for key, value in metadata["metas"].items() if key in (STEP, SAMPLES)}
    return {"version": OLD, "tp": metadata["tp"], "dp": metadata["dp"], "metas": custom_metas(metadata) | counters}


def new_metadata(metadata: Mapping[str, Any], sequence_length: int | None, dataset: str) -> Document:
    """A run without data stages becomes one stage. nanotron insists that its totals are the sums over stages."""
    metas = {key: value for key, value in metadata["metas"].items() if key in _KNOWN_METAS}
    if metas and not metas.get(STAGES):
        metas |= {STAGES: [{"name": STAGE_NAME, "start_training_step": 1, SAMPLES: metas[SAMPLES]}]}
        metas |= {"last_stage_idx": 0}
    if any(not stage.get("sequence_length") for stage in metas.get(STAGES, ())):
        if sequence_length is None:
            raise UsageError(f"nanotron {NEW} counts tokens, and the source does not; give --set sequence_length=N")
        metas[STAGES] = [
            {BY_FOLDER: {dataset: stage[SAMPLES] * sequence_length}, **stage, "sequence_length": sequence_length}
            for stage in metas[STAGES]
        ]
        metas[TOKENS] = sum(sum(stage[BY_FOLDER].values()) for stage in metas[STAGES])
    degrees = {"tp": metadata["tp"], "dp": metadata["dp"], "cp": metadata.get("cp", 1)}
    return {"version": NEW, **degrees, "metas": metas, "custom_metas": custom_metas(metadata) or None}


def dataset_name(run_config: Mapping[str, Any] | None) -> str:
    name = setting(run_config, "data.dataset.hf_dataset_or_datasets")
    return name if isinstance(name, str) else "data"


def old_run_config(run_config: Mapping[str, Any], stage_index: int, assume: Callable[[str], None]) -> Document:
    """1.2 has one dataset, so it gets that of the current stage."""
    config: Document = {"profiler": None, "lighteval": None, "data": run_config.get("data")}
    for section, keys in SETTINGS["old_keys"].items():
        stored = run_config.get(section)
        config[section] = stored and {key: value for key, value in stored.items() if key in keys}
    config["tokenizer"] = config["tokenizer"] or {}
    init = config["model"].get("init_method") or {}
    config["model"]["init_method"] = {"path": init["path"]} if "path" in init else {"std": init.get("std", 0.02)}
    if optimizer := run_config.get("optimizer"):
        factory, style = optimizer.get("optimizer_factory", optimizer), "learning_rate_scheduler.lr_decay_style"
        if not all(key in factory for key in _ADAM):
            raise UsageError(f"nanotron {OLD} has only AdamW; use --set version={NEW}")
        if setting(optimizer, style) not in (None, "linear", "cosine"):
            raise UsageError(f"nanotron {OLD} has no {setting(optimizer, style)} decay; use --set version={NEW}")
        config["optimizer"] |= {key: factory[key] for key in _ADAM}
    if stages := run_config.get(STAGES):
        config["data"] = data = dict(stages[min(stage_index, len(stages) - 1)]["data"])
        if data.get("dataset") and "hf_dataset_or_datasets" not in data["dataset"]:
            assume(f"nanotron {OLD} reads only Hugging Face datasets: name one under data.dataset in config.yaml")
            data["dataset"] = None
    if lost := [section for section in ("lighteval", "profiler", "s3_upload") if run_config.get(section)]:
        assume(f"config.yaml loses {', '.join(lost)}, which nanotron {OLD} lacks or spells otherwise")
    return config


def new_run_config(run_config: Mapping[str, Any]) -> Document:
    config: Document = {"metrics_logging": None, "s3_upload": None, **copy.deepcopy(dict(run_config))}
    for section, defaults in SETTINGS["new_defaults"].items():
        if config.get(section):
            config[section] = copy.deepcopy(defaults) | config[section]
    if (optimizer := config.get("optimizer")) and "optimizer_factory" not in optimizer:
        moved = {key: optimizer.pop(key) for key in _ADAM if key in optimizer}
        optimizer["optimizer_factory"] = {"name": _WORDS.name, **moved}
    if "std" in (init := setting(config, "model.init_method") or {}):
        init.setdefault("scaling_method", "NUM_LAYERS")
    if data := config.pop("data", None):
        stage = {"name": STAGE_NAME, "start_training_step": 1, "data": data}
        config[STAGES] = [stage | {"sequence_length": setting(config, "tokens.sequence_length")}]
    return config


def group_in(version: str, group: Mapping[str, Any]) -> Document:
    """A parameter group with its keys in the order that the version saves them in."""
    leading = ADAM.hyperparameters if version == OLD else ("lr", "weight_decay")
    return {**{key: group[key] for key in leading if key in group}, **group}


def require_one_group(groups: Mapping[str, Mapping[str, Any]]) -> None:
    """From each parameter's own group."""
    usual: Mapping[str, Any] = next(reversed(list(groups.values())), {})
    if usual and not keeps_moments(usual):
        raise UsageError(f"nanotron {OLD} has only AdamW; use --set version={NEW}")
    for key, value in usual.items():
        if odd := [name for name, group in groups.items() if group.get(key) != value]:
            cause = f"nanotron {OLD} has one {key} for all parameters, and that of {some_of(odd, 2)} is not {value}"
            raise UsageError(f"{cause}; use --set version={NEW}")
