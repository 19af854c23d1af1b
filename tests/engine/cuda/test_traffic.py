"""Counts what would cross the link, and each wait for the device, on `torch:cpu`. Every result must be NumPy's."""

import itertools
import threading
from dataclasses import dataclass, field

import pytest
import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

import ckpttool
from ckpttool.engine.cuda import proof
from ckpttool.engine.cuda.passes import Pass, Passes
from ckpttool.engine.cuda.slab import SLAB, Slab
from ckpttool.engine.cuda.streams import Stream
from tests.corpus import case
from tests.damage import read
from tests.engine.cuda.test_formulas import adapter_for, same_files
from tests.small_runs import SmallRun
from tests.transforms.test_quantise import EXPERTS, folder, fp8_model, mxfp4_model, randn

pytestmark = pytest.mark.slow

DEVICE, SHAPE = "torch:cpu", (2048, 4608)
COUNT = SHAPE[0] * SHAPE[1]
WAITING = {
    "item",
    "tolist",
    "cpu",
    "nonzero",
    "equal",
    "masked_select",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}


class NoHiddenWaits(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in WAITING
        return function(*args, **kwargs or {})


@dataclass
class Traffic:
    up: list = field(default_factory=list)
    down: list = field(default_factory=list)
    waits: list = field(default_factory=list)
    launches: list = field(default_factory=list)
    """The name of each pass or formula that ran, and the number of its slab."""

    def require(self, up, down=0, tasks=1, kernels=""):
        """Tables, flags and sums may add a hundredth. A task has 32 MiB of a file, and its last slab may be short."""
        assert 0.99 * up <= sum(self.up) <= 1.01 * up
        assert down <= sum(self.down) <= down + 0.01 * up
        assert len(self.waits) <= up // SLAB + tasks
        assert len(self.up) <= 4 * len(self.waits) and len(self.down) <= 3 * len(self.waits)
        assert {name for name, _ in self.launches} == set(kernels.split())
        assert len(set(self.launches)) == len(self.launches)


@pytest.fixture
def traffic(monkeypatch):
    found, send, sending, numbers = Traffic(), Slab.send, threading.local(), itertools.count()

    def count(name, notes):
        real = getattr(Stream, name)

        def counted(stream, *tensors):
            notes.append(tensors[0].nbytes if tensors else 0)
            real(stream, *tensors)

        monkeypatch.setattr(Stream, name, counted)

    def noted(name, kernel):
        def run(*arguments):
            found.launches.append((name, sending.number))
            return getattr(kernel, "run", kernel)(*arguments)

        return kernel._replace(run=run) if isinstance(kernel, Pass) else run

    def watched(slab):
        sending.number = next(numbers)
        with NoHiddenWaits():
            send(slab)

    for name, notes in {"upload": found.up, "download": found.down, "wait": found.waits}.items():
        count(name, notes)
    monkeypatch.setattr(Slab, "send", watched)
    monkeypatch.setattr(proof, "PLAIN", Passes(*map(noted, Passes._fields, proof.PLAIN)))
    return found


@pytest.fixture(scope="module")
def zero(tmp_path_factory):
    """ZeRO-2 with bf16 weights, and the number of its parameters."""
    root = tmp_path_factory.mktemp("zero")
    run = SmallRun(root / "run", width=1400).train(1).save()
    ckpttool.convert(run.path, root / "zero", "deepspeed", dp=1, zero_stage=2, dtype="bf16")
    return root / "zero", sum(parameter.numel() for parameter in run.model.parameters())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root, weight = tmp_path_factory.mktemp("models"), randn(*SHAPE)
    return [folder(root / f"m{n}", {"a.weight": (weight + n / 100).bfloat16()}) for n in range(3)]


def test_verify_sends_each_byte_once(zero, traffic):
    path, parameters = zero
    assert ckpttool.verify(path, device=DEVICE) == ckpttool.verify(path)
    traffic.require(up=14 * parameters, tasks=3, kernels="screen")


@pytest.mark.parametrize("name", ["fsdp_ranks/hsdp-2x2-tied", "megatron/v021-mixtral-legacy-ep2"])
def test_verify_sends_nothing_for_a_replica(name, traffic, monkeypatch):
    """These tensors are so small that the gaps between them, and the tables, would hide a second trip."""
    path, tables, appended = case(name).checkpoint, [], Slab.appended
    monkeypatch.setattr("ckpttool.engine.cuda.slab._WORTH_SKIPPING", 0)
    monkeypatch.setattr(Slab, "appended", lambda slab, table: tables.append(table.nbytes) or appended(slab, table))
    assert ckpttool.verify(path, device=DEVICE) == ckpttool.verify(path)
    tensors = read(path).tensors.values()
    assert any(tensor.replicas for tensor in tensors)
    once = sum(tensor.array.nbytes for tensor in tensors if tensor.dtype.is_float)
    assert 0.9 * once < sum(traffic.up) - sum(tables) <= once


def test_a_reshard_sends_nothing(zero, traffic, tmp_path):
    same_files(lambda out, device: ckpttool.reshard(zero[0], out, dp=2, allow_loss="all", device=device), tmp_path)
    assert traffic == Traffic()


def test_a_weight_that_is_cast_and_compared_with_its_master_goes_up_once(zero, traffic, tmp_path):
    path, parameters = zero
    same_files(lambda out, device: ckpttool.convert(path, out, "hdf5", dtype="fp16", device=device), tmp_path)
    traffic.require(up=2 * parameters, down=2 * parameters, tasks=3)


def test_a_plain_copy_sends_nothing(models, traffic, tmp_path):
    ckpttool.convert(models[0], tmp_path / "out", "dcp", dp=3, device=DEVICE)
    assert traffic == Traffic()


def test_statistics(zero, traffic):
    path, parameters = zero
    assert ckpttool.inspect(path, stats=True, device=DEVICE) == ckpttool.inspect(path, stats=True)
    traffic.require(up=14 * parameters, kernels="sums")


def test_comparison(models, traffic):
    found = ckpttool.diff(*models[:2], rtol=0.01, device=DEVICE)
    assert found == ckpttool.diff(*models[:2], rtol=0.01) and 0 < found.tensors[0].elements < COUNT
    traffic.require(up=4 * COUNT, kernels="deviation")


def test_averaging(models, traffic, tmp_path):
    same_files(lambda out, device: ckpttool.average(models, out, "hf", weights=[1, 2, 4], device=device), tmp_path)
    traffic.require(up=6 * COUNT, down=2 * COUNT, kernels="mean")


def test_a_merge_sends_the_weight_and_the_product(models, traffic, tmp_path):
    adapter = adapter_for(tmp_path / "adapter", SHAPE)
    options = {"merge_lora": True, "base": models[0]}
    same_files(lambda out, device: ckpttool.convert(adapter, out, "hf", device=device, **options), tmp_path)
    traffic.require(up=6 * COUNT, down=2 * COUNT, kernels="merge")


def test_quantising(models, traffic, tmp_path):
    like, _ = fp8_model(tmp_path / "like", SHAPE, (128, 128), torch.float32)
    same_files(lambda out, device: ckpttool.convert(models[0], out, "hf", quantise_like=like, device=device), tmp_path)
    traffic.require(up=2 * COUNT, down=COUNT, kernels="fp8")


def test_quantising_to_mxfp4(traffic, tmp_path):
    like = mxfp4_model(tmp_path / "like", 2, SHAPE[0] // 2, SHAPE[1] // 32)
    source = folder(tmp_path / "in", {EXPERTS: randn(2, SHAPE[1], SHAPE[0] // 2).bfloat16()})
    same_files(lambda out, device: ckpttool.convert(source, out, "hf", quantise_like=like, device=device), tmp_path)
    traffic.require(up=2 * COUNT, down=COUNT // 2, kernels="mxfp4")


def test_a_cast_that_is_split_by_columns_sends_no_column_twice(traffic, tmp_path):
    weights = {"model.layers.0.mlp.down_proj.weight": randn(*SHAPE)}
    torch.save(weights, source := tmp_path / "in.pt")
    same_files(lambda out, device: ckpttool.convert(source, out, "dcp", tp=2, dtype="bf16", device=device), tmp_path)
    traffic.require(up=4 * COUNT, down=2 * COUNT)


def test_many_small_shards_share_a_slab(traffic, tmp_path):
    path = folder(tmp_path / "in", {f"{n}.weight": randn(64, 64) + n for n in range(200)})
    shards = ckpttool.load_shards(path, 0, device=DEVICE)
    assert all(torch.equal(shards[f"model/{n}"].tensor, t) for n, t in load_file(path / "model.safetensors").items())
    traffic.require(up=200 * 4 * 64 * 64)
