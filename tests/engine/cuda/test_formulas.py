"""Averages, merges and quantised models have the CPU's bytes, whatever their shapes and types."""

from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ckpttool
from ckpttool.core.arrays.dtypes import DTYPES
from ckpttool.core.arrays.formulas import Quantised
from ckpttool.core.arrays.fp4 import Fp4Codes
from ckpttool.core.arrays.generated import grid_of, repeated
from ckpttool.core.arrays.lazy import constant
from ckpttool.engine.devices import back_end
from ckpttool.engine.fetch import fetch
from tests.corpus import case, snapshot
from tests.engine.test_devices import DEVICES
from tests.transforms.test_quantise import EXPERTS, SCHEMES, folder, fp8_model, mxfp4_model, randn

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("device", DEVICES)]


def same_files(write, tmp_path, device="torch:cpu"):
    for name in ("cpu", device):
        write(tmp_path / name, device=name)
    assert snapshot(tmp_path / device) == snapshot(tmp_path / "cpu")


def adapter_for(path, shape):
    path.mkdir()
    (path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 7}')
    factors = {"A": randn(4, shape[1]), "B": randn(shape[0], 4)}
    save_file(
        {f"base_model.model.a.lora_{n}.weight": t for n, t in factors.items()}, path / "adapter_model.safetensors"
    )
    return path


@pytest.mark.parametrize("dtype", [None, "fp16", "float64"])
def test_averages(dtype, device, tmp_path):
    """There are more tensors than one launch takes."""
    weights = {f"{n}.weight": randn(n % 5, 3) for n in range(1400)} | {"scalar": torch.tensor(-0.0)}
    weights |= {"turned.weight": randn(90, 70).t(), "mask": torch.tensor([1, -torch.nan, -torch.inf])}
    sources = [tmp_path / f"{n}.pt" for n in range(3)]
    for path, kind in zip(sources, (torch.float64, torch.float16, torch.bfloat16), strict=True):
        torch.save({name: weight.to(kind) for name, weight in weights.items()}, path)
    options = {"weights": [0.1, 3, 1], "dtype": dtype}
    same_files(partial(ckpttool.average, sources, to="hdf5", **options), tmp_path, device)


@pytest.mark.parametrize("name", ["deepspeed/zero2_bf16_dp2", "megatron/v021-llama-tp2-pp2"])
def test_averages_of_masters(name, device, tmp_path):
    source = case(name)
    sources = [source.checkpoint, source.copy(tmp_path)]
    same_files(partial(ckpttool.average, sources, to="hdf5"), tmp_path, device)


@pytest.mark.parametrize("kind", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("dtype", [None, "bf16", "float64"])
def test_merges(kind, dtype, device, tmp_path):
    base = folder(tmp_path / "base", {"a.weight": randn(130, 70).to(kind)})
    adapter, options = adapter_for(tmp_path / "adapter", (130, 70)), {"merge_lora": True, "base": base, "dtype": dtype}
    same_files(partial(ckpttool.convert, adapter, to="hf", **options), tmp_path, device)


@pytest.mark.parametrize(("shape", "block", "kind"), SCHEMES)
def test_fp8(shape, block, kind, device, tmp_path):
    like, _ = fp8_model(tmp_path / "like", shape, block, kind)
    for n, source in enumerate((like, folder(tmp_path / "in", {"a.weight": randn(*shape).half()}))):
        write = partial(ckpttool.convert, source, to="hf", quantise_like=like)
        same_files(write, tmp_path / str(n), device)


def test_mxfp4(device, tmp_path):
    like, values = mxfp4_model(tmp_path / "like", 3, 37, 5), randn(3, 160, 37).bfloat16()
    for n, source in enumerate((like, folder(tmp_path / "in", {EXPERTS: values}))):
        same_files(partial(ckpttool.convert, source, to="hf", quantise_like=like), tmp_path / str(n), device)


@pytest.mark.parametrize(
    ("shape", "block"),
    [((), ()), ((50,), (7,)), ((9, 50), (1, 50)), ((3, 21, 50), (2, 4, 16)), ((21, 50), (1 << 40, 1 << 40))],
)
def test_any_range_of_fp8_codes(shape, block, device):
    values, grid = (constant(randn(*own).numpy()) for own in (shape, grid_of(shape, block)))
    same_ranges(Quantised(DTYPES["float8_e4m3fn"], 448.0, values, repeated(grid, block, shape)), device)


def test_any_range_of_mxfp4_codes(device):
    same_ranges(Fp4Codes(constant(randn(3, 96, 7).numpy()), ""), device)


def same_ranges(array, device):
    ranges = np.sort(np.random.default_rng(0).integers(array.size + 1, size=(20, 2))).tolist()
    wanted = [(array, start, np.empty(stop - start, array.dtype.numpy)) for start, stop in ranges]
    assert back_end(device)().attempt(wanted) == []
    expected = fetch(array).tobytes()
    assert [out.tobytes() for _, _, out in wanted] == [expected[start:stop] for start, stop in ranges]


def test_what_no_result_can_hold_is_refused(device, tmp_path):
    large = [folder(tmp_path / name, {"a.weight": torch.full((4, 4), 7e4)}) for name in "ab"]
    with pytest.raises(ckpttool.UsageError, match="beyond the range of float16"):
        ckpttool.average(large, tmp_path / "out", "hf", dtype="fp16", device=device)
    codes = Fp4Codes(constant(np.full((1, 32, 1), np.inf, np.float32)), "w")
    with pytest.raises(ckpttool.UsageError, match="w has NaN or infinity"):
        back_end(device)().fill_ranges([(codes, 0, np.empty(16, np.uint8))])
