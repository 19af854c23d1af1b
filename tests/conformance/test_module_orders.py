"""The numbered state of a single-process Trainer goes to the right weight, in every model whose order we claim."""

import pytest
import torch
import yaml
from safetensors.torch import load_file

import ckpttool
from tests.corpus import ROOT
from tests.judges import judge

ORDERS = yaml.safe_load(next((ROOT / "ckpttool").rglob("module_orders.yaml")).read_text())["orders"]
TYPES = sorted({model_type for order in ORDERS for model_type in order["model_types"].split()})
KINDS = {
    "torch": [*TYPES, "llama+dora", "gemma3+dora", "gemma3_text+head", "llama+embedding", "llama+bias"],
    "transformers-4": [model_type for model_type in TYPES if model_type not in ("qwen3_5_text", "gemma3")],
}


def moments_by_name(folder):
    saved = torch.load(folder / "optimizer.pt", weights_only=True)
    named = (pair for g in saved["param_groups"] for pair in zip(g["param_names"], g["params"], strict=True))
    return {name: saved["state"][number]["exp_avg"] for name, number in named}


@pytest.mark.parametrize("launcher", KINDS)
def test_each_moment_finds_its_weight(launcher, tmp_path):
    judge(launcher, "field/save_model_types.py", tmp_path, *KINDS[launcher])
    for kind in KINDS[launcher]:
        out, truth = tmp_path / "out" / kind, load_file(tmp_path / f"{kind}.safetensors")
        ckpttool.convert(tmp_path / kind, out, "trainer")
        found = [moments_by_name(out)] + ([] if "+" in kind else [load_file(out / "model.safetensors")])
        for tensors in found:
            assert [name for name in truth if name not in tensors or not tensors[name].equal(truth[name])] == [], kind
