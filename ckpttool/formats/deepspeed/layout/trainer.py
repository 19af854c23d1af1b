"""The files that transformers' Trainer, or accelerate, saves beside DeepSpeed's folder."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from ckpttool.containers.safetensors import read_safetensors
from ckpttool.containers.text import read_json
from ckpttool.containers.torch.read import read_torch
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.checkpoint import by_key
from ckpttool.core.findings import Code
from ckpttool.core.tensors import Kind, Role, Tensor, tensor_key
from ckpttool.formats import hf
from ckpttool.formats.common.lora import ENTRY_FILES as ADAPTER_FILES
from ckpttool.formats.common.lora.faults import empty_files_beside
from ckpttool.formats.common.reading import missing_files, missing_rank_files, stop_at
from ckpttool.formats.common.shards import with_copies
from ckpttool.formats.common.trainer_files import ARGUMENTS, RNG_FILE, STATE, rng_name
from ckpttool.formats.deepspeed.layout.job import Trainer
from ckpttool.formats.deepspeed.read.context import Reading, comparable
from ckpttool.storage.files import File, Folder

_SCHEDULERS = ("scheduler.pt", "scheduler.bin")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin", *ADAPTER_FILES)
_ADAPTER_NAME = re.compile(r"\.(modules_to_save\.)?default(?=\.|$)")


def read_trainer(reading: Reading, home: Folder, ranks: int) -> Trainer:
    pickled = {name: file for name, file in home.files.items() if name in (ARGUMENTS, *_SCHEDULERS)}
    files = {name: file for name, file in home.files.items() if name in (STATE, *pickled) or hf.is_document(name)}
    reading.claim(*files.values(), *map(home.files.get, ADAPTER_FILES))
    if STATE not in files and (ARGUMENTS in files or any(name.startswith("rng_state") for name in home.files)):
        message = "is missing, so the Trainer would start again at step 0; it is the last file of a save"
        reading.report(Code.FILE_MISSING, message, home.path_of(STATE))
    reading.findings += empty_files_beside(home)
    # A job without generators' files resumes with fresh ones. With some gone, the Trainer would say nothing.
    example = next(filter(RNG_FILE.fullmatch, home.files), None)
    wanted = [rng_name(example, rank, ranks) for rank in range(ranks)] if example else []
    reading.findings += missing_rank_files(home, enumerate(wanted), ranks)
    generators = [home.files[name] for name in wanted if name in home.files]
    for file in (*pickled.values(), *generators):
        reading.add(file)
    scheduler = next((comparable(reading.open(files[name]).value) for name in _SCHEDULERS if name in files), None)
    config, progress = (read_json(files[name]) if name in files else None for name in ("config.json", STATE))
    files |= {n: file for n, file in home.files.items() if hf.OWN_FILES.fullmatch(n) or n in ADAPTER_FILES}
    return Trainer(files, generators, scheduler, config, progress)


def with_second_copy(reading: Reading, home: Folder, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The Trainer also saves the weights for `from_pretrained`. At stage 3 they are the only check on the masters."""
    merged = dict(tensors)
    weights = {t.name: t for t in tensors.values() if t.role == Role.MODEL}
    for file, arrays in _saved_weights(home, {_ADAPTER_NAME.sub("", name): name for name in weights}):
        if not reading.options.optimizer:  # at stage 3, these are then the only weights
            lost = {key for finding in reading.findings for key in finding.tensors}
            weights |= (
                found := {n: Tensor(Role.MODEL, n, a) for n, a in arrays.items() if f"{Role.MODEL}/{n}" in lost}
            )
            merged |= by_key(found.values())
        # Some models are renamed or fused as they are saved. Such a file is also checked as a model of its own.
        copies = {
            name: array
            for name, array in arrays.items()
            if (tensor := weights.get(name)) and (tensor.dtype, tensor.shape) == (array.dtype, array.shape)
        }
        if len(copies) == len(arrays):
            (reading.claim if file.name.endswith(".safetensors") else reading.add)(file)
        for name, array in copies.items():
            owner = merged[tensor_key(Role.MODEL, weights[name].alias_of or name)]
            if owner.kind is not Kind.BUFFER:
                merged[owner.key] = with_copies(owner, array)
    return merged


def _saved_weights(home: Folder, adapter_names: Mapping[str, str]) -> Iterator[tuple[File, dict[str, Array]]]:
    for kind in _WEIGHTS:
        # An adapter file of no bytes has its own finding, which does not stop the adapter's rescue.
        shards = [kind] if kind in home.files and (home.files[kind].size or kind not in ADAPTER_FILES) else []
        if index := home.files.get(f"{kind}.index.json"):
            shards += sorted(set(map(str, dict(read_json(index).get("weight_map") or {}).values())))
        stop_at(missing_files(home, shards))
        for file in map(home.require, shards):
            saved = read_safetensors(file).arrays if kind.endswith(".safetensors") else read_torch(file).value
            renamed = adapter_names if kind in ADAPTER_FILES else {}
            entries = saved.items() if isinstance(saved, Mapping) else ()
            yield file, {renamed.get(name, name): array for name, array in entries if isinstance(array, Array)}
