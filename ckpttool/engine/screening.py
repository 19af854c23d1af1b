"""Has a device look at a scan's bands before the checks do. They then go through only those that it has not cleared."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext

from ckpttool.core.arrays.formulas import Counterpart
from ckpttool.core.errors import DamagedError
from ckpttool.engine.batches import Batch, Screened
from ckpttool.engine.gather import Gatherer
from ckpttool.engine.placements import Band, Observer, Placement


class Screening:
    def __init__(
        self,
        placements: Iterable[Placement],
        counterpart_of: Callable[[Placement], Counterpart | None],
        pairs: Mapping[str, str],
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
            if key in self._counterparts and not is_read_along:
                observer(band)  # it goes up beside another tensor, and its extremes alone are not worth a second trip
            else:
                batch.screen(band.values, None, then)
            return
        partner = band.partner if self._pairs.get(key) == counterpart.key else None
        array = counterpart.array
        with batch.memory(array.dtype, band.box.size) if partner is None else nullcontext(partner) as theirs:
            try:
                if partner is None:
                    self._gatherer.fill(array, band.box, theirs.reshape(band.box.shape))
            except DamagedError:
                observer(band)  # each check has its own way with a counterpart that cannot be located
            else:
                batch.screen(band.values, (counterpart, theirs), then)
