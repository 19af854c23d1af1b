"""Finds experts that are identical, as when a bad load gave every rank the same ones.

Only experts whose first elements agree are compared whole, and the scan shows most of those as it passes.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

import xxhash

from ckpttool.checks.base import Checker, Verdict
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.views import select
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Check, Code, Finding, some_of
from ckpttool.core.grouping import collected
from ckpttool.core.limits import EXPERTS
from ckpttool.core.tensors import Role
from ckpttool.engine.gather import WINDOW
from ckpttool.engine.placements import Band

_NUMBERED = re.compile(r"(.*experts\.)(\d+)(\..+)")
_STACKED = re.compile(r"(^|\.)experts\.")
_OF_QUANTISATION = re.compile(r"scale|zero|absmax|quant_|g_idx")
_GLIMPSE = 64


class ExpertCheck(Checker):
    line, reads_data = Check.VALUES, True

    def __post_init__(self) -> None:
        self._glimpses: dict[Array, bytes] = {}

    def on_band(self, band: Band) -> None:
        tensor, (start, shape) = band.placement.tensor, band.box
        if "experts." in tensor.name and shape[1:] == tensor.array.shape[1:] and not any(start):
            is_enough = shape == tensor.array.shape or len(band.values) >= _GLIMPSE
            if is_enough and tensor.role == Role.MODEL and not band.placement.is_replica:
                self._glimpses[tensor.array] = xxhash.xxh3_128_digest(band.values[:_GLIMPSE].tobytes())

    def verdict(self) -> Verdict:
        # An upcycled model starts with copies of one MLP.
        is_judged = self.team.leads and self.checkpoint.state.step != 0
        return Verdict(self.line, list(self._identical()) if is_judged else ())

    def _identical(self) -> Iterator[Finding]:
        for keys, experts in _expert_sets(self.checkpoint):
            with suppress(DamagedError):
                for alike in _same(experts, lambda own: self._glimpses.get(own) or self._digest(own, _GLIMPSE)):
                    for same in _same(alike, lambda own: self._digest(own, own.size)):
                        named = tuple(dict.fromkeys(keys[number] for number in same))
                        yield Finding(Code.EXPERTS_IDENTICAL, f"experts {some_of(same, 8)} are identical", None, named)

    def _digest(self, array: Array, elements: int) -> bytes:
        digest, step, length = xxhash.xxh3_128(), WINDOW // array.dtype.itemsize, min(array.size, elements)
        for start in range(0, length, step):
            with self.gatherer.scratch(array.dtype, min(step, length - start)) as values:
                self.gatherer.fill_range(array, start, values)
                digest.update(values.view("u1").data)
        return digest.digest()


def _expert_sets(checkpoint: Checkpoint) -> Iterator[tuple[dict[int, str], dict[int, Array]]]:
    numbered: dict[tuple[str, str], tuple[dict[int, str], dict[int, Array]]] = {}
    is_of_quantisation = cache(_OF_QUANTISATION.search)  # different experts may well have the same scales
    for name, tensor in checkpoint.role(Role.MODEL).items():
        if "experts." not in name or tensor.alias_of or len(tensor.array.shape) < 2 or not tensor.is_parameter:
            continue
        if is_of_quantisation(name.rpartition("experts.")[2]):
            continue
        if match := _NUMBERED.fullmatch(name):
            block, number, rest = match.groups()
            keys, arrays = numbered.get((block, rest)) or numbered.setdefault((block, rest), ({}, {}))
            keys[int(number)], arrays[int(number)] = tensor.key, tensor.array
        elif _STACKED.search(name) and len(tensor.shape) >= 3 and tensor.shape[0] <= EXPERTS.most and tensor.array.size:
            numbers = range(tensor.shape[0])
            yield dict.fromkeys(numbers, tensor.key), {number: select(tensor.array, 0, number) for number in numbers}
    yield from numbered.values()


def _same(experts: dict[int, Array], digest: Callable[[Array], bytes]) -> list[dict[int, Array]]:
    digests = list(map(digest, experts.values()))
    groups = collected(zip(digests, experts, strict=True)) if len(set(digests)) < len(digests) else {}
    return [{n: experts[n] for n in group} for group in sorted(map(sorted, groups.values())) if len(group) > 1]
