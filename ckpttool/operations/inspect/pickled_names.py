"""Lists the classes and functions that a checkpoint's pickles name, which a framework would import to load it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ckpttool.containers.nesting import leaves
from ckpttool.containers.pickle.read import WITNESS, Builder, Name, unpickle
from ckpttool.containers.torch.read import checked_bytes, is_torch_file, read_torch
from ckpttool.core.arrays.records import InMemory, Record, Source
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError, UnsupportedError
from ckpttool.formats.common.standard_pickles import STANDARD_NAMES

UNREADABLE = "(unreadable)"
_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle")
_FILES_KEPT = 8
_PICKLES_IN_PICKLES = 4


@dataclass(frozen=True)
class PickledName:
    name: str
    """Such as `argparse.Namespace`. `(unreadable)` stands for whatever a broken pickle names after its fault."""
    standard: bool
    """One that torch, NumPy or a framework writes by itself."""
    files: tuple[str, ...]
    """The first few that name it."""


class Witness:
    def __init__(self) -> None:
        self._files: dict[Name, dict[str, None]] = {}
        self._read: set[str] = set()
        self._depth = 0

    def __call__(self, path: str, names: set[Name], value: Any) -> None:
        if value is not None:  # a broken one is tried again, and then noted as unreadable
            self._read.add(path)
        for name in names:
            self._note(name, path)
        for leaf in leaves(value, (bytes, bytearray, Builder)):
            if isinstance(leaf, Builder):
                self._note(leaf.name, path)
            else:
                self._look_into_bytes(InMemory(bytes(leaf), path))

    def look_into(self, checkpoint: Checkpoint) -> None:
        """Reads the pickles that the reader had no need for. A writer copies them all the same."""
        unread = [file for file in checkpoint.files if file.path.endswith(_SUFFIXES) and file.path not in self._read]
        for file in unread:
            self._attempt(partial(_unpickle_all, file), file.path)
        for container in checkpoint.lazy_pickles:
            self._attempt(container, checkpoint.files[0].path)

    def names(self) -> tuple[PickledName, ...]:
        found = (
            PickledName(".".join(filter(None, name)), name in STANDARD_NAMES, tuple(files))
            for name, files in self._files.items()
        )
        return tuple(sorted(found, key=lambda name: (name.standard, name.name)))

    def _note(self, name: Name, path: str) -> None:
        if len(files := self._files.setdefault(name, {})) < _FILES_KEPT:
            files[path] = None

    def _attempt(self, read: Callable[[], object], path: str) -> None:
        try:
            read()
        except (DamagedError, UnsupportedError) as error:
            self._note(("", UNREADABLE), error.findings[0].file or path if isinstance(error, DamagedError) else path)

    def _look_into_bytes(self, source: InMemory) -> None:
        """torchtitan keeps its data loader as a pickle in a byte string, and so may anyone keep anything."""
        if not (source.data.endswith(b".") or is_torch_file(source)):
            return
        if self._depth == _PICKLES_IN_PICKLES:
            self._note(("", UNREADABLE), source.path)
            return
        self._depth += 1
        with suppress(DamagedError, UnsupportedError):  # other bytes can end as a pickle does
            _unpickle_all(source)
        self._depth -= 1


def _unpickle_all(source: Source) -> None:
    if is_torch_file(source):
        read_torch(source)
    else:
        unpickle(checked_bytes(Record(source, 0, source.size)), source.path)


@contextmanager
def witnessing() -> Iterator[Witness]:
    token = WITNESS.set(witness := Witness())
    try:
        yield witness
    finally:
        WITNESS.reset(token)
