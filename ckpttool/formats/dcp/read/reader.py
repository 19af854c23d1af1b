"""Reads a DCP checkpoint, with the files that accelerate and Lightning keep beside it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckpttool.containers.pickle.plain import plain
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import damaged
from ckpttool.core.findings import Code, Finding
from ckpttool.core.state import Topology
from ckpttool.core.tensors import Kind, Role
from ckpttool.engine.fetch import number
from ckpttool.formats.base import Place, ReadOptions
from ckpttool.formats.common.agreement import disagreements
from ckpttool.formats.common.dcp_store import is_store
from ckpttool.formats.common.dcp_store.data_files import UNLISTED
from ckpttool.formats.common.dcp_store.read import Store
from ckpttool.formats.common.reading import Reading
from ckpttool.formats.dcp import accelerate_stores
from ckpttool.formats.dcp.read import hf_shards
from ckpttool.formats.dcp.read.companions import Companions, read_companions
from ckpttool.formats.dcp.read.mixed_steps import mixed_steps
from ckpttool.formats.state_dict.flatten import KeyPath, joined, opened
from ckpttool.formats.state_dict.interpret import interpret

_USUAL_CONTAINER = re.compile(r"(optim(?:izer)?)\.((?:state|param_groups)\..+)|(model)\.(.+)|(\w*scheduler)\.(.+)")


@dataclass(frozen=True)
class StoredKey:
    """This is one key of one store, with what it is to the run."""

    store: Store
    key: str
    path: KeyPath
    tensor: str | None
    parameter: str | None

    @property
    def is_tensor(self) -> bool:
        return self.key in self.store.arrays

    @property
    def content(self) -> Any:
        return self.store.arrays[self.key] if self.is_tensor else self.store.value(self.key)

    @property
    def weight(self) -> str | None:
        """Names the weight that is stored under this key, if one is."""
        role, _, name = (self.tensor or "").partition("/")
        return name if role == Role.MODEL else None


@dataclass(frozen=True)
class Native:
    stores: Mapping[str, Store]
    """By folder, relative to the checkpoint: empty, or ending in a slash."""
    keys: Sequence[StoredKey]
    companions: Companions


def read(place: Place, options: ReadOptions) -> Checkpoint:
    folder, reading = place.folder, Reading(place.folder, options)
    if not is_store(folder) and hf_shards.shard_files(folder):
        return hf_shards.read(folder)
    folders = {"": folder} if is_store(folder) else {f"{name}/": f for name, f in accelerate_stores(folder).items()}
    stores = {prefix: reading.add_store(Store(inner, options)) for prefix, inner in folders.items()}
    paths = {prefix: _paths(store) for prefix, store in stores.items()}
    reading.findings += (finding for store in stores.values() for finding in _unequal_copies(store))
    companions = read_companions(reading, stores)

    leaves: dict[KeyPath, Any] = {}
    replicas = {}
    for prefix, store in stores.items():
        for key, path in paths[prefix].items():
            leaves[path] = store.arrays[key] if key in store.arrays else store.value(key)
            replicas[path] = store.replicas.get(key, ())
    meaning = interpret(opened({**companions.leaves, **leaves}), options, replicas)
    keys = [
        StoredKey(store, key, path, meaning.keys.get(path), meaning.owners.get(path))
        for prefix, store in stores.items()
        for key, path in paths[prefix].items()
    ]

    found = meaning.checkpoint
    state = replace(found.state, model_config=companions.model_config)
    if state.step is None and companions.dialect == "accelerate":
        state = replace(state, step=state.updates)  # accelerate leaves counting steps to the optimizer
    first = next(iter(stores.values()))
    tensors = list(found.tensors.values())
    if any(UNLISTED in finding.message for finding in reading.findings):
        # With data that the index does not list, a parameter without optimizer state is not taken for frozen.
        tensors = [replace(t, kind=Kind.TRAINED) if t.kind is Kind.FROZEN else t for t in tensors]
    reading.findings += (*found.findings, *mixed_steps(meaning, stores.values()))
    reading.assume(*found.assumptions)
    reading.unresolved, reading.opaque = found.unresolved, list(found.opaque)
    topology = Topology(dp=number(leaves.get(("dataloader", "world_size"))), ranks=first.ranks)
    dialect, version = companions.dialect or dialect_of(leaves), first.attributes.get("version")
    native = Native(stores, keys, companions)
    return reading.checkpoint("dcp", tensors, state, topology, dialect=dialect, version=version, native=native)


def dialect_of(paths: Collection[KeyPath]) -> str | None:
    """Recognises torchtitan by its keys."""
    is_titan = ("train_state", "step") in paths or any(path[0] == "tok_embeddings.weight" for path in paths)
    return "torchtitan" if is_titan else None


def _paths(store: Store) -> dict[str, KeyPath]:
    """Returns each key's path in the state dict."""
    if store.paths:
        paths = {key: store.paths.get(key, (key,)) for key in store.keys}
        if not (wrong := [key for key, path in paths.items() if joined(path) != key and joined(path) not in paths]):
            return paths
        # A planner may rename keys wholesale. A few that disagree with their own path are damage.
        if len(wrong) * 2 < len(paths):
            raise damaged(Code.FILE_CORRUPT, "a key does not match its recorded path", store.files[0].path, *wrong)
    elif any(re.match(r"optim(izer)?\.state\.", key) for key in store.keys):
        matches = {key: _USUAL_CONTAINER.fullmatch(key) for key in store.keys}
        return {key: tuple(filter(None, match.groups())) if match else (key,) for key, match in matches.items()}
    return {key: (key,) for key in store.keys}


def _unequal_copies(store: Store) -> Iterator[Finding]:
    """Without collectives every rank saves the counters and the hyperparameters."""
    for key in store.value_keys:
        if re.search(r"(^|\.)(param_groups|\w*scheduler)\.|(^|\.)(global_)?step$", key):
            yield from disagreements(key, {path: plain(value) for path, value in store.copies(key).items()})
