"""Looks at a scan's bands before the checks do. They then go through only those that have not been cleared.

A device screens all but replicas. The host screens where that saves passes: pairs of moments, and many small bands.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np

from ckpttool.core.arrays.dtypes import FLOAT32, Values, dtype_of
from ckpttool.core.arrays.formulas import Counterpart, Relation
from ckpttool.core.errors import DamagedError
from ckpttool.core.grouping import collected, grouped
from ckpttool.engine.batches import UNSCREENED, Batch, Screened
from ckpttool.engine.gather import Gatherer
from ckpttool.engine.kernels import NUMPY, Extremes
from ckpttool.engine.placements import Band, Observer, Placement

_UNDERFLOWS = 1e-18
"""The square of a smaller magnitude may be lost in float32."""


def screened_moments(squares: Values, means: Values, limit: float, scratch: Values) -> tuple[Screened, Screened]:
    """Screens second moments and their first. The largest ratio limits both, which spares them three passes."""
    ratio, is_of_all, ceiling = NUMPY.largest_ratio(means, squares, scratch)
    extremes = Extremes(ceiling, negative=False) if ceiling else NUMPY.extremes(squares)
    own = Screened(extremes, agrees=not ratio > limit**2)
    if not (is_of_all and (means[0] or means[-1])):  # only a pass tells whether all are zero
        return own, Screened()
    return own, Screened(Extremes(2 * math.sqrt(float(ratio) * extremes.largest) + _UNDERFLOWS, negative=True))


def screened_together(
    bands: Sequence[Values],
    partners: Sequence[Values | None],
    wanted: Sequence[Counterpart | None],
    gatherer: Gatherer,
) -> list[Screened]:
    """Screens small bands in a few passes over many, since a call of NumPy costs more than the values of one."""
    found: dict[int, Screened] = {}
    pairs = collected(
        ((own.dtype, theirs.dtype, counterpart.limit), (own, theirs))
        for own, theirs, counterpart in zip(bands, partners, wanted, strict=True)
        if theirs is not None and counterpart and counterpart.relation is Relation.BOUNDS
    )
    for (_, _, limit), both in pairs.items():
        squares, means = zip(*both, strict=True)
        with (
            _joined(squares, gatherer) as a,
            _joined(means, gatherer) as b,
            gatherer.scratch(FLOAT32, len(b)) as scratch,
        ):
            own, other = screened_moments(a, b, limit, scratch)
        found |= dict.fromkeys(map(id, means), other) | dict.fromkeys(map(id, squares), own)
    rest = (values for values in bands if id(values) not in found and dtype_of(values.dtype).is_float)
    for parts in grouped(rest, lambda values: values.dtype).values():
        with _joined(parts, gatherer) as values:
            found |= dict.fromkeys(map(id, parts), Screened(NUMPY.extremes(values)))
    return [_share_of(found.get(id(values), UNSCREENED), values) for values in bands]


@contextmanager
def _joined(parts: Sequence[Values], gatherer: Gatherer) -> Iterator[Values]:
    with gatherer.scratch(dtype_of(parts[0].dtype), sum(map(len, parts))) as out:
        yield np.concatenate(parts, out=out)


def _share_of(whole: Screened, values: Values) -> Screened:
    """Others' extremes must not hide that a band is all zero, nor pass off their infinity as its own."""
    is_usable = whole.extremes is None or (whole.extremes.finite and (values[0] or values[-1]))
    return whole if is_usable else Screened(None, whole.agrees)


class Screening:
    def __init__(
        self,
        placements: Iterable[Placement],
        counterpart_of: Callable[[Placement], Counterpart | None],
        pairs: Mapping[str, Counterpart],
        gatherer: Gatherer,
    ) -> None:
        """`gatherer` reads the counterparts, as it does for the checks."""
        self._counterpart_of, self._pairs, self._gatherer = counterpart_of, pairs, gatherer
        self._counterparts = {found.key for found in map(counterpart_of, placements) if found}

    def show(self, band: Band, batch: Batch, observer: Observer, is_read_along: bool) -> None:
        def then(found: Screened) -> None:
            observer(band._replace(screened=found))

        key, counterpart = band.placement.tensor.key, self._counterpart_of(band.placement)
        if counterpart is None:
            if band.placement.is_replica:
                observer(band)  # on a device, the first copy would have to go up again beside each
            elif key in self._counterparts and not is_read_along:
                observer(band)  # it goes up beside another tensor, and its extremes alone are not worth a second trip
            else:
                batch.screen(band.values, None, then)
            return
        partner = band.partner if key in self._pairs and self._pairs[key].key == counterpart.key else None
        array = counterpart.array
        with batch.memory(array.dtype, band.box.size) if partner is None else nullcontext(partner) as theirs:
            try:
                if partner is None:
                    self._gatherer.fill(array, band.box, theirs.reshape(band.box.shape))
            except DamagedError:
                observer(band)  # each check has its own way with a counterpart that cannot be located
            else:
                batch.screen(band.values, (counterpart, theirs), then)
