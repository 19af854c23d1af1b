"""Tells a breach of a bound that shows damage from one that shows that the bound does not apply."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT32, DType, Values, dtype_of
from ckpttool.core.grouping import grouped

_MILD = 10
"""Other decay rates, or a learning rate that peaked between two saves, give an excess below this."""
_A_PATTERN = 3


class Breach(NamedTuple):
    """These are the elements of one parameter, in one file, that lie beyond a bound."""

    name: str
    file: str
    elements: int
    excess: float
    """The worst element's value over what the bound allows it."""
    position: Shape
    detail: str
    """What the worst element holds."""


def joined(breaches: Iterable[Breach]) -> list[Breach]:
    """Returns one breach for each parameter and file."""
    return [
        max(own, key=lambda breach: breach.excess)._replace(elements=sum(breach.elements for breach in own))
        for own in grouped(sorted(breaches), lambda breach: (breach.name, breach.file)).values()
    ]


def is_everywhere(breaches: Collection[Breach], names: int, files: int) -> bool:
    """Says whether most of the parameters that were judged break the bound, in most of their files."""
    broken = {breach.name for breach in breaches}
    return 2 * len(broken) > names and _in_most(breaches, files) and sum(b.elements for b in breaches) > 2 * len(broken)


def beyond_doubt(breaches: Collection[Breach], files: int, margin: float) -> list[Breach]:
    """Returns those that exceed the bound by `margin`. Where mild ones form a pattern, they must exceed those too."""
    mild = [breach for breach in breaches if breach.excess < _MILD]
    if len({breach.name for breach in mild}) >= _A_PATTERN and _in_most(mild, files):
        margin = _MILD * max(breach.excess for breach in mild)
    return [breach for breach in breaches if breach.excess > margin]


def _in_most(breaches: Iterable[Breach], files: int) -> bool:
    return 2 * len({breach.file for breach in breaches}) > files


def precision(values: Values) -> DType:
    """Returns the type that values were computed in. Some optimizers keep bfloat16, and widen it to save it."""
    dtype = dtype_of(values.dtype)
    return BFLOAT16 if dtype is FLOAT32 and values.any() and not (values.view("u4") & 0xFFFF).any() else dtype
