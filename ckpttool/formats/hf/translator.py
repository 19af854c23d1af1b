"""Writes a Hugging Face folder for a model of a known family: sharded safetensors, their index, and a config."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckpttool.containers.safetensors import safetensors_segments
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.errors import UsageError
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role, Tensor
from ckpttool.core.units import byte_count
from ckpttool.formats.common.neutral import require_family, with_rows
from ckpttool.formats.hf import CONFIG
from ckpttool.formats.plan import Fate, Outcome, Plan, Request
from ckpttool.mapping.architecture import EMBEDDING, Model
from ckpttool.mapping.hf_config import config_of, family_of
from ckpttool.mapping.translate import from_neutral
from ckpttool.training.counters import Counters
from ckpttool.training.settings import Settings

_USUAL_SHARD_SIZE = "5GB"


class ShardSettings(Settings, frozen=True):
    max_shard_size: str | None = None

    @property
    def shard_bytes(self) -> int:
        try:
            return byte_count(self.max_shard_size or _USUAL_SHARD_SIZE)
        except ValueError as error:
            raise UsageError(f"--set max_shard_size={self.max_shard_size}: {error}") from None


def plan(model: Model, counters: Counters, request: Request) -> Plan:
    request.accept_only("a Hugging Face folder", options=(), settings=ShardSettings)
    request.refuse("a Hugging Face folder", "like")
    architecture = require_family(model, "a Hugging Face folder")
    stored_rows = model.weights[EMBEDDING].shape[0]
    rows = architecture.vocab or stored_rows
    model = with_rows(model, rows, request)
    family = family_of(model, request.catalog)
    stored = from_neutral(model, request.catalog.naming_of(family), with_tied_head=False)
    config, assumptions = config_of(model, family), [*stored.assumptions, f"the model is a {family.model_class}"]
    if "eos_token_id" not in config:
        assumptions.append("no eos_token_id is recorded, so that of the class or of generation_config.json applies")
    whole = folder_plan(stored.weights.values(), config, request, assumptions)
    cut = Outcome(Fate.REMAPPED, f"{stored_rows - rows} padding rows left out")
    return replace(whole, outcomes={**whole.outcomes, Part.WEIGHTS: cut}) if rows < stored_rows else whole


def folder_plan(weights: Iterable[Tensor], config: Mapping[str, Any], request: Request, notes: Sequence[str]) -> Plan:
    """Plans the files for weights that have their final names."""
    arrays = {weight.name: weight.array for weight in weights}
    if request.scheme:
        from ckpttool.formats.hf.quantise import config_like, quantised_like

        arrays, remarks = quantised_like(
            {name: Tensor(Role.MODEL, name, a) for name, a in arrays.items()}, request.scheme
        )
        config, notes = config_like(config, request.scheme), (*notes, *remarks)
    copies = (OutputFile.copy(name, file) for name, file in request.tokenizer_files.items())
    stem = "diffusion_pytorch_model" if is_diffusers(config) else "model"
    files = [*weight_files(arrays, request, stem), *copies, json_file(CONFIG, config)]
    return Plan(files, outcomes={Part.STEP: Outcome(Fate.DROPPED)}, assumptions=notes)


def is_diffusers(config: Mapping[str, Any]) -> bool:
    return "_class_name" in config and "model_type" not in config


def weight_files(arrays: Mapping[str, Array], request: Request, stem: str = "model") -> Iterator[OutputFile]:
    most = ShardSettings.decode(request.settings).shard_bytes
    shards: list[dict[str, Array]] = [{}]
    filled = 0
    for name, array in arrays.items():
        if shards[-1] and filled + array.nbytes > most:
            shards.append({})
            filled = 0
        shards[-1][name] = array
        filled += array.nbytes
    numbered = [f"{stem}-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    file_names = numbered if len(shards) > 1 else [f"{stem}.safetensors"]
    for file_name, shard in zip(file_names, shards, strict=True):
        yield OutputFile.of(file_name, safetensors_segments(shard, {"format": "pt"}))
    sizes = {
        "total_size": sum(a.nbytes for a in arrays.values()),
        "total_parameters": sum(a.size for a in arrays.values()),
    }
    weight_map = {name: file for file, shard in zip(file_names, shards, strict=True) for name in shard}
    yield json_file(f"{stem}.safetensors.index.json", {"metadata": sizes, "weight_map": weight_map})


def json_file(path: str, content: Mapping[str, Any]) -> OutputFile:
    return OutputFile.text(path, json.dumps(content, indent=2, sort_keys=True) + "\n", commits=True)
