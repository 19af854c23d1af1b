"""Limits what a file may claim, before anything of that size is made. `docs/limits.md` lists the limits.

They lie above Llama 3 405B on 16,384 ranks: a DCP index of 3.5M items in 660 MB, and 56M pieces in ZeRO-3.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ckpttool.core.errors import UnsupportedError


@dataclass(frozen=True)
class Limit:
    what: str
    most: int

    def check(self, found: int, where: str) -> int:
        """Returns `found`, if it is within the limit."""
        if found > self.most:
            raise self.exceeded(where)
        return found

    def exceeded(self, where: str) -> UnsupportedError:
        return UnsupportedError(f"{where} is over the limit of {self.most:,} {self.what}")


class Allowance:
    """An allowance applies a limit to a sum."""

    def __init__(self, limit: Limit, where: str, extra: int = 0) -> None:
        self._limit, self._where, self._left = limit, where, limit.most + extra

    def spend(self, amount: int) -> None:
        self._left -= amount
        if self._left < 0:
            raise self._limit.exceeded(self._where)


PICKLE_BYTES = Limit("bytes in a pickle", 1 << 30)
HEADER_BYTES = Limit("bytes in a safetensors header", 100_000_000)  # the safetensors library's own limit
TEXT_BYTES = Limit("bytes in a JSON or text file", 1 << 29)
YAML_BYTES = Limit("bytes in a YAML file", 1 << 24)
ZIP_ENTRIES = Limit("records in a zip", 1 << 20)
ZIP_DIRECTORY_BYTES = Limit("bytes in a zip's directory", 1 << 28)

INFLATED_BYTES = Limit("decompressed bytes in a zip, a DCP item or an HDF5 file's datasets", 1 << 36)
INFLATED_SURPLUS = Limit("decompressed bytes in a DCP item, beyond its tensor", 1 << 28)
INFLATED_PICKLE = Limit("decompressed bytes in a pickle, beyond 32 times its stored size", 1 << 22)
CHUNK_BYTES = Limit("bytes in an HDF5 chunk", 1 << 28)
ENCODINGS = Limit("encodings of one DCP item", 2)
REPEATED_BYTES = Limit("bytes that a file's tensors have and do not store", 1 << 30)

NESTING = Limit("levels of nesting", 100)
REPEATED_VALUES = Limit("values repeated by reference", 1 << 22)
KEY_VALUES = Limit("values in a dict key or a set member", 1 << 17)
PICKLED_NAMES = Limit("classes and functions in a pickle", 10_000)
ARGUMENTS = Limit("arguments of a pickled call", 256)
INTEGER_BYTES = Limit("bytes in an integer", 1024)
NAME_LENGTH = Limit("characters in a name", 4096)
WAYS_TO_A_FOLDER = Limit("paths that lead to one folder", 64)

TENSORS = Limit("tensors", 1 << 22)
PIECES = Limit("pieces of one tensor", 1 << 24)
CORNERS = Limit("corners among one tensor's pieces", 1 << 26)
DIMENSIONS = Limit("dimensions", 32)
ELEMENTS = Limit("elements in a tensor", 1 << 48)
SLICES = Limit("slices in a nanotron shard", 256)
RANKS = Limit("ranks", 1 << 17)
FILES = Limit("files that a checkpoint calls for", 1 << 18)
LAYERS = Limit("layers", 1 << 12)
EXPERTS = Limit("experts in all layers", 1 << 17)


def check_shape(shape: Sequence[int], where: str) -> None:
    """Applies the limits to a shape. An empty axis does not excuse the others, as code may still walk them."""
    DIMENSIONS.check(len(shape), where)
    elements = 1
    for size in shape:
        elements *= abs(size) or 1
    ELEMENTS.check(elements, where)
