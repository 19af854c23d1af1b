"""The torch back end gives exactly what the NumPy one gives. `scripts/gpu_check` runs the CUDA half."""

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import ckpttool
from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.dtypes import DTYPES, FLOAT32, dtype_of
from ckpttool.core.arrays.formulas import Counterpart, Relation
from ckpttool.core.arrays.lazy import constant
from ckpttool.engine.devices import back_end
from ckpttool.engine.fetch import fetch
from ckpttool.engine.gather import Gatherer
from tests import damage
from tests.corpus import DAMAGED, case, each, healthy_cases, snapshot

pytestmark = pytest.mark.slow

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
DEVICES = ["torch:cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])]


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@each(healthy_cases())
def test_output_is_byte_identical(case, device, tmp_path):
    for name in ("cpu", device):
        out = tmp_path / name
        ckpttool.convert(case.checkpoint, out / "export.pt", "torch", dtype="fp16", device=name)
        if ckpttool.inspect(case.checkpoint).format not in ("hf", "torch"):
            ckpttool.reshard(case.checkpoint, out / "resharded", dp=4, allow_loss="all", device=name)
    assert snapshot(tmp_path / device) == snapshot(tmp_path / "cpu")
    assert ckpttool.verify(case.checkpoint, device=device).findings == ()


@pytest.fixture
def cast_on_host(monkeypatch):
    """The shape of each array of which the host has cast a part."""
    shapes, compute = set(), Gatherer._compute

    def noting(gatherer, origin, *rest):
        shapes.add(origin.shape)
        compute(gatherer, origin, *rest)

    monkeypatch.setattr(Gatherer, "_compute", noting)
    return shapes


def test_large_permuted_tensors_are_cast_on_the_device_to_the_same_bytes(device, tmp_path, cast_on_host):
    weights = {
        "a.weight": torch.randn(1100, 700).t(),
        "b.weight": torch.randn(900, 1001).bfloat16(),
        "c.weight": torch.tensor([1.0, -torch.nan, torch.inf]),
    }
    torch.save(weights, tmp_path / "in.pt")
    for name, on_host in {"cpu": {(700, 1100), (900, 1001), (3,)}, device: {(3,)}}.items():
        cast_on_host.clear()
        ckpttool.convert(tmp_path / "in.pt", tmp_path / name / "dcp", "dcp", dp=3, device=name)
        for dtype in ("bf16", "fp16", "fp32"):
            ckpttool.convert(tmp_path / "in.pt", tmp_path / name / dtype, "hdf5", dtype=dtype, device=name)
        assert cast_on_host == on_host
    assert snapshot(tmp_path / device) == snapshot(tmp_path / "cpu")


@pytest.mark.parametrize("role", ["master", "exp_avg"])
def test_the_guard_refuses_the_same(role, device, tmp_path):
    root, said = case("deepspeed/zero2_bf16_dp2").copy(tmp_path), []
    damage.save_instead(damage.spots(root, role)[1], lambda value: value + 100)
    for name in ("cpu", device):
        with pytest.raises(ckpttool.DamagedError) as raised:
            ckpttool.reshard(root, tmp_path / "out", dp=3, device=name)
        said.append(raised.value.findings)
    assert said[0] == said[1]
    assert ckpttool.verify(root, device=device) == ckpttool.verify(root)


def test_a_weight_beyond_float16_is_refused_on_the_device_too(device, tmp_path):
    torch.save({"a.weight": torch.full((4, 4), 7e4)}, tmp_path / "in.pt")
    with pytest.raises(ckpttool.UsageError, match="beyond the range of float16"):
        ckpttool.convert(tmp_path / "in.pt", tmp_path / "out.pt", "torch", dtype="fp16", device=device)


def test_scans_find_the_same(device, tmp_path):
    source = case("megatron/v016-tied-tp2-dp2")
    root = source.copy(tmp_path)
    damage.save_instead(damage.spots(root, "exp_avg")[1], lambda value: np.inf)
    damage.save_instead(damage.spots(root, "exp_avg_sq")[2], lambda value: -1.0)
    damage.save_instead(damage.spots(root, "master", replica=True)[0], lambda value: value + 1)
    for path in (root, case(DAMAGED).checkpoint):
        assert ckpttool.verify(path, device=device) == ckpttool.verify(path)
        assert not ckpttool.verify(path).ok
    assert ckpttool.diff(source.checkpoint, root, device=device) == ckpttool.diff(source.checkpoint, root)
    ours, numpys = (
        ckpttool.inspect(source.checkpoint, stats=True, fingerprint=True, device=d) for d in (device, "cpu")
    )
    assert ours == numpys


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["cpu", *DEVICES])
def test_the_master_check_agrees_with_torchs_rounding_for_every_weight(dtype, name):
    weights = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    half_step = 1 << (12 if dtype is torch.float16 else 15)
    gatherer, numpy_dtype = back_end(name)(), DTYPES[str(dtype)[6:]].numpy
    gaps = [sign * (half_step * scale + nudge) for sign in (1, -1) for scale in (0, 1, 2, 4) for nudge in (-1, 0, 1)]
    masters = [(weights.float().view(torch.int32) + gap).view(torch.float32) for gap in gaps]
    # What a float16 would be if its exponent had no special ends.
    masters.append(((weights.view(torch.int16).int() << 13 & -0x70000001) + (112 << 23)).view(torch.float32))
    for master in masters:
        rounded = master.to(dtype)
        wrong = (rounded.view(torch.int16) != weights.view(torch.int16)) & ~(rounded.isnan() & weights.isnan())
        ours = weights.view(torch.int16).numpy().view(numpy_dtype)
        found = gatherer.kernels.not_rounding_to(master.numpy(), ours, np.empty(len(ours), np.float32))
        assert found.tolist() == wrong.nonzero().view(-1).tolist()
        if gatherer.has_device:
            right = (~wrong & ~master.isnan()).numpy()
            assert not right.any() or clears(gatherer, master.numpy()[right], ours[right])
            assert not any(clears(gatherer, master.numpy()[[at]], ours[[at]]) for at in found[:: len(found) // 9 + 1])


def clears(gatherer, masters, weights):
    found = []
    with (
        gatherer.batch() as batch,
        batch.memory(FLOAT32, len(masters)) as a,
        batch.memory(dtype_of(weights.dtype), len(weights)) as b,
    ):
        a[:], b[:] = masters, weights
        batch.screen(a, (Counterpart("", constant(b[:1]), Relation.ROUNDS_TO), b), found.append)
    return found[0].agrees


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
@pytest.mark.parametrize(("name", "cause"), [("cuda", "sees no GPUs"), ("cuda:1", "sees no GPUs"), ("tpu", "use auto")])
def test_a_device_that_is_not_there_exits_2(name, cause, run):
    result = run("verify", case("hf/gpt2").checkpoint, "--device", name)
    assert result.exit_code == 2
    assert cause in result.stderr


@pytest.mark.parametrize("device", ["cpu", *DEVICES])
def test_a_ranks_shards_are_the_chunks_that_a_real_rank_saved(device):
    source = case("dcp/fsdp2-dp2-tp2")
    truth, metadata = (
        load_file(source.folder / "truth.safetensors"),
        dcp.FileSystemReader(source.checkpoint).read_metadata(),
    )
    for rank in range(4):
        shards = ckpttool.load_shards(source.checkpoint, rank, dp=2, tp=2, device=device)
        assert shards.keys() == source.truth().keys()
        for key, shard in shards.items():
            box = tuple(slice(at, at + size) for at, size in zip(shard.offsets, shard.tensor.shape, strict=True))
            assert shard.tensor.device.type == device.removeprefix("torch:")
            assert torch.equal(shard.tensor.cpu(), truth[key][box])
        saved = {
            (at.fqn[6:], at.offset)
            for at, info in metadata.storage_data.items()
            if at.fqn.startswith("model.") and info.relative_path == f"__{rank}_0.distcp"
        }
        assert saved <= {(key[6:], shard.offsets) for key, shard in shards.items() if key.startswith("model/")}


def test_shards_of_another_framework_are_those_of_its_conversion(device, tmp_path):
    source = case("megatron/v021-llama-tp2-pp2").checkpoint
    ckpttool.convert(source, tmp_path / "dcp", "dcp")
    direct, converted = (
        ckpttool.load_shards(path, 5, dp=3, pp=2, device=device) for path in (source, tmp_path / "dcp")
    )
    assert direct.keys() == converted.keys()
    assert ("model/lm_head.weight" in direct, "model/model.embed_tokens.weight" in direct) == (True, False)
    assert all(torch.equal(direct[key].tensor, converted[key].tensor) for key in direct)


@pytest.mark.parametrize("device", ["cpu", *DEVICES])
def test_shards_keep_the_bits_of_any_type_and_shape(device, tmp_path):
    noise = torch.randint(256, (6, 32), dtype=torch.uint8)
    kinds = (torch.bfloat16, torch.float64, torch.complex128, torch.float8_e5m2, torch.int32)
    weights = {f"{n}.weight": noise.clone().view(kind).t() for n, kind in enumerate(kinds)}
    weights |= {"empty": torch.ones(0, 3), "scalar": torch.tensor(2.5), "mask": torch.ones(1, 5).bool().expand(4, 5)}
    torch.save(weights, tmp_path / "in.pt")
    shards = ckpttool.load_shards(tmp_path / "in.pt", 0, device=device)
    assert bits({key.partition("/")[2]: shard.tensor.cpu() for key, shard in shards.items()}) == bits(weights)


def test_shards_that_are_cast_keep_the_hosts_nan(device):
    array = cast(constant(np.array([[1.5, -np.nan], [np.inf, 3]], np.float32)), DTYPES["bfloat16"])
    (found,) = back_end(device)().tensors([array])
    assert found.cpu().view(torch.uint8).numpy().tobytes() == fetch(array).tobytes()


def bits(tensors):
    return {
        name: (t.dtype, t.shape, bytes(t.clone(memory_format=torch.contiguous_format).untyped_storage()))
        for name, t in tensors.items()
    }


def test_a_damaged_shard_is_refused_by_its_rank(tmp_path):
    root = case("dcp/fsdp2-dp3").copy(tmp_path)
    spot = damage.spots(root, "exp_avg")[0]
    damage.flip(spot.path, spot.offset)
    with pytest.raises(ckpttool.DamagedError, match=spot.key):
        ckpttool.load_shards(root, 0, dp=3)


@pytest.mark.parametrize(
    ("name", "local_rank", "chosen"), [("cuda", 2, "cuda:2"), ("cuda", 5, "cuda:1"), ("cuda:0", 2, "cuda:0")]
)
def test_each_rank_asks_for_its_local_gpu(name, local_rank, chosen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert back_end(name, local_rank)().slabs.device == torch.device(chosen)
