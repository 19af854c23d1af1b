"""Reads a Hugging Face folder: safetensors or `.bin`, in one file or several."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckpttool.containers.safetensors import read_safetensors
from ckpttool.containers.text import read_json
from ckpttool.containers.torch.read import read_torch
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.checkpoint import Checkpoint, Container, by_key
from ckpttool.core.errors import DamagedError, UnsupportedError, damaged
from ckpttool.core.findings import Code, Finding
from ckpttool.core.state import Topology, TrainingState
from ckpttool.core.tensors import Kind, Role, Tensor
from ckpttool.formats.base import Place, ReadOptions
from ckpttool.formats.common.fp8 import scale_faults, scales_of
from ckpttool.formats.hf import CONFIG, ENTRY_FILES, SHARD, is_document
from ckpttool.formats.state_dict.ties import with_shared_storage_tied
from ckpttool.mapping.ties import tied_head
from ckpttool.storage.files import File, Folder

_READ_WITH_THE_MODEL = {"generation_config.json", "tokenizer_config.json"}


@dataclass(frozen=True)
class Shard:
    file: File
    arrays: Mapping[str, Array]
    container: Container | None = None


def read(place: Place, options: ReadOptions) -> Checkpoint:
    folder = place.folder
    entry = next((folder.files[name] for name in ENTRY_FILES if name in folder.files), None)
    if entry is None:
        sharded = any(map(SHARD.fullmatch, folder.files))
        raise damaged(Code.FILE_MISSING, "is missing", folder.path_of(ENTRY_FILES[sharded]))
    findings: list[Finding] = []
    if entry.name.endswith(".json"):
        index = read_json(entry)
        shards = _indexed_shards(folder, entry, index)
        findings += _index_faults(entry, index, shards)
    else:
        shards = [read_shard(entry)]
    if CONFIG not in folder.files:
        findings.append(Finding(Code.FILE_MISSING, "is missing", folder.path_of(CONFIG)))
    config = read_json(folder.files[CONFIG]) if CONFIG in folder.files else None

    for name in folder.files.keys() & _READ_WITH_THE_MODEL:
        read_json(folder.files[name])

    arrays = {name: array for shard in shards for name, array in shard.arrays.items()}
    tensors = with_shared_storage_tied([Tensor(Role.MODEL, name, array) for name, array in arrays.items()])
    if config and (tie := tied_head(config, arrays.keys())):
        tensors.append(replace(next(t for t in tensors if t.name == tie.owner), name=tie.alias, alias_of=tie.owner))
    weights = {tensor.name: tensor for tensor in tensors}
    findings += scale_faults(weights, config)
    # A scale is judged as a weight is, though its name would pass for a buffer's.
    weights |= {scale.name: replace(scale, kind=Kind.FROZEN) for scale in scales_of(weights).values() if scale}
    described = [file for name, file in folder.files.items() if is_document(name) or file is entry]
    return Checkpoint(
        "hf",
        by_key(weights.values()),
        TrainingState(model_config=config),
        Topology(),
        list(dict.fromkeys([*(shard.file for shard in shards), *described])),
        [shard.container for shard in shards if shard.container],
        version=config.get("transformers_version") if config else None,
        findings=tuple(findings),
    )


def read_shard(file: File) -> Shard:
    if file.name.endswith(".safetensors"):
        return Shard(file, read_safetensors(file).arrays)
    saved = read_torch(file)
    if not isinstance(saved.value, Mapping) or not all(isinstance(value, Array) for value in saved.value.values()):
        raise UnsupportedError(f"{file.path} holds more than plain tensors by name")
    return Shard(file, saved.value, saved.records)


def _indexed_shards(folder: Folder, index_file: File, index: Mapping[str, Any]) -> list[Shard]:
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise damaged(Code.FILE_CORRUPT, "has no valid weight_map", index_file.path)
    shards, faults = [], []
    for name in sorted(set(weight_map.values())):
        try:
            shards.append(read_shard(folder.require(name)))
        except DamagedError as error:
            held = tuple(tensor for tensor, file in weight_map.items() if file == name)
            faults += [replace(finding, tensors=finding.tensors or held) for finding in error.findings]
    if faults:
        raise DamagedError(*faults)
    return shards


def _index_faults(index_file: File, index: Mapping[str, Any], shards: list[Shard]) -> Iterator[Finding]:
    holders: dict[str, list[File]] = {}
    for shard in shards:
        for name in shard.arrays:
            holders.setdefault(name, []).append(shard.file)
    for name, file_name in index["weight_map"].items():
        if not any(file.path.endswith(file_name.removeprefix("./")) for file in holders.get(name, ())):
            yield Finding(
                Code.TENSOR_MISSING, f"lists a tensor that {file_name} does not hold", index_file.path, (name,)
            )
    for name, files in holders.items():
        if len(files) > 1:
            yield Finding(
                Code.COVERAGE_OVERLAP, f"holds a tensor that {files[0].name} holds too", files[1].path, (name,)
            )
        elif name not in index["weight_map"]:
            yield Finding(Code.FORMAT_REMARK, "holds a tensor that the index does not list", files[0].path, (name,))
    counts = {int(match[2]) for shard in shards if (match := SHARD.fullmatch(shard.file.name))}
    if len(counts) == 1 and (count := counts.pop()) > len(shards):
        yield Finding(Code.FORMAT_REMARK, f"names {len(shards)} files out of {count}", index_file.path)
