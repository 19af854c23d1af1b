"""A setting of the wrong type is refused with our own error, by the API too, and nothing is written."""

import json

import pytest
import torch

import ckpttool
from tests.corpus import case


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_type", {}),
        ("vocab_size", [[]]),
        ("rope_parameters", [[]]),
        ("rms_norm_eps", "x"),
        ("hidden_size", "8"),
        ("attention_dropout", "none"),
    ],
)
def test_in_a_model_s_config(key, value, tmp_path):
    root = case("hf/qwen2-tied-bf16").copy(tmp_path)
    config = json.loads((root / "config.json").read_text())
    (root / "config.json").write_text(json.dumps(config | {key: value}))
    with pytest.raises(ckpttool.UsageError, match=f"config has {key} = .*: expected "):
        ckpttool.convert(root, tmp_path / "out", "megatron")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("theta", [None, "1e6"])
def test_in_the_base_of_its_rotation(theta, tmp_path):
    root = case("hf/qwen2-tied-bf16").copy(tmp_path)
    config = json.loads((root / "config.json").read_text())
    (root / "config.json").write_text(
        json.dumps(config | {"rope_theta": None, "rope_parameters": {"rope_theta": theta}})
    )
    with pytest.raises(ckpttool.UsageError, match="config has rope_theta = "):
        ckpttool.convert(root, tmp_path / "out", "megatron")


def test_in_a_job_s_pickled_settings(tmp_path):
    root = case("deepspeed/zero3_bf16_dp3").copy(tmp_path)
    for path in root.rglob("*model_states.pt"):
        state = torch.load(path, weights_only=False)
        state["ds_config"]["gradient_accumulation_steps"] = "many"
        torch.save(state, path)
    with pytest.raises(ckpttool.UnsupportedError, match=r"a setting of .*many"):
        ckpttool.reshard(root, tmp_path / "out", dp=2)
    assert not (tmp_path / "out").exists()
