"""Keeps what was found in each save in a hidden folder of its run. `docs/diagnose.md` describes the files."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field

import msgspec

from ckpttool.checks.progress.symptoms import Symptom
from ckpttool.checks.progress.trend import Figures, Trend
from ckpttool.core.arrays.records import read_bytes
from ckpttool.core.errors import StorageError, UnsupportedError, UsageError
from ckpttool.discovery.runs.names import step_number
from ckpttool.storage.commit.staging import amend
from ckpttool.storage.files import File, entry_at
from ckpttool.storage.urls import joined

FOLDER = ".ckpttool-diagnosis"
VERSION = 1


@dataclass(frozen=True)
class ModelSummary:
    layers: Mapping[str, Figures]
    trend: Trend
    still: tuple[str, ...] | None = None
    """The parameters that did not move since the save before. None if there was none."""
    obeys_bounds: bool = True


@dataclass(frozen=True)
class Summary:
    name: str
    step: int | None
    stamp: str
    """A digest of the save's listing, and of the options that it was read with."""
    previous: str | None = None
    """The name of the save that it was compared with."""
    lineage: str = ""
    """A digest of the stamps of all saves before it, so that a change to any of them shows."""
    symptoms: tuple[Symptom, ...] = ()
    """Their files are relative to the save."""
    notes: tuple[str, ...] = ()
    models: Mapping[str, ModelSummary] = field(default_factory=dict)
    """By component, with an empty name for the main one. A save without any cannot be compared with."""
    accepted: tuple[str, ...] = ()
    """The codes that a user has declared to be deliberate."""
    abandoned: bool = False
    """The job was rolled back to an earlier save."""

    @property
    def number(self) -> int | None:
        """Returns what `--accept` calls it: its step, or else the number in its name."""
        return step_number(self.name) if self.step is None else self.step

    @property
    def faults(self) -> list[Symptom]:
        return [found for found in self.symptoms if found.code not in self.accepted]


class Summaries:
    """Reads and writes the summaries. Where they cannot be written, they last for as long as this object does."""

    def __init__(self) -> None:
        self._known: dict[str, Summary | None] = {}
        self.trouble = ""

    def of(self, save: str) -> Summary | None:
        if save not in self._known:
            self._known[save] = _read(_path_of(save))
        return self._known[save]

    def keep(self, save: str, summary: Summary) -> None:
        self._known[save] = summary
        try:
            amend(_path_of(save), json.dumps({"version": VERSION, **asdict(summary)}).encode())
        except (StorageError, UsageError) as error:
            self.trouble = str(error)

    def forget(self) -> None:
        """Makes the next look read the files again, which another command may have changed."""
        if not self.trouble:
            self._known.clear()


def _path_of(save: str) -> str:
    return joined(save, os.pardir, FOLDER, f"{os.path.basename(save)}.json")


def _read(path: str) -> Summary | None:
    """Returns None for one that is broken, since it can be made again."""
    with suppress(StorageError, ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError):
        if isinstance(file := entry_at(path), File):
            if (version := (fields := json.loads(read_bytes(file)))["version"]) > VERSION:
                raise UnsupportedError(f"{path} is a summary of version {version}; upgrade ckpttool, or delete it")
            return msgspec.convert(fields, Summary)
    return None
