"""The saved arguments: tensors are held against them, and a conversion goes ahead only on those that are known."""

import re

import numpy as np
import pytest

import ckpttool
from ckpttool.formats.megatron.layout.switches import unmatched
from tests.corpus import case, each, healthy_cases
from tests.damage import read
from tests.formats.megatron.files import (
    edit,
    frontier_case,
    load,
    megatron_case,
    rewrite_common,
    rewrite_store,
    save,
    step_of,
)

LLAMA, MOE = megatron_case("v021-llama-tp2-pp2"), megatron_case("v021-moe-dp2-ep2")
LATENT, MAMBA = frontier_case("mla-moe-muon-ep2"), frontier_case("mamba-tp2")


def weights_of(source, folder, pattern="^$", change=None):
    """The weights alone, which no optimizer state speaks for. Keys that match are changed, or else dropped."""

    def changed(content):
        for key in [key for key in content if re.search(pattern, key)]:
            if change is None:
                del content[key]
            elif isinstance(content[key], np.ndarray):
                content[key] = change(content[key])

    ckpttool.convert(source.checkpoint, folder / "run", to="megatron", weights_only=True)
    rewrite_store(folder / "run", changed)
    return folder / "run"


def faults(run, **options):
    return [(f.code.value, str(f)) for f in ckpttool.verify(run, **options).findings if f.failed]


MISSING, MISMATCH = "tensor-missing", "layout-mismatch"
FAULTS = {
    "the last stage": (LLAMA, r"^decoder\.layers", lambda t: t[:2], MISSING, "4 layers, and it lacks layers 2, 3"),
    "a layer too many": (LLAMA, r"^decoder\.layers", lambda t: np.concatenate([t, t[:1]]), MISMATCH, "it has 5"),
    "a numbered layer": (MAMBA, r"layers\.1\.", None, MISSING, "lacks layer 1"),
    "the head": (LLAMA, "output_layer", None, MISSING, "model/output_layer.weight"),
    "the embedding": (LLAMA, "word_embeddings", None, MISSING, "word_embeddings.weight"),
    "the final norm": (LLAMA, "final_layernorm", None, MISSING, "final_layernorm.weight"),
    "a projection": (LLAMA, "linear_proj", None, MISSING, "layers.0.self_attention.linear_proj.weight"),
    "every MLP": (LLAMA, r"\.mlp\.", None, MISSING, "layers.0.mlp.linear_fc1.weight"),
    "a piece": (MAMBA, r"in_proj\.weight\.B", None, MISSING, "mixer.in_proj.weight.B"),
    "experts": (MOE, r"experts\.experts", lambda t: t[:, :3], MISSING, "3 experts where num_experts is 4"),
    "the router": (MOE, "router", None, MISSING, "layers.0.mlp.router"),
    "the router's bias": (LATENT, "expert_bias", None, MISSING, "layers.1.mlp.router.expert_bias"),
    "the shared expert": (LATENT, "shared_experts", None, MISSING, "shared_experts.linear_fc1.weight"),
    "a placeholder": (LLAMA, "output_layer", lambda t: t.ravel()[:0], MISMATCH, "placeholder"),
    "stacked placeholders": (LLAMA, "qkv.layer_norm", lambda t: t.ravel()[:0], MISMATCH, "placeholder"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_model_that_is_not_what_its_arguments_say(fault, tmp_path):
    source, pattern, change, code, words = FAULTS[fault]
    ((found, text),) = faults(weights_of(source, tmp_path, pattern, change), quick=True)
    assert found == code and words in text


def without_arguments(run):
    save(step_of(run) / "common.pt", {})
    (step_of(run) / "run_config.yaml").unlink()
    return run


def test_without_arguments_the_router_counts_the_experts(tmp_path):
    run = without_arguments(weights_of(MOE, tmp_path, r"experts\.experts", lambda t: t[:, :3]))
    assert {(code, "3 experts where the router has 4" in text) for code, text in faults(run)} == {(MISSING, True)}


def test_without_arguments_nothing_else_is_expected(tmp_path):
    assert faults(without_arguments(weights_of(LLAMA, tmp_path, "output_layer"))) == []


def test_a_legacy_rank_without_its_head(tmp_path):
    run = megatron_case("v021-legacy-tp2-pp2").copy(tmp_path)
    for path in run.glob("*/mp_rank_*_001/model_optim_rng.pt"):
        edit(path, lambda saved: saved["model"].pop("output_layer.weight", None))
    for path in run.glob("*/mp_rank_*/model_optim_rng.pt"):
        edit(path, lambda saved: saved.pop("optimizer"))
    assert [code for code, _ in faults(run)] == [MISSING]


def test_adapters_alone_are_no_incomplete_model(tmp_path):
    def adapters(content):
        content.clear()
        for side, shape in (("in", (4, 2, 16)), ("out", (4, 32, 2))):
            content[f"decoder.layers.self_attention.linear_qkv.adapter.linear_{side}.weight"] = np.ones(shape, "f4")

    rewrite_store(run := weights_of(LLAMA, tmp_path), adapters)
    assert faults(run) == []


def test_a_critic_has_a_head_of_its_own(tmp_path):
    run = weights_of(LLAMA, tmp_path)
    rewrite_store(run, lambda content: content.update({"score.weight": content.pop("output_layer.weight")[:1]}))
    assert faults(run) == []


@pytest.mark.parametrize("leaf", ["mixer.A_log", "mixer.D", "mixer.dt_bias", "mixer.in_proj.weight.dt"])
def test_nan_fails_in_weights_that_are_not_named_as_such(leaf, tmp_path):
    run = weights_of(MAMBA, tmp_path, f"{leaf}$", lambda t: np.full_like(t, np.nan))
    assert [code for code, _ in faults(run)] == ["value-nonfinite"]


def test_nan_fails_in_a_routers_bias(tmp_path):
    run = weights_of(LATENT, tmp_path, "expert_bias", lambda t: np.full_like(t, np.nan))
    assert [code for code, _ in faults(run)] == ["value-nonfinite"]


@each(healthy_cases("megatron"))
def test_no_setting_of_an_ordinary_job_stops_a_conversion(case):
    assert unmatched(read(case.checkpoint).native.settings) == []


def test_no_setting_of_a_tuned_gpu_job_stops_a_conversion():
    switched_on = """
        use_flash_attn apply_rope_fusion bias_swiglu_fusion masked_softmax_fusion attention_softmax_in_fp32
        apply_query_key_layer_scaling moe_grouped_gemm moe_permute_fusion moe_shared_expert_overlap moe_enable_deepep
        moe_layer_recompute moe_per_layer_logging moe_router_fusion defer_embedding_wgrad_compute first_last_layers_bf16
        reset_attention_mask log_params_norm account_for_embedding_in_pipeline_split use_rotary_position_embeddings
    """
    settings = dict.fromkeys(switched_on.split(), True) | {
        "moe_router_load_balancing_type": ["seq_aux_loss", "global_aux_loss"],
        "moe_token_dispatcher_type": "flex",
        "moe_aux_loss_coeff": 0.01,
        "rope_type": "yarn",
        "linear_attention_type": "gated_delta_net",
        "retro_attention_gate": 1,
        "transformer_layer_spec": "megatron.bridge.models.gpt_provider.default_layer_spec",
        "spec": ["local"],
        "embedding_multiplier": 1.0,
    }
    assert unmatched(settings) == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("moe_router_load_balancing_type", "sinkhorn"),
        ("moe_router_load_balancing_type", ["aux_loss", "quantile_balancing"]),
        ("moe_expert_capacity_factor", 1.0),
        ("moe_router_force_load_balancing", True),
        ("normalization", "L2Norm"),
        ("spec", ["my_models", "sandwich"]),
        ("embedding_multiplier", 12.0),
        ("final_logit_softcapping", 30.0),
        ("moe_router_invented_next_year", True),
    ],
)
def test_a_setting_that_is_not_known_to_be_harmless_is_refused_by_name(name, value, tmp_path):
    run = weights_of(MOE, tmp_path)
    rewrite_common(run, **{name: value})
    ckpttool.convert(run, tmp_path / "run.safetensors", to="safetensors")
    for source in (run, tmp_path / "run.safetensors"):
        with pytest.raises(ckpttool.UnsupportedError, match=f"no known model family has {name} = "):
            ckpttool.convert(source, tmp_path / "hf", to="hf")
    ckpttool.reshard(run, tmp_path / "resharded", ep=1)


@pytest.mark.parametrize("key", ["lr", "params_dtype", "global_batch_size", "optimizer_format"])
def test_a_setting_of_the_optimizer_is_refused_for_weights_alone(key, tmp_path):
    value = {"params_dtype": "fp16", "optimizer_format": "dp_reshardable"}.get(key, 1)
    with pytest.raises(ckpttool.UsageError, match=f"--set {key} does not apply"):
        ckpttool.convert(healthy_cases("hf")[0].checkpoint, tmp_path / "out", to="megatron", settings={key: value})


NANOTRON = case("nanotron/v12-tied-tp2-pp2")


def test_dtype_is_the_type_that_the_job_trains_in(tmp_path):
    report = ckpttool.convert(NANOTRON.checkpoint, tmp_path / "out", to="megatron", dtype="fp32")
    assert (report.launch["bf16"], report.launch["fp16"]) == (False, False)
    assert {weight.dtype.name for weight in read(tmp_path / "out").role("model").values()} == {"float32"}
    with pytest.raises(ckpttool.UsageError, match="contradicts"):
        ckpttool.convert(
            NANOTRON.checkpoint, tmp_path / "b", "megatron", dtype="fp32", settings={"params_dtype": "fp16"}
        )


def test_like_must_compute_the_same_model(tmp_path):
    ckpttool.convert(NANOTRON.checkpoint, like := tmp_path / "like", to="megatron")
    rewrite_common(like, rotary_percent=0.5)
    with pytest.raises(ckpttool.UsageError, match="rotary_percent"):
        ckpttool.convert(NANOTRON.checkpoint, tmp_path / "out", to="megatron", like=like)


def from_an_export(folder, **settings):
    """A one-file export keeps Adam's state, and no schedule."""
    ckpttool.convert(NANOTRON.checkpoint, folder / "run.safetensors", to="safetensors", force=True)
    return ckpttool.convert(folder / "run.safetensors", folder / "out", to="megatron", settings=settings, force=True)


def test_a_schedule_is_never_completed_in_silence(tmp_path):
    cosine = {"lr_decay_style": "cosine", "lr": 0.1}
    with pytest.raises(ckpttool.UsageError, match="give it with --set lr_decay_iters"):
        from_an_export(tmp_path, global_batch_size=4, **cosine)
    with pytest.raises(ckpttool.UsageError, match="lr_decay_iters needs --set global_batch_size"):
        from_an_export(tmp_path, lr_decay_iters=50, **cosine)
    report = from_an_export(tmp_path, global_batch_size=4, lr_decay_iters=50, **cosine)
    (said,) = (text for text in report.assumptions if "schedule" in text)
    assert "min_lr 0.0, lr_warmup_iters 0" in said and "lr_decay_style" not in said
    assert load(step_of(tmp_path / "out") / "common.pt")["opt_param_scheduler"]["lr_decay_steps"] == 200


def test_dtype_leaves_a_routers_bias_as_it_is(tmp_path):
    ckpttool.convert(LATENT.checkpoint, tmp_path / "out", to="megatron", weights_only=True, dtype="fp16")
    weights = read(tmp_path / "out").role("model")
    wide = {name: weight.dtype.name for name, weight in weights.items() if weight.dtype.name != "float16"}
    assert wide == {"decoder.layers.1.mlp.router.expert_bias": "float32"}
