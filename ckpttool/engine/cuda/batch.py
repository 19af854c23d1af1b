"""Answers a worker's questions from one pass over each slab. The host answers those that the device leaves in doubt."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from ckpttool.core.arrays.dtypes import FLOAT64, DType, Values, dtype_of
from ckpttool.core.arrays.formulas import Counterpart, Relation
from ckpttool.engine.batches import Batch, Screened
from ckpttool.engine.cuda.jobs import TYPES, Formula, Job, Operand
from ckpttool.engine.cuda.passes import KINDS, Pass, Passes, Row
from ckpttool.engine.cuda.slab import Later, Slab, aligned
from ckpttool.engine.kernels import NUMPY, Deviation, Extremes, Sums, Tolerance

_MOST_ROWS = 1024
"""Of one pass over one slab, so that the tables and their results stay small."""
_Answer = Callable[[Values], object]
"""Gets one row's results, as `[part, column]`."""


class _Launch:
    """The jobs of one formula in one slab."""

    def __init__(self, slab: Slab, formula: Formula) -> None:
        self.jobs, self.records, self.nbytes, self.table = list[Job](), list[int](), 0, Later()
        self.found = slab.later(partial(self._run, formula, slab.mirror), self.table)

    def _run(self, formula: Formula, slab: Any, table: Any) -> tuple[Any, Any]:
        out, finite = slab.new_empty(self.nbytes), slab.new_ones(len(self.jobs))
        formula(slab, table.view(torch.float64), out, finite, self.jobs)
        return out, finite.view(torch.bool)


class SlabBatch(Batch):
    def __init__(self, slab: Slab, passes: Passes) -> None:
        self.slab, self._passes = slab, passes
        self._asked: dict[Pass, list[tuple[Row, _Answer]]] = {}
        self._launches: dict[str, _Launch] = {}
        slab.before_sending = self._queue_passes

    @contextmanager
    def memory(self, dtype: DType, count: int, position: int = 0) -> Iterator[Values]:
        with self.slab.loan(count * dtype.itemsize, position) as data:
            yield data.view(dtype.numpy)

    def sums(self, values: Values, then: Callable[[Sums], object]) -> None:
        def answer(parts: Values) -> None:
            found = Sums.of(parts[:, 3:].ravel(), parts[:, 0].min(), parts[:, 1].max(), parts[:, 2].sum())
            then(found if math.isfinite(found.squares) else NUMPY.sums(values))

        if not self._ask(self._passes.sums, [values], answer):
            super().sums(values, then)

    def deviation(self, a: Values, b: Values, tolerance: Tolerance, then: Callable[[Deviation], object]) -> None:
        def answer(parts: Values) -> None:
            _, largest, relative, is_odd = parts.max(axis=0).tolist()
            then(NUMPY.deviation(a, b, tolerance) if is_odd else Deviation(int(parts[:, 0].sum()), largest, relative))

        relation = Relation.SAME_BITS if tolerance is None and a.dtype == b.dtype else Relation.NONE
        if not self._ask(self._passes.deviation, [a, b], answer, relation, *(tolerance or ())):
            super().deviation(a, b, tolerance, then)

    def screen(
        self, values: Values, against: tuple[Counterpart, Values] | None, then: Callable[[Screened], object]
    ) -> None:
        def answer(parts: Values) -> None:
            positive, negative, is_broken = map(int, parts.max(axis=0))
            then(Screened(Extremes.of(positive, negative, values.dtype), against is not None and not is_broken))

        if against is None:
            is_asked = self._ask(self._passes.screen, [values], answer)
        else:
            counterpart, theirs = against
            with np.errstate(over="ignore"):  # a step lower, so that the device suspects all that the host would
                limit = float(np.nextafter(np.float32(counterpart.limit**2), np.float32(0)))
            is_asked = self._ask(self._passes.screen, [values, theirs], answer, counterpart.relation, limit)
        if not is_asked:
            super().screen(values, against, then)

    def compute(
        self, name: str, size: int, dtype: DType, operands: Iterable[tuple[Values, float]], numbers: Sequence[float]
    ) -> tuple[Later, Later]:
        """Returns the bytes of a formula's result, and whether it is finite. Iterating over `operands` stages them."""
        slab = self.slab
        if name in self._launches and len(self._launches[name].jobs) >= _MOST_ROWS:
            slab.send()
        with slab.loan(0):  # keeps all of a job in one slab
            places = [Operand(slab.want(own), TYPES.index(dtype_of(own.dtype).name), by) for own, by in operands]
            launch = self._launches[name] = self._launches.get(name) or _Launch(slab, getattr(self._passes, name))
            job, number = Job(size, aligned(launch.nbytes), TYPES.index(dtype.name), places, numbers), len(launch.jobs)
            with self.memory(FLOAT64, len(record := job.record())) as staged:
                staged[:] = record
                launch.records.append(slab.want(staged))
        launch.jobs.append(job)
        launch.nbytes = stop = job.target + size * dtype.itemsize
        data = slab.later(lambda found: found[0][job.target : stop], launch.found)
        return data, slab.later(lambda found: found[1][number], launch.found)

    def _ask(self, kind: Pass, operands: Sequence[Values], answer: _Answer, relation: int = 0, *numbers: float) -> bool:
        """Returns False for values that the device cannot take."""
        asked = self._asked.setdefault(kind, [])
        if len(asked) >= _MOST_ROWS or not len(operands[0]):
            return False
        if any(values.dtype not in KINDS or self.slab.offset_of(values) is None for values in operands):
            return False
        places = [(self.slab.want(values), KINDS[values.dtype]) for values in operands]
        asked.append((Row(len(operands[0]), *places[0], *places[-1], relation, *numbers), answer))
        return True

    def _queue_passes(self) -> None:
        asked, launches, self._asked, self._launches = self._asked, self._launches, {}, {}
        for launch in launches.values():
            launch.table.value = self._table(launch.records).value
        for kind, questions in asked.items():
            if questions:
                self._queue(kind, *zip(*questions, strict=True))

    def _queue(self, kind: Pass, rows: Sequence[Row], answers: Sequence[_Answer]) -> None:
        slab, mirror, shape = self.slab, self.slab.mirror, (len(rows), kind.parts, kind.columns)

        def answer_all(data: Values) -> None:
            for answer, parts in zip(answers, data.view(np.float64).reshape(shape), strict=True):
                answer(parts)

        slab.fetch(slab.later(partial(_run, kind, mirror, rows), self._table(rows)), 8 * math.prod(shape), answer_all)

    def _table(self, rows: Sequence[object]) -> Later:
        return self.slab.on_device(self.slab.appended(np.array(rows, np.float64).ravel()))


def _run(kind: Pass, slab: torch.Tensor, rows: Sequence[Row], table: torch.Tensor) -> torch.Tensor:
    return kind.run(slab, table.view(torch.float64), rows).view(-1).view(torch.uint8)
