"""Tells a user if the reader had no use for `--param-order`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.formats.base import ReadOptions

HAS_NAMES = "--param-order was not needed: the optimizer's state has names of its own"
NO_OPTIMIZER = "--param-order was not needed: there is no optimizer state"


class _Watched(list[str]):
    was_read = False

    def __iter__(self) -> Iterator[str]:
        self.was_read = True
        return super().__iter__()


def minding_order(read: Callable[[ReadOptions], Checkpoint], options: ReadOptions) -> Checkpoint:
    """Reads, and watches whether the reader goes through the names. So no format has to remember to say so."""
    if options.param_order is None:
        return read(options)
    order = _Watched(options.param_order)
    found = read(replace(options, param_order=order))
    # Weights alone say nothing, as their optimizer may be another component of the save.
    if order.was_read or found.unresolved or not found.state.parameters:
        return found
    return replace(found, assumptions=(*found.assumptions, HAS_NAMES))
