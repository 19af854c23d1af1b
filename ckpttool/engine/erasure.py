"""Codes stripes with Reed-Solomon over a Cauchy matrix, by ISA-L through pyeclib."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from ckpttool.core.arrays.dtypes import Values
from ckpttool.core.arrays.records import Source

_ISA_L = ("libisal-pyeclib.so.2", "libisal.so.2")
"""As pyeclib's wheels name it, and as a system does."""
_TABLE = 32


def _loaded_isa_l() -> ctypes.CDLL | None:
    for name in _ISA_L:
        with suppress(OSError):
            return ctypes.CDLL(name, os.RTLD_NOLOAD)
    return None


class Coder:
    """Serves one thread. Cells are numbered with the data first, and all have one size."""

    def __init__(self, columns: int, shares: int, cell: int) -> None:
        from pyeclib.ec_iface import ECDriver  # it tries each of its back ends as it loads

        self._driver, self._columns = ECDriver(k=columns, m=shares, ec_type="isa_l_rs_cauchy"), columns
        # The library puts a header before each cell. It depends on sizes alone, so it need not be stored.
        self._headers = [coded[:-cell] for coded in self._driver.encode(bytes(columns * cell))]
        # pyeclib encodes under the GIL, and copies each byte twice. So the ISA-L that it has loaded is called as it is.
        self._isa_l, self._tables = _loaded_isa_l(), ctypes.create_string_buffer(_TABLE * columns * shares)
        if self._isa_l:
            matrix = ctypes.create_string_buffer((columns + shares) * columns)
            self._isa_l.gf_gen_cauchy1_matrix(matrix, columns + shares, columns)
            self._isa_l.ec_init_tables(columns, shares, ctypes.byref(matrix, columns * columns), self._tables)

    def encode(self, data: Values, parity: Values) -> None:
        """Fills a row of `parity` for each share, from a row of `data` for each column. A row is any whole cells."""
        if self._isa_l:
            self._isa_l.ec_encode_data(data.shape[1], len(data), len(parity), self._tables, _rows(data), _rows(parity))
            return
        for row, coded in zip(parity, self._driver.encode(data.tobytes())[self._columns :], strict=True):
            row[:] = np.frombuffer(coded, np.uint8)[-len(row) :]

    def data(self, sound: Mapping[int, bytes]) -> bytes:
        """Returns all data cells end to end, from as many sound cells as there are columns."""
        return bytes(self._driver.decode([self._headers[number] + cell for number, cell in sound.items()]))

    def close(self) -> None:
        self._driver.close()


def _rows(matrix: Values) -> ctypes.Array[ctypes.c_void_p]:
    first, stride = matrix.ctypes.data, matrix.strides[0]
    return (ctypes.c_void_p * len(matrix))(*range(first, first + len(matrix) * stride, stride))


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
