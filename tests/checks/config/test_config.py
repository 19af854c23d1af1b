"""Tensors against the Hugging Face config beside them: each way to lose a part fails, and unusual models do not."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ckpttool
from ckpttool import Check, Status
from ckpttool.checks.config import ConfigCheck
from tests import damage
from tests.corpus import case

MISSING, SHAPE, WRAPPED, REMARK = (
    f"config-{code}" for code in ("tensor-missing", "shape-mismatch", "name-wrapped", "remark")
)
UNKNOWN = {"model_type": "of_tomorrow"}


def as_it_is(weights):
    return weights


def without(pattern):
    return lambda weights: {name: w for name, w in weights.items() if not re.search(pattern, name)}


def renamed(pattern, new):
    return lambda weights: {re.sub(pattern, new, name): w for name, w in weights.items()}


def changed(pattern, change):
    return lambda weights: {name: change(w) if re.search(pattern, name) else w for name, w in weights.items()}


def with_copy(pattern, new):
    return lambda weights: weights | renamed(pattern, new)(weights)


def halved(weight):
    return weight[: len(weight) // 2]


def gptq(weights):
    """Of the first layer alone."""
    packed = renamed(r"(\.0\..*_proj)\.weight", r"\1.qweight")(weights)
    packed = changed("qweight", lambda weight: np.ones((2, len(weight)), np.int32))(packed)
    return packed | {name.replace("qweight", "scales"): np.ones((1, 4), "f2") for name in packed if "qweight" in name}


def report_on(source, change, settings, folder):
    original = case(f"hf/{source}").checkpoint
    weights = {name: w for file in original.glob("*.safetensors") for name, w in load_file(file).items()}
    save_file(change(weights), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((original / "config.json").read_text()) | settings))
    return ckpttool.verify(folder, quick=True)


@pytest.mark.parametrize(
    ("source", "change", "settings", "code", "named"),
    [
        ("llama-sharded", without(r"layers\.1\."), {}, MISSING, "model.layers.1"),
        ("llama-sharded", without(r"layers\.0\."), UNKNOWN, MISSING, "model.layers.0"),
        ("llama-sharded", without(r"layers\."), {}, MISSING, "model.layers.0"),
        ("llama-sharded", as_it_is, {"num_hidden_layers": 10**12}, MISSING, "model.layers.2"),
        ("llama-sharded", as_it_is, {"num_hidden_layers": 1}, REMARK, "model.layers.1"),
        ("gpt2", without(r"h\.1\."), {}, MISSING, "transformer.h.1"),
        ("gpt2", without(r"h\.1\.ln_2\.bias"), {}, MISSING, "h.1.ln_2.bias"),
        ("llama-sharded", without(r"1\.mlp\.up_proj"), UNKNOWN, MISSING, "1.mlp.up_proj"),
        ("llama-sharded", without("v_proj"), {}, MISSING, "v_proj"),
        ("llama-sharded", without(r"model\.norm"), {}, MISSING, "model.norm"),
        ("llama-sharded", without("embed_tokens"), {}, MISSING, "embed_tokens"),
        ("llama-sharded", without("lm_head"), {}, MISSING, "lm_head"),
        ("llama-sharded", without("lm_head"), UNKNOWN, MISSING, "lm_head"),
        ("qwen3", without("[qk]_norm"), {}, MISSING, "q_norm"),
        ("llama-sharded", changed("proj", lambda w: np.empty(0, w.dtype)), UNKNOWN, SHAPE, "q_proj"),
        ("llama-sharded", changed("q_proj", halved), {}, SHAPE, "q_proj"),
        ("llama-sharded", changed("embed_tokens", halved), UNKNOWN, SHAPE, "embed_tokens"),
        ("llama-sharded", as_it_is, UNKNOWN | {"hidden_size": 4096}, SHAPE, "o_proj"),
        ("llama-sharded", renamed("^", "_orig_mod."), {}, WRAPPED, "embed_tokens"),
        ("llama-sharded", renamed("^", "module."), UNKNOWN, WRAPPED, "embed_tokens"),
        ("llama-sharded", renamed("^", "base_model.model."), {}, WRAPPED, "embed_tokens"),
        ("llama-sharded", renamed(r"\.mlp", "._checkpoint_wrapped_module.mlp"), {}, WRAPPED, "up_proj"),
        ("mixtral", without(r"experts\.[23]\."), {}, MISSING, "block_sparse_moe.experts.2"),
        (
            "mixtral",
            without(r"experts\.[23]\."),
            UNKNOWN | {"num_local_experts": 2},
            MISSING,
            "block_sparse_moe.experts.2",
        ),
        ("mixtral", without(r"experts\.1\.w2"), UNKNOWN, MISSING, "experts.1.w2"),
        ("qwen3-moe-fused", changed("experts", halved), {}, SHAPE, "gate_up_proj"),
        ("gpt2", without(r"mlp\.c_proj\.bias"), {}, MISSING, "h.0.mlp.c_proj.bias"),
        ("gpt2", changed(r"c_attn\.weight", lambda w: halved(w.T).T.copy()), {}, SHAPE, "c_attn"),
        ("mixtral", changed(r"experts\.\d\.w1", halved), {}, SHAPE, "w1"),
        ("qwen3-moe", without(r"experts\."), {}, MISSING, "mlp.experts"),
        ("qwen3-moe", as_it_is, {"model_type": "glm4_moe"}, MISSING, "e_score_correction_bias"),
        ("qwen3-moe", as_it_is, UNKNOWN | {"topk_method": "noaux_tc"}, MISSING, "e_score_correction_bias"),
    ],
)
def test_a_fault_is_named(source, change, settings, code, named, tmp_path):
    findings = report_on(source, change, settings, tmp_path).findings
    assert {finding.code.value for finding in findings} == {code}
    assert any(named in f"{finding.message} {finding.tensors}" for finding in findings)


@pytest.mark.parametrize(
    ("source", "change", "settings"),
    [
        ("llama-sharded", without("lm_head"), {"tie_word_embeddings": True}),
        ("llama-sharded", without("embed_tokens"), {"tie_word_embeddings": True}),
        ("llama-sharded", without("lm_head"), {"architectures": ["LlamaModel"]}),
        ("llama-sharded", renamed("lm_head", "score"), {"architectures": ["LlamaForSequenceClassification"]}),
        ("llama-sharded", renamed(r"^model\.", ""), {}),
        ("llama-sharded", gptq, {}),
        ("llama-sharded", changed("proj", lambda w: w.reshape(-1, 1)[::4].copy()), {}),
        ("llama-sharded", with_copy(r"layers\.1\.mlp", "layers.2.eh"), {"num_nextn_predict_layers": 1}),
        ("llama-sharded", as_it_is, {"num_nextn_predict_layers": 1}),
        ("llama-sharded", without(r"1\.self_attn\.[kv]_"), UNKNOWN | {"num_kv_shared_layers": 1}),
        ("llama-sharded", renamed(r"1\.self_attn", "1.mamba"), UNKNOWN),
        ("gpt2", with_copy(r"transformer\.h\.0\.ln_1\.bias", "transformer.h.0.attn.masked_bias"), {}),
        ("gpt2", renamed(r"^transformer\.", ""), {}),
    ],
)
def test_an_unusual_model_is_healthy(source, change, settings, tmp_path):
    report = report_on(source, change, settings, tmp_path)
    assert (report.findings, report.checks[Check.CONFIG].status) == ((), Status.OK)


@pytest.mark.parametrize(
    ("pattern", "new"),
    [("^", "module."), (r"\.model\.model\.", ".model._orig_mod.model."), (r"\.0\.", ".0._checkpoint_wrapped_module.")],
)
def test_an_adapter_under_wrapped_names_fails_and_can_be_extracted_again(pattern, new, tmp_path):
    source = case("peft/lora-adapter")
    file = source.copy(tmp_path) / "adapter_model.safetensors"
    save_file(renamed(pattern, new)({name: w.copy() for name, w in load_file(file).items()}), file)
    assert [finding.code.value for finding in ckpttool.verify(file.parent).findings] == [WRAPPED]
    ckpttool.convert(file.parent, tmp_path / "out", "peft")
    assert ckpttool.diff(source.checkpoint, tmp_path / "out", only="model")


def test_the_note_says_what_was_not_checked(tmp_path):
    assert report_on("qwen3", as_it_is, {}, tmp_path).checks[Check.CONFIG].note == ""
    assert report_on("qwen3", as_it_is, UNKNOWN, tmp_path).checks[Check.CONFIG].note == "not checked: widths"
    sizeless = UNKNOWN | dict.fromkeys(("num_hidden_layers", "vocab_size"))
    assert report_on("qwen3", as_it_is, sizeless, tmp_path).checks[Check.CONFIG].status is Status.NOT_CHECKED


@pytest.mark.parametrize("name", ["fsdp_ranks/fsdp2-dp3", "deepspeed/hf_trainer_zero3_dp2"])
def test_a_trainers_own_files_are_held_to_the_config_whatever_wraps_the_names(name):
    def codes(change):
        names = change({tensor.name: tensor for tensor in checkpoint.role("model").values()})
        tensors = {f"model/{name}": replace(tensor, name=name) for name, tensor in names.items()}
        return [finding.code.value for finding in ConfigCheck(replace(checkpoint, tensors=tensors)).verdict().findings]

    checkpoint = damage.read(case(name).checkpoint)
    assert codes(renamed("^", "_orig_mod.")) == []
    assert codes(renamed("lm_head", "score")) == []  # a critic keeps its base's class
    assert codes(without(r"layers\.1\.")) == [MISSING]
    assert codes(lambda weights: without(r"^(?!.*lora)")(renamed("q_proj", "q_proj.lora_A")(weights))) == []


@pytest.mark.parametrize(
    ("name", "codes"), [("PerceiverForImageClassificationFourier", set()), ("PerceiverForMaskedLM", {SHAPE})]
)
def test_a_perceiver_is_as_wide_as_the_inputs_of_its_own_class(name, codes, tmp_path):
    key = "perceiver.encoder.cross_attention.attention.self.key.weight"
    save_file({key: np.ones((261, 261), "f4")}, tmp_path / "model.safetensors")
    config = {"model_type": "perceiver", "architectures": [name], "d_model": 32, "d_latents": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert {finding.code.value for finding in ckpttool.verify(tmp_path, quick=True).findings} & {SHAPE} == codes
