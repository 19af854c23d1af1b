"""Works out how FSDP1 joined parameters into flat ones. No file says, so order and sizes must settle it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from ckpttool.core.arrays.boxes import ceil_split
from ckpttool.mapping.wrappers import unwrapped

Names = tuple[str, ...]

_UNIT_MARK = "_fsdp_wrapped_module"
_LAYER = re.compile(r".*?\.(layers|h|blocks?)\.\d+\.")
# Each parameter starts at a multiple of 16 bytes, in the dtype that the job computes in. No file records that dtype.
_ALIGNMENTS = (4, 8)


def recorded_units(state_dict: Any) -> list[str]:
    """The modules that FSDP1 wrapped, as name prefixes in module order. A state dict lists every module's version."""
    modules = getattr(state_dict, "_metadata", None) or ()
    return list(dict.fromkeys(unwrapped(f"{path}.") for path in modules if path.rpartition(".")[2] == _UNIT_MARK))


def possible_units(recorded: Sequence[str], orders: Sequence[Sequence[str]]) -> Iterator[list[Names]]:
    """Yields each way to wrap a model's parameters. Without a record: the root and each layer, or the root alone."""
    for names in orders:
        layers = list(dict.fromkeys(match[0] for name in names if (match := _LAYER.match(name))))
        for prefixes in [recorded] if recorded else [layers, []]:
            units: dict[str, list[str]] = {prefix: [] for prefix in ("", *prefixes)}
            for name in names:
                units[next(prefix for prefix in _prefixes(unwrapped(name)) if prefix in units)].append(name)
            yield [tuple(members) for members in units.values() if members]


def _prefixes(name: str) -> Iterator[str]:
    """Longest first."""
    while name:
        name = name.rpartition(".")[0]
        yield f"{name}." if name else ""


class Span(NamedTuple):
    """Says where a parameter lies in its flat one under `use_orig_params`, which decides the ranks' slices."""

    start: int
    size: int
    unit_size: int

    def slice_of(self, shards: int, index: int) -> tuple[int, int]:
        """Start and stop within the parameter."""
        start, stop = (min(max(at - self.start, 0), self.size) for at in ceil_split(self.unit_size, shards, index))
        return start, stop

    def lengths(self, shards: int) -> list[int]:
        return [len(range(*self.slice_of(shards, index))) for index in range(shards)]


def spans_that_fit(
    wrappings: Iterable[Sequence[Names]], sizes: Mapping[str, int], lengths: Mapping[str, Sequence[int]]
) -> dict[str, Span] | None:
    """The only layout that gives these `lengths` of each parameter's slices, if there is just one."""
    fitting: list[dict[str, Span]] = []
    for units, alignment in product(wrappings, _ALIGNMENTS):
        spans = {name: span for unit in units for name, span in _spans(unit, sizes, alignment).items()}
        fits = all(name in spans and spans[name].lengths(len(own)) == list(own) for name, own in lengths.items())
        if fits and (found := {name: spans[name] for name in lengths}) not in fitting:
            fitting.append(found)
    return fitting[0] if len(fitting) == 1 else None


def _spans(unit: Names, sizes: Mapping[str, int], alignment: int) -> dict[str, Span]:
    starts, end = {}, 0
    for name in unit:
        starts[name] = -(-end // alignment) * alignment
        end = starts[name] + sizes[name]
    return {name: Span(start, sizes[name], end) for name, start in starts.items()}
