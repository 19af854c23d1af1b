"""Which GPUs get a context, with a stand-in for torch.cuda. The tensors themselves stay on the CPU."""

import gc
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import ckpttool
from ckpttool.engine.cuda.slab import Slab
from ckpttool.engine.distributed.team import Team
from ckpttool.engine.workers import Workers
from tests.corpus import case

pytestmark = pytest.mark.slow

ZERO = case("deepspeed/zero2_bf16_dp2").checkpoint


class Cuda:
    """Each thread's current device starts as 0. Selecting a device, pinning memory or waiting opens its context."""

    def __init__(self):
        self.contexts, self._thread = set(), threading.local()

    def current_device(self):
        return getattr(self._thread, "index", 0)

    def use_current(self):
        self.contexts.add(self.current_device())

    def set_device(self, device):
        self._thread.index = device.index
        self.use_current()

    @contextmanager
    def device(self, device):
        """torch's guard goes back without opening a context."""
        before = self.current_device()
        self.set_device(device)
        yield
        self._thread.index = before

    @contextmanager
    def stream(self, stream):
        """torch's `StreamContext` ends by selecting the stream that was current, on the device that was."""
        before = torch.device("cuda", self.current_device())
        self.set_device(stream.device)
        yield
        self.set_device(before)

    def new_stream(self, device):
        self.contexts.add(device.index)
        return SimpleNamespace(device=device, wait_stream=lambda other: None, synchronize=self.use_current)


@pytest.fixture
def cuda(monkeypatch):
    cuda, real_empty = Cuda(), torch.empty

    def empty(*size, device=None, pin_memory=False, **more):
        if pin_memory:
            cuda.use_current()
        if device not in (None, "cpu"):
            cuda.contexts.add(device.index)
        return real_empty(*size, **more)

    functions = {name: getattr(cuda, name) for name in ("current_device", "set_device", "device", "stream")}
    functions |= {"Stream": cuda.new_stream, "current_stream": cuda.new_stream}
    for name, function in (functions | {"is_available": lambda: True, "device_count": lambda: 4}).items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch, "empty", empty)
    return cuda


@pytest.mark.parametrize(
    "command",
    [
        lambda out, **options: ckpttool.verify(ZERO, **options),
        lambda out, **options: ckpttool.diff(ZERO, ZERO, **options),
        lambda out, **options: ckpttool.reshard(ZERO, out, dp=3, **options),
        lambda out, **options: ckpttool.inspect(ZERO, stats=True, **options),
        lambda out, **options: ckpttool.load_shards(ZERO, 1, dp=2, **options),
    ],
    ids=["verify", "diff", "reshard", "inspect", "load_shards"],
)
def test_only_the_chosen_gpu_gets_a_context(command, cuda, tmp_path):
    assert command(tmp_path / "out", device="cuda:2", workers=3)
    assert (cuda.contexts, cuda.current_device()) == ({2}, 0)


def test_a_gpu_that_rounds_otherwise_is_refused_before_anything_is_written(cuda, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.Tensor, "__truediv__", lambda a, b: a * b.reciprocal())
    with pytest.raises(ckpttool.UnsupportedError, match="cuda:1 does not give the CPU's bits"):
        ckpttool.reshard(ZERO, tmp_path / "out", dp=3, device="cuda:1")
    assert not (tmp_path / "out").exists()


def test_a_rank_s_workers_select_its_gpu_and_the_caller_keeps_its_own(cuda):
    team, selected = Team(), []
    team.size, team.local_rank = 4, 3
    workers = Workers.within(wanted=2, device="cuda", team=team)
    slabs = workers.gatherer().slabs
    workers.run([lambda: selected.append(slabs.mine and cuda.current_device())] * 4)
    slabs.mine.stream.wait()
    assert (selected, cuda.contexts, cuda.current_device()) == ([3] * 4, {3}, 0)


def test_a_slab_goes_with_its_worker_without_the_garbage_collector(tmp_path):
    """Each step of a command starts new workers, and what they pin cannot be swapped out."""
    gc.collect()
    gc.disable()
    try:
        ckpttool.reshard(ZERO, tmp_path / "out", dp=3, device="torch:cpu", workers=3)
        ckpttool.verify(ZERO, device="torch:cpu", workers=3)
        for thread in threading.enumerate():
            thread is threading.current_thread() or thread.join(1)
        assert [found for found in gc.get_objects() if type(found) is Slab] == []
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["cuda:4", "cuda:04", "cuda:128", "cuda:256", "cuda:99999999999"])
def test_a_number_beyond_the_gpus_is_refused(name, cuda):
    """torch keeps the number in one byte, and takes 256 for 0."""
    with pytest.raises(ckpttool.UsageError, match="sees 4 GPUs"):
        ckpttool.verify(ZERO, device=name)
