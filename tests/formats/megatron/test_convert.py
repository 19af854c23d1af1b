"""Megatron to and from the other frameworks. `tests/conformance` has transformers and Megatron judge the results."""

import json

import pytest

import ckpttool
from ckpttool import Fate, Part
from tests.corpus import case, differing, each, exported, healthy_cases
from tests.formats.megatron.files import chunk_grid, load, megatron_case, rewrite_common, rewrite_store, save, step_of

pytestmark = pytest.mark.slow

LLAMA = "v012-llama-tp2-dp2-flattened"


def with_arguments(tmp_path, **arguments):
    run = megatron_case(LLAMA).copy(tmp_path)
    rewrite_common(run, **arguments)
    return run


def hf_config(run, tmp_path):
    ckpttool.convert(run, tmp_path / "hf", to="hf")
    return json.loads((tmp_path / "hf/config.json").read_text())


@pytest.mark.parametrize(
    ("name", "model_type"),
    [
        ("v021-gpt2-tp2-nondistributed", "gpt2"),
        ("v021-mixtral-legacy-ep2", "mixtral"),
        ("v021-qwen2-moe-fp16", "qwen2_moe"),
        ("v021-qwen3-moe-uneven-frozen", "qwen3_moe"),
    ],
)
def test_the_family_follows_from_the_model(tmp_path, name, model_type):
    assert hf_config(megatron_case(name).checkpoint, tmp_path)["model_type"] == model_type


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"window_size": (7, 0)}, {"model_type": "mistral", "sliding_window": 8}),
        ({"no_rope_freq": 2}, {"model_type": "smollm3", "no_rope_layers": [1, 0]}),
        ({"rotary_base": 500000, "norm_epsilon": 1e-6}, {"rope_theta": 500000.0, "rms_norm_eps": 1e-6}),
        ({"rotary_seq_len_interpolation_factor": 2}, {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ({"use_rope_scaling": True, "rope_scaling_factor": 32.0}, {"model_type": "llama"}),
    ],
)
def test_settings_reach_the_config_and_come_back(tmp_path, arguments, expected):
    assert expected.items() <= hf_config(with_arguments(tmp_path, **arguments), tmp_path).items()
    launch = ckpttool.convert(tmp_path / "hf", tmp_path / "back", to="megatron").launch
    assert (arguments | ({"no_rope_freq": [0, 1]} if "no_rope_freq" in arguments else {})).items() <= launch.items()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("multi_latent_attention", True),
        ("rotary_percent", 0.5),
        ("softmax_type", "learnable"),
        ("attention_output_gate", True),
        ("moe_router_score_function", "sqrtsoftplus"),
        ("position_embedding_type", "mrope"),
    ],
)
def test_what_no_family_computes_is_refused_by_name(tmp_path, name, value):
    with pytest.raises(ckpttool.UnsupportedError, match=name):
        hf_config(with_arguments(tmp_path, **{name: value}), tmp_path)


def test_interleaved_rope_reorders_queries_and_keys_alone(tmp_path):
    plain = tmp_path / "plain"
    ckpttool.convert(megatron_case(LLAMA).checkpoint, plain, to="hf")
    hf_config(with_arguments(tmp_path, rotary_interleaved=True), tmp_path)
    changed = differing(exported(plain, tmp_path), exported(tmp_path / "hf", tmp_path))
    assert changed == [f"model/model.layers.{n}.self_attn.{part}_proj.weight" for n in (0, 1) for part in "kq"]


def test_a_missing_head_is_not_made_up(tmp_path):
    with pytest.raises(ckpttool.DamagedError, match=r"lacks a part.*output_layer\.weight"):
        hf_config(with_arguments(tmp_path, untie_embeddings_and_output_weights=True), tmp_path)


def test_a_checkpoint_without_args_needs_a_config(tmp_path):
    run = megatron_case(LLAMA).copy(tmp_path)
    hf_config(run, tmp_path)
    rewrite_store(run, lambda content: [content.pop(key) for key in list(content) if "optimizer" in key])
    save(step_of(run) / "common.pt", {})
    with pytest.raises(ckpttool.UsageError, match="--config"):
        ckpttool.convert(run, tmp_path / "out", to="hf")
    ckpttool.convert(run, tmp_path / "out", to="hf", config=tmp_path / "hf")
    assert ckpttool.diff(tmp_path / "hf", tmp_path / "out").tensors == ()


@each(healthy_cases("hf"))
def test_hugging_face_weights_become_a_release_to_finetune(case, tmp_path):
    report = ckpttool.convert(case.checkpoint, tmp_path / "run", to="megatron", tp=2)
    assert report.launch["finetune"] and (tmp_path / "run/latest_checkpointed_iteration.txt").read_text() == "release"
    assert ckpttool.verify(tmp_path / "run").findings == ()
    ckpttool.convert(tmp_path / "run", tmp_path / "back", to="hf")
    ckpttool.convert(case.checkpoint, tmp_path / "direct", to="hf")
    assert differing(exported(tmp_path / "back", tmp_path), exported(tmp_path / "direct", tmp_path)) == []


def test_a_run_comes_back_from_nanotron_with_all_its_state(tmp_path):
    source = megatron_case("v021-tied-pp2-vpp2")
    ckpttool.convert(source.checkpoint, tmp_path / "nanotron", to="nanotron")
    report = ckpttool.convert(
        tmp_path / "nanotron", tmp_path / "back", to="megatron", pp=2, vpp=2, like=source.checkpoint
    )
    assert report.resume[Part.SCHEDULER].fate is Fate.REMAPPED
    assert differing(exported(tmp_path / "back", tmp_path), source.truth()) == []
    assert chunk_grid(tmp_path / "back") == chunk_grid(source.checkpoint)
    with ckpttool.open(source.checkpoint) as before, ckpttool.open(tmp_path / "back") as after:
        for field in ("step", "parameters", "scheduler", "consumed_samples"):
            assert getattr(after.state, field) == getattr(before.state, field)


def test_the_schedule_is_counted_in_samples_and_can_be_set(tmp_path):
    source = case("nanotron/v12-tied-tp2-pp2")
    report = ckpttool.convert(source.checkpoint, tmp_path / "run", to="megatron", settings={"lr_decay_iters": 50})
    common, step = load(step_of(tmp_path / "run") / "common.pt"), report.source.step
    batch = report.launch["global_batch_size"]
    assert common["args"].fields["consumed_train_samples"] == common["opt_param_scheduler"]["num_steps"] == step * batch
    assert common["opt_param_scheduler"]["lr_decay_steps"] == 50 * batch
    assert [(g["wd_mult"], g["step"]) for g in common["optimizer"]["optimizer"]["param_groups"]] == [
        (1, step),
        (0, step),
    ]
    assert any("never norms or biases" in text for text in report.assumptions)


def test_like_must_hold_the_same_model(tmp_path):
    with pytest.raises(ckpttool.UsageError, match="another model"):
        source, like = case("nanotron/v12-tied-tp2-pp2").checkpoint, megatron_case(LLAMA).checkpoint
        ckpttool.convert(source, tmp_path / "run", to="megatron", like=like)


def test_weights_only_leaves_the_run_behind_and_keeps_the_topology(tmp_path):
    source = megatron_case("v021-moe-dp2-ep2")
    report = ckpttool.convert(source.checkpoint, tmp_path / "out", to="megatron", weights_only=True)
    assert report.launch["finetune"] and report.topology.ep == 2
    found = ckpttool.verify(tmp_path / "out")
    assert found.findings == () and {part for part, there in found.resume.items() if there} == {Part.WEIGHTS, Part.STEP}
    assert ckpttool.diff(source.checkpoint, tmp_path / "out", only="model").tensors == ()


def test_another_dtype_is_rounded_from_the_masters(tmp_path):
    source = megatron_case(LLAMA)
    assert ckpttool.convert(source.checkpoint, tmp_path / "out", to="megatron", dtype="fp16").launch["fp16"]
    assert ckpttool.verify(tmp_path / "out").findings == ()
    weights = sorted(key for key in source.truth() if key.startswith("model/"))
    assert differing(exported(tmp_path / "out", tmp_path), source.truth()) == weights
