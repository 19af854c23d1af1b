"""Reads the files that accelerate, Lightning and a transformers Trainer save beside their DCP stores."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ckpttool.containers.text import read_json
from ckpttool.core.findings import Code, Finding
from ckpttool.formats.common.dcp_store.read import Store
from ckpttool.formats.common.reading import Reading
from ckpttool.formats.state_dict.flatten import KeyPath
from ckpttool.storage.files import File, Folder

RNG_FILE = re.compile(r"(random_states_|rng_state_)(\d+)(\.pkl|\.pth)")
_LIGHTNING = "meta.pt"
_TORCH_FILE = re.compile(r"(scheduler|scaler|(sampler|dl_state_dict)(_\d+)?)\.(bin|pt)|rng_state\.pth")
_CARRIED = re.compile(r".*\.(json|ya?ml|jinja|model|txt)")


@dataclass(frozen=True)
class Companions:
    dialect: str | None
    files: Mapping[str, File]
    leaves: Mapping[KeyPath, Any]
    model_config: Mapping[str, Any] | None


def read_companions(reading: Reading, stores: Mapping[str, Store]) -> Companions:
    folder = reading.folder
    keys = {key.partition(".")[0] for store in stores.values() for key in store.keys}
    lightning = _LIGHTNING in folder.files or {"state_dict", "optimizer_0"} <= keys
    dialect = "accelerate" if "" not in stores else "lightning" if lightning else None
    files = {}
    leaves: dict[KeyPath, Any] = {}
    for name, file in folder.files.items():
        if name == _LIGHTNING or RNG_FILE.fullmatch(name) or _TORCH_FILE.fullmatch(name):
            leaves[() if name == _LIGHTNING else (name.rpartition(".")[0],)] = reading.open(file).value
        elif not _CARRIED.fullmatch(name) or "ckpttool-seal" in name:
            continue
        files[name] = file
    reading.claim(*files.values())
    reading.findings += _absent(folder, dialect, stores)
    if "trainer_state.json" in files:
        leaves["global_step",] = read_json(files["trainer_state.json"]).get("global_step")
    config = read_json(files["config.json"]) if "config.json" in files else None
    return Companions(dialect, files, leaves, config)


def _absent(folder: Folder, dialect: str | None, stores: Mapping[str, Store]) -> Iterator[Finding]:
    if dialect == "lightning" and _LIGHTNING not in folder.files:
        yield Finding(Code.FILE_MISSING, "is missing; Lightning writes it last", folder.path_of(_LIGHTNING))
    if dialect == "accelerate" and not any(prefix.startswith("pytorch_model") for prefix in stores):
        yield Finding(Code.FILE_MISSING, "is missing", folder.path_of("pytorch_model_fsdp_0"))
    found = [match for name in folder.files if (match := RNG_FILE.fullmatch(name))]
    for rank in range(next(iter(stores.values())).ranks or 0) if found else ():
        if (name := f"{found[0][1]}{rank}{found[0][3]}") not in folder.files:
            yield Finding(Code.FILE_MISSING, f"is missing (rank {rank})", folder.path_of(name))
