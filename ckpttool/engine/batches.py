"""Defines how a worker asks for passes over values. The host answers at once, and a device once for a whole slab."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from ckpttool.core.arrays.dtypes import DType, Values
from ckpttool.core.arrays.formulas import Counterpart
from ckpttool.engine.kernels import NUMPY, Deviation, Extremes, Sums, Tolerance


class Screened(NamedTuple):
    """This is what is known of a band already, so that the checks need no pass of their own."""

    extremes: Extremes | None = None
    """They may overstate, so a check measures again before it reports. Only for zeros is the largest zero."""
    agrees: bool = False
    """The relation with the counterpart holds everywhere. If this is false, the check has to look."""


UNSCREENED = Screened()


class Batch:
    """Each answer goes to `then`, by the end of the batch at the latest. The values are still valid in that call."""

    def __init__(self, scratch: Callable[[DType, int], AbstractContextManager[Values]]) -> None:
        self._scratch = scratch

    def memory(self, dtype: DType, count: int, position: int = 0) -> AbstractContextManager[Values]:
        """Lends a flat array, to be filled and asked about inside the `with` block.

        For a window of a file, `position` is where it starts, so that the tensors in it can keep their alignment.
        """
        return self._scratch(dtype, count)

    def sums(self, values: Values, then: Callable[[Sums], object]) -> None:
        then(NUMPY.sums(values))

    def deviation(self, a: Values, b: Values, tolerance: Tolerance, then: Callable[[Deviation], object]) -> None:
        then(NUMPY.deviation(a, b, tolerance))

    def screen(
        self, values: Values, against: tuple[Counterpart, Values] | None, then: Callable[[Screened], object]
    ) -> None:
        then(Screened())
