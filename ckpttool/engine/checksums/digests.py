"""Hashes a stream in fixed blocks."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import xxhash

from ckpttool.core.arrays.records import Source, read_windows

XXH3, SHA256 = "xxh3-128", "sha256"
ALGORITHMS: dict[str, Callable[[], Any]] = {XXH3: xxhash.xxh3_128, SHA256: hashlib.sha256}

_SMALLEST_BLOCK, _LARGEST_BLOCK, _BLOCKS_WANTED = 4 << 10, 32 << 20, 16


@dataclass(frozen=True)
class Hashing:
    algorithm: str
    block_size: int

    @staticmethod
    def for_size(size: int, algorithm: str = XXH3) -> Hashing:
        """Chooses few blocks, for a small manifest, but enough to tell which tensors a change has hit."""
        block_size = 1 << (max(1, -(-size // _BLOCKS_WANTED)) - 1).bit_length()
        return Hashing(algorithm, min(max(block_size, _SMALLEST_BLOCK), _LARGEST_BLOCK))

    def digest(self, file: Source, block: int = 0) -> str:
        """Reads one block of a file, and returns its digest."""
        state, start = ALGORITHMS[self.algorithm](), block * self.block_size
        for data in read_windows(file, start, min(start + self.block_size, file.size)):
            state.update(data)
        return str(state.hexdigest())


class BlockHasher:
    def __init__(self, hashing: Hashing) -> None:
        self._hashing, self._filled = hashing, 0
        self._state = ALGORITHMS[hashing.algorithm]()
        self._digests: list[str] = []

    def update(self, data: memoryview) -> None:
        while len(data):
            part = data[: self._hashing.block_size - self._filled]
            self._state.update(part)
            data, self._filled = data[len(part) :], self._filled + len(part)
            if self._filled == self._hashing.block_size:
                self._digests.append(self._state.hexdigest())
                self._state, self._filled = ALGORITHMS[self._hashing.algorithm](), 0

    def digests(self) -> list[str]:
        """Returns a digest for each block so far. The last block may be short."""
        return self._digests + ([self._state.hexdigest()] if self._filled else [])
