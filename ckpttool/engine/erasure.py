"""Codes stripes with Reed-Solomon over a Cauchy matrix, by ISA-L through pyeclib."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ckpttool.core.arrays.records import Source


class Coder:
    """Serves one thread. Cells are numbered with the data first, and all have one size."""

    def __init__(self, columns: int, shares: int, cell: int) -> None:
        from pyeclib.ec_iface import ECDriver  # it tries each of its back ends as it loads

        self._driver, self._columns = ECDriver(k=columns, m=shares, ec_type="isa_l_rs_cauchy"), columns
        # The library puts a header before each cell. It depends on sizes alone, so it need not be stored.
        self._headers = [coded[:-cell] for coded in self._driver.encode(bytes(columns * cell))]

    def parity(self, data: Sequence[bytes | memoryview]) -> list[memoryview]:
        coded = self._driver.encode(b"".join(data))[self._columns :]
        return [memoryview(own)[len(self._headers[0]) :] for own in coded]

    def data(self, sound: Mapping[int, bytes]) -> bytes:
        """Returns all data cells end to end, from as many sound cells as there are columns."""
        return bytes(self._driver.decode([self._headers[number] + cell for number, cell in sound.items()]))

    def close(self) -> None:
        self._driver.close()


def read_column(files: Sequence[tuple[Source | None, int]], start: int, buffer: memoryview) -> None:
    """Reads files that lie end to end, each with the size that it should have. What is not there reads as zeros."""
    filled, at = 0, -start
    for file, size in files:
        low, high = max(at, 0), min(at + min(size, file.size if file else 0), len(buffer))
        if file and low < high:
            buffer[filled:low] = bytes(low - filled)
            file.read_into(low - at, buffer[low:high])
            filled = high
        at += size
    buffer[filled:] = bytes(len(buffer) - filled)
