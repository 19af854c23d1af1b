"""Time each of Triton's kernels against plain torch, on a slab that is already on the device. Both must agree."""

from __future__ import annotations

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from timing import heading, row

from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.dtypes import BFLOAT16, DTYPES, FLOAT32
from ckpttool.core.arrays.formulas import Counterpart, Mean, Quantised, Relation, Updated
from ckpttool.core.arrays.fp4 import Fp4Codes
from ckpttool.core.arrays.generated import repeated
from ckpttool.core.arrays.lazy import constant
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.engine.cuda.gather import Slabs, TorchGatherer
from ckpttool.engine.cuda.passes import PLAIN, Pass, Passes
from ckpttool.engine.cuda.proof import proven_passes
from ckpttool.engine.gather import BAND

SHAPE, REPEAT = (2048, 2048), 3


def work(gatherer: TorchGatherer, masters: np.ndarray) -> list[object]:
    """Gives each kernel about 4 million values, and returns all results."""
    found: list[object] = []
    wide, narrow = constant(masters), constant(masters.astype(BFLOAT16.numpy))
    with gatherer.batch() as batch:
        for band in masters.reshape(-1, BAND // 4):
            with batch.memory(FLOAT32, len(band)) as a, batch.memory(BFLOAT16, len(band)) as b:
                a[:], b[:] = band, band
                batch.screen(a, (Counterpart("", narrow, Relation.ROUNDS_TO), b), found.append)
                batch.sums(a, found.append)
                batch.deviation(a, b, (0, 1e-3), found.append)
    scales = repeated(constant(np.full((16, 16), 0.01, np.float32)), (128, 128), SHAPE)
    for array in (
        cast(Mean([narrow, wide], [1, 2]), BFLOAT16),
        cast(Updated(cast(narrow, FLOAT32), wide, 1.5), BFLOAT16),
        Quantised(DTYPES["float8_e4m3fn"], 448.0, cast(narrow, FLOAT32), scales),
        Fp4Codes(reshape(narrow, (1, *SHAPE)), ""),
    ):
        gatherer.fill_ranges([(array, 0, out := np.empty(array.size, array.dtype.numpy))])
        found.append(out.tobytes())
    return found


def measured(slabs: Slabs, passes: Passes, masters: np.ndarray) -> tuple[list[object], Counter[str]]:
    """Returns the results, and each kernel's seconds from its launch to its end."""
    spent = Counter[str]()

    def timed(name: str, run: Callable[..., Any], *arguments: Any) -> Any:
        times = []
        for _ in range(REPEAT):
            slabs.mine.stream.wait()
            started, result = time.perf_counter(), run(*arguments)
            slabs.mine.stream.wait()
            times.append(time.perf_counter() - started)
        spent[name] += min(times)
        return result

    wrapped = (
        own._replace(run=partial(timed, name, own.run)) if isinstance(own, Pass) else partial(timed, name, own)
        for name, own in passes._asdict().items()
    )
    watched = Passes(*wrapped)
    return work(TorchGatherer(slabs, lambda: watched), masters), spent


def kernels(slabs: Slabs) -> Iterator[str]:
    masters = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    expected, plain = measured(slabs, PLAIN, masters)
    found, fused = (expected, None) if (own := proven_passes(slabs)) is PLAIN else measured(slabs, own, masters)
    if found != expected:
        sys.exit("Triton's kernels give other results than plain torch")
    yield heading(f"Kernel, on {masters.size:,} values", "Plain torch", "Triton", "Ratio")
    for name, seconds in plain.items():
        ours = (f"{fused[name] * 1e3:.2f} ms", f"{fused[name] / seconds:.2f}") if fused else ("not run", "")
        yield row(f"`{name}`", f"{seconds * 1e3:.2f} ms", *ours)
