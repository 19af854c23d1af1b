"""DoRA, fused experts, a multimodal base and a 4-bit base. peft makes each adapter, and its logits are the truth."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpttool
from tests.corpus import differing, raw_tensors, snapshot
from tests.discovery.layouts import edit
from tests.judges import judge
from tests.transforms.test_lora import CONFIG, WEIGHTS, edit_json

EXPERTS = ["qwen3-moe", "mixtral", "mixtral-square", "gpt-oss", "gpt-oss-square"]
FOUR_BITS = ["nf4", "nf4-double", "fp4"]
KINDS = ["dora", "dora-gpt2", *EXPERTS, "gemma3", "gemma3-head", "nf4-gpt2", *FOUR_BITS]
SCRIPT, MODEL = "field/adapter_kinds.py", "model.safetensors"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("kinds")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")  # bitsandbytes looks for kernels on the hub
        judge("torch", SCRIPT, "save", root)
        for kind in (root / name for name in KINDS):
            job, config = kind / "job.safetensors", kind / "adapter" / CONFIG
            ckpttool.convert(job, kind / "extracted", "peft", config=config)
            ckpttool.convert(kind / "adapter", kind / "merged-adapter", "hf", merge_lora=True)
            ckpttool.convert(job, kind / "merged-job", "hf", merge_lora=True, base=kind / "base", config=config)
        return root, json.loads(judge("torch", SCRIPT, "check", root).splitlines()[-1])


@pytest.mark.parametrize("kind", KINDS)
def test_each_output_computes_what_peft_did(kind, made):
    gaps = dict(made[1][kind])
    assert gaps.pop("base") > 1e-2
    assert gaps.keys() == {"extracted", "merged-adapter", "merged-job"}
    assert max(gaps.values()) < 2e-5, gaps


@pytest.mark.parametrize("kind", KINDS)
def test_the_extracted_adapter_is_pefts_and_all_is_healthy(kind, made):
    root = made[0] / kind
    assert differing(raw_tensors(root / "extracted" / WEIGHTS), raw_tensors(root / "adapter" / WEIGHTS)) == []
    for folder in ("adapter", "merged-adapter"):
        assert ckpttool.verify(root / folder).findings == ()


@pytest.mark.parametrize("kind", [*EXPERTS, "gemma3"])
def test_a_merge_keeps_the_names_of_the_base(kind, made):
    root = made[0] / kind
    assert load_file(root / "merged-adapter" / MODEL).keys() == load_file(root / "base" / MODEL).keys()


def test_names_of_transformers_4_in_the_base_and_in_the_adapter(made, tmp_path):
    def older(weights):
        renamed = {
            re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", n): t for n, t in weights.items()
        }
        weights.clear()
        weights.update(renamed)

    root = made[0] / "gemma3"
    for folder, file in (("base", MODEL), ("adapter", WEIGHTS), ("merged-adapter", MODEL)):
        edit(shutil.copytree(root / folder, tmp_path / folder) / file, older)
    for number, adapter in enumerate([root / "adapter", tmp_path / "adapter"]):
        ckpttool.convert(adapter, out := tmp_path / str(number), "hf", merge_lora=True, base=tmp_path / "base")
        assert differing(raw_tensors(out / MODEL), raw_tensors(tmp_path / "merged-adapter" / MODEL)) == []


@pytest.mark.parametrize("kind", FOUR_BITS)
def test_4_bits_are_decoded_as_bitsandbytes_does(kind, made, tmp_path):
    root = made[0] / kind
    adapter = shutil.copytree(root / "adapter", tmp_path / "adapter")
    kept = {name: t for name, t in load_file(adapter / WEIGHTS).items() if "magnitude" not in name}
    save_file({name: t * 0 for name, t in kept.items()}, adapter / WEIGHTS)
    edit_json(adapter / CONFIG, use_dora=False)
    report = ckpttool.convert(adapter, tmp_path / "out", "hf", merge_lora=True)
    assert "dequantised" in "".join(report.assumptions)
    got, expected = load_file(tmp_path / "out" / MODEL), load_file(root / "truth.safetensors")
    del expected["logits"]
    assert expected
    torch.testing.assert_close({name: got[name] for name in expected}, expected, rtol=0, atol=0)


def test_a_4_bit_base_without_its_scales_is_damaged(made, tmp_path):
    base = shutil.copytree(made[0] / "nf4/base", tmp_path / "base")
    edit(base / MODEL, lambda weights: weights.pop("model.layers.1.mlp.up_proj.weight.absmax"))
    with pytest.raises(ckpttool.DamagedError, match=r"up_proj\.weight\.absmax"):
        ckpttool.convert(made[0] / "nf4/adapter", tmp_path / "out", "hf", merge_lora=True, base=base)


@pytest.mark.parametrize("kind", ["dora", "qwen3-moe", "nf4"])
def test_a_target_that_cuts_the_merge_gets_the_same_bits(kind, made, tmp_path):
    root = made[0] / kind
    ckpttool.convert(root / "adapter", tmp_path / "out", "megatron", merge_lora=True, tp=2)
    assert ckpttool.diff(root / "merged-adapter", tmp_path / "out", only="model").equal


def test_the_tensors_tell_dora_and_not_which_experts_are_adapted(made, tmp_path):
    ckpttool.convert(made[0] / "dora-gpt2/job.safetensors", tmp_path / "dora", "peft", settings={"lora_alpha": 5})
    ckpttool.convert(tmp_path / "dora", tmp_path / "merged", "hf", merge_lora=True, base=made[0] / "dora-gpt2/base")
    assert snapshot(tmp_path / "merged") == snapshot(made[0] / "dora-gpt2/merged-adapter")
    with pytest.raises(ckpttool.UsageError, match="which parameter"):
        ckpttool.convert(made[0] / "mixtral/job.safetensors", tmp_path / "out", "peft", settings={"lora_alpha": 5})


@pytest.mark.parametrize("kind", ["dora", "mixtral"])
def test_a_lost_magnitude_or_wrapper_is_not_merged(kind, made, tmp_path):
    adapter = shutil.copytree(made[0] / kind / "adapter", tmp_path / "adapter")
    lost = re.compile(r"layers\.0\..*(q_proj\.lora_magnitude|experts\.base_layer)")
    edit(adapter / WEIGHTS, lambda weights: [weights.pop(name) for name in list(weights) if lost.search(name)])
    with pytest.raises(ckpttool.CkpttoolError, match=r"lacks the magnitude|do not fit"):
        ckpttool.convert(adapter, tmp_path / "out", "hf", merge_lora=True)
