"""Takes state that has one value for each row or column through the views of its weight.

Such a slot is first spread over the weight's shape, which stores and reads nothing. It can follow if each row (or
column) of the new weight turns out to be one whole row of the old.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ckpttool.core.arrays.boxes import Box, Shape, replaced
from ckpttool.core.arrays.lazy import Array, Piece, View
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.arrays.views import crop, narrow
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import OtherOptimizerError
from ckpttool.core.findings import some_of
from ckpttool.core.grouping import nested
from ckpttool.core.tensors import Tensor
from ckpttool.training.optimizers.registry import slot_named, slot_roles, weight_shape
from ckpttool.training.optimizers.table import Geometry, Optimizer

_WITHOUT = "--weights-only leaves the optimizer out"


class _Spread(View):
    """This view repeats its parent along each axis on which that has one element."""

    __slots__ = ("length",)

    def __init__(self, parent: Array, shape: Shape, length: int) -> None:
        super().__init__(parent, shape)
        self.length = length
        """The number of the weight's elements that each value stands for."""

    def pieces(self, box: Box) -> Iterator[Piece]:
        def chosen(repeated: Shape, own: Shape) -> Shape:
            return tuple(a if size == 1 else b for size, a, b in zip(self.parent.shape, repeated, own, strict=True))

        none, one = (0,) * len(self.shape), (1,) * len(self.shape)
        for inner, origin, offset, strides in self.parent.pieces(Box(chosen(none, box.start), chosen(one, box.shape))):
            outer = Box(chosen(box.start, inner.start), chosen(box.shape, inner.shape))
            yield Piece(outer, origin, offset, chosen(none, strides))


def is_factor(role: str) -> bool:
    return bool((slot := slot_named(role)) and slot.geometry is not Geometry.ELEMENT)


def fits_weight(role: str, shape: Shape, weight: Shape) -> bool:
    return shape == weight or bool((slot := slot_named(role)) and shape == slot.shape_for(weight))


def spread(checkpoint: Checkpoint) -> Checkpoint:
    """Gives each such slot the shape of its weight, until `gathered` takes it back."""
    if not any(map(is_factor, slot_roles(checkpoint.tensors))):
        return checkpoint
    state = [tensor for tensor in checkpoint.tensors.values() if tensor.is_optimizer_state]
    weights = {name: weight_shape(own) for name, own in nested((t.name, t.role, t.shape) for t in state).items()}
    return replace(checkpoint, tensors={**checkpoint.tensors, **{t.key: _spread(t, weights[t.name]) for t in state}})


def _spread(tensor: Tensor, weight: Shape | None) -> Tensor:
    slot = slot_named(tensor.role)
    if not (slot and weight) or tensor.shape == weight or tensor.shape != slot.shape_for(weight):
        return tensor
    axis = slot.axis_for(weight)
    kept = (1,) * len(weight) if axis is None else replaced(weight, axis, 1)
    array = _Spread(reshape(tensor.array, kept), weight, 0 if axis is None else weight[axis])
    return replace(tensor, array=array, replicas=())


def gathered(tensor: Tensor, optimizer: str | None) -> Array:
    """Returns a slot as its optimizer keeps it. Refuses one whose rows or columns have not stayed whole."""
    array, slot = tensor.array, slot_named(tensor.role)
    if not (slot and is_factor(tensor.role) and (lengths := set(_lengths(array)))):
        return array
    if (axis := slot.axis_for(array.shape)) is None:
        return reshape(crop(array, array.box.element(0)), ())
    if lengths != {array.shape[axis]} or not all(_repeats(array, piece, axis) for piece in array.pieces(array.box)):
        line = "row" if axis == len(array.shape) - 1 else "column"
        raise OtherOptimizerError(
            f"{optimizer or 'the optimizer'} keeps {tensor.role} for each {line} of a weight, and the {line}s of "
            f"{tensor.name} are not whole {line}s in the source; {_WITHOUT}"
        )
    return reshape(narrow(array, axis, 0, 1), slot.shape_for(array.shape))


def _lengths(array: Array) -> Iterator[int]:
    if isinstance(array, _Spread):
        yield array.length
    else:
        yield from (length for parent in array.parents for length in _lengths(parent))


def _repeats(array: Array, piece: Piece, axis: int) -> bool:
    """Tells whether a piece only repeats the values that the array has at the start of this axis."""
    first = next(array.pieces(piece.box.element(0).along(axis, 0, 1)))
    is_level = piece.box.shape[axis] == 1 or not piece.strides[axis]
    return is_level and (first.origin, first.offset) == (piece.origin, piece.offset)


def refuse_factors(table: Optimizer, tensors: Mapping[str, Tensor], job: str) -> None:
    """Serves a job in which no rank holds a whole weight."""
    if factors := sorted(filter(is_factor, slot_roles(tensors))):
        raise OtherOptimizerError(f"{table.name} keeps {some_of(factors)}, and does not run under {job}; {_WITHOUT}")


def require_factors(table: Optimizer, name: str, weight: Shape, slots: Mapping[str, Shape], is_flat: bool) -> None:
    """Refuses state in another form than the job's optimizer gives it. A job that `is_flat` shows it only vectors."""
    has_factors = any(shape != weight for shape in slots.values())
    if is_flat and has_factors:
        raise OtherOptimizerError(
            f"{table.name} keeps state for each row or column of {name}, and this job cuts weights into flat "
            f"partitions, in which no row stays whole; {_WITHOUT}"
        )
    if not is_flat and len(weight) > 1 and table.is_factored and slots and not any(map(is_factor, slots)):
        raise OtherOptimizerError(
            f"{table.name} ran on flat partitions, so it has no state for the rows and columns of {name}, which this "
            f"job needs; {_WITHOUT}"
        )
