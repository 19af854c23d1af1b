"""Joins the ranks' shards into whole tensors, and sorts whole tensors for a writer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.dtypes import DType
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.tiling import Tile, tiled
from ckpttool.core.grouping import nested
from ckpttool.core.tensors import Role, Tensor

Arrays = Mapping[str, Mapping[str, Array]]
"""Whole tensors by role and then by name, or the other way round."""


class Assembled(NamedTuple):
    """This is a whole tensor, with the further copies that ranks hold of its parts."""

    array: Array
    replicas: tuple[Tile, ...] = ()

    @staticmethod
    def of(dtype: DType, shape: Shape, tiles: Iterable[Tile]) -> Assembled:
        """The first tile of each box fills it, and further ones are its replicas."""
        first: dict[tuple[Shape, Shape], Tile] = {}
        again = tuple(tile for tile in tiles if first.setdefault((tile.start, tile.array.shape), tile) is not tile)
        return Assembled(tiled(dtype, shape, first.values()), again)


def as_tiles(*copies: Array) -> tuple[Tile, ...]:
    """Makes replicas of arrays that each repeat a whole tensor."""
    return tuple(Tile(copy.box.start, copy) for copy in copies)


def with_copies(tensor: Tensor, *copies: Array) -> Tensor:
    return replace(tensor, replicas=tensor.replicas + as_tiles(*copies))


def by_role(tensors: Iterable[Tensor]) -> dict[str, dict[str, Array]]:
    return nested((tensor.role, tensor.name, tensor.array) for tensor in tensors if tensor.role != Role.EXTRA)


def by_name(tensors: Iterable[Tensor]) -> dict[str, dict[str, Array]]:
    return nested((tensor.name, tensor.role, tensor.array) for tensor in tensors)
