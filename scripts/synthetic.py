"""Write a ZeRO-2 checkpoint of a Llama with random values, in fixed memory: `synthetic.py OUT TIMES`.

TIMES = 1 is about 2.2 GB. A larger one has wider tensors as well as more of them.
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


def repeated(values: Array, shape: tuple[int, ...]) -> Array:
    return reshape(narrow(concatenate([values] * (prod(shape) // values.size + 1)), 0, 0, prod(shape)), shape)


def main(out: str, times: int) -> None:
    wide = min(2, isqrt(times))
    layers = round((155.7 * times - 65.5 * wide) / (11.3 * wide**2))  # in millions of parameters
    llama = Llama(layers, 1024 * wide, 2816 * wide, 32000, 16 * wide, 4 * wide, 64)
    noise = np.random.default_rng(0).standard_normal(1_000_003, np.float32) * 0.02
    values = {"model": constant(noise), "exp_avg": constant(noise / 100), "exp_avg_sq": constant(noise**2)}
    model = llama.model(lambda role, shape: repeated(values[role], shape))
    plan = TARGETS["deepspeed"].from_neutral(model, llama.counters, Request(dp=4, zero_stage=2, to="deepspeed"))
    with staged(out) as staging:
        write_files(plan.files, staging, Gatherer(), Workers.within())


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
