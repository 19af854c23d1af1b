"""The files that transformers' Trainer, or accelerate, saves beside DeepSpeed's folder."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckpttool.containers.safetensors import read_safetensors
from ckpttool.containers.text import read_json
from ckpttool.containers.torch.read import read_torch
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.tiling import Tile
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Code, Finding
from ckpttool.core.output_files import OutputFile
from ckpttool.core.tensors import Kind, Role, Tensor, tensor_key
from ckpttool.formats import hf
from ckpttool.formats.common.agreement import missing_ranks
from ckpttool.formats.common.lora import ENTRY_FILES as ADAPTER_FILES
from ckpttool.formats.common.lora.faults import empty_files_beside
from ckpttool.formats.common.trainer_files import ARGUMENTS, RNG_FILE, STATE, rng_copies, rng_name
from ckpttool.formats.deepspeed.layout.job import Trainer
from ckpttool.formats.deepspeed.read.context import Reading, comparable
from ckpttool.storage.files import File, Folder

_SCHEDULERS = ("scheduler.pt", "scheduler.bin")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin", *ADAPTER_FILES)
_ADAPTER_NAME = re.compile(r"\.(modules_to_save\.)?default(?=\.|$)")


@dataclass(frozen=True)
class TrainerState:
    trainer: Trainer
    scheduler: Any
    model_config: Mapping[str, Any] | None
    progress: Mapping[str, Any] | None
    """`trainer_state.json`."""


def read_trainer(reading: Reading, home: Folder, ranks: int) -> TrainerState:
    files = {
        name: file
        for name, file in home.files.items()
        if name in (STATE, ARGUMENTS, *_SCHEDULERS) or hf.is_document(name)
    }
    for name, file in files.items():
        reading.claim(file, name in (ARGUMENTS, *_SCHEDULERS))
    if STATE not in files and (ARGUMENTS in files or any(name.startswith("rng_state") for name in home.files)):
        message = "is missing, so the Trainer would start again at step 0; it is the last file of a save"
        reading.findings.append(Finding(Code.FILE_MISSING, message, home.path_of(STATE)))
    reading.findings += empty_files_beside(home)
    for file in (home.files[name] for name in ADAPTER_FILES if name in home.files):
        reading.claim(file, is_torch=False)
    scheduler = next((comparable(reading.open(files[name]).value) for name in _SCHEDULERS if name in files), None)
    config, progress = (read_json(files[name]) if name in files else None for name in ("config.json", STATE))
    files |= {name: file for name, file in home.files.items() if hf.OWN_FILES.fullmatch(name) or name in ADAPTER_FILES}
    return TrainerState(Trainer(files, _rng_files(reading, home, ranks)), scheduler, config, progress)


def _rng_files(reading: Reading, home: Folder, ranks: int) -> list[File]:
    """A job without any resumes with fresh generators. With some gone, the Trainer would say nothing."""
    example = next(filter(RNG_FILE.fullmatch, home.files), None)
    if example is None:
        return []
    wanted = [rng_name(example, rank, ranks) for rank in range(ranks)]
    reading.findings += missing_ranks(
        [(r, home.path_of(n)) for r, n in enumerate(wanted) if n not in home.files], ranks
    )
    files = [home.files[name] for name in wanted if name in home.files]
    for file in files:
        reading.claim(file)
    return files


def with_second_copy(reading: Reading, home: Folder, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The Trainer also saves the weights for `from_pretrained`. At stage 3 they are the only check on the masters."""
    merged = dict(tensors)
    weights = {t.name: t for t in tensors.values() if t.role == Role.MODEL}
    for file, arrays in _saved_weights(home, {_ADAPTER_NAME.sub("", name): name for name in weights}):
        # Some models are renamed or fused as they are saved. Such a file is also checked as a model of its own.
        copies = {
            name: array
            for name, array in arrays.items()
            if (tensor := weights.get(name)) and (tensor.dtype, tensor.shape) == (array.dtype, array.shape)
        }
        if len(copies) == len(arrays):
            reading.claim(file, is_torch=not file.name.endswith(".safetensors"))
        for name, array in copies.items():
            owner = merged[tensor_key(Role.MODEL, weights[name].alias_of or name)]
            if owner.kind is not Kind.BUFFER:
                merged[owner.key] = replace(owner, replicas=(*owner.replicas, Tile(array.box.start, array)))
    return merged


def _saved_weights(home: Folder, adapter_names: Mapping[str, str]) -> Iterator[tuple[File, dict[str, Array]]]:
    for kind in _WEIGHTS:
        # An adapter file of no bytes has its own finding, which does not stop the adapter's rescue.
        shards = [kind] if kind in home.files and (home.files[kind].size or kind not in ADAPTER_FILES) else []
        if index := home.files.get(f"{kind}.index.json"):
            shards += sorted(set(map(str, dict(read_json(index).get("weight_map") or {}).values())))
        if absent := [home.path_of(name) for name in shards if not home.find(name)]:
            raise DamagedError(*(Finding(Code.FILE_MISSING, "is missing", path) for path in absent))
        for file in map(home.require, shards):
            saved = read_safetensors(file).arrays if kind.endswith(".safetensors") else read_torch(file).value
            renamed = adapter_names if kind in ADAPTER_FILES else {}
            entries = saved.items() if isinstance(saved, Mapping) else ()
            yield file, {renamed.get(name, name): array for name, array in entries if isinstance(array, Array)}


def trainer_files(trainer: Trainer, ranks: int) -> list[OutputFile]:
    files = [OutputFile.copy(path, file) for path, file in trainer.files.items()]
    return [*files, *rng_copies(trainer.rng_files, ranks)]
