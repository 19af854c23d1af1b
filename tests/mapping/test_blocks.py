"""Families that list their blocks: their names, their configs, their norms and their MTP layers."""

import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ckpttool
from ckpttool.mapping.catalog import builtin
from tests.corpus import FIXTURES
from tests.formats.megatron.files import frontier_case, megatron_case, rewrite_common

FAMILIES = FIXTURES / "families"
NAMES = sorted(folder.name for folder in FAMILIES.iterdir())
GATED_NORM = "model.layers.0.linear_attn.norm.weight"
# Dots1 has GLM-4.5's blocks, with full RoPE and always with q and k norms.
DOTS = """
families:
  dots1:
    class: Dots1ForCausalLM
    blocks: [qk_norm, experts, router_bias, shared_expert, sigmoid_routing]
    may_have: [dense_layers, norm_topk, scaled_routing, expert_groups]
    switches: {attention_bias: [qkv_bias, o_bias]}
    renames: {.shared_expert.: .shared_experts.}
    order: [~mlp.experts., ~mlp.gate.]
    keys: {num_experts: n_routed_experts}
    derived: [first_k_dense_replace, n_shared_experts]
"""


def weights_of(folder):
    return load_file(folder / "model.safetensors")


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edited(name, tmp_path, change=lambda weights: weights, **settings):
    folder = shutil.copytree(FAMILIES / name / "model", tmp_path / "edited")
    save_file(change(weights_of(folder)), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config_of(folder) | settings))
    return folder


def through_megatron(source, tmp_path, config=None, family=(), **topology):
    ckpttool.convert(source, tmp_path / "megatron", to="megatron", family=family, **topology)
    ckpttool.convert(tmp_path / "megatron", tmp_path / "hf", to="hf", config=config, family=family)
    return tmp_path / "hf"


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name, own in ours.items() if own.dtype != theirs[name].dtype or not own.equal(theirs[name])] == []


def without(*parts):
    return lambda weights: {name: t for name, t in weights.items() if not any(part in name for part in parts)}


@pytest.mark.parametrize("name", NAMES)
def test_a_bf16_model_comes_back_bit_for_bit(name, tmp_path):
    source = edited(name, tmp_path, lambda weights: {key: t.bfloat16() for key, t in weights.items()})
    config = source / "config.json" if name == "qwen3.5-moe" else None  # in Megatron it is a Qwen3-Next
    stages = 1 if name == "qwen3-vl" else 2  # its tower feeds both layers
    back = through_megatron(source, tmp_path, config, tp=2, pp=stages)
    assert ckpttool.verify(tmp_path / "megatron").findings == ()
    assert_same(weights_of(back), weights_of(source))
    assert config_of(back)["architectures"] == config_of(source)["architectures"]


@pytest.mark.parametrize("name", NAMES)
def test_a_state_dict_has_transformers_own_names_shapes_and_order(name, tmp_path):
    config = FAMILIES / name / "model" / "config.json"
    ckpttool.convert(config.parent, tmp_path / "megatron", to="megatron")
    options = {"to": "dcp", "config": config, "settings": {"mtp": False}}
    ckpttool.convert(tmp_path / "megatron", tmp_path / "dcp", **options)
    order = json.loads(safe_open(FAMILIES / name / "truth.safetensors", "pt").metadata()["order"])
    shapes = {key: list(entry.size) for key, entry in dcp_entries(tmp_path / "dcp").items()}
    assert [(key, shape) for key, shape in shapes.items() if key in order] == list(order.items())
    assert all("e_score_correction_bias" in key or key == "lm_head.weight" for key in shapes.keys() - order.keys())


def dcp_entries(folder):
    from torch.distributed.checkpoint import FileSystemReader

    entries = FileSystemReader(next(folder.rglob(".metadata")).parent).read_metadata().state_dict_metadata
    return {key.removeprefix("model."): entry for key, entry in entries.items() if key.startswith("model.")}


def test_a_new_family_of_known_blocks_is_a_short_table(tmp_path):
    assert len(DOTS.strip().splitlines()) < 30
    (table := tmp_path / "dots.yaml").write_text(DOTS)
    rope = {"rope_type": "default", "rope_theta": 10000.0}
    settings = {"model_type": "dots1", "partial_rotary_factor": 1.0, "rope_parameters": rope}
    source = edited("glm4-moe", tmp_path, without("model.layers.2.", "_proj.bias"), attention_bias=False, **settings)
    with pytest.raises(ckpttool.UsageError, match="dots1 is no known family"):
        ckpttool.convert(source, tmp_path / "refused", to="megatron")
    back = through_megatron(source, tmp_path, source / "config.json", [table], dp=2, ep=2)
    assert_same(weights_of(back), weights_of(source))
    assert config_of(back)["architectures"] == ["Dots1ForCausalLM"]


def test_every_shipped_family_names_each_tensor_once():
    catalog = builtin()
    for family in (family for family in catalog.families.values() if family.blocks):
        for in_memory in (False, True):
            stored = [rule.stored for rule in catalog.naming_of(family, in_memory).rules]
            assert len(stored) == len(set(stored)), family.name


def test_a_family_with_an_unknown_block_is_refused(tmp_path):
    (table := tmp_path / "own.yaml").write_text("families: {own: {class: Own, blocks: [telepathy]}}")
    with pytest.raises(ckpttool.UsageError, match="telepathy is no known block"):
        ckpttool.convert(FAMILIES / "gemma3" / "model", tmp_path / "out", to="megatron", family=[table])


@pytest.mark.parametrize(
    ("name", "as_published"),
    [
        ("gemma3-vl", lambda key, t: (key.replace("vision_tower.", "vision_tower.vision_model."), t)),
        ("qwen3-vl-moe", lambda key, t: (key, t.mT.contiguous() if ".experts." in key else t)),
    ],
)
def test_published_files_of_an_older_form_are_the_same_model(name, as_published, tmp_path):
    source = edited(name, tmp_path, lambda weights: dict(as_published(*pair) for pair in weights.items()))
    assert_same(weights_of(through_megatron(source, tmp_path)), weights_of(FAMILIES / name / "model"))


def test_kimi_k2_keeps_its_config_and_is_built_by_bridge(tmp_path):
    rope = config_of(FAMILIES / "deepseek-v3" / "model")["rope_parameters"] | {"beta_fast": 1.0}
    source = edited("deepseek-v3", tmp_path, model_type="kimi_k2", rope_parameters=rope)
    report = ckpttool.convert(source, tmp_path / "plan", to="megatron", dry_run=True)
    assert "command_line" not in report.launch and report.launch["beta_fast"] == 1
    assert config_of(through_megatron(source, tmp_path, source / "config.json"))["model_type"] == "kimi_k2"


@pytest.mark.parametrize(("name", "start"), [("deepseek-v3", "model.layers.2."), ("qwen3-next", "mtp.")])
def test_an_export_can_leave_the_mtp_layers_out(name, start, tmp_path):
    source = FAMILIES / name / "model"
    ckpttool.convert(source, tmp_path / "megatron", to="megatron")
    report = ckpttool.convert(tmp_path / "megatron", tmp_path / "hf", to="hf", settings={"mtp": False})
    assert "the MTP layers are left out" in report.assumptions
    assert_same(weights_of(tmp_path / "hf"), without(start)(weights_of(source)))
    assert config_of(tmp_path / "hf")["num_nextn_predict_layers"] == 0
    with pytest.raises(ckpttool.UnsupportedError, match="--set mtp=false"):
        ckpttool.convert(tmp_path / "megatron", tmp_path / "dcp", to="dcp")


def test_zero_centred_norms_shift_weights_and_masters_and_never_moments(tmp_path):
    run = shutil.copytree(megatron_case("v016-tied-tp2-dp2").checkpoint, tmp_path / "run")
    ckpttool.convert(run, tmp_path / "plain", to="deepspeed", allow_loss=["all"])
    rewrite_common(run, layernorm_zero_centered_gamma=True)
    ckpttool.convert(run, tmp_path / "centred", to="deepspeed", allow_loss=["all"])
    for name in ("plain", "centred"):
        ckpttool.convert(tmp_path / name, tmp_path / f"{name}.safetensors", to="safetensors")
    plain, centred = (load_file(tmp_path / f"{name}.safetensors") for name in ("plain", "centred"))
    masters = {key: plain[key] + 1 for key in plain if key.startswith("master/") and key.endswith("norm.weight")}
    weights = {key.replace("master/", "model/"): master.bfloat16() for key, master in masters.items()}
    assert masters
    assert_same(centred, plain | masters | weights)


def test_the_gated_norm_is_stored_less_1_in_float32(tmp_path):
    source = edited("qwen3.5", tmp_path, lambda weights: {key: t.bfloat16() for key, t in weights.items()})
    ckpttool.convert(source, tmp_path / "megatron", to="megatron")
    ckpttool.convert(tmp_path / "megatron", tmp_path / "all.safetensors", to="safetensors")
    stored = {key.removeprefix("model/"): t for key, t in load_file(tmp_path / "all.safetensors").items()}
    own = stored["decoder.layers.0.self_attention.out_norm.weight"]
    assert own.dtype is torch.float32 and own.equal(weights_of(source)[GATED_NORM].float() - 1)
    assert stored["decoder.final_layernorm.weight"].equal(weights_of(source)["model.norm.weight"])


@pytest.mark.parametrize(
    ("name", "change", "settings", "cause"),
    [
        ("deepseek-v3", without("1.mlp.gate.e_score"), {}, "lacks model.layers.1.mlp.gate.e_score_correction_bias"),
        ("deepseek-v3", without("e_score"), {}, "a bias that balances the experts"),
        ("deepseek-v3", without("2.hnorm"), {}, "lacks mtp.layers.0.hnorm.weight"),
        ("deepseek-v3", without(), {"kv_lora_rank": 13}, "settings call for"),
        ("deepseek-v3", without(), {"kv_lora_rank": "12"}, "kv_lora_rank"),
        ("deepseek-v3", without(), {"rope_interleave": False}, "rope_interleave"),
        ("deepseek-v3", without(), {"norm_topk_prob": False}, "norm_topk_prob"),
        ("deepseek-v3", without(), {"num_experts_per_tok": 1, "norm_topk_prob": False}, "two experts to a group"),
        ("gpt-oss", without("sinks"), {}, "attention sinks"),
        ("gpt-oss", without(), {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("qwen3-next", without(), {"linear_num_key_heads": 4}, "does not fit"),
        ("qwen3-next", without(), {"linear_num_key_heads": 0}, "does not fit|settings call for"),
        ("nemotron-h", without("layers.0.mixer.D"), {}, "lacks model.layers.0.mamba.D"),
        ("gemma3", without(), {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("qwen3-vl", without("blocks.1."), {}, "lacks visual.blocks.1."),
    ],
)
def test_what_megatron_would_compute_otherwise_is_refused_by_name(name, change, settings, cause, tmp_path):
    with pytest.raises((ckpttool.UnsupportedError, ckpttool.UsageError, ckpttool.DamagedError), match=cause):
        ckpttool.convert(edited(name, tmp_path, change, **settings), tmp_path / "out", to="megatron")


def test_experts_with_biases_are_not_divided(tmp_path):
    source, etp = FAMILIES / "gpt-oss" / "model", "expert_tensor_parallel_size"
    assert ckpttool.convert(source, tmp_path / "out", to="megatron", tp=2, dry_run=True).launch[etp] == 1
    with pytest.raises(ckpttool.UsageError, match="experts that have biases"):
        ckpttool.convert(source, tmp_path / "out", to="megatron", tp=2, settings={etp: 2})


@pytest.mark.parametrize("name", ["gemma3", "glm4-moe"])
def test_nanotron_refuses_the_blocks_that_it_lacks(name, tmp_path):
    with pytest.raises(ckpttool.UnsupportedError, match="nanotron"):
        ckpttool.convert(FAMILIES / name / "model", tmp_path / "out", to="nanotron")


@pytest.mark.parametrize("name", ["deepseek-v3-direct", "gpt-oss", "qwen3.5"])
def test_megatron_and_torchtitan_convert_into_each_other(name, tmp_path):
    source = edited(name, tmp_path, lambda weights: {key: t.bfloat16() for key, t in weights.items()})
    config = source / "config.json"
    ckpttool.convert(source, tmp_path / "direct", to="torchtitan")
    ckpttool.convert(tmp_path / "direct", tmp_path / "megatron", to="megatron", config=config)
    ckpttool.convert(tmp_path / "megatron", tmp_path / "indirect", to="torchtitan")
    assert ckpttool.diff(tmp_path / "direct", tmp_path / "indirect").equal
    assert ckpttool.diff(tmp_path / "megatron", source).equal


def test_a_real_save_of_local_layers_exports_as_deepseek_v3(tmp_path):
    ckpttool.convert(frontier_case("mla-moe-muon-ep2").checkpoint, tmp_path / "hf", to="hf")
    assert config_of(tmp_path / "hf")["model_type"] == "deepseek_v3"
    assert ckpttool.verify(tmp_path / "hf").findings == ()


@pytest.mark.parametrize(("name", "cause"), [("mamba-tp2", "Mamba-2"), ("gdn-head-dim-6", "a gated delta net")])
def test_a_real_hybrid_that_no_class_has_is_refused(name, cause, tmp_path):
    with pytest.raises(ckpttool.UnsupportedError, match=f"no class of transformers can express a model with {cause}"):
        ckpttool.convert(frontier_case(name).checkpoint, tmp_path / "hf", to="hf")


def test_the_layers_that_a_vision_tower_feeds_must_be_on_the_first_stage(tmp_path):
    with pytest.raises(ckpttool.UsageError, match="feeds the first 2 layers"):
        ckpttool.convert(FAMILIES / "qwen3-vl" / "model", tmp_path / "out", "megatron", pp=2)


@pytest.mark.parametrize("key", ["time_step_limit", "mamba_dt_limit"])
def test_a_limit_on_mambas_time_step_is_refused(key, tmp_path):
    with pytest.raises(ckpttool.UnsupportedError, match=key):
        ckpttool.convert(edited("nemotron-h", tmp_path, **{key: [0.0, 0.1]}), tmp_path / "out", to="megatron")


@pytest.mark.parametrize("infinity", [float("inf"), {"__float__": "Infinity"}])
def test_an_infinite_time_step_is_no_limit_in_either_spelling(infinity, tmp_path):
    source = edited("nemotron-h", tmp_path, time_step_limit=[0.0, infinity])
    assert_same(weights_of(through_megatron(source, tmp_path)), weights_of(source))


@pytest.mark.parametrize("name", ["deepseek-v3", "gpt-oss"])
def test_yarn_with_mscale_all_dim_alone_is_refused(name, tmp_path):
    rope = config_of(FAMILIES / name / "model")["rope_parameters"] | {"mscale": None, "mscale_all_dim": 0.7}
    with pytest.raises(ckpttool.UnsupportedError, match="mscale_all_dim and without mscale"):
        ckpttool.convert(edited(name, tmp_path, rope_parameters=rope), tmp_path / "out", to="megatron")


def test_a_shared_expert_without_width_is_refused(tmp_path):
    def emptied(weights):
        shared = {name: weight for name, weight in weights.items() if "shared_experts" in name}
        return weights | {name: (w[:, :0] if "down_proj" in name else w[:0]).clone() for name, w in shared.items()}

    with pytest.raises(ckpttool.UnsupportedError, match="shared expert of width 0"):
        ckpttool.convert(edited("glm4-moe", tmp_path, emptied, n_shared_experts=0), tmp_path / "out", to="megatron")


@pytest.mark.parametrize(
    ("name", "version", "setting"),
    [
        ("deepseek-v3", "0.4", {"hidden_act": "gelu"}),
        ("qwen3.5", "0.4", {"hidden_act": "gelu"}),
        ("gpt-oss", "0.4", {"is_causal": False}),
        ("gpt-oss", "0.2", {"swiglu_alpha": 1.0}),
        ("gpt-oss", "0.2", {"layer_types": ["full_attention", "sliding_attention"]}),
    ],
)
def test_what_torchtitan_cannot_compute_is_refused(name, version, setting, tmp_path):
    ckpttool.convert(FAMILIES / name / "model", tmp_path / "usual", to="torchtitan", settings={"version": version})
    with pytest.raises(ckpttool.UnsupportedError, match=f"{version} cannot express {next(iter(setting))}"):
        ckpttool.convert(
            edited(name, tmp_path, **setting), tmp_path / "out", "torchtitan", settings={"version": version}
        )


def test_one_renormalised_softmax_score_is_refused(tmp_path):
    """Megatron's own config refuses the command line that says so."""
    with pytest.raises(ckpttool.UnsupportedError, match="num_experts_per_tok = 1"):
        ckpttool.convert(edited("qwen3-next", tmp_path, num_experts_per_tok=1), tmp_path / "out", to="megatron")


@pytest.mark.parametrize(("name", "key"), [("nemotron-h", "layer_norm_epsilon"), ("deepseek-v3", "rms_norm_eps")])
@pytest.mark.parametrize("is_usual", [True, False])
def test_an_epsilon_that_one_framework_ignores_is_printed_both_ways(name, key, is_usual, tmp_path):
    source = edited(name, tmp_path, **({} if is_usual else {key: 0.1}))
    there = ckpttool.convert(source, tmp_path / "megatron", to="megatron")
    back = ckpttool.convert(tmp_path / "megatron", tmp_path / "hf", to="hf")
    for report in (there, back):
        assert sum("epsilon" in note for note in report.assumptions) == (not is_usual)


@pytest.mark.parametrize("width", [8, 16], ids=["gate and up", "down"])
def test_square_experts_are_transposed_if_their_fellows_are(width, tmp_path):
    """transformers 4 saved both matrices transposed, which a square one does not show."""
    shapes = {"gate_up_proj": (4, 2 * width, 16), "down_proj": (4, 16, width)}
    weights = weights_of(FAMILIES / "qwen3-vl-moe" / "model")
    experts = {name: torch.randn(shapes[name.rpartition(".")[2]]) for name in weights if ".experts." in name}
    older = {name: weight.transpose(1, 2).contiguous() for name, weight in experts.items()}
    text = config_of(FAMILIES / "qwen3-vl-moe" / "model")["text_config"] | {"moe_intermediate_size": width}
    source = edited("qwen3-vl-moe", tmp_path, lambda own: own | older, text_config=text)
    assert_same(weights_of(through_megatron(source, tmp_path)), weights | experts)


def test_a_fault_is_named_in_files_with_older_names(tmp_path):
    def older(weights):
        kept = (name for name in weights if "layers.1.mlp.up_proj" not in name)
        return {name.replace("vision_tower.", "vision_tower.vision_model."): weights[name] for name in kept}

    with pytest.raises(ckpttool.UnsupportedError, match=r"lacks model\.layers\.1\.mlp\.up_proj"):
        ckpttool.convert(edited("gemma3-vl", tmp_path, older), tmp_path / "out", to="megatron")
