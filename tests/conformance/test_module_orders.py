"""The numbered state of a single-process Trainer goes to the right weight, by the order in the table of classes."""

import pytest
import torch
from safetensors.torch import load_file

import ckpttool
from tests.judges import judge

DENSE = "llama mistral qwen2 qwen3 smollm3 gemma gemma2 gemma3_text olmo2 olmo3 granite cohere cohere2 phi3 glm4 gpt2"
OTHERS = "mixtral qwen2_moe qwen3_moe olmoe gpt_oss deepseek_v3 glm4_moe qwen3_5_text gemma3 opt xglm gpt_neox"
TYPES = f"{DENSE} {OTHERS}".split()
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
