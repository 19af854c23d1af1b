"""Write a checkpoint of a Llama with random values, in fixed memory: `synthetic.py OUT TIMES [FORMAT DP]`.

TIMES = 1 is about 2.2 GB, as ZeRO-2 at DP 4 by default. A larger one has wider tensors as well as more of them.
In place of TIMES, `narrow` is 33 layers of 768, which DP 64 cuts into 57,000 chunks of about 32 kB.
`small` is 2 layers of 1024, and `tiny` 2 of 256.
"""

from __future__ import annotations

import sys
from math import isqrt, prod

import numpy as np
from llama_shapes import Llama

from ckpttool.core.arrays.lazy import Array, constant
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.arrays.tiling import concatenate
from ckpttool.core.arrays.views import narrow
from ckpttool.engine.gather import Gatherer
from ckpttool.engine.workers import Workers
from ckpttool.engine.write import write_files
from ckpttool.formats.plan import Request
from ckpttool.formats.registry import TARGETS
from ckpttool.storage.commit.staging import staged

NAMED = {
    "narrow": Llama(33, 768, 1024, 768, 12, 12, 64),
    "small": Llama(2, 1024, 2816, 1024, 16, 4, 64),
    "tiny": Llama(2, 256, 512, 256, 4, 4, 64),
}


def repeated(values: Array, shape: tuple[int, ...]) -> Array:
    return reshape(narrow(concatenate([values] * (prod(shape) // values.size + 1)), 0, 0, prod(shape)), shape)


def llama_of(size: str) -> Llama:
    if size in NAMED:
        return NAMED[size]
    wide = min(2, isqrt(times := int(size)))
    layers = round((155.7 * times - 65.5 * wide) / (11.3 * wide**2))  # in millions of parameters
    return Llama(layers, 1024 * wide, 2816 * wide, 32000, 16 * wide, 4 * wide, 64)


def main(out: str, size: str | Llama, to: str = "deepspeed", dp: str = "4") -> None:
    noise = np.random.default_rng(0).standard_normal(1_000_003, np.float32) * 0.02
    values = {"model": constant(noise), "exp_avg": constant(noise / 100), "exp_avg_sq": constant(noise**2)}
    llama = size if isinstance(size, Llama) else llama_of(size)
    model = llama.model(lambda role, shape: repeated(values[role], shape))
    request = Request(dp=int(dp), zero_stage=2 if to == "deepspeed" else None, to=to)
    with staged(out) as staging:
        write_files(
            TARGETS[to].from_neutral(model, llama.counters, request).files, staging, Gatherer(), Workers.within()
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
