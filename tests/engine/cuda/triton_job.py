"""Compiles the kernels for sm_90, or with TRITON_INTERPRET=1 runs them on the CPU. Prints what it finds as JSON."""

import json
import os
import re
import threading

import torch
import triton
from triton.backends.compiler import GPUTarget

from ckpttool.engine.cuda import fused
from ckpttool.engine.cuda.gather import Slabs, TorchGatherer
from ckpttool.engine.cuda.proof import disagreements


def instructions(kernel):
    source = triton.compiler.ASTSource(kernel, {"slab": "*u8", "table": "*fp64", "out": "*fp64"})
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), fused.OPTIONS)
    assert compiled.asm["cubin"] and ".target sm_90" in compiled.asm["ptx"]
    return sorted(set(re.findall(r"\b[a-z]+(?:\.\w+)*\.f(?:16|32|64)\b", compiled.asm["ptx"])))


if os.environ.get("TRITON_INTERPRET"):
    slabs = Slabs(torch.device("cpu"), threading.current_thread())
    print(json.dumps(disagreements(TorchGatherer(slabs, lambda: fused.FUSED))))
else:
    print(json.dumps({name: instructions(getattr(fused, name)) for name in fused.FUSED._fields}))
