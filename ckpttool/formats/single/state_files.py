"""Reads the torch, pickle and JSON files that trainers save beside a model, and tells by content what each is."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ckpttool.containers.pickle.read import unpickle
from ckpttool.containers.pickle.walk import tensors_in
from ckpttool.containers.safetensors import is_safetensors, read_safetensors
from ckpttool.containers.text import read_json
from ckpttool.containers.torch.read import TorchFile, checked_bytes, is_pickled, is_torch_file, read_torch
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.records import Record
from ckpttool.core.checkpoint import Checkpoint, Opaque, by_key
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Code, Finding
from ckpttool.core.limits import RANKS
from ckpttool.core.state import Part, Topology, TrainingState
from ckpttool.engine.fetch import number
from ckpttool.formats import single
from ckpttool.formats.base import ReadOptions
from ckpttool.formats.common import trainer_files
from ckpttool.formats.common.agreement import disagreements, missing_ranks
from ckpttool.formats.common.given_order import minding_order
from ckpttool.formats.common.opaque import Unknown, as_extras
from ckpttool.formats.common.reading import stop_at
from ckpttool.formats.common.trainer_files import NUMPY_FILES, PROGRESS, rank_of, with_rank
from ckpttool.formats.single.reader import from_safetensors, from_torch
from ckpttool.formats.state_dict.flatten import KeyPath, flattened, joined
from ckpttool.formats.state_dict.interpret import interpret
from ckpttool.formats.state_dict.optimizer import find_optimizers
from ckpttool.formats.state_dict.remainder import is_training_state, training_state
from ckpttool.storage.files import File, Folder
from ckpttool.training.revision import STEP_NAMES

_WEIGHT = re.compile(r"\.|^(weight|bias)$")
# The word under which `training_state` recognises a file's content, by the file's name or by a key at its top.
_WORDS = {
    "rng": (r"(^|[_-])(rng|random_states?)([_.-]|$)", ()),
    "dataloader": (r"^data([_-]\d+)?\.|data_?loader|sampler|dl_state", ("_num_yielded", "_snapshot")),
    "scheduler": (r"^(lr_)?sched", ("last_epoch", "last_batch_iteration")),
    "scaler": (r"^(grad_)?scaler", ("_growth_tracker",)),
}


def read_state_file(name: str, file: File, options: ReadOptions) -> Checkpoint:
    """Reads one file. `name` is its path in its save, and goes before the names of what is not understood."""
    if file.name.endswith(".safetensors") and (image := read_safetensors(file)).arrays:
        return from_safetensors(file, image)
    saved = _load(file)
    leaves = flattened(saved.value)
    is_plain_data = file.name.endswith(NUMPY_FILES) or not (find_optimizers(leaves) or _has_weights(leaves))
    if is_plain_data or _word_for(file, saved.value):
        return _as_state(name, file, saved)
    if is_torch_file(file) and any(isinstance(leaf, Array) for leaf in leaves.values()):
        return minding_order(partial(from_torch, file, saved), options)
    # An optimizer that has no tensors, as before its first step.
    return replace(as_container(name, file, saved), state=interpret(leaves, options).checkpoint.state)


def read_rank_files(name: str, files: Sequence[File], folder: Folder) -> Checkpoint:
    """Reads one file of each rank. Tensors in them may be shards of anything, so none is given a role."""
    by_rank: dict[int, Checkpoint] = {}
    faults: list[Finding] = []
    for file in files:
        try:
            by_rank[rank_of(file.name) or 0] = read_as_state(name.replace("*", str(rank_of(file.name))), file)
        except DamagedError as error:
            faults += error.findings
    stop_at(faults)
    by_rank = dict(sorted(by_rank.items()))
    each = list(by_rank.values())
    steps = {own.files[0].path: own.state.step for own in each}
    tensors = by_key(tensor for own in each for tensor in own.tensors.values())
    has_optimizer = any(".state." in f".{tensor.name}" and tensor.dtype.is_float for tensor in tensors.values())
    shards = tuple(key for key, tensor in tensors.items() if tensor.dtype.is_float and tensor.array.size > 1)
    why = f"each rank has tensors of its own in {name}"
    per_rank = {f"{name} {rank}": {**own.state.per_rank, **own.state.other} for rank, own in by_rank.items()}
    state = replace(
        each[0].state,
        rng={f"rank_{rank}": own.state.rng for rank, own in by_rank.items() if own.state.rng} or None,
        per_rank={key: own for key, own in per_rank.items() if own},
        other={},
    )
    return Checkpoint(
        single.TORCH,
        tensors,
        state,
        Topology(ranks=len(files)),
        files,
        [container for own in each for container in own.containers],
        findings=(*disagreements("step", steps), *_absent_ranks(by_rank, files[0].name, folder)),
        opaque=(Opaque(shards, why, Part.OPTIMIZER if has_optimizer else None),) if shards else (),
    )


def read_as_state(name: str, file: File) -> Checkpoint:
    """Reads counters, generators and the like from a file, and gives none of its other tensors a role."""
    return _as_state(name, file, _load(file))


def as_container(name: str, file: File, saved: TorchFile | None = None) -> Checkpoint:
    """Puts every tensor of a file under `extra/`, for its checksums and NaN alone."""
    saved = saved or _load(file)
    tensors, opaque = as_extras([Unknown(name, saved.value, f"{name} is no known part of a run", portable=True)])
    return Checkpoint(
        single.TORCH, by_key(tensors), TrainingState(), Topology(), [file], [saved.records], opaque=opaque
    )


def _load(file: File) -> TorchFile:
    if PROGRESS.fullmatch(file.name):
        return TorchFile(read_json(file), {}, file)
    if file.name.endswith(NUMPY_FILES):
        from ckpttool.containers.numpy_files import read_numpy

        return read_numpy(file)
    if file.name.endswith(".safetensors") or is_safetensors(file):
        return TorchFile(read_safetensors(file).arrays, {}, file)
    if is_pickled(file) and not is_torch_file(file):
        return TorchFile(unpickle(checked_bytes(Record(file, 0, file.size)), file.path), {}, file)
    return read_torch(file)


def _word_for(file: File, value: Any) -> str | None:
    keys = value.keys() if isinstance(value, Mapping) else ()
    if "param_groups" in keys or any(isinstance(key, str) and key.endswith(".weight") for key in keys):
        return None
    by_content = (word for word, (_, marks) in _WORDS.items() if any(mark in keys for mark in marks))
    by_name = (word for word, (names, _) in _WORDS.items() if re.search(names, file.name))
    return next(by_content, None) or next(by_name, None)


def _has_weights(leaves: Mapping[KeyPath, Any]) -> bool:
    return any(
        isinstance(leaf, Array) and leaf.shape and _WEIGHT.search(str(path[-1])) and not is_training_state(path, leaf)
        for path, leaf in leaves.items()
    )


def _as_state(name: str, file: File, saved: TorchFile) -> Checkpoint:
    word, whole = _word_for(file, saved.value), as_container(name, file, saved)
    if file.name == trainer_files.ARGUMENTS:
        return replace(whole, dialect="arguments")  # the job's settings, which it does not load
    if PROGRESS.fullmatch(file.name):
        counts = {key: value for key, value in saved.value.items() if type(value) is int}
        step = counts.get("total_steps") or training_state(flattened(counts)).step
        return replace(whole, state=TrainingState(step, other={name: saved.value}))
    is_opened = isinstance(saved.value, Mapping | list)
    leaves = flattened({word: saved.value} if word and is_opened else {word or "value": {"value": saved.value}})
    leaves = flattened(saved.value) if is_opened and not word else leaves
    known = {
        path: leaf for path, leaf in leaves.items() if not isinstance(leaf, Array) or is_training_state(path, leaf)
    }
    # A counter deep inside, such as a callback's, is not the trainer's step.
    deep = {path: leaf for path, leaf in known.items() if len(path) > 2 and path[-1] in STEP_NAMES and not word}
    state = training_state({path: leaf for path, leaf in known.items() if path not in deep})
    state = replace(state, other={**state.other, **{joined(path): leaf for path, leaf in deep.items()}})
    if word == "scheduler" and isinstance(saved.value, Mapping) and "last_epoch" in saved.value:
        state = replace(state, scheduler=saved.value)  # as torch loads it, with the empty entries that flattening drops
    if word == "scaler":
        state = replace(state, loss_scale=number(leaves.get((word, "scale"))))
    understood = {array for _, array in tensors_in([state.rng, state.scheduler])}
    understood |= {leaf for leaf in known.values() if isinstance(leaf, Array)}
    tensors = {key: tensor for key, tensor in whole.tensors.items() if tensor.array not in understood}
    # A single number may be a best score so far, which starts at infinity.
    suspect = tuple(key for key, tensor in tensors.items() if tensor.array.size > 1)
    return replace(
        whole,
        tensors=tensors,
        state=replace(state, other={f"{name} {key}": value for key, value in state.other.items()}),
        dialect=word,
        opaque=tuple(replace(unknown, keys=suspect) for unknown in whole.opaque if suspect),
    )


def _absent_ranks(by_rank: Mapping[int, Checkpoint], example: str, folder: Folder) -> Iterator[Finding]:
    """Reports ranks without a file. That fails only for generators, or if the trainer records how many ranks it has."""
    recorded = [v for k, v in by_rank[min(by_rank)].state.other.items() if k.endswith(" world_size") and type(v) is int]
    world = RANKS.check(max(max(by_rank) + 1, *recorded, 0), example)
    absent = [(rank, folder.path_of(with_rank(example, rank))) for rank in range(world) if rank not in by_rank]
    if (recorded and len(by_rank) > 1) or trainer_files.RNG_FILE.fullmatch(example):
        yield from missing_ranks(absent, world)
    else:
        yield from (Finding(Code.FORMAT_REMARK, "is missing, and other ranks have one", path) for _, path in absent[:8])
