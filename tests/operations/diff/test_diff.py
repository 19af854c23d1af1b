import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpttool
from tests import damage
from tests.corpus import case, config_file


def pair(tmp_path, first, second):
    torch.save(first, tmp_path / "a.pt")
    torch.save(second, tmp_path / "b.pt")
    return tmp_path / "a.pt", tmp_path / "b.pt"


def test_each_kind_of_change(tmp_path, run):
    ones = torch.ones(2, 3)
    first = {"same": ones, "gone": ones + 1, "turned": ones + 2, "half": ones + 3, "moved": torch.tensor([2.0, 4.0])}
    second = {
        "same": ones,
        "new": ones + 1,
        "turned": (ones + 2).t(),
        "half": (ones + 3).half(),
        "moved": torch.tensor([2.0, 5.0]),
    }
    paths = pair(
        tmp_path,
        {"model": first, "step": 1, "notes": {"x": [1, 2]}},
        {"model": second, "step": 2, "notes": {"x": [1, 3]}},
    )
    report = ckpttool.diff(*paths)
    assert {c.key: (c.change, c.elements, c.max_abs, c.max_rel) for c in report.tensors} == {
        "model/gone": ("missing", None, None, None),
        "model/new": ("added", None, None, None),
        "model/turned": ("reshaped", None, None, None),
        "model/half": ("dtype", 0, 0, 0),
        "model/moved": ("values", 1, 1, 0.2),
    }
    assert [(c.path, c.a, c.b) for c in report.state] == [("step", 1, 2), ("other.notes.x.1", 2, 3)]
    result = run("diff", *paths)
    assert result.exit_code == 1
    assert result.stdout.startswith("Different: 3 tensors compared, 1 only in A, 1 reshaped")
    assert json.loads(run("diff", *paths, "--json").stdout)["equal"] is False


@pytest.mark.parametrize(
    ("a", "b", "options", "equal"),
    [
        (0.0, -0.0, {}, False),
        (0.0, -0.0, {"atol": 0}, True),
        (float("nan"), float("nan"), {}, True),
        (float("nan"), 1.0, {"atol": 1e9}, False),
        (1.0, float("inf"), {"rtol": 1}, False),
        (1.0, 1.5, {"atol": 0.5}, True),
        (1.0, 1.5, {"atol": 0.49}, False),
        (1.0, 2.0, {"rtol": 0.5}, True),
        (2.0, 1.0, {"rtol": 0.5}, False),
        (2**60, 2**60 + 1, {"atol": 0.5}, False),
    ],
)
def test_exact_by_default_and_within_a_tolerance_on_request(a, b, options, equal, tmp_path):
    assert ckpttool.diff(*pair(tmp_path, {"w": torch.tensor([a])}, {"w": torch.tensor([b])}), **options).equal is equal


def test_only_selects_roles(tmp_path):
    source = case("deepspeed/zero2_bf16_dp2")
    root = source.copy(tmp_path)
    damage.save_instead(spot := damage.spots(root, "exp_avg")[0], lambda value: value + 1)
    assert ckpttool.diff(source.checkpoint, root, only=["model", "state"]).equal
    assert [change.key for change in ckpttool.diff(source.checkpoint, root, only="exp_avg").tensors] == [spot.key]
    with pytest.raises(ckpttool.UsageError, match="neither checkpoint has that role"):
        ckpttool.diff(source.checkpoint, root, only="weights")


def test_two_copies_of_the_same_damage_are_not_called_equal(tmp_path):
    root = case("dcp/fsdp2-dp3").copy(tmp_path)
    spot = damage.spots(root, "model")[0]
    damage.flip(spot.path, spot.offset)
    report = ckpttool.diff(root, root)
    assert (report.equal, report.tensors, report.findings[0].tensors) == (False, (), (spot.key,))


def test_across_frameworks_without_the_padding(tmp_path):
    source = case("hf/llama-sharded").checkpoint
    ckpttool.convert(source, tmp_path / "megatron", "megatron", tp=2)
    assert ckpttool.open(tmp_path / "megatron")["model/output_layer.weight"].shape[0] > 37
    report = ckpttool.diff(source, tmp_path / "megatron")
    assert (report.equal, report.compared) == (True, 21)


def test_names_of_two_frameworks_need_a_model(tmp_path):
    titan = case("dcp/torchtitan-0.4-dp2")
    config = config_file(titan, tmp_path)
    ckpttool.convert(titan.checkpoint, tmp_path / "fsdp", "dcp", config=config)
    with pytest.raises(ckpttool.UsageError, match="--config"):
        ckpttool.diff(titan.checkpoint, tmp_path / "fsdp")
    assert ckpttool.diff(titan.checkpoint, tmp_path / "fsdp", config=config).equal


def interleave(w):
    for part in "qk":
        rows = w[f"self_attn.{part}_proj"]
        w[f"self_attn.{part}_proj"] = rows.view(-1, 2, 3, 24).transpose(1, 2).reshape(rows.shape)


def regroup(w):
    names = [f"self_attn.{part}_proj" for part in "qkv"]
    grouped = torch.cat([w[name].view(2, -1, 24) for name in names], 1).view(-1, 24)
    w.update(zip(names, (part.clone() for part in grouped.split([24, 12, 12])), strict=True))


def swap(w):
    w["mlp.gate_proj"], w["mlp.up_proj"] = w["mlp.up_proj"], w["mlp.gate_proj"]


@pytest.mark.parametrize(
    ("mistake", "cause"), [(interleave, "RoPE"), (regroup, "regrouping QKV"), (swap, "gate and up")]
)
def test_a_wrong_layout_is_named(mistake, cause, tmp_path):
    source = case("hf/llama-sharded").checkpoint
    weights = {name: t for path in source.glob("*.safetensors") for name, t in load_file(path).items()}
    layer = {name[15:-7]: t for name, t in weights.items() if name.startswith("model.layers.1.")}
    mistake(layer)
    save_file(
        weights | {f"model.layers.1.{name}.weight": t for name, t in layer.items()}, tmp_path / "model.safetensors"
    )
    shutil.copy(source / "config.json", tmp_path)
    for sides in ((source, tmp_path), (tmp_path, source)):
        (said,) = ckpttool.diff(*sides).likely_causes
        assert cause in said
        assert said.startswith("model.layers.1.")


def test_weights_that_a_config_ties_are_compared_under_each_name(tmp_path):
    names = ("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head")
    (folder := tmp_path / "t5").mkdir()
    (folder / "config.json").write_text('{"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}')
    torch.save({"shared.weight": torch.ones(4, 2)}, folder / "pytorch_model.bin")
    torch.save(held := {f"{name}.weight": torch.ones(4, 2) for name in names}, tmp_path / "same.pt")
    torch.save(held | {"lm_head.weight": torch.zeros(4, 2)}, tmp_path / "other.pt")
    assert ckpttool.diff(folder, tmp_path / "same.pt")
    assert [change.key for change in ckpttool.diff(folder, tmp_path / "other.pt").tensors] == ["model/lm_head.weight"]
