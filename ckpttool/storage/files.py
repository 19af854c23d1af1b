"""Finds files and folders by path or URL. This is the only place that chooses a back end for reading."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from ckpttool.core.grouping import grouped
from ckpttool.storage.backends.base import LITTER, FileSystem
from ckpttool.storage.backends.base import DeniedError as DeniedError
from ckpttool.storage.backends.base import File as File
from ckpttool.storage.backends.base import Folder as Folder
from ckpttool.storage.backends.base import UnreachableError as UnreachableError
from ckpttool.storage.backends.base import storage_errors as storage_errors
from ckpttool.storage.backends.local import DISK
from ckpttool.storage.urls import is_url, plain_path


def file_system(path: str) -> FileSystem:
    if not is_url(path):
        return DISK
    from ckpttool.storage.backends.objects import OBJECTS

    return OBJECTS


def entry_at(path: str) -> File | Folder | None:
    return file_system(path := plain_path(path)).entry(path)


def folder_at(path: str) -> Folder:
    return file_system(path := plain_path(path)).folder(path)


def folder_of(file: File) -> Folder:
    return folder_at(file.path).parent if is_url(file.path) else DISK.folder(os.path.dirname(file.path) or os.curdir)


def ensure_all_unchanged(files: Iterable[File]) -> None:
    for system, own in grouped(files, lambda file: file_system(file.path)).items():
        system.ensure_unchanged(own)


def dangling_link(path: str) -> str | None:
    """Says so if the path is one, as in a Hugging Face snapshot that was copied without its blobs."""
    try:
        return None if os.path.exists(path) else f"is a symbolic link to {os.readlink(path)}, which is not there"
    except (OSError, ValueError):
        return None


def dangling_links(folder: Folder) -> dict[str, str]:
    """Says the same of each such link in a local folder, by its name."""
    with suppress(OSError):
        unlisted = sorted(set(os.listdir(folder.path)) - folder.files.keys() - folder.folders.keys())
        links = {name: dangling_link(folder.path_of(name)) for name in unlisted if not LITTER.fullmatch(name)}
        return {name: link for name, link in links.items() if link}
    return {}


def ancestry(path: str) -> Iterator[str]:
    """Yields an absolute path, then each folder above it."""
    yield path
    while path != (path := os.path.dirname(path)):
        yield path
