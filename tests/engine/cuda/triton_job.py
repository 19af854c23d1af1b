"""Compiles the kernels for sm_90, or with TRITON_INTERPRET=1 runs them on the CPU. Prints what it finds as JSON.

Compiling goes through the product's own launches, with a stand-in for the driver, so it shows what a GPU would get.
"""

import json
import os
import re
import threading
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from ckpttool.engine.cuda.fused.launch import FUSED
from ckpttool.engine.cuda.gather import Slabs, TorchGatherer
from ckpttool.engine.cuda.proof import disagreements

gatherer = TorchGatherer(Slabs(torch.device("cpu"), threading.current_thread()), lambda: FUSED)


def instructions():
    """Returns for each kernel the floating-point instructions of each variant that the proof has had compiled."""
    variants, run = {}, triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        compiled = run(kernel, *arguments, warmup=True, **options)
        assert compiled.asm["cubin"] and ".target sm_90" in compiled.asm["ptx"]
        variants.setdefault(compiled.name, set()).add(compiled.asm["ptx"])
        arguments[2].zero_()

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = compile_only
    disagreements(gatherer)
    words = re.compile(r"\b[a-z]+(?:\.\w+)*\.b?f(?:16|32|64)(?:x2)?\b")
    return {name: [sorted(set(words.findall(ptx))) for ptx in own] for name, own in variants.items()}


print(json.dumps(disagreements(gatherer) if os.environ.get("TRITON_INTERPRET") else instructions()))
