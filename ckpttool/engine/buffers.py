"""Allocates the memory that files are read into."""

from __future__ import annotations

import numpy as np

from ckpttool.core.arrays.dtypes import Values

_PAGE = 4096


def page_aligned(size: int) -> Values:
    """Returns uninitialised bytes that start on a page.

    `malloc` starts a large block 16 bytes into one, and there some AMD processors take 3.5 times as long for a read.
    """
    block = np.empty(size + _PAGE, np.uint8)
    return block[-block.ctypes.data % _PAGE :][:size]
