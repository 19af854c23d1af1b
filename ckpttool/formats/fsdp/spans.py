"""Where FSDP1 with `use_orig_params` lays each parameter in its flat parameter, which decides the ranks' slices."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ckpttool.core.arrays.boxes import ceil_split
from ckpttool.formats.fsdp.naming import Names

# Each parameter starts at a multiple of 16 bytes, in the dtype that the job computes in. No file records that dtype.
_ALIGNMENTS = (4, 8)


class Span(NamedTuple):
    start: int
    size: int
    unit_size: int

    def slice_of(self, shards: int, index: int) -> tuple[int, int]:
        """Start and stop within the parameter."""
        start, stop = (min(max(at - self.start, 0), self.size) for at in ceil_split(self.unit_size, shards, index))
        return start, stop


def spans_that_fit(
    wrappings: Iterable[Sequence[Names]], sizes: Mapping[str, int], lengths: Mapping[str, Sequence[int]]
) -> dict[str, Span] | None:
    """The only layout that gives these `lengths` of each parameter's slices, if there is just one."""
    fitting: list[dict[str, Span]] = []
    for units in wrappings:
        for alignment in _ALIGNMENTS:
            spans = {name: span for unit in units for name, span in _spans(unit, sizes, alignment).items()}
            fits = all(name in spans and _lengths(spans[name], len(own)) == list(own) for name, own in lengths.items())
            if fits and (found := {name: spans[name] for name in lengths}) not in fitting:
                fitting.append(found)
    return fitting[0] if len(fitting) == 1 else None


def _spans(unit: Names, sizes: Mapping[str, int], alignment: int) -> dict[str, Span]:
    starts, end = {}, 0
    for name in unit:
        starts[name] = -(-end // alignment) * alignment
        end = starts[name] + sizes[name]
    return {name: Span(start, sizes[name], end) for name, start in starts.items()}


def _lengths(span: Span, shards: int) -> list[int]:
    return [stop - start for start, stop in (span.slice_of(shards, index) for index in range(shards))]
