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
from ckpttool.engine.cuda.proof import disagreements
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
    assert disagreements(back_end("cuda")()) == []


@pytest.mark.parametrize(
    ("method", "fault", "named"),
    [
        ("__truediv__", lambda a, b: a * b.reciprocal(), "averaging"),
        ("cumsum", lambda values, axis: torch.cumsum(values.flip(axis), axis), "statistics"),
        ("any", lambda values: torch.any(values[:-1]), "the check BOUNDS"),
        ("clamp", lambda values, low, high: values, "quantising to float8_e5m2"),
    ],
)
def test_a_device_that_is_slightly_off_is_found_out(method, fault, named, monkeypatch):
    monkeypatch.setattr(torch.Tensor, method, fault)
    assert named in disagreements(plain("cpu"))


def test_the_kernels_compile_for_sm_90_and_round_as_the_host_does(tmp_path):
    for installed in (ORACLES / "site/megatron-0.21").resolve().glob("triton*"):
        (tmp_path / installed.name).symlink_to(installed)
    settings = {"PYTHONPATH": os.pathsep.join([OUR_PATHS, str(tmp_path)]), "TRITON_HOME": str(tmp_path)}
    job = [sys.executable, Path(__file__).with_name("triton_job.py")]
    found = json.loads(subprocess.run(job, env=os.environ | settings, stdout=subprocess.PIPE, check=True).stdout)
    assert found.keys() == set(PLAIN._fields)
    assert "div.rn.f32" in found["screen"] and "div.rn.f64" in found["deviation"]
    assert [word for words in found.values() for word in words if re.search(r"ftz|approx|full|fma|mad", word)] == []
