"""What a real job needs of a converted checkpoint. `tests/conformance/test_megatron_start.py` starts such jobs."""

import re

import numpy as np
import pytest
import yaml

import ckpttool
from ckpttool.containers.pickle.inert import named
from tests.corpus import case, config_file, differing, exported
from tests.formats.megatron.files import (
    chunk_grid,
    load,
    megatron_case,
    rewrite_common,
    rewrite_store,
    step_of,
    stored_keys,
)

MOE, TRAINED = case("hf/qwen3-moe"), case("nanotron/v12-tied-tp2-pp2")
LOCAL_NORM, ENGINE_NORM = "mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"


def leaves(run):
    return {re.sub(r"^decoder\.(layers\.(\d+\.)?)?|/shard_.*", "", key) for key in stored_keys(run)}


def test_the_extra_states_are_those_that_gpu_jobs_wrote(tmp_path):
    ckpttool.convert(case("hf/qwen3").checkpoint, tmp_path / "out", to="megatron")
    attention = ("linear_qkv", "linear_proj", "core_attention", "q_layernorm", "k_layernorm")
    modules = {"final_layernorm", "mlp.linear_fc1", "mlp.linear_fc2", *(f"self_attention.{m}" for m in attention)}
    assert {leaf.removesuffix("._extra_state") for leaf in leaves(tmp_path / "out") if "_extra" in leaf} == modules


@pytest.mark.parametrize(
    ("layers", "names"),
    [(None, {LOCAL_NORM, ENGINE_NORM}), ("local", {LOCAL_NORM}), ("transformer_engine", {ENGINE_NORM})],
)
def test_the_norm_before_an_moe_layer_has_the_names_of_the_layers_that_may_load_it(layers, names, tmp_path):
    source, settings = megatron_case("v021-qwen2-moe-fp16"), {"transformer_impl": layers} if layers else {}
    ckpttool.convert(source.checkpoint, tmp_path / "run.safetensors", to="safetensors")
    ckpttool.convert(tmp_path / "run.safetensors", tmp_path / "both", to="megatron", settings={"params_dtype": "fp16"})
    ckpttool.reshard(tmp_path / "both", tmp_path / "out", dp=2, settings=settings)
    assert leaves(tmp_path / "out") & {LOCAL_NORM, ENGINE_NORM} == names
    assert ckpttool.verify(tmp_path / "out").findings == ()
    got = {key.replace(ENGINE_NORM, LOCAL_NORM): value for key, value in exported(tmp_path / "out", tmp_path).items()}
    assert differing(got, source.truth()) == []


def test_the_two_copies_of_that_norm_must_agree(tmp_path):
    ckpttool.convert(MOE.checkpoint, run := tmp_path / "out", to="megatron")
    (run / "release").rename(run / "iter_0000000")
    (run / "latest_checkpointed_iteration.txt").write_text("0")
    rewrite_store(run, lambda content: next(v for key, v in content.items() if key.endswith(ENGINE_NORM)).fill(3))
    assert {finding.code.value for finding in ckpttool.verify(run).findings} == {"replica-mismatch"}


@pytest.mark.parametrize(("name", "dropout"), [("hf/qwen3", "0.0"), ("hf/gpt2", "0.1")])
def test_the_command_line_has_the_sources_dropout(name, dropout, tmp_path):
    line = ckpttool.convert(case(name).checkpoint, tmp_path / "out", to="megatron").launch["command_line"]
    assert f"--hidden-dropout {dropout} --attention-dropout {dropout}" in line


def test_add_position_embedding_follows_like(tmp_path):
    ckpttool.convert(TRAINED.checkpoint, like := tmp_path / "like", to="megatron")
    rewrite_common(like, add_position_embedding=False)
    line = ckpttool.convert(TRAINED.checkpoint, tmp_path / "out", to="megatron", like=like).launch["command_line"]
    assert "--no-position-embedding" in line
    assert load(step_of(tmp_path / "out") / "common.pt")["args"].fields["add_position_embedding"] is False


def test_add_position_embedding_is_a_setting(tmp_path):
    report = ckpttool.convert(
        TRAINED.checkpoint, tmp_path / "out", "megatron", settings={"add_position_embedding": False}
    )
    assert "--no-position-embedding" in report.launch["command_line"]
    assert load(step_of(tmp_path / "out") / "common.pt")["args"].fields["add_position_embedding"] is False


def test_bridges_config_has_the_topology_and_what_its_loader_reads(tmp_path):
    ckpttool.convert(TRAINED.checkpoint, tmp_path / "out", to="megatron", tp=2, pp=2)
    config = yaml.safe_load((step_of(tmp_path / "out") / "run_config.yaml").read_text())
    assert (config["model"]["tensor_model_parallel_size"], config["model"]["pipeline_model_parallel_size"]) == (2, 2)
    assert config["checkpoint"] == {"save_optim": True, "save_rng": False, "fully_parallel_save": True}


def test_a_schedule_that_the_source_does_not_record_is_required(tmp_path):
    source = case("dcp/fsdp2-dp3")
    options = {"to": "megatron", "config": config_file(source, tmp_path), "allow_loss": "data"}
    with pytest.raises(ckpttool.UsageError, match=r"scheduler would be lost.*lr_decay_style"):
        ckpttool.convert(source.checkpoint, tmp_path / "out", settings={"global_batch_size": 4}, **options)
    cosine = {"global_batch_size": 4, "lr": 0.01, "lr_decay_style": "cosine", "lr_decay_iters": 50}
    line = ckpttool.convert(source.checkpoint, tmp_path / "out", settings=cosine, **options).launch["command_line"]
    assert "--lr-decay-style cosine" in line and "--lr-decay-iters 50" in line


@pytest.fixture
def precision_aware(tmp_path):
    """A run with masters that lie midway between two weights, and a job of the same model that keeps remainders."""
    ckpttool.reshard(megatron_case("v016-tied-tp2-dp2").checkpoint, run := tmp_path / "run")

    def ties(content):
        masters = content["optimizer.state.param.decoder.final_layernorm.weight"]
        masters.view(np.uint32)[:4] = [0x3F808000, 0x3F818000, 0xBF808000, 0x3F807FFF]
        content["decoder.final_layernorm.weight"][:] = masters

    def low_bits(content):
        content.update({k: v.view(np.int32).astype(np.int16) for k, v in content.items() if k.endswith(".param")})

    rewrite_store(run, ties)
    like = megatron_case("v016-tied-tp2-dp2").copy(tmp_path)
    rewrite_store(like, low_bits)
    rewrite_common(like, use_precision_aware_optimizer=True, exp_avg_dtype=named("torch", "bfloat16"))
    return run, like


def test_masters_become_remainders_and_come_back(precision_aware, tmp_path):
    run, like = precision_aware
    launch = ckpttool.reshard(run, tmp_path / "out", like=like).launch
    assert (launch["use_precision_aware_optimizer"], launch["exp_avg_dtype"]) == (True, "bf16")
    assert chunk_grid(tmp_path / "out").keys() == chunk_grid(like).keys()
    assert {dtype.name for key, (dtype, *_) in chunk_grid(tmp_path / "out").items() if "0.param" in key} == {"int16"}
    # Transformer Engine's kernel takes 1 off the weight's bits if the remainder is negative, and appends the remainder.
    got, norm = exported(tmp_path / "out", tmp_path), "model/decoder.final_layernorm.weight"
    assert np.frombuffer(got[norm][2], np.uint16)[:4].tolist() == [0x3F81, 0x3F82, 0xBF81, 0x3F80]
    assert differing(got, exported(run, tmp_path)) == [norm]
    ckpttool.reshard(tmp_path / "out", tmp_path / "back", like=run)
    assert ckpttool.verify(tmp_path / "back").findings == ()
    assert ckpttool.diff(run, tmp_path / "back").tensors == ()


def test_another_frameworks_run_converts_into_the_precision_aware_optimizer(precision_aware, tmp_path):
    run, like = precision_aware
    ckpttool.convert(run, tmp_path / "nanotron", to="nanotron")
    report = ckpttool.convert(tmp_path / "nanotron", tmp_path / "out", to="megatron", tp=2, like=like)
    assert "--use-precision-aware-optimizer --exp-avg-dtype bf16" in report.launch["command_line"]
    changed = differing(exported(tmp_path / "out", tmp_path), exported(run, tmp_path))
    assert changed == ["model/decoder.final_layernorm.weight"]


def test_settings_ask_for_the_precision_aware_optimizer_as_like_does(precision_aware, tmp_path):
    run, like = precision_aware
    aware = {"use_precision_aware_optimizer": True, "exp_avg_dtype": "bf16"}
    ckpttool.reshard(run, tmp_path / "liked", like=like)
    ckpttool.convert(run, tmp_path / "nanotron", to="nanotron")
    report = ckpttool.convert(tmp_path / "nanotron", tmp_path / "out", to="megatron", tp=2, settings=aware)
    assert "--use-precision-aware-optimizer --exp-avg-dtype bf16" in report.launch["command_line"]
    assert {dtype.name for key, (dtype, *_) in chunk_grid(tmp_path / "out").items() if "0.param" in key} == {"int16"}
    assert differing(exported(tmp_path / "out", tmp_path), exported(tmp_path / "liked", tmp_path)) == []

    back = ckpttool.reshard(tmp_path / "liked", tmp_path / "back", settings={"use_precision_aware_optimizer": False})
    assert (back.launch["use_precision_aware_optimizer"], back.launch["exp_avg_dtype"]) == (False, "fp32")
    assert ckpttool.diff(run, tmp_path / "back").tensors == ()
    with pytest.raises(ckpttool.UsageError, match="needs --set use_precision_aware_optimizer=true"):
        ckpttool.reshard(run, tmp_path / "no", settings={"exp_avg_dtype": "bf16"})
