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
from ckpttool.core.arrays.fp4 import GROUP, MIDPOINTS, Fp4Codes
from ckpttool.core.arrays.generated import Repeated, repeated
from ckpttool.core.arrays.lazy import Array, constant
from ckpttool.core.arrays.views import narrow, permute
from ckpttool.core.errors import UnsupportedError
from ckpttool.engine.batches import Batch, Screened
from ckpttool.engine.cuda.gather import Slabs, TorchGatherer
from ckpttool.engine.cuda.jobs import FP8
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
        from ckpttool.engine.cuda.fused.launch import FUSED

        return FUSED, disagreements(TorchGatherer(slabs, lambda: FUSED))
    except ModuleNotFoundError:
        pass
    except Exception as error:  # Triton needs a C compiler and a cache that it can write, and its errors have no base
        warnings.warn(f"Triton's kernels do not run here, so plain torch is used: {error}", stacklevel=1)
    return PLAIN, disagreements(TorchGatherer(slabs, lambda: PLAIN))


def disagreements(gatherer: TorchGatherer) -> list[str]:
    """Names the passes and formulas in which a gatherer differs from the host."""
    wrong: list[str] = []

    def expect(name: str, expected: object) -> Callable[[object], None]:
        return lambda found: wrong.extend([name] * (repr(found) != repr(expected)))

    with gatherer.batch() as batch:
        _ask_all(batch, expect)
    # The host does again what the device calls not finite, so that verdict is tried too: it could hide any fault.
    cases = [*((*case, False) for case in _formulas()), *((*case, True) for case in _not_finite())]
    wanted = [(array, 0, np.empty(array.size, array.dtype.numpy)) for _, array, _ in cases]
    doubtful = gatherer.attempt(wanted)
    for (name, array, is_odd), (_, _, out) in zip(cases, wanted, strict=True):
        is_doubted = any(np.may_share_memory(part.out, out) for part in doubtful)
        if is_doubted != is_odd or not (is_odd or out.tobytes() == _on_host(array)):
            wrong.append(name)
    return wrong


def _on_host(array: Array) -> bytes:
    Gatherer().fill_range(array, 0, out := np.empty(array.size, array.dtype.numpy))
    return out.tobytes()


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
        # Moments have any two types. Powers of two and their squares are exact in all.
        roots = np.resize(np.exp2(np.arange(-6, 7, dtype=np.float32)), len(own))
        healthy = [
            (Relation.ROUNDS_TO, masters, own),
            (Relation.ROUNDS_TO, own, own),
            (Relation.BOUNDS, squares, means),
        ]
        healthy += [(Relation.BOUNDS, _as(other, roots**2), _as(dtype, roots)) for other in _TYPES[1:]]
        for relation, a, b in healthy:
            ask(partial(screen, relation, True), a, b)
            ask(partial(screen, relation, False), a, _with_last(b, 60000))
        others = (
            _awkward(dtype, 1),
            *(_as(other, masters * np.float32(1.01)) for other in _TYPES),
            _with_last(own, np.nan),
        )
        for other, tolerance in product(others, (None, (1e-3, 1e-2))):
            found = expect("comparison", NUMPY.deviation(own, other, tolerance))
            ask(partial(batch.deviation, tolerance=tolerance, then=found), own, other)


def _formulas() -> Iterator[tuple[str, Array]]:
    sources = [constant(_awkward(dtype, seed).reshape(_SHAPE)) for seed, dtype in enumerate(_TYPES)]
    sources.append(constant(_awkward(FLOAT64, 3).reshape(_SHAPE) / 3))
    yield "a transposition", permute(sources[1], (1, 0))
    for dtype in (*_TYPES, FLOAT64):
        yield from ((f"a cast from {source.dtype} to {dtype}", cast(source, dtype)) for source in sources)
        means = [Mean(sources[first:] + sources[:first], (0.3, 1.0, 1.7, 0.1)) for first in range(len(sources))]
        means.append(Mean(sources[:2], (1.0, 2.0**-40)))  # so close to the ties that float32 rounds onto them
        yield from ((f"averaging to {dtype}", cast(mean, dtype)) for mean in means)
    for weight, dtype in product(sources[:3], _TYPES):
        yield (
            f"a LoRA merge from {weight.dtype} to {dtype}",
            cast(Updated(cast(weight, FLOAT32), sources[0], 1.7), dtype),
        )
    grid = np.random.default_rng(3).uniform(0.01, 40, (9, 5)).astype(np.float32)
    grid[0], grid[1], grid[2], grid[3] = 0, 1, 2.0**-130, 7
    scales = repeated(constant(grid), _BLOCK, _SHAPE)
    for dtype in map(DTYPES.__getitem__, FP8):
        for source in (*sources[:3], _at_ties(dtype, scales)):
            codes = _quantised(source, dtype, scales)
            yield f"quantising to {dtype}", narrow(narrow(codes, 0, 3, _SHAPE[0]), 1, 5, _SHAPE[1])
        yield f"dequantising {dtype}", Dequantised(codes, scales)
    midpoints = np.resize(np.array([6, *MIDPOINTS, *-MIDPOINTS], np.float32), (4 * GROUP, _SHAPE[1]))
    for dtype in _TYPES:
        noise = _awkward(dtype, 4)[: midpoints.size].reshape(midpoints.shape)
        experts = [noise, midpoints, midpoints * np.float32(2.0**-128), midpoints / 5]
        yield "quantising to MXFP4", Fp4Codes(constant(np.stack([own.astype(dtype.numpy) for own in experts])), "")


def _quantised(source: Array, dtype: DType, scales: Repeated) -> Array:
    return Quantised(dtype, float(_finfo(dtype.numpy).max), cast(source, FLOAT32), scales)


def _at_ties(dtype: DType, scales: Array) -> Array:
    """Returns values whose quotients lie on or beside each midpoint of the type, where an inexact division shows."""
    steps = np.arange(128, dtype=np.uint8).view(dtype.numpy).astype(np.float32)
    steps = steps[np.isfinite(steps)]
    midpoints = np.resize(np.outer((1, -1), steps[:-1] + steps[1:]) / 2, scales.size).astype(np.float32)
    return constant((midpoints * np.frombuffer(_on_host(scales), np.float32)).reshape(_SHAPE))


def _not_finite() -> Iterator[tuple[str, Array]]:
    def ending_in(last: float) -> Array:
        return constant(_with_last(np.ones(GROUP * 200, np.float32), last).reshape(1, GROUP, -1))

    ones = ending_in(1)
    for last, dtype in (*product((np.nan, -np.inf), (*_TYPES, FLOAT64)), (1e6, FLOAT16)):
        yield f"a cast of {last} to {dtype}", cast(cast(ending_in(last), FLOAT64), dtype)
        yield f"averaging {last} to {dtype}", cast(Mean([ones, ending_in(last)], (1, 1)), dtype)
        yield f"a LoRA merge of {last} to {dtype}", cast(Updated(ones, ending_in(last), 1), dtype)
    yield "quantising NaN", _quantised(ending_in(np.nan), DTYPES[FP8[0]], repeated(ones, (1, 1, 1), ones.shape))
    yield from ((f"quantising {last} to MXFP4", Fp4Codes(ending_in(last), "")) for last in (np.nan, -np.inf))
