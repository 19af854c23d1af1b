"""Tell a user whose `--param-order` a reader had no use for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.formats.base import Place, Reader, ReadOptions

HAS_NAMES = "--param-order was not needed: the optimizer's state has names of its own"
NO_OPTIMIZER = "--param-order was not needed: there is no optimizer state"


class _Watched(list[str]):
    was_read = False

    def __iter__(self) -> Iterator[str]:
        self.was_read = True
        return super().__iter__()


@dataclass(frozen=True)
class MindingOrder:
    """Any reader, watched for whether it goes through the names. So no format has to remember to say so."""

    reader: Reader

    def read(self, place: Place, options: ReadOptions) -> Checkpoint:
        return minding_order(partial(self.reader.read, place), options)


def minding_order(read: Callable[[ReadOptions], Checkpoint], options: ReadOptions) -> Checkpoint:
    if options.param_order is None:
        return read(options)
    order = _Watched(options.param_order)
    found = read(replace(options, param_order=order))
    # Weights alone say nothing, as their optimizer may be another component of the save.
    if order.was_read or found.unresolved or not found.state.parameters:
        return found
    return replace(found, assumptions=(*found.assumptions, HAS_NAMES))
