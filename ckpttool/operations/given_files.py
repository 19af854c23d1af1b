"""Reads the files that a user names in options."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ckpttool.containers.text import read_json, read_text, read_yaml
from ckpttool.core.errors import DamagedError, UsageError
from ckpttool.formats.base import ReadOptions
from ckpttool.operations.results import PathLike
from ckpttool.storage.files import File, Folder, entry_at

ParamOrder = PathLike | Sequence[str] | None


def read_options(resolve: bool, param_order: ParamOrder) -> ReadOptions:
    """`param_order` is a list of names, or a text file with one on each line."""
    if param_order is None or (isinstance(param_order, Sequence) and not isinstance(param_order, str)):
        return ReadOptions(resolve, param_order)
    with _given("--param-order", param_order) as file:
        return ReadOptions(resolve, read_text(file).split())


@contextmanager
def _given(option: str, path: PathLike) -> Iterator[File]:
    """Opens a file that an option names. A fault in it is no damage to a checkpoint."""
    file = entry_at(str(path))
    if not isinstance(file, File):
        raise UsageError(f"{option} {path}: no such file")
    try:
        yield file
    except DamagedError as error:
        raise UsageError(f"{option} {error}") from error


def read_config(path: PathLike | None) -> dict[str, Any] | None:
    """Reads a Hugging Face `config.json`, or the folder that holds one."""
    if path is None:
        return None
    entry = entry_at(os.fspath(path))
    with _given("--config", entry.path_of("config.json") if isinstance(entry, Folder) else path) as file:
        return read_json(file)


def family_files(paths: PathLike | Iterable[PathLike]) -> tuple[File, ...]:
    files = []
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        with _given("--family", path) as file:
            read_yaml(file)
            files.append(file)
    return tuple(files)
