"""What a format provides. Readers and writers are imported when they are used, which keeps start-up short."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from ckpttool.containers.seal import Manifest
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.storage.files import File, Folder

if TYPE_CHECKING:
    from ckpttool.formats.plan import Plan, Request


@dataclass(frozen=True)
class Pointer:
    """A text file in a run folder that names the step to resume from."""

    name: str
    folder_name: Callable[[str], str] = str
    """From the file's stripped text to the name of the step's folder. May raise `ValueError`."""
    claims: Callable[[Folder], bool] = lambda run: True
    """Whether the file in this run folder is this format's, where another format has one of the same name."""
    any_format: bool = False
    """The trainer that writes it has several back ends, so the step may hold components of any format."""


@dataclass(frozen=True)
class DigestList:
    """A file in a step's folder in which the framework itself lists the digests of the others."""

    name: str
    read: Callable[[File, Mapping[str, int]], Manifest]
    """Is also given the present size of each file in the folder."""


@dataclass(frozen=True)
class Place:
    """Where a checkpoint was found."""

    folder: Folder
    """The step's folder, or the folder that holds a single-file checkpoint."""
    run: Folder | None = None
    """The folder above, if that is what the user named. A reshard then writes a run folder too."""
    pointer: File | None = None
    wrapped: bool = False
    """`run` belongs to this one save, as a Trainer's `checkpoint-N` does, so its files are part of it."""
    file: File | None = None
    """A single-file checkpoint."""

    @property
    def home(self) -> Folder:
        """The folder that holds all of this save and no other."""
        return self.run if self.wrapped and self.run else self.folder


@dataclass(frozen=True)
class ReadOptions:
    resolve: bool = True
    """Sample values to choose among candidates. If not, take the likeliest and say that it is assumed."""
    param_order: Sequence[str] | None = None
    """Names in the optimizer's order, for state that is stored by position."""


class Reader(Protocol):
    """The module `<format>.read`."""

    def read(self, place: Place, options: ReadOptions) -> Checkpoint: ...


class Writer(Protocol):
    """The module `<format>.write`."""

    def plan(self, source: Checkpoint, place: Place, request: Request) -> Plan:
        """Take every tensor's values from `source.tensors`, never from `source.native`: they carry the checks."""


@dataclass(frozen=True)
class Adapter:
    name: str
    title: str
    recognises: Callable[[Folder], bool]
    """Whether this is a step's folder, by names alone. A crashed save counts, so that it is reported as damaged."""
    pointers: tuple[Pointer, ...] = ()
    wraps: Callable[[Folder], bool] = lambda folder: False
    """Whether a folder above a step's belongs to that one save."""
    is_export: bool = False
    """Holds tensors for use elsewhere, not a run to resume, so leaving state out needs no `--allow-loss`."""
    is_one_file: bool = False
    writes_weights_only: bool = False
    """Its writer also takes a source of which only the weights are left, and so keeps its version and topology."""
    digest_list: DigestList | None = None
    dialects: tuple[str, ...] = ()
    """Those that `--to` takes. Each names tensors in its own way, so it counts as another format."""
    needs_family: tuple[str, ...] = ()
    """Which of `name` and `dialects` have a fixed set of tensor names."""
    is_lora: bool = False
    """Holds a LoRA adapter and no model."""
    has_own_settings: bool = False
    """It describes its model in its own words, and its reader holds the tensors against those."""
    own_files: re.Pattern[str] = re.compile(r"(?!)")
    """The names of its ranks' or shards' files. One that the reader does not claim is left from an earlier save."""

    @property
    def is_model_folder(self) -> bool:
        """An export that a library loads: weights, their config and a tokenizer, and never training state."""
        return self.is_export and not self.is_one_file

    def variant_of(self, checkpoint: Checkpoint) -> str:
        """What `--to` calls a checkpoint of this format."""
        return checkpoint.dialect if checkpoint.dialect in self.dialects else self.name

    @property
    def package(self) -> str:
        """The package with its `read` and `write` modules."""
        return f"ckpttool.formats.{'single' if self.is_one_file else self.name}"
