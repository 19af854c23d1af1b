"""Has a GPU repeat the host's results on awkward values, before it is given any of a checkpoint's.

Its driver, its release of torch and its compiler may be ones that we have never met.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import product
from typing import Any

import ml_dtypes
import numpy as np

from ckpttool.core.arrays.casting import cast, cast_into
from ckpttool.core.arrays.dtypes import BFLOAT16, DTYPES, FLOAT16, FLOAT32, FLOAT64, DType, Values, dtype_of
from ckpttool.core.arrays.formulas import Counterpart, Dequantised, Mean, Quantised, Relation, Updated
from ckpttool.core.arrays.generated import repeated
from ckpttool.core.arrays.lazy import Array, constant
from ckpttool.core.arrays.views import permute
from ckpttool.core.errors import UnsupportedError
from ckpttool.engine.batches import Batch, Screened
from ckpttool.engine.cuda.formulas import FP8
from ckpttool.engine.cuda.gather import Slabs, TorchGatherer
from ckpttool.engine.cuda.passes import PLAIN, Passes
from ckpttool.engine.gather import Gatherer
from ckpttool.engine.kernels import NUMPY

_SHAPE, _BLOCK, _LIMIT = (131, 157), (16, 32), 3.0
_TYPES = (FLOAT32, BFLOAT16, FLOAT16)
_finfo: Any = ml_dtypes.finfo
_proven: dict[Any, Passes] = {}
_lock = threading.Lock()


def proven_passes(slabs: Slabs) -> Passes:
    """Returns the passes for a device, which is tried once in a process."""
    if slabs.device.type == "cpu":
        return PLAIN
    with _lock:
        if slabs.device not in _proven:
            passes, wrong = _tried(slabs)
            if wrong:
                raise UnsupportedError(f"{slabs.device} does not give the CPU's bits in {wrong[0]}; use --device cpu")
            _proven[slabs.device] = passes
        return _proven[slabs.device]


def _tried(slabs: Slabs) -> tuple[Passes, list[str]]:
    try:
        from ckpttool.engine.cuda.fused import FUSED

        return FUSED, disagreements(TorchGatherer(slabs, lambda: FUSED))
    except ModuleNotFoundError:
        pass
    except Exception as error:  # Triton needs a C compiler and a cache that it can write, and its errors have no base
        warnings.warn(f"Triton's kernels do not run here, so plain torch is used: {error}", stacklevel=1)
    return PLAIN, disagreements(TorchGatherer(slabs, lambda: PLAIN))


def disagreements(gatherer: Gatherer) -> list[str]:
    """Names the passes and formulas in which a gatherer differs from the host."""
    wrong: list[str] = []

    def expect(name: str, expected: object) -> Callable[[object], None]:
        return lambda found: wrong.extend([name] * (repr(found) != repr(expected)))

    with gatherer.batch() as batch:
        _ask_all(batch, expect)
    arrays = dict(_formulas())
    found, expected = ([np.empty(array.size, array.dtype.numpy) for array in arrays.values()] for _ in range(2))
    for own, outs in ((gatherer, found), (Gatherer(), expected)):
        own.fill_ranges([(array, 0, out) for array, out in zip(arrays.values(), outs, strict=True)])
    return wrong + [name for name, a, b in zip(arrays, found, expected, strict=True) if a.tobytes() != b.tobytes()]


def _awkward(dtype: DType, seed: int) -> Values:
    """Returns finite values of float16's range and below, with ties of every narrower type, subnormals and zeros."""
    random, count = np.random.default_rng(seed), _SHAPE[0] * _SHAPE[1]
    values = np.ldexp(random.uniform(-1, 1, count), random.integers(-30, 15, count)).astype(np.float32)
    values[::11] *= np.float32(2.0**-120)
    for start, dropped in enumerate((13, 16, 20, 21), 1):
        bits = values.view(np.uint32)[start::11]
        bits[:] = bits >> np.uint32(dropped) << np.uint32(dropped) | np.uint32(1 << dropped - 1)
    values[5::110], values[6::110] = 0.0, -0.0
    return _as(dtype, values)


def _as(dtype: DType, values: Values) -> Values:
    cast_into(out := np.empty(len(values), dtype.numpy), values)
    return out


def _with_last(values: Values, last: float) -> Values:
    (changed := values.copy())[-1] = last
    return changed


def _ask_all(batch: Batch, expect: Callable[[str, object], Callable[[object], None]]) -> None:
    def ask(question: Callable[..., None], *operands: Values) -> None:
        with ExitStack() as stack:
            copies = [stack.enter_context(batch.memory(dtype_of(own.dtype), len(own))) for own in operands]
            for copy, own in zip(copies, operands, strict=True):
                copy[:] = own
            question(*copies)

    def screen(relation: Relation, agrees: bool, a: Values, b: Values) -> None:
        counterpart = Counterpart("", constant(b[:1]), relation, _LIMIT)
        batch.screen(a, (counterpart, b), expect(f"the check {relation.name}", Screened(NUMPY.extremes(a), agrees)))

    masters = _awkward(FLOAT32, 0)
    for dtype in _TYPES:
        own = _as(dtype, masters)
        for values in (own, np.abs(own)[:1500], *(_with_last(own, odd) for odd in (np.nan, -np.inf))):
            ask(partial(batch.sums, then=expect("statistics", NUMPY.sums(values))), values)
            found = expect("extremes", Screened(NUMPY.extremes(values)))
            ask(partial(batch.screen, against=None, then=found), values)
        means = _as(dtype, np.clip(masters, -100, 100))
        squares = np.square(means, dtype=np.float32)
        healthy = {
            Relation.SAME_BITS: (own, own),
            Relation.ROUNDS_TO: (masters, own),
            Relation.BOUNDS: (squares, means),
        }
        for relation, (a, b) in healthy.items():
            ask(partial(screen, relation, True), a, b)
            ask(partial(screen, relation, False), a, _with_last(b, 60000))
        others = (_awkward(BFLOAT16, 1), _as(dtype, masters * np.float32(1.01)), _with_last(own, np.nan))
        for other, tolerance in product(others, (None, (1e-3, 1e-2))):
            found = expect("comparison", NUMPY.deviation(own, other, tolerance))
            ask(partial(batch.deviation, tolerance=tolerance, then=found), own, other)


def _formulas() -> Iterator[tuple[str, Array]]:
    sources = [constant(_awkward(dtype, seed).reshape(_SHAPE)) for seed, dtype in enumerate(_TYPES)]
    yield "averaging", (mean := Mean(sources, (0.3, 1.0, 1.7)))
    yield "a transposition", permute(sources[1], (1, 0))
    for source, dtype in product((*sources, mean), (*_TYPES, FLOAT64)):
        yield f"a cast from {source.dtype} to {dtype}", cast(source, dtype)
    yield "a LoRA merge", Updated(cast(sources[1], FLOAT32), sources[0], 1.7)
    grid = np.random.default_rng(3).uniform(0.01, 40, (9, 5)).astype(np.float32)
    grid[0], grid[1] = 0, 1
    scales = repeated(constant(grid), _BLOCK, _SHAPE)
    for dtype in map(DTYPES.__getitem__, FP8):
        yield f"quantising to {dtype}", (codes := Quantised(dtype, float(_finfo(dtype.numpy).max), sources[0], scales))
        yield f"dequantising {dtype}", Dequantised(codes, scales)
