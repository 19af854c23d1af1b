"""FP8 weights with scales, against a plain torch computation."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpttool
from tests.corpus import case

FP8 = torch.float8_e4m3fn


def quantised(shape, block):
    """A weight, its scales, and the values that they stand for."""
    generator = torch.Generator().manual_seed(0)
    weight = (torch.randn(shape, generator=generator) * 50).to(FP8)
    rows, columns = shape[-2:]
    scale = torch.rand((*shape[:-2], -(-rows // block[0]), -(-columns // block[1])), generator=generator) / 100
    spread = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
    return weight, scale, weight.float() * spread


def folder(path, tensors, block=None, config=None):
    path.mkdir()
    quantization = {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}
    (path / "config.json").write_text(json.dumps((config or {"model_type": "deepseek_v3"}) | quantization))
    save_file(tensors, path / "model.safetensors")
    return path


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((256, 384), (128, 128)),
        ((300, 130), (128, 128)),
        ((5, 7), (128, 128)),
        ((3, 9, 10), (4, 3)),
        ((700, 900), (128, 64)),
    ],
)
def test_blocks_equal_torch(shape, block, dtype, tmp_path):
    weight, scale, values = quantised(shape, block)
    tensors = {"a.weight": weight, "a.weight_scale_inv": scale, "a.input_scale": torch.ones(1), "b.bias": torch.ones(3)}
    source = folder(tmp_path / "in", tensors, block)
    assert ckpttool.verify(source).findings == ()
    ckpttool.convert(source, tmp_path / "out", "hf", dtype=dtype)
    expected = {"a.weight": values.to(dtype), "b.bias": torch.ones(3, dtype=dtype)}
    assert_same(load_file(tmp_path / "out/model.safetensors"), expected)
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())


@pytest.mark.parametrize("scale", [torch.tensor(0.3), torch.rand(6, 1), torch.arange(120, 126).byte()[:, None]])
def test_other_scales(scale, tmp_path):
    weight = torch.randn(6, 5).to(FP8)
    source = folder(tmp_path / "in", {"a.weight": weight, "a.weight_scale": scale})
    ckpttool.convert(source, tmp_path / "out", "safetensors", dtype="fp32", device="torch:cpu")
    factor = scale if scale.is_floating_point() else (scale.float() - 127).exp2()
    assert_same(load_file(tmp_path / "out"), {"model/a.weight": weight.float() * factor})


def test_a_known_family_goes_on_to_other_formats_and_takes_an_adapter(tmp_path):
    lora = case("peft/lora-adapter")
    tensors = load_file(lora.folder / "base/model.safetensors")
    for name in [name for name in tensors if "_proj" in name]:
        tensors[name], tensors[f"{name}_scale_inv"], _ = quantised(tensors[name].shape, (6, 6))
    source = folder(tmp_path / "in", tensors, (6, 6), json.loads((lora.folder / "base/config.json").read_text()))
    ckpttool.convert(source, tmp_path / "copy.pt", "torch")
    ckpttool.convert(source, tmp_path / "hf", "hf", dtype="fp32")
    ckpttool.convert(tmp_path / "copy.pt", tmp_path / "megatron", "megatron", dtype="fp32")
    assert ckpttool.diff(tmp_path / "hf", tmp_path / "megatron", only="model").equal
    for base in ("in", "hf"):
        ckpttool.convert(
            lora.checkpoint, tmp_path / f"{base}+", "hf", dtype="bf16", merge_lora=True, base=tmp_path / base
        )
    assert ckpttool.diff(tmp_path / "in+", tmp_path / "hf+").equal


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"a.weight_scale_inv": None}, "tensor-missing"),
        ({"a.weight": None}, "tensor-missing"),
        ({"a.weight_scale_inv": torch.ones(2, 2)}, "layout-mismatch"),
        ({"a.weight_scale_inv": torch.full((3, 3), torch.nan)}, "value-nonfinite"),
        ({"a.weight": torch.ones(9, 9)}, "format-remark"),
    ],
)
def test_verify_pairs_each_weight_with_its_scale(change, code, tmp_path):
    weight, scale, _ = quantised((9, 9), (4, 4))
    tensors = {"a.weight": weight, "a.weight_scale_inv": scale} | change
    source = folder(tmp_path / "in", {name: t for name, t in tensors.items() if t is not None}, (4, 4))
    assert [finding.code for finding in ckpttool.verify(source).findings] == [code]


def test_nothing_is_guessed(tmp_path):
    weight, scale, _ = quantised((9, 9), (4, 4))
    tensors = {"a.weight": weight, "a.weight_scale_inv": scale}
    attempts = {
        "--dtype bfloat16": (tensors, (4, 4), None),
        "weight_block_size": (tensors, None, "bf16"),
        "another quantisation": (tensors | {"a.weight_zero_point": torch.ones(1)}, (4, 4), "bf16"),
        "no scale": ({"a.weight": weight}, (4, 4), "bf16"),
    }
    for number, (cause, (held, block, dtype)) in enumerate(attempts.items()):
        with pytest.raises(ckpttool.CkpttoolError, match=cause):
            ckpttool.convert(folder(tmp_path / str(number), held, block), tmp_path / "out", "hf", dtype=dtype)
    assert not (tmp_path / "out").exists()
