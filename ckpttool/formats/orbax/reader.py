"""Reads a step's trees under their own names, and tells the weights from the rest."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from ckpttool.containers.text import read_any_json, read_json
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError, damaged
from ckpttool.core.findings import Code
from ckpttool.core.state import Part, Topology, TrainingState
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.base import Place, ReadOptions
from ckpttool.formats.common.opaque import Unknown
from ckpttool.formats.common.reading import Reading
from ckpttool.formats.orbax import NAME, STEP_METADATA, is_tree
from ckpttool.formats.orbax.tree import Path, claim, read_tree
from ckpttool.storage.files import Folder

_UNFINISHED = ".orbax-checkpoint-tmp"
_OF_THE_MODEL = frozenset({"params", "model", "batch_stats"})
_OPTAX = "optax's state keeps its own names, and its hyperparameters are in the job's code"
_BESIDE = "the tree holds arrays that are neither the model's nor the optimizer's"


def read(place: Place, options: ReadOptions) -> Checkpoint:
    folder, reading = place.folder, Reading(place.folder, options)
    handlers = _handlers(folder)
    trees = {"": folder} if is_tree(folder) else {name: f for name, f in folder.folders.items() if is_tree(f)}
    other: dict[str, Any] = {}
    for item, handler in handlers.items():
        if handler.endswith(("PyTreeCheckpointHandler", "StandardCheckpointHandler")) and item not in trees:
            raise damaged(Code.COMPONENT_MISSING, "holds no tree, and the step lists one", folder.path_of(item))
        if handler.endswith("JsonCheckpointHandler") and (file := folder.find(f"{item}/metadata")):
            other[item] = read_any_json(file)
            claim(reading, file, folder.find(f"{item}/commit_success.txt"))
    if not trees:
        raise UnsupportedError(f"{folder.path} is a save of Orbax that holds no tree of arrays")
    claim(reading, folder.find(STEP_METADATA), folder.find("commit_success.txt"))

    # An item's name is needed only to tell several trees apart.
    by_item = {item: read_tree(reading, tree) for item, tree in trees.items()}
    leaves = {(*[item] * (len(trees) > 1), *path): leaf for item, own in by_item.items() for path, leaf in own.items()}
    arrays = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, Array)}
    weights = dict.fromkeys(_weights(arrays))
    for path in (path for path in arrays if path not in weights):
        reason, part = (_OPTAX, Part.OPTIMIZER) if _is_optimizers(path) else (_BESIDE, None)
        reading.unknown.append(Unknown(".".join(path), arrays[path], reason, part, portable=True))
    counter = min((p for p, leaf in leaves.items() if p[-1] == "step" and type(leaf) is int), key=len, default=None)
    other |= {".".join(path): leaf for path, leaf in leaves.items() if path not in arrays and path != counter}
    named = int(folder.name) if folder.name.isdecimal() and not counter else None
    state = TrainingState(leaves[counter] if counter else named, other=other, step_is_named=named is not None)
    return reading.checkpoint(NAME, (Tensor(Role.MODEL, ".".join(p), arrays[p]) for p in weights), state, Topology())


def _handlers(folder: Folder) -> dict[str, str]:
    """Returns the class that saved each item, once the save is known to have finished."""
    saved = read_json(folder.files[STEP_METADATA]) if STEP_METADATA in folder.files else {}
    if _UNFINISHED in folder.name or saved.get("commit_timestamp_nsecs", 0) is None:
        raise damaged(Code.SAVE_INCOMPLETE, "was not committed: the save crashed or is still running", folder.path)
    handlers = saved.get("item_handlers")
    return {item: str(handler) for item, handler in handlers.items()} if isinstance(handlers, dict) else {}


def _is_optimizers(path: Path) -> bool:
    """flax's `nnx.Optimizer` once held the model too."""
    return bool({"opt_state", "optimizer_state"} & set(path)) or ("optimizer" in path and "model" not in path)


def _weights(paths: Collection[Path]) -> Iterator[Path]:
    """A tree that names no part as its model is all weights."""
    candidates = [path for path in paths if not _is_optimizers(path)]
    has_named = any({"params", "model"} & set(path) for path in candidates)
    return (path for path in candidates if not has_named or _OF_THE_MODEL & set(path))
