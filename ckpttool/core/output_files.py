"""Defines what a writer produces: for each output file, the sequence of its bytes. Nothing here touches storage."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ckpttool.core.arrays.lazy import Array, raw_bytes
from ckpttool.core.arrays.records import Source


@dataclass(frozen=True, eq=False)
class Summed:
    """This segment is an array's row-major bytes, whose CRC-32 the file states further on."""

    array: Array


@dataclass(frozen=True)
class CrcOf:
    """This segment is four bytes: the little-endian CRC-32 of an earlier segment of the same file."""

    segment: Summed


Segment = bytes | Array | Summed | CrcOf
"""An `Array` stands for its elements in row-major order."""


def segment_size(segment: Segment) -> int:
    if isinstance(segment, bytes):
        return len(segment)
    if isinstance(segment, CrcOf):
        return 4
    return (segment.array if isinstance(segment, Summed) else segment).nbytes


@dataclass(frozen=True)
class OutputFile:
    path: str
    """Relative to the destination, with forward slashes."""
    size: int
    segments: Callable[[], Iterable[Segment]]
    """Called when the file is written, so that a plan need not hold every segment of every file."""
    commits: bool = False
    """The format's marker or pointer: written after all other files, in the order given."""

    @staticmethod
    def of(path: str, segments: Sequence[Segment], commits: bool = False) -> OutputFile:
        return OutputFile(path, sum(map(segment_size, segments)), lambda: segments, commits)

    @staticmethod
    def lazy(path: str, segments: Callable[[], Sequence[Segment]]) -> OutputFile:
        """Lays the file out again when it is written, so that a plan for thousands of ranks stays small."""
        return OutputFile(path, sum(map(segment_size, segments())), segments)

    @staticmethod
    def text(path: str, text: str, commits: bool = False) -> OutputFile:
        return OutputFile.of(path, [text.encode()], commits)

    @staticmethod
    def copy(path: str, source: Source) -> OutputFile:
        return OutputFile.of(path, [raw_bytes(source)])
