"""Finds experts that are identical, as when a bad load gave every rank the same ones.

Only experts whose first elements agree are compared whole, so a healthy model costs one tiny read for each.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress

import xxhash

from ckpttool.checks.base import Checker, Verdict
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.views import select
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Check, Code, Finding, some_of
from ckpttool.core.limits import EXPERTS
from ckpttool.core.tensors import Role
from ckpttool.engine.gather import WINDOW, Gatherer

_NUMBERED = re.compile(r"(.*experts\.)(\d+)(\..+)")
_STACKED = re.compile(r"(^|\.)experts\.")
_OF_QUANTISATION = re.compile(r"scale|zero|absmax|quant_|g_idx")
_GLIMPSE = 64


class ExpertCheck(Checker):
    line, reads_data = Check.VALUES, True

    def verdict(self) -> Verdict:
        # An upcycled model starts with copies of one MLP.
        is_judged = self.team.leads and self.checkpoint.state.step != 0
        return Verdict(self.line, list(self._identical()) if is_judged else ())

    def _identical(self) -> Iterator[Finding]:
        for keys, experts in _expert_sets(self.checkpoint):
            with suppress(DamagedError):
                for alike in _same(experts, self.gatherer, _GLIMPSE):
                    for same in _same(alike, self.gatherer, None):
                        named = tuple(dict.fromkeys(keys[number] for number in same))
                        yield Finding(Code.EXPERTS_IDENTICAL, f"experts {some_of(same, 8)} are identical", None, named)


def _expert_sets(checkpoint: Checkpoint) -> Iterator[tuple[dict[int, str], dict[int, Array]]]:
    numbered: dict[tuple[str, str], tuple[dict[int, str], dict[int, Array]]] = {}
    for name, tensor in checkpoint.role(Role.MODEL).items():
        if not tensor.is_parameter or tensor.alias_of or len(tensor.shape) < 2:
            continue
        if _OF_QUANTISATION.search(name.rpartition("experts.")[2]):
            continue  # different experts may well have the same scales
        if match := _NUMBERED.fullmatch(name):
            keys, arrays = numbered.setdefault((match[1], match[3]), ({}, {}))
            keys[int(match[2])], arrays[int(match[2])] = tensor.key, tensor.array
        elif _STACKED.search(name) and len(tensor.shape) >= 3 and tensor.shape[0] <= EXPERTS.most and tensor.array.size:
            numbers = range(tensor.shape[0])
            yield dict.fromkeys(numbers, tensor.key), {number: select(tensor.array, 0, number) for number in numbers}
    yield from numbered.values()


def _same(experts: dict[int, Array], gatherer: Gatherer, elements: int | None) -> list[dict[int, Array]]:
    groups: dict[bytes, dict[int, Array]] = {}
    for number, array in sorted(experts.items()):
        digest, step = xxhash.xxh3_128(), WINDOW // array.dtype.itemsize
        length = min(array.size, elements or array.size)
        for start in range(0, length, step):
            with gatherer.scratch(array.dtype, min(step, length - start)) as values:
                gatherer.fill_range(array, start, values)
                digest.update(values.view("u1").data)
        groups.setdefault(digest.digest(), {})[number] = array
    return [group for group in groups.values() if len(group) > 1]
