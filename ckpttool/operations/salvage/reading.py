"""Reads a damaged save as far as its files allow."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ckpttool.core.arrays.records import Remains
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Code, Finding
from ckpttool.discovery.saves.save import Save, read_save
from ckpttool.formats.base import ReadOptions
from ckpttool.operations.repair.evidence import Home
from ckpttool.storage.files import File


@dataclass(frozen=True)
class _Stump(File, Remains):
    base: File
    is_borrowed: bool = False

    def _read(self, offset: int, buffer: memoryview) -> None:
        self.base.read_into(offset, buffer)


class Remnant(NamedTuple):
    save: Save
    faults: tuple[Finding, ...]
    """Those that stopped a reader on the way."""
    lacks_optimizer: bool
    has_borrowed: bool
    """A lost file was read as another rank's, so no rank's own state can be trusted."""


def read_remnant(home: Home, mended: Mapping[str, File], options: ReadOptions, component: str | None) -> Remnant:
    """Reads again with each file that stops a reader marked as damaged, and in the end without the optimizer."""
    options, replaced, faults = replace(options, salvage=True), dict(mended), list[Finding]()
    while True:
        save = read_save(home.located(replaced), options, component)
        faults += save.faults
        files, twin_rank = {**home.files, **replaced}, save.components[0].located.format.twin_rank
        passed_over = [f for model in save.models for f in model.checkpoint.findings if f.code is Code.FILE_SHORT]
        blamed = home.paths_of([*save.faults, *passed_over])
        if stumps := {path: stump for path in blamed for stump in _stumps(home, path, files, twin_rank)}:
            replaced |= stumps
        elif isinstance(save.components[0].error, DamagedError) and options.optimizer:
            options = replace(options, optimizer=False)
        else:
            has_borrowed = any(isinstance(file, Remains) and file.is_borrowed for file in replaced.values())
            return Remnant(save, tuple(dict.fromkeys(faults)), not options.optimizer, has_borrowed)


def _stumps(home: Home, path: str, files: Mapping[str, File], twin_rank: re.Pattern[str]) -> Iterator[_Stump]:
    """Yields the next thing to try for a file, if there is any: first what is left of it, and then a twin."""
    own = files.get(path)
    if own and not isinstance(own, Remains):
        yield _Stump(own.path, own.size, own.modified_ns, own)
    elif not (isinstance(own, Remains) and own.is_borrowed):
        alike = (file for other, file in files.items() if twin_rank.sub("", other) == twin_rank.sub("", path))
        if twin := next((file for file in alike if not isinstance(file, Remains)), None):
            yield _Stump(home.folder.path_of(path), twin.size, twin.modified_ns, twin, is_borrowed=True)
