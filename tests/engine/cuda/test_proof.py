"""A device must repeat the host's bits before it is used. The Triton kernels must compile to exact arithmetic."""

import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from ckpttool.engine.cuda.gather import Slabs, TorchGatherer
from ckpttool.engine.cuda.passes import PLAIN
from ckpttool.engine.cuda.proof import disagreements, proven_passes
from ckpttool.engine.devices import back_end
from tests.engine.test_devices import DEVICES, needs_gpu
from tests.judges import ORACLES, OUR_PATHS

pytestmark = pytest.mark.slow


def plain(device):
    return TorchGatherer(Slabs(torch.device(device), threading.current_thread()), lambda: PLAIN)


@pytest.mark.parametrize("device", DEVICES)
def test_plain_torch_gives_the_hosts_bits(device):
    assert disagreements(plain(device.removeprefix("torch:"))) == []


@pytest.mark.gpu
@needs_gpu
@pytest.mark.filterwarnings("error:Triton")
def test_the_fused_kernels_give_the_hosts_bits():
    pytest.importorskip("triton")
    from ckpttool.engine.cuda.fused.launch import FUSED

    assert proven_passes(back_end("cuda")().slabs) is FUSED


def in_float64(a, b):
    """The sum that follows then rounds once, as a fused multiply-add does."""
    return torch.mul(a.double() if isinstance(b, float) else a, b)


@pytest.mark.parametrize(
    ("method", "fault", "named"),
    [
        ("__truediv__", lambda a, b: a * b.reciprocal(), "averaging to float64"),
        ("__truediv__", lambda a, b: a * b.reciprocal(), "quantising to float8_e4m3fn"),
        ("__mul__", in_float64, "a LoRA merge from bfloat16 to float32"),
        ("__ge__", lambda a, b: a > b, "quantising to MXFP4"),
        ("isfinite", lambda values: torch.ones(values.shape, dtype=bool), "averaging 1000000.0 to float16"),
        ("isfinite", lambda values: torch.zeros(values.shape, dtype=bool), "averaging to bfloat16"),
        ("cumsum", lambda values, axis: torch.cumsum(values.flip(axis), axis), "statistics"),
        ("any", lambda values: torch.any(values[:-1]), "the check BOUNDS"),
        ("clamp", lambda values, low, high: values, "quantising to float8_e5m2"),
    ],
)
def test_a_device_that_is_slightly_off_is_found_out(method, fault, named, monkeypatch):
    monkeypatch.setattr(torch.Tensor, method, fault)
    assert named in disagreements(plain("cpu"))


def with_triton(folder, **settings):
    for installed in (ORACLES / "site/megatron-0.21").resolve().glob("triton*"):
        (folder / installed.name).symlink_to(installed)
    settings |= {"PYTHONPATH": os.pathsep.join([OUR_PATHS, str(folder)]), "TRITON_HOME": str(folder)}
    job = [sys.executable, Path(__file__).with_name("triton_job.py")]
    return json.loads(subprocess.run(job, env=os.environ | settings, stdout=subprocess.PIPE, check=True).stdout)


def test_the_kernels_compile_for_sm_90_in_one_way_and_round_as_the_host_does(tmp_path):
    found = {name: set(words) for name, (words,) in with_triton(tmp_path).items()}
    assert found.keys() == set(PLAIN._fields)
    assert "div.rn.f32" in found["screen"] & found["fp8"] and "div.rn.f64" in found["deviation"] & found["mean"]
    assert {"mul.rn.f32", "add.rn.f32"} <= found["merge"]
    # ptxas may still fuse a product or a sum that names no rounding, and the host casts by way of float32.
    inexact = re.compile(r"ftz|approx|full|fma|mad|^(mul|add|sub)\.f|f16(x2)?\.f64")
    assert [word for words in found.values() for word in words if inexact.search(word)] == []


def test_the_kernels_index_and_round_in_integers_as_the_host_does(tmp_path):
    """The interpreter's casts and arithmetic are NumPy's, so this says nothing about a GPU's."""
    assert with_triton(tmp_path, TRITON_INTERPRET="1") == []
