"""Reads two saves side by side in fixed memory, and tallies what happened to each parameter in each file."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import NamedTuple

import numpy as np

from ckpttool.checks.progress.stretch import Side, Stretch, momentum_of
from ckpttool.checks.tensors.breaches import Breach, joined, precision
from ckpttool.core.arrays.boxes import Box, bands, replaced
from ckpttool.core.arrays.dtypes import Values
from ckpttool.core.arrays.lazy import files_of
from ckpttool.core.tensors import Tensor
from ckpttool.engine.gather import Gatherer
from ckpttool.engine.workers import Workers
from ckpttool.mapping.tables import usual_names
from ckpttool.training.optimizers.bounds import Trained, spacing, underflow

_ELEMENTS_AT_ONCE = 1 << 16


class Quantity(Enum):
    """Names the tensors of a parameter by what they are to the optimizer."""

    WEIGHT = "weight"
    MEAN = "first moment"
    SQUARE = "second moment"
    RISING = "running maximum or sum"

    def of(self, parameter: Trained) -> Tensor | None:
        if self is Quantity.RISING:
            return parameter.slots.get(parameter.bounds.rising)
        return {
            Quantity.WEIGHT: parameter.weight,
            Quantity.MEAN: momentum_of(parameter),
            Quantity.SQUARE: parameter.square,
        }[self]

    def bound(self, stretch: Stretch) -> Callable[[Values, Values], Values | None] | None:
        return {Quantity.WEIGHT: stretch.moved, Quantity.SQUARE: stretch.decayed, Quantity.RISING: stretch.fallen}.get(
            self
        )


@dataclass
class Tally:
    """What was seen of one tensor in one region. `compared` counts the elements that the earlier save has too."""

    elements: int = 0
    compared: int = 0
    changed: int = 0
    risen: int = 0
    nonzero: int = 0
    alive: int = 0
    """Elements far enough from zero, and precise enough, for any decay to change them."""
    sure_to_move: int = 0
    total: float = 0.0
    """The sum of squares, or of a second moment itself."""
    total_before: float = 0.0
    total_change: float = 0.0
    largest: float = 0.0
    is_bounded: bool = False
    is_renormalised: bool = False
    breaches: list[Breach] = field(default_factory=list)

    def add(self, other: Tally) -> None:
        for name, value in vars(other).items():
            own = getattr(self, name)
            setattr(
                self, name, max(own, value) if name in ("largest", "is_bounded", "is_renormalised") else own + value
            )
        self.breaches = joined(self.breaches)

    @property
    def is_unchanged(self) -> bool:
        return self.compared > 0 and not self.changed


class Region(NamedTuple):
    """The elements of one parameter whose state lies in one file."""

    name: str
    file: str


Tallies = Mapping[Region, Mapping[Quantity, Tally]]


def stretches(now: Side, before: Side | None) -> dict[str, Stretch]:
    """Pairs the parameters of two saves."""
    if before is None:
        return {}
    steps = None if now.step is None or before.step is None else now.step - before.step
    peak, earlier = max(now.peak_rate or 0.0, before.peak_rate or 0.0), {**before.weights, **before.parameters}
    return {name: Stretch(own, earlier[name], steps, peak) for name, own in now.parameters.items() if name in earlier}


def measure(now: Side, paired: Mapping[str, Stretch], workers: Workers) -> Tallies:
    gatherer, lock = Gatherer(summing=False), threading.Lock()
    found: dict[Region, dict[Quantity, Tally]] = defaultdict(lambda: defaultdict(Tally))

    def read(parameter: Trained, region: Region, box: Box) -> None:
        tallies = _tallies(parameter, paired.get(parameter.name), box, gatherer)
        with lock:
            for quantity, tally in tallies.items():
                found[region][quantity].add(tally)
        workers.progress.advance(4 * box.size)

    leading = [(own, tensor) for own in now.parameters.values() if (tensor := _leading(own))]
    workers.progress.begin("compare", sum(4 * tensor.array.size for _, tensor in leading))
    workers.run(
        partial(read, parameter, Region(parameter.name, file), band)
        for parameter, tensor in leading
        for file, box in _pieces(tensor, paired.get(parameter.name))
        for band in bands(box, _ELEMENTS_AT_ONCE)
    )
    return {region: found[region] for region in sorted(found)}


def _leading(parameter: Trained) -> Tensor | None:
    """Returns the tensor whose files say which rank holds an element. Weights may be stored whole."""
    return next(
        filter(
            None,
            (quantity.of(parameter) for quantity in (Quantity.SQUARE, Quantity.MEAN, Quantity.RISING, Quantity.WEIGHT)),
        ),
        None,
    )


def _pieces(tensor: Tensor, stretch: Stretch | None) -> Iterator[tuple[str, Box]]:
    """Yields a tensor's boxes with their files, without a vocabulary's padding, which a reshard may change."""
    real = tensor.array.box
    if tensor.shape:
        ends = [tensor, *filter(None, [stretch.now.weight, _leading(stretch.before)] if stretch else [])]
        alike = (end for end in ends if end.shape and end.shape[1:] == tensor.shape[1:])
        real = Box.whole(replaced(tensor.shape, 0, min(end.true_rows or end.shape[0] for end in alike)))
    for piece in tensor.array.pieces(real) if real.size else ():
        yield next(iter(files_of(tensor.array, piece.box)), ""), piece.box


def values_in(tensor: Tensor | None, box: Box, gatherer: Gatherer) -> Values | None:
    """Returns the flat values of a box, or None if there is no such tensor or it has another shape."""
    if tensor is None or not box.fits(tensor.shape):
        return None
    gatherer.fill(tensor.array, box, values := np.empty(box.shape, tensor.dtype.numpy))
    return values.reshape(-1)


def _tallies(parameter: Trained, stretch: Stretch | None, box: Box, gatherer: Gatherer) -> dict[Quantity, Tally]:
    leading, tallies, read = _leading(parameter), {}, {}
    with np.errstate(all="ignore"):
        for quantity in Quantity:
            tensor, earlier = quantity.of(parameter), quantity.of(stretch.before) if stretch else None
            if not (tensor and leading and tensor.shape[1:] == leading.shape[1:]):
                continue
            if (values := values_in(tensor, box, gatherer)) is None:
                continue
            before = values_in(earlier, box, gatherer) if earlier and earlier.shape[1:] == tensor.shape[1:] else None
            read[quantity], tallies[quantity] = values, _tally(quantity, values, before)
            bound = quantity.bound(stretch) if stretch else None
            if bound and before is not None and (excess := bound(values, before)) is not None:
                if stretch and quantity is Quantity.WEIGHT and excess.max() > 1 and _is_of_embedding(tensor, box):
                    tallies[quantity].is_renormalised = stretch.is_renormalised(values, before, box.shape[1])
                tallies[quantity].is_bounded = True
                if not tallies[quantity].is_renormalised:
                    tallies[quantity].breaches = list(_breaches(tensor, box, excess, values, before))
        if (
            stretch
            and {Quantity.WEIGHT, Quantity.MEAN, Quantity.SQUARE} <= read.keys()
            and tallies[Quantity.WEIGHT].is_unchanged
        ):
            tallies[Quantity.WEIGHT].sure_to_move = stretch.sure_to_move(
                *(read[p] for p in (Quantity.WEIGHT, Quantity.MEAN, Quantity.SQUARE))
            )
    return tallies


def _is_of_embedding(weight: Tensor, box: Box) -> bool:
    """Tells whether a box has whole rows of an embedding."""
    return (
        len(weight.shape) == 2 and box.shape[1] == weight.shape[1] and bool(usual_names.LOOKED_UP.search(weight.name))
    )


def _tally(quantity: Quantity, values: Values, before: Values | None) -> Tally:
    def total(wide: Values) -> float:
        return float(wide.sum() if quantity in (Quantity.SQUARE, Quantity.RISING) else np.square(wide).sum())

    wide, dtype = values.astype("f8"), precision(values)
    sizes = np.abs(wide)
    tally = Tally(len(wide), nonzero=int(np.count_nonzero(wide)), total=total(wide), largest=float(sizes.max()))
    if quantity is Quantity.MEAN or spacing(dtype) < 1e-6:  # in 16 bits, a slow decay rounds back to where it began
        tally.alive = int((sizes > 1e3 * underflow(dtype)).sum())
    if before is not None:
        change = wide - (old := before.astype("f8"))
        tally.compared, tally.changed, tally.risen = len(wide), int(np.count_nonzero(change)), int((change > 0).sum())
        tally.total_before, tally.total_change = total(old), float(np.square(change).sum())
    return tally


def _breaches(tensor: Tensor, box: Box, excess: Values, now: Values, before: Values) -> Iterator[Breach]:
    if count := int((excess > 1).sum()):
        element = box.element(at := int(excess.argmax()))
        file, detail = (
            "".join(files_of(tensor.array, element)[:1]),
            f"from {float(before[at]):.3g} to {float(now[at]):.3g}",
        )
        yield Breach(tensor.key, file, count, float(excess[at]), element.start, detail)
