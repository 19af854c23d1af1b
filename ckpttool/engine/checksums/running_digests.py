"""Hashes the blocks of sealed files from the reads that happen anyway, where those go forwards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool.core.arrays.records import Source, read_windows
from ckpttool.engine.checksums.digests import ALGORITHMS, Hashing


@dataclass
class _Block:
    file: Source
    state: Any
    position: int

    def catch_up(self, position: int) -> None:
        for data in read_windows(self.file, self.position, position):
            self.state.update(data)
        self.position = max(self.position, position)


class RunningDigests:
    """Reads in any order give the right digests. One that skips bytes of its block has them read at once."""

    def __init__(self, hashings: Mapping[Source, Sequence[Hashing]]) -> None:
        self.hashings = hashings
        self._begun: dict[tuple[str, Hashing, int], _Block] = {}

    def note(self, file: Source, offset: int, data: memoryview) -> None:
        """Only one thread may call this."""
        for hashing in self.hashings.get(file, ()):
            size = hashing.block_size
            for number in range(offset // size, -(-(offset + len(data)) // size)):
                block = self._begun[file.path, hashing, number] = self._block(file, hashing, number)
                block.catch_up(offset)
                block.state.update(fresh := data[block.position - offset : (number + 1) * size - offset])
                block.position += len(fresh)

    def progress(self) -> dict[tuple[str, Hashing, int], int]:
        """Returns how far in its file each block that was begun has been hashed."""
        return {key: block.position for key, block in self._begun.items()}

    def digest(self, file: Source, hashing: Hashing, number: int) -> str:
        """Reads what is left of a block."""
        block = self._block(file, hashing, number)
        block.catch_up(min((number + 1) * hashing.block_size, file.size))
        return str(block.state.hexdigest())

    def _block(self, file: Source, hashing: Hashing, number: int) -> _Block:
        begun = self._begun.get((file.path, hashing, number))
        return begun or _Block(file, ALGORITHMS[hashing.algorithm](), number * hashing.block_size)
