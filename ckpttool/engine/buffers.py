"""Allocates the memory that files are read into."""

from __future__ import annotations

import numpy as np

from ckpttool.core.arrays.dtypes import Values

_PAGE, _HUGE_PAGE = 4096, 2 << 20


def page_aligned(size: int) -> Values:
    """Returns uninitialised bytes that start on a page.

    `malloc` starts a large block 16 bytes into one, and there some AMD processors take 3.5 times as long for a read.
    NumPy asks Linux for huge pages for a block of two or more, and what is never touched takes no memory.
    """
    page = _HUGE_PAGE if size >= _HUGE_PAGE else _PAGE
    block = np.empty(size + page, np.uint8)
    return block[-block.ctypes.data % page :][:size]
