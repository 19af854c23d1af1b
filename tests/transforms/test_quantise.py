"""Dequantises and quantises FP8 and MXFP4, against plain torch computations."""

import json
import tracemalloc

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpttool
from ckpttool.engine.workers import Workers

FP8, FP4 = torch.float8_e4m3fn, torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
EXPERTS = "model.layers.0.mlp.experts.down_proj"


def folder(path, tensors, **quantization):
    path.mkdir()
    config = {"model_type": "own", "dtype": "bfloat16"} | (
        {"quantization_config": quantization} if quantization else {}
    )
    (path / "config.json").write_text(json.dumps(config))
    save_file(tensors, path / "model.safetensors")
    return path


def converted(source, out, **options):
    ckpttool.convert(source, out, "hf", **options)
    return load_file(out / "model.safetensors")


def bits(tensors):
    return {name: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).numpy().tobytes()) for name, t in tensors.items()}


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def spread(scale, block, shape):
    scale = torch.exp2(scale.float() - 127) if scale.dtype is torch.uint8 else scale.float()
    return scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]


def fp8_model(path, shape, block, kind):
    scale = randn(*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])).abs() / 100 + 1e-4
    scale = (scale.log2().ceil() + 127).byte() if kind is torch.uint8 else scale.to(kind)
    weight = (randn(*shape) * 150).clamp(-448, 448).to(FP8)
    tensors = {"a.weight": weight, "a.weight_scale_inv": scale, "a.input_scale": torch.tensor(0.25)}
    tensors |= {"norm.weight": randn(8).bfloat16(), "gate.e_score_correction_bias": randn(4)}
    return folder(path, tensors, quant_method="fp8", weight_block_size=block), tensors


SCHEMES = [
    ((300, 130), (128, 128), torch.float32),
    ((256, 256), (128, 128), torch.bfloat16),
    ((3, 40, 70), (16, 32), torch.float32),
    ((1100, 2048), (1, 32), torch.uint8),
    ((700, 900), (700, 900), torch.float32),
]


@pytest.mark.parametrize(("shape", "block", "kind"), SCHEMES)
def test_fp8_comes_back_bit_for_bit(shape, block, kind, tmp_path):
    published, tensors = fp8_model(tmp_path / "fp8", shape, block, kind)
    converted(published, tmp_path / "bf16", dtype="bf16")
    assert bits(converted(tmp_path / "bf16", tmp_path / "again", quantise_like=published)) == bits(tensors)
    assert json.loads((tmp_path / "again/config.json").read_text()) == json.loads(
        (published / "config.json").read_text()
    )


@pytest.mark.parametrize("growth", [0.0001, 30])
@pytest.mark.parametrize(("shape", "block", "kind"), SCHEMES)
def test_trained_weights_get_scales_that_fit_them(shape, block, kind, growth, tmp_path):
    published, _ = fp8_model(tmp_path / "fp8", shape, block, kind)
    tuned = randn(*shape) * growth
    source = folder(tmp_path / "tuned", {"a.weight": tuned, "norm.weight": randn(8)})
    got = converted(source, tmp_path / "out", quantise_like=published)
    scales = spread(got["a.weight_scale_inv"], block, shape)
    assert bits({"w": got["a.weight"]}) == bits({"w": (tuned / scales).clamp(-448, 448).to(FP8)})
    assert (got["a.weight"].float() * scales - tuned).norm() / tuned.norm() < 2**-5
    assert (tuned / scales).abs().max() < 448 * 1.01
    assert got["norm.weight"].dtype is torch.bfloat16


def mxfp4_model(path, experts, rows, groups):
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (experts, rows, groups, 16), generator=generator).byte()
    blocks[0, 0] &= 0x99  # groups that do not use their range
    scales = torch.randint(110, 130, (experts, rows, groups), generator=generator).byte()
    return folder(path, {f"{EXPERTS}_blocks": blocks, f"{EXPERTS}_scales": scales}, quant_method="mxfp4")


def from_mxfp4(tensors):
    blocks, scales = (tensors[f"{EXPERTS}_{part}"].long() for part in ("blocks", "scales"))
    values = torch.stack([FP4[blocks & 15], FP4[blocks >> 4]], -1).flatten(-2) * torch.exp2(scales - 127.0)[..., None]
    return values.flatten(-2).transpose(1, 2).contiguous()


@pytest.mark.parametrize("size", [(2, 5, 3), (2, 700, 30)])
def test_mxfp4_comes_back_with_the_same_values(size, tmp_path):
    published = mxfp4_model(tmp_path / "fp4", *size)
    values = from_mxfp4(load_file(published / "model.safetensors"))
    assert bits(converted(published, tmp_path / "bf16", dtype="bf16")) == bits({EXPERTS: values.bfloat16()})
    again = converted(tmp_path / "bf16", tmp_path / "again", quantise_like=published)
    assert bits({"w": from_mxfp4(again)}) == bits({"w": values})


@pytest.mark.parametrize("memory", [76 << 20, 256 << 20])
def test_an_mxfp4_expert_is_read_once(memory, tmp_path, bytes_read):
    published = mxfp4_model(tmp_path / "fp4", 2, 1024, 96)
    got = converted(published, tmp_path / "bf16", dtype="bf16", max_memory=memory, workers=2)
    assert bytes_read() < 1.2 * (published / "model.safetensors").stat().st_size
    assert torch.equal(got[EXPERTS], from_mxfp4(load_file(published / "model.safetensors")).bfloat16())


@pytest.mark.parametrize("memory", [80 << 20, 128 << 20, None])
def test_the_experts_of_all_open_files_fit_in_the_planned_memory(memory):
    planned, expert = Workers.within(memory, 8), 9 << 20
    workers = planned.revisiting(expert)
    assert workers.memory == planned.memory and workers.most_files * expert < workers.shared_bytes


def test_mxfp4_takes_the_nearest_value(tmp_path):
    tuned, published = randn(2, 96, 5), mxfp4_model(tmp_path / "fp4", 2, 5, 3)
    got = converted(folder(tmp_path / "tuned", {EXPERTS: tuned}), tmp_path / "out", quantise_like=published)
    scales = torch.exp2(got[f"{EXPERTS}_scales"] - 127.0).repeat_interleave(32, -1).transpose(1, 2)
    nearest = (tuned[..., None] - FP4 * scales[..., None]).abs().amin(-1)
    assert torch.equal((from_mxfp4(got) - tuned).abs(), nearest)
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]).repeat(12).reshape(1, 96, 1).expand(2, 96, 5)
    even = converted(
        folder(tmp_path / "ties", {EXPERTS: ties.contiguous()}), tmp_path / "even", quantise_like=published
    )
    assert from_mxfp4(even)[0, :8, 0].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]
    largest = (tuned / scales).abs().unflatten(1, (3, 32)).amax(2)
    assert ((largest > 3) & (largest <= 6)).all()


def test_mxfp4_without_its_scales_is_damaged(tmp_path):
    tensors = load_file(mxfp4_model(tmp_path / "fp4", 2, 5, 3) / "model.safetensors")
    del tensors[f"{EXPERTS}_scales"]
    assert [f.code.value for f in ckpttool.verify(folder(tmp_path / "lost", tensors)).findings] == ["tensor-missing"]


@pytest.mark.parametrize(
    ("tensors", "options", "cause"),
    [
        ({"a.weight": torch.full((8, 8), float("inf"))}, {}, "NaN or infinity"),
        ({"a.weight": torch.ones(8, 9)}, {}, r"has a.weight as \[8, 8\]"),
        ({"b.weight": torch.ones(8, 8)}, {}, "another model"),
        ({"a.weight": torch.ones(8, 8)}, {"to": "dcp"}, "does not apply"),
        ({"a.weight": torch.ones(8, 8)}, {"dtype": "bf16"}, "--dtype does not apply"),
    ],
)
def test_what_cannot_be_quantised_is_refused(tensors, options, cause, tmp_path):
    published, _ = fp8_model(tmp_path / "fp8", (8, 8), (4, 4), torch.float32)
    with pytest.raises(ckpttool.UsageError, match=cause):
        ckpttool.convert(
            folder(tmp_path / "in", tensors), tmp_path / "out", **{"to": "hf"} | options, quantise_like=published
        )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("scheme", ["fp8", "mxfp4"])
def test_memory_does_not_follow_the_size_of_a_weight(scheme, tmp_path):
    """The weight has 128 MiB in float32."""
    if scheme == "fp8":
        tensors = {"a.weight": torch.ones(8192, 4096, dtype=FP8), "a.weight_scale_inv": torch.ones(64, 32)}
        published = folder(tmp_path / "in", tensors, quant_method="fp8", weight_block_size=[128, 128])
    else:
        published = mxfp4_model(tmp_path / "in", 4, 2048, 128)
    tracemalloc.start()
    ckpttool.convert(published, tmp_path / "out", "hf", quantise_like=published, workers=1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 64 << 20


def test_a_matrix_that_the_scheme_lacks_is_refused(tmp_path):
    published, _ = fp8_model(tmp_path / "fp8", (8, 8), (4, 4), torch.float32)
    source = folder(tmp_path / "in", {"a.weight": torch.ones(8, 8), "score.weight": torch.ones(1, 8)})
    with pytest.raises(ckpttool.UsageError, match=r"does not have score\.weight"):
        ckpttool.convert(source, tmp_path / "out", "hf", quantise_like=published)
