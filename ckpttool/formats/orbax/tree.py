"""Reads the leaves of one saved tree."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from ckpttool.containers.parsed import note_parsed
from ckpttool.containers.text import read_json
from ckpttool.containers.zarr import HEADERS, read_zarr
from ckpttool.core.arrays.records import Record
from ckpttool.core.errors import UnsupportedError, damaged
from ckpttool.core.findings import Code
from ckpttool.engine.fetch import number
from ckpttool.formats.common.reading import Reading, as_damage
from ckpttool.formats.orbax import MANIFEST, TREE_METADATA
from ckpttool.formats.orbax.ocdbt import read_database
from ckpttool.storage.files import File, Folder

Path = tuple[str, ...]
_STRINGS, _SHARDING = "_strings.json", "_sharding"
_ARRAYS = ("jax.Array", "np.ndarray", "scalar")


def read_tree(reading: Reading, folder: Folder) -> dict[Path, Any]:
    if "checkpoint" in folder.files and TREE_METADATA not in folder.files:
        raise UnsupportedError(
            f"{folder.path} keeps its tree in msgpack, as early releases of Orbax did; save it again"
        )
    file, files = folder.require(TREE_METADATA), dict(folder.walk())
    saved = read_json(file)
    with as_damage("describes no tree", file.path):
        kinds = dict(_kinds(saved["tree_metadata"], file))
    is_database = saved.get("use_ocdbt", MANIFEST in files)
    values = read_database(folder) if is_database else {name: Record(f, 0, f.size) for name, f in files.items()}
    by_array = _by_array(values, {".".join(path) for path in kinds}, file)
    is_sparse = not saved.get("store_array_data_equal_to_fill_value")

    leaves: dict[Path, Any] = {}
    strings = read_json(folder.require(_STRINGS)) if "string" in kinds.values() and _STRINGS in files else {}
    used = [TREE_METADATA, _STRINGS, _SHARDING, "commit_success.txt"]
    used += (name for name in files if name.startswith(("array_metadatas/", "d/", "ocdbt.process_", MANIFEST)))
    for path, kind in kinds.items():
        name = ".".join(path)
        if kind == "string":
            leaves[path] = strings.get(name)
            continue
        where: Callable[[str], str] = partial(_path_of, folder, None if is_database else name)
        array = read_zarr(name, by_array.get(name, {}), where, is_sparse)
        reading.stop_at(array.faults)
        used += (f"{name}/{key}" for key in array.keys)
        is_counter = kind == "scalar" or (path[-1] == "step" and not array.array.shape)
        leaves[path] = number(array.array) if is_counter else array.array
    # A restore parses these too, and fails if it cannot.
    for name in (name for name in files if name == _SHARDING or name.startswith("array_metadatas/process_")):
        read_json(files[name])
    claim(reading, *map(files.get, used))
    return leaves


def claim(reading: Reading, *files: File | None) -> None:
    """Their names say nothing of their kind, so discovery is told that they are understood."""
    reading.claim(*files)
    for file in filter(None, files):
        note_parsed(file.path)


def _path_of(folder: Folder, array: str | None, key: str) -> str:
    return folder.path_of(MANIFEST if array is None else f"{array}/{key}")


def _kinds(entries: Mapping[str, Any], file: File) -> Iterator[tuple[Path, str]]:
    """Yields the type of each leaf that is stored, which None and empty containers are not."""
    for entry in entries.values():
        path, value = tuple(str(part["key"]) for part in entry["key_metadata"]), entry["value_metadata"]
        if not value["skip_deserialize"]:
            yield path, value["value_type"]
        elif value["value_type"] in _ARRAYS:
            raise UnsupportedError(f"{file.path} has {'.'.join(path)} in msgpack, as early releases of Orbax did")


def _by_array(values: Mapping[str, Record], names: set[str], index: File) -> dict[str, dict[str, Record]]:
    """Both an array's name and a chunk's key may have slashes."""
    found: dict[str, dict[str, Record]] = {}
    for key, record in values.items():
        name = key
        while name and name not in names:
            name = name.rpartition("/")[0]
        if name:
            found.setdefault(name, {})[key[len(name) + 1 :]] = record
        elif key.rpartition("/")[2] in HEADERS:
            raise damaged(
                Code.TENSOR_MISSING, "does not list an array that is stored", index.path, key.rpartition("/")[0]
            )
    return found
