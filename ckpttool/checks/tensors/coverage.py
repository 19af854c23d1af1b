"""Checks that every element of every tensor lies in exactly one chunk. This needs only the index."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.checks.base import Checker, Verdict
from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.lazy import Array, Stored
from ckpttool.core.arrays.tiling import Tiled
from ckpttool.core.findings import Check, Code, Finding


class CoverageCheck(Checker):
    line, stops_writes = Check.COVERAGE, True

    def verdict(self) -> Verdict:
        known: dict[Array, tuple[Finding, ...]] = {}
        proved: dict[tuple[Shape, int, int], Finding | None] = {}

        def fault_of(array: Tiled) -> Finding | None:
            """Tensors that are cut alike may share their tables."""
            if (key := (array.shape, id(array.starts), id(array.stops))) not in proved:
                proved[key] = array.coverage_fault()
            return proved[key]

        def faults(array: Array) -> tuple[Finding, ...]:
            if array not in known:
                own = fault_of(array) if isinstance(array, Tiled) else None
                inherited = [fault for parent in array.parents for fault in faults(parent)]
                known[array] = tuple(dict.fromkeys([own, *inherited] if own else inherited))
            return known[array]

        findings = [
            replace(fault, tensors=(tensor.key,))
            for tensor in self.checkpoint.tensors.values()
            if tensor.replicas or type(tensor.array) is not Stored
            for array in (tensor.array, *(replica.array for replica in tensor.replicas))
            for fault in faults(array)
        ]
        if not self.checkpoint.tensors:
            findings.append(Finding(Code.TENSOR_MISSING, "the checkpoint holds no tensor"))
        return Verdict(Check.COVERAGE, findings)
