"""Reads a Hugging Face folder: safetensors or `.bin`, in one file or several."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckpttool.containers.safetensors import read_safetensors
from ckpttool.containers.text import read_json
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError, UnsupportedError, damaged
from ckpttool.core.findings import Code
from ckpttool.core.grouping import collected
from ckpttool.core.state import Topology, TrainingState
from ckpttool.core.tensors import Kind, Role, Tensor, tensor_key
from ckpttool.formats.base import Place, ReadOptions
from ckpttool.formats.common.fp8 import scale_faults, scales_of
from ckpttool.formats.common.mxfp4 import packing_faults
from ckpttool.formats.common.reading import Reading, missing_files
from ckpttool.formats.hf import CONFIG, ENTRY_FILES, SHARD, is_document
from ckpttool.formats.state_dict.ties import with_shared_storage_tied
from ckpttool.mapping.ties import tied_head
from ckpttool.storage.files import File, Folder

_READ_WITH_THE_MODEL = {"generation_config.json", "tokenizer_config.json"}


def read(place: Place, options: ReadOptions) -> Checkpoint:
    folder, reading = place.folder, Reading(place.folder, options)
    entry = entry_file(folder, ENTRY_FILES, missing=ENTRY_FILES[any(map(SHARD.fullmatch, folder.files))])
    shards = _indexed_shards(reading, entry) if entry.name.endswith(".json") else [read_shard(reading, entry)]
    config = read_config(reading, CONFIG, entry)
    for name in folder.files.keys() & _READ_WITH_THE_MODEL:
        read_json(folder.files[name])

    arrays = {name: array for shard in shards for name, array in shard.items()}
    tensors = [Tensor(Role.MODEL, name, array) for name, array in arrays.items()]
    tensors = with_shared_storage_tied(tensors) if reading.containers else tensors  # only a torch file can share any
    if config and (tie := tied_head(config, arrays.keys())):
        tensors.append(replace(next(t for t in tensors if t.name == tie.owner), name=tie.alias, alias_of=tie.owner))
    weights = {tensor.name: tensor for tensor in tensors}
    reading.findings += (*scale_faults(weights, config), *packing_faults(weights))
    # A scale is judged as a weight is, though its name would pass for a buffer's.
    weights |= {scale.name: replace(scale, kind=Kind.FROZEN) for scale in scales_of(weights).values() if scale}
    version = config.get("transformers_version") if config else None
    return reading.checkpoint("hf", weights.values(), TrainingState(model_config=config), Topology(), version=version)


def entry_file(folder: Folder, names: Sequence[str], missing: str) -> File:
    for name in filter(folder.files.__contains__, names):
        return folder.files[name]
    raise damaged(Code.FILE_MISSING, "is missing", folder.path_of(missing))


def read_config(reading: Reading, name: str, entry: File) -> dict[str, Any] | None:
    """Also claims the folder's other documents."""
    files = reading.folder.files
    reading.claim(*(file for file in files.values() if is_document(file.name) or file is entry))
    reading.findings += missing_files(reading.folder, [name])
    return read_json(files[name]) if name in files else None


def read_shard(reading: Reading, file: File) -> Mapping[str, Array]:
    reading.claim(file)
    saved = read_safetensors(file).arrays if file.name.endswith(".safetensors") else reading.open(file).value
    if not isinstance(saved, Mapping) or not all(isinstance(value, Array) for value in saved.values()):
        raise UnsupportedError(f"{file.path} holds more than plain tensors by name")
    return saved


def _indexed_shards(reading: Reading, index: File) -> list[Mapping[str, Array]]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise damaged(Code.FILE_CORRUPT, "has no valid weight_map", index.path)
    shards, faults, by_file = [], [], collected(zip(weight_map.values(), weight_map, strict=True))
    for name, held in sorted(by_file.items()):
        try:
            shards.append((file := reading.folder.require(name), read_shard(reading, file)))
        except DamagedError as error:
            faults += [replace(finding, tensors=finding.tensors or tuple(held)) for finding in error.findings]
    keyed = [replace(fault, tensors=tuple(tensor_key(Role.MODEL, name) for name in fault.tensors)) for fault in faults]
    reading.stop_at(keyed if reading.options.salvage else faults)
    if {file.name: arrays.keys() for file, arrays in shards} != {name: set(held) for name, held in by_file.items()}:
        _report_misplaced(reading, index, weight_map, shards)
    counts = {int(match[2]) for file, _ in shards if (match := SHARD.fullmatch(file.name))}
    if len(counts) == 1 and (count := counts.pop()) > len(shards):
        reading.report(Code.FORMAT_REMARK, f"names {len(shards)} files out of {count}", index.path)
    return [arrays for _, arrays in shards]


def _report_misplaced(
    reading: Reading, index: File, weight_map: Mapping[str, str], shards: Sequence[tuple[File, Mapping[str, Array]]]
) -> None:
    holders = collected((name, file) for file, arrays in shards for name in arrays)
    report = reading.report
    for name, listed in weight_map.items():
        if not any(file.path.endswith(listed.removeprefix("./")) for file in holders.get(name, ())):
            report(Code.TENSOR_MISSING, f"lists a tensor that {listed} does not hold", index.path, name)
    for name, files in holders.items():
        if len(files) > 1:
            report(Code.COVERAGE_OVERLAP, f"holds a tensor that {files[0].name} holds too", files[1].path, name)
        elif name not in weight_map:
            report(Code.FORMAT_REMARK, "holds a tensor that the index does not list", files[0].path, name)
