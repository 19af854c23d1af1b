"""Files among a checkpoint's own that are no part of it."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ckpttool.containers.manifest import SEAL
from ckpttool.formats.adapter import Place
from ckpttool.shards.checkpoint import Checkpoint
from ckpttool.storage.files import File, Folder, ancestry


def own_and_stray_files(checkpoint: Checkpoint, place: Place) -> tuple[dict[str, File], dict[str, File]]:
    """Both by path relative to the checkpoint's home. Folders with none of its files are someone else's."""
    if place.file:
        return {place.file.name: place.file}, {}
    paths = {os.path.abspath(file.path) for file in (*checkpoint.files, place.pointer) if file}
    used = {os.path.dirname(path) for path in paths}
    own: dict[str, File] = {}
    stray: dict[str, File] = {}
    for relative, file in _files(place.home, used, {above for path in used for above in ancestry(path)}):
        if not file.name.endswith(SEAL):
            (own if os.path.abspath(file.path) in paths else stray)[relative] = file
    return own, stray


def _files(folder: Folder, used: set[str], on_the_way: set[str], prefix: str = "") -> Iterator[tuple[str, File]]:
    if not prefix or _is_among(folder, used):
        yield from ((prefix + name, file) for name, file in folder.files.items())
    for name, inner in folder.folders.items():
        if _is_among(inner, on_the_way):
            yield from _files(inner, used, on_the_way, f"{prefix}{name}/")


def _is_among(folder: Folder, paths: set[str]) -> bool:
    return any(os.path.abspath(place.path) in paths for place in folder.places)
