"""Collects what a reader opens and notices, and makes a `Checkpoint` of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ckpttool.containers.torch.read import TorchFile, read_torch
from ckpttool.core.arrays.records import Source
from ckpttool.core.checkpoint import Checkpoint, Container, Opaque, by_key
from ckpttool.core.errors import DamagedError, damaged
from ckpttool.core.findings import Code, Finding
from ckpttool.core.state import Topology, TrainingState
from ckpttool.core.tensors import Tensor
from ckpttool.formats.base import ReadOptions
from ckpttool.formats.common.agreement import missing_ranks
from ckpttool.formats.common.opaque import Unknown, as_extras, quantised_moments
from ckpttool.storage.files import File, Folder

if TYPE_CHECKING:
    from ckpttool.formats.common.dcp_store.read import Store


@dataclass
class Reading:
    """The parts of one reader share this record of the files opened so far, and of what was noticed in them."""

    folder: Folder
    options: ReadOptions
    files: dict[str, Source] = field(default_factory=dict)
    containers: dict[object, Container] = field(default_factory=dict)
    lazy_pickles: list[Container] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    unresolved: bool = False
    unknown: list[Unknown] = field(default_factory=list)
    opaque: list[Opaque] = field(default_factory=list)

    def claim(self, *files: Source | None) -> None:
        """Counts files as part of the checkpoint. None stands for an optional one that is absent."""
        self.files |= {file.path: file for file in files if file}

    def open(self, file: File) -> TorchFile:
        """Claims and parses a torch file, whose checksums are then verified."""
        self.claim(file)
        saved = read_torch(file)
        self.containers[file.path] = saved.named_records.values
        return saved

    def add_store(self, store: Store) -> Store:
        self.claim(*store.files)
        self.containers |= {(store, index): container for index, container in enumerate(store.containers)}
        self.lazy_pickles += store.value_containers
        self.findings += store.findings
        return store

    def report(self, code: Code, message: str, path: str | None, *tensors: str) -> None:
        self.findings.append(Finding(code, message, path, tensors))

    def stop_at(self, faults: Sequence[Finding], *earlier: Finding) -> None:
        """Takes faults that cost some tensors and no more. A salvage goes on without those."""
        stop_at(() if self.options.salvage else faults, *earlier)
        self.findings += faults

    def assume(self, *texts: str | None) -> None:
        self.assumptions += filter(None, texts)

    def find_quantised(self, tensors: Iterable[Tensor]) -> None:
        self.opaque += quantised_moments(tensors) if self.options.resolve else ()

    def checkpoint(
        self, format: str, tensors: Iterable[Tensor], state: TrainingState, topology: Topology, **fields: Any
    ) -> Checkpoint:
        """Adds the tensors of all unknown state as extras. `fields` are the other fields of `Checkpoint`."""
        extras, opaque = as_extras(self.unknown)
        return Checkpoint(
            format,
            by_key([*tensors, *extras]),
            state,
            topology,
            list(self.files.values()),
            list(self.containers.values()),
            findings=tuple(self.findings),
            assumptions=tuple(dict.fromkeys(self.assumptions)),
            unresolved=self.unresolved,
            lazy_pickles=self.lazy_pickles,
            opaque=(*opaque, *self.opaque),
            **fields,
        )


def missing_files(folder: Folder, paths: Iterable[str]) -> list[Finding]:
    return [Finding(Code.FILE_MISSING, "is missing", folder.path_of(path)) for path in paths if not folder.find(path)]


def missing_rank_files(folder: Folder, paths: Iterable[tuple[int, str]], world: int) -> list[Finding]:
    """Reports each absent file among these pairs of a global rank and a path."""
    return list(missing_ranks([(rank, folder.path_of(path)) for rank, path in paths if not folder.find(path)], world))


def mismatch(message: str, file: File, *tensors: str) -> DamagedError:
    return damaged(Code.LAYOUT_MISMATCH, message, file.path, *tensors)


def stop_at(faults: Iterable[Finding], *earlier: Finding) -> None:
    """Stops the reader if there are faults, and reports its `earlier` findings with them."""
    if faults := list(faults):
        raise DamagedError(*faults, *earlier)


@contextmanager
def as_damage(complaint: str, path: str) -> Iterator[None]:
    """Reports a file as damaged if the block, which walks a structure that the format prescribes, finds another."""
    try:
        yield
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        cause = f"no entry {error}" if isinstance(error, KeyError) else error
        raise damaged(Code.LAYOUT_MISMATCH, f"{complaint}: {cause}", path) from error
