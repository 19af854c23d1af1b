"""Defines tilings whose tiles each lie in a container of their own, as those of a DCP do."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.dtypes import DType
from ckpttool.core.arrays.lazy import Array, Piece, leaving_unopened
from ckpttool.core.arrays.records import Source
from ckpttool.core.arrays.tiling import Corners, Tiled

Recognise = Callable[[memoryview, DType, Shape], tuple[int, int | None] | None]
"""Gets a container's bytes and what it should hold. If that is there in row-major order, and all else is sound, it
returns where the values start and their stored CRC."""


@dataclass(frozen=True, eq=False)
class Containers:
    """These columns list all containers of a checkpoint."""

    sources: Mapping[int, Source]
    files: NDArray[np.int64]
    """Keys of `sources`."""
    offsets: NDArray[np.int64]
    lengths: NDArray[np.int64]
    recognise: Recognise


class Chunked(Tiled):
    """Its tiles lie in the `containers` from `first` on. So a scan can find them with no object for each."""

    __slots__ = ("containers", "first")

    def __init__(
        self,
        dtype: DType,
        shape: Shape,
        corners: tuple[Corners, Corners],
        tile: Callable[[int], Array],
        containers: Containers,
        first: int,
    ) -> None:
        super().__init__(dtype, shape, *corners, tile)
        self.containers, self.first = containers, first

    def unopened(self, number: int) -> Piece:
        """Returns the piece that is one whole tile, on its container."""
        tile = self._made(number)
        with leaving_unopened():
            return next(tile.array.pieces(tile.array.box)).placed(tile.box)
