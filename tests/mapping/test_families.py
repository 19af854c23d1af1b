"""Families and namings. `conformance/test_hf.py` has transformers judge them by their logits."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpttool
from tests.corpus import ROOT, case, config_file, differing, each, exported, healthy_cases, snapshot

LLAMA = case("hf/llama-sharded")


def llama():
    weights = {name: t for path in LLAMA.checkpoint.glob("*.safetensors") for name, t in load_file(path).items()}
    return weights, json.loads((LLAMA.checkpoint / "config.json").read_text())


def folder(path, weights, config):
    path.mkdir()
    save_file(weights, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(config))
    return path


def documented_family(tmp_path):
    (tmp_path / "phi3.yaml").write_text(
        re.search(r"```yaml\n(.*?)```", (ROOT / "docs/families.md").read_text(), re.DOTALL)[1]
    )
    return tmp_path / "phi3.yaml"


@each(healthy_cases("hf"))
@pytest.mark.parametrize("to", ["dcp", "deepspeed"])
def test_a_training_target_has_the_names_that_transformers_has_in_memory(case, to, tmp_path):
    dtype = ckpttool.inspect(case.checkpoint).bytes_by_role["model"]
    ckpttool.convert(case.checkpoint, tmp_path / "out", to, dp=2, dtype=next(iter(dtype)))
    assert differing(exported(tmp_path / "out", tmp_path, weights_only=True), case.truth()) == []


def test_the_documented_family_converts_both_ways(tmp_path):
    weights, config = llama()
    for layer in range(2):
        for fused, parts in (
            ("self_attn.qkv_proj", ["self_attn.q", "self_attn.k", "self_attn.v"]),
            ("mlp.gate_up_proj", ["mlp.gate", "mlp.up"]),
        ):
            weights[f"model.layers.{layer}.{fused}.weight"] = torch.cat(
                [weights.pop(f"model.layers.{layer}.{p}_proj.weight") for p in parts]
            )
    phi = folder(tmp_path / "phi", weights, config | {"model_type": "phi3"})
    with pytest.raises(ckpttool.UsageError, match="phi3 is no known family"):
        ckpttool.convert(phi, tmp_path / "megatron", "megatron")
    family = documented_family(tmp_path)
    ckpttool.convert(phi, tmp_path / "megatron", "megatron", tp=2, family=family)
    assert ckpttool.diff(LLAMA.checkpoint, tmp_path / "megatron").equal
    ckpttool.convert(tmp_path / "megatron", tmp_path / "back", "hf", family=family, config=phi / "config.json")
    assert ckpttool.diff(phi, tmp_path / "back", only="model").equal
    assert json.loads((tmp_path / "back/config.json").read_text())["architectures"] == ["Phi3ForCausalLM"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("namings: {x: {rules: [{stored: a, join: zipped}]}}", r"in x, rules\[0\].join is 'zipped'"),
        ("namings: {x: {rules: [{stored: '{block}.a'}]}}", "{block} is unknown"),
        ("namings: {x: {rules: [{stored: a, trasnpose: true}]}}", "unknown field trasnpose"),
        ("namings: {x: {rules: [{stored: a, parts: []}]}}", "parts is"),
        ("families: {x: {saved: hf}}", "missing required field class"),
        ("families: {x: {class: X, saved: nowhere}}", "unknown naming nowhere"),
        ("tables: {}", "unknown field tables"),
        ("namings: [", "not valid YAML"),
    ],
)
def test_a_bad_family_file_is_refused(text, cause, tmp_path):
    (tmp_path / "f.yaml").write_text(text)
    with pytest.raises(ckpttool.UsageError, match=cause):
        ckpttool.convert(LLAMA.checkpoint, tmp_path / "out", "hf", family=tmp_path / "f.yaml")


@pytest.mark.parametrize(
    ("added", "removed", "config", "cause"),
    [
        ({"model.layers.0.self_attn.kv_a_proj_with_mqa.weight": torch.ones(2, 2)}, [], {}, "kv_a_proj_with_mqa"),
        (
            {"model.layers.1.self_attn.q_proj.bias": torch.ones(24)},
            [],
            {},
            "lacks model.layers.0.self_attn.q_proj.bias",
        ),
        ({}, ["model.layers.1.mlp.up_proj.weight"], {}, "model.layers.1.mlp.up_proj.weight"),
        ({}, ["lm_head.weight"], {}, "does not tie"),
        ({"lm_head.weight": torch.ones(37, 24).to(torch.float8_e4m3fn)}, [], {}, "scale"),
        ({}, [], {"num_key_value_heads": 4}, r"k_proj.weight has the shape \[12, 24\]"),
        ({}, [], {"model_type": "qwen2"}, "qwen2 class of transformers cannot"),
        ({}, [], {"num_hidden_layers": 3}, "3 layers"),
    ],
)
def test_what_cannot_be_expressed_is_refused_by_name(added, removed, config, cause, tmp_path):
    weights, usual = llama()
    source = folder(tmp_path / "in", {k: v for k, v in weights.items() if k not in removed} | added, usual | config)
    with pytest.raises(ckpttool.CkpttoolError, match=cause):
        ckpttool.convert(source, tmp_path / "out", "hf")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "gemma"}, "gemma is no known family"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "smollm3", "sliding_window": 4, "layer_types": ["sliding_attention"] * 2}, "layer_types"),
    ],
)
def test_what_no_family_computes_goes_only_where_it_keeps_its_names(config, cause, tmp_path):
    weights, usual = llama()
    source = folder(tmp_path / "in", weights, usual | config)
    with pytest.raises(ckpttool.CkpttoolError, match=cause):
        ckpttool.convert(source, tmp_path / "out", "megatron")
    ckpttool.convert(source, tmp_path / "out", "hf")
    assert ckpttool.diff(source, tmp_path / "out", only="model").equal


@pytest.mark.parametrize("equal", [True, False])
def test_a_head_is_dropped_only_if_it_equals_the_embedding(equal, tmp_path):
    weights, config = llama()
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["lm_head.weight"][-1, -1] += not equal
    ckpttool.convert(folder(tmp_path / "in", weights, config | {"tie_word_embeddings": True}), tmp_path / "out", "hf")
    assert ("lm_head.weight" in load_file(tmp_path / "out/model.safetensors")) is not equal
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"] is equal


def test_shards_index_and_tokenizer(tmp_path):
    source = LLAMA.copy(tmp_path)
    (source / "tokenizer.json").write_text('{"model": {}}')
    ckpttool.convert(source, tmp_path / "out", "hf", settings={"max_shard_size": "10KB"})
    files = snapshot(tmp_path / "out")
    assert files["tokenizer.json"] == b'{"model": {}}'
    index = json.loads(files["model.safetensors.index.json"])
    assert index["metadata"] == json.loads((source / "model.safetensors.index.json").read_text())["metadata"]
    assert index["weight_map"] == {
        n: f for f in files if f.endswith(".safetensors") for n in load_file(tmp_path / "out" / f)
    }
    assert len(set(index["weight_map"].values())) > 3


def test_an_export_converts_as_its_source_does(tmp_path):
    source = case("megatron/v021-llama-tp2-pp2").checkpoint
    ckpttool.convert(source, tmp_path / "x.h5", "hdf5")
    for name, path in (("direct", source), ("by-export", tmp_path / "x.h5")):
        ckpttool.convert(path, tmp_path / name, "hf")
    assert snapshot(tmp_path / "direct") == snapshot(tmp_path / "by-export")


def test_trained_padding_stays_unless_it_may_go(tmp_path):
    source = case("megatron/v021-tied-pp2-dp2-fully-reshardable")
    real, padded = source.facts["model"]["vocab"], source.facts["padded_vocab"]
    assert real < padded
    for name, options, rows in (("kept", {}, padded), ("cut", {"allow_loss": "vocab"}, real)):
        ckpttool.convert(source.checkpoint, tmp_path / name, "dcp", **options)
        assert ckpttool.open(tmp_path / name)["exp_avg/model.embed_tokens.weight"].shape[0] == rows
        assert ckpttool.diff(source.checkpoint, tmp_path / name).equal
    with pytest.raises(ckpttool.UsageError, match="--allow-loss vocab"):
        ckpttool.convert(source.checkpoint, tmp_path / "no", "dcp", like=tmp_path / "cut")


def test_a_model_of_no_family_keeps_its_names_and_its_extras_need_consent(tmp_path):
    source = case("dcp/oddities").checkpoint
    with pytest.raises(ckpttool.UnsupportedError, match=r"no place for extra/.*--allow-loss all"):
        ckpttool.convert(source, tmp_path / "zero", "deepspeed")
    small = case("dcp/torch-2.3-fsdp1-dp3")
    ckpttool.convert(small.checkpoint, tmp_path / "zero", "deepspeed", dp=2, zero_stage=3)
    ckpttool.convert(tmp_path / "zero", tmp_path / "back", "dcp", dp=2)
    assert differing(exported(tmp_path / "back", tmp_path), small.truth()) == []


def test_a_source_without_a_model_asks_for_its_config(tmp_path):
    source = case("dcp/fsdp2-dp3")
    with pytest.raises(ckpttool.UsageError, match="--config"):
        ckpttool.convert(source.checkpoint, tmp_path / "out", "hf")
    report = ckpttool.convert(source.checkpoint, tmp_path / "out", "hf", config=config_file(source, tmp_path))
    assert report.resume["optimizer"].fate == "dropped"


@pytest.mark.parametrize("to", ["dcp", "deepspeed", "megatron", "nanotron"])
def test_a_mistral_keeps_its_window(to, tmp_path):
    weights, config = llama()
    mistral = folder(tmp_path / "in", weights, config | {"model_type": "mistral", "sliding_window": 8})
    ckpttool.convert(mistral, tmp_path / "there", to, dtype="fp32")
    ckpttool.convert(
        tmp_path / "there", tmp_path / "back", "hf", config=mistral if to in ("dcp", "deepspeed") else None
    )
    back = json.loads((tmp_path / "back/config.json").read_text())
    assert (back["architectures"], back["sliding_window"]) == (["MistralForCausalLM"], 8)
    assert ckpttool.diff(mistral, tmp_path / "back", only="model").equal


def test_a_head_of_its_own_does_not_go_to_a_job_that_ties_it(tmp_path):
    weights, config = llama()
    tied = {name: weight for name, weight in weights.items() if name != "lm_head.weight"}
    like = folder(tmp_path / "tied", tied, config | {"tie_word_embeddings": True})
    ckpttool.convert(like, tmp_path / "like", "deepspeed", dtype="float32")
    with pytest.raises(ckpttool.UsageError, match=r"--like ties lm_head\.weight"):
        ckpttool.convert(LLAMA.checkpoint, tmp_path / "out", "deepspeed", like=tmp_path / "like")


def test_a_window_on_some_layers_only_is_refused(tmp_path):
    weights, config = llama()
    mixed = {"model_type": "mistral", "sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"]}
    with pytest.raises(ckpttool.UnsupportedError, match="layer_types"):
        ckpttool.convert(folder(tmp_path / "source", weights, config | mixed), tmp_path / "out", "megatron")


@pytest.mark.parametrize(
    ("inside", "beside", "context"),
    [({"original_max_position_embeddings": 8}, {"original_max_position_embeddings": 16}, 16), ({}, {}, 48)],
)
def test_yarn_gets_the_original_context_that_transformers_takes(inside, beside, context, tmp_path):
    weights, config = llama()
    rope = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, **inside}
    source = folder(
        tmp_path / "in", weights, config | beside | {"rope_parameters": rope, "max_position_embeddings": 48}
    )
    launch = ckpttool.convert(source, tmp_path / "out", "megatron").launch
    assert launch["yarn_original_max_position_embeddings"] == context


def test_a_qwen3_with_a_window_does_not_go_to_torchtitan(tmp_path):
    weights, config = llama()
    layers = range(config["num_hidden_layers"])
    norms = (f"model.layers.{layer}.self_attn.{side}_norm.weight" for layer in layers for side in "qk")
    weights |= {name: torch.ones(config["head_dim"]) for name in norms}
    config |= {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "use_sliding_window": True}
    with pytest.raises(ckpttool.UnsupportedError, match="use_sliding_window"):
        ckpttool.convert(folder(tmp_path / "in", weights, config), tmp_path / "out", "torchtitan")
