"""Reads `model/`. It has no index and no checksum, so the model's config says what has to be there."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from ckpttool.containers.safetensors import read_safetensors
from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.lazy import Array, Stored
from ckpttool.core.arrays.records import Record
from ckpttool.core.errors import DamagedError, UnsupportedError, damaged
from ckpttool.core.findings import Code, Finding
from ckpttool.core.grouping import nested
from ckpttool.core.limits import FILES
from ckpttool.core.tensors import Role, tensor_key
from ckpttool.formats.common.opaque import Unknown
from ckpttool.formats.common.reading import Reading
from ckpttool.formats.nanotron import MODEL_CONFIG
from ckpttool.formats.nanotron.layout.architecture import Architecture, Arrangement
from ckpttool.formats.nanotron.layout.names import Grid, Naming, WeightName, parse_weight
from ckpttool.formats.nanotron.layout.slices import Sharding, Slices, parse_slices
from ckpttool.storage.files import File, Folder

DATA = "data"


@dataclass(frozen=True)
class Weight:
    array: Array
    sharding: Sharding | None
    file: File

    def shard_shape(self, tp_rank: int) -> Shape:
        return self.sharding.slices[tp_rank].shape if self.sharding else self.array.shape


def list_weights(folder: Folder) -> dict[File, WeightName]:
    model = folder.folders.get("model")
    return {file: name for relative, file in (model.walk() if model else ()) if (name := parse_weight(relative))}


def read_weights(reading: Reading, listed: Mapping[File, WeightName], grid: Grid, naming: Naming) -> dict[str, Weight]:
    """Raises one `DamagedError` for all the files that are missing or broken."""
    folder, by_parameter = reading.folder, nested((name.parameter, file, name) for file, name in listed.items())
    FILES.check(len(by_parameter) * grid.tp, folder.path)
    weights: dict[str, Weight] = {}
    faults: list[Finding] = []
    for parameter, files in by_parameter.items():
        key = (tensor_key(Role.MODEL, parameter),)
        stage = _stage(list(files.values()), grid)
        shards = [None] if stage is None else [(stage, rank) for rank in range(grid.tp)]
        paths = [naming.weight(parameter, grid, shard) for shard in shards]
        own = {folder.find(path) for path in paths}
        message = "is left from a save at another topology, and nanotron merges it in when TP or PP changes"
        reading.findings += [Finding(Code.FILE_STALE, message, file.path, key) for file in files if file not in own]
        parts: list[_Part] = []
        found: list[Finding] = []
        for path in paths:
            try:
                parts.append(_read_part(folder.require(path), sharded=stage is not None))
            except DamagedError as error:
                found += error.findings
        if found := found or list(_misfits(parts)):
            faults += (replace(finding, tensors=key) for finding in found)
            continue
        sharding = None if stage is None else Sharding(stage, tuple(part.slices for part in parts if part.slices))
        whole = sharding.assembled([part.array for part in parts]) if sharding else parts[0].array
        weights[parameter] = Weight(whole, sharding, parts[0].file)
        for n, part in enumerate(parts):
            extras = {f"{key}.tp{n}" if n else key: array for key, array in part.extras.items()}
            reading.unknown.append(Unknown(parameter, extras, "weight files hold further tensors"))
    reading.stop_at(faults, *reading.findings)
    return weights


def with_lost(weights: Mapping[str, Weight], model: Architecture, expected: Arrangement) -> dict[str, Weight]:
    """Adds a weight that cannot be read for each that is lost, so that its master can still be found."""
    first = next(iter(weights.values()))
    file, dtype = first.file, first.array.dtype

    def lost(shape: Shape) -> Array:
        return Stored(dtype, shape, Record(file, file.size, prod(shape) * dtype.itemsize))

    return {name: Weight(lost(p.shape), expected.weights[name], file) for name, p in model.parameters.items()} | {
        **weights
    }


def _stage(names: Sequence[WeightName], grid: Grid) -> int | None:
    """The stage in the names of a parameter's shards, or None if it is stored whole."""
    stages = Counter(name.shard[0] for name in names if name.shard and name.degrees == (grid.tp, grid.pp))
    if stages:
        return stages.most_common(1)[0][0]
    return None if any(name.shard is None for name in names) else 0


@dataclass(frozen=True)
class _Part:
    file: File
    array: Array
    slices: Slices | None
    extras: Mapping[str, Array]
    """Other tensors in the file, such as Mamba's `_no_weight_decay`."""


def _read_part(file: File, sharded: bool) -> _Part:
    stored = read_safetensors(file)
    extras = dict(stored.arrays)
    if (array := extras.pop(DATA, None)) is None:
        raise damaged(Code.FILE_CORRUPT, f"has no tensor named {DATA}", file.path)
    try:
        return _Part(file, array, parse_slices(stored.metadata, array.shape) if sharded else None, extras)
    except UnsupportedError as error:
        raise UnsupportedError(f"{file.path}: {error}") from None
    except ValueError as error:
        raise damaged(Code.FILE_CORRUPT, f"has a damaged shard header: {error!s:.300}", file.path) from error


def _misfits(parts: Sequence[_Part]) -> Iterator[Finding]:
    for before, part in itertools.pairwise(parts):
        if not (before.slices and part.slices):
            continue
        kinds = [f"{p.array.dtype} {list(s.full_shape)}" for p, s in ((part, part.slices), (before, before.slices))]
        if kinds[0] != kinds[1]:
            message = f"is a shard of a {kinds[0]} tensor, and {before.file.name} of a {kinds[1]} one"
            yield Finding(Code.LAYOUT_MISMATCH, message, part.file.path)
        # nanotron trusts a file's name and ignores its slices, so it would load swapped shards in the wrong place.
        elif (here := part.slices.pairs[0][1]).start <= (there := before.slices.pairs[0][1]).start:
            message = f"holds {here} and {before.file.name} holds {there}: one of them is another rank's"
            yield Finding(Code.LAYOUT_MISMATCH, message, part.file.path)


def against_config(
    folder: Folder, weights: Mapping[str, Weight], model: Architecture, grid: Grid, naming: Naming
) -> Iterator[Finding]:
    """Parameters that the config calls for and that are absent, or have another shape."""
    FILES.check(len(model.parameters) * grid.tp, folder.path_of(MODEL_CONFIG))
    expected, config = model.arranged(grid.tp, grid.pp).weights, folder.path_of(MODEL_CONFIG)
    if unknown := [tensor_key(Role.MODEL, name) for name in weights if name not in expected]:
        # A fork's model. Only the optimizer's names can tell what it lacks.
        message = "does not account for all the weights, so it cannot show whether any is missing"
        yield Finding(Code.FORMAT_REMARK, message, config, tuple(unknown))
        return
    for name, parameter in model.parameters.items():
        key, sharding = (tensor_key(Role.MODEL, name),), expected[name]
        if name not in weights:
            for shard in [(sharding.stage, rank) for rank in range(grid.tp)] if sharding else [None]:
                yield Finding(Code.FILE_MISSING, "is missing", folder.path_of(naming.weight(name, grid, shard)), key)
        elif (shape := weights[name].array.shape) != parameter.shape:
            message = f"belongs to a tensor of shape {list(shape)}, where {MODEL_CONFIG} gives {list(parameter.shape)}"
            yield Finding(Code.LAYOUT_MISMATCH, message, weights[name].file.path, key)
