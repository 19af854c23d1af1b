"""What real jobs save, beyond the cases: each is a case that is edited into that form."""

import shutil

import numpy as np
import pytest
import yaml

import ckpttool
from ckpttool.core.arrays.lazy import constant
from ckpttool.engine.fetch import fetch
from ckpttool.formats.megatron.layout.grid import Stages, stage_settings, stages_of
from ckpttool.formats.megatron.layout.settings import true_vocabulary
from tests.corpus import DAMAGED, case, differing, each, exported, healthy_cases
from tests.formats.megatron.files import (
    edit,
    failures,
    megatron_case,
    rewrite_common,
    rewrite_store,
    save,
    set_arguments,
    step_of,
)

STEP = "iter_0000003"
FLAT = {"optimizer_format": "dp_reshardable"}


def without_optimizer(content):
    for key in [key for key in content if "optimizer" in key or "rng_state" in key]:
        del content[key]


def weights_of(tensors):
    return {key: tensor for key, tensor in tensors.items() if key.startswith("model/")}


@each(healthy_cases("megatron"))
def test_state_is_the_cases(case):
    report, facts = ckpttool.inspect(case.checkpoint), case.facts
    assert {axis: getattr(report.topology, axis) for axis in ("tp", "pp", "dp", "ep", "vpp")}.items() <= facts[
        "topology"
    ].items()
    assert all(report.resume.values())
    with ckpttool.open(case.checkpoint) as opened:
        state = opened.state
    assert (state.step, state.consumed_samples, state.scheduler["num_steps"]) == (3, 36, 36)
    assert state.model_config["vocab_size"] == facts["model"]["vocab"]
    assert state.model_config["num_query_groups"] == facts["model"]["kv_heads"]
    assert state.loss_scale == (facts["loss_scale"] if facts["model"].get("precision") == "fp16" else None)
    assert {f"exp_avg/{name}" for name in state.parameters} == {k for k in case.truth() if k.startswith("exp_avg/")}
    for name, parameter in state.parameters.items():
        decay = 0.0 if "norm" in name or name.endswith("bias") else 0.1
        assert (parameter.step, parameter.settings["weight_decay"], parameter.settings["betas"]) == (
            3,
            decay,
            (0.9, 0.95),
        )


def test_what_megatron_0_16_wrote_wrongly_opens_and_fails_only_the_master_check():
    assert ckpttool.verify(case(DAMAGED).checkpoint, quick=True).ok
    assert {code for code, _ in failures(ckpttool.verify(case(DAMAGED).checkpoint))} == {"master-mismatch"}


def test_an_order_is_assumed_only_while_no_value_is_read():
    source = megatron_case("v021-te-order-tp2-dp2-buckets").checkpoint
    assert any("Transformer Engine order" in text for text in ckpttool.verify(source, quick=True).assumptions)
    assert ckpttool.verify(source).assumptions == ()


def test_values_settle_the_order_when_chunks_and_arguments_do_not(tmp_path):
    source = megatron_case("v021-te-order-tp2-dp2-buckets")
    rewrite_store(source.copy(tmp_path), lambda content: None, keep_chunks=False)
    assert differing(exported(tmp_path / "checkpoint", tmp_path), source.truth()) == []


def test_a_wrong_master_shows_as_damage_and_not_as_an_unknown_order(tmp_path):
    run = megatron_case("v021-te-order-tp2-dp2-buckets").copy(tmp_path)

    def spoil(content):
        content["optimizer.distributed.dp_group_idx_1.gbuf_idx_0.dtype_param_torch:bfloat16.bucket_idx_0.param"][
            :512
        ] += 1

    rewrite_store(run, spoil)
    findings = ckpttool.verify(run).findings
    assert {(f.code.value, f.tensors) for f in findings} == {("master-mismatch", ("master/output_layer.weight",))}


def test_gaps_between_parameters_are_never_judged(tmp_path):
    run = megatron_case("v021-moe-dp2-ep2").copy(tmp_path)

    def poison(content):
        for key in [key for key in content if key.startswith("chained_0.") and "bucket_idx" in key]:
            content[key][1040:1088] = np.nan

    rewrite_store(run, poison)
    assert ckpttool.verify(run).findings == ()


@pytest.mark.parametrize("transposed", [False, True], ids=["Transformer Engine", "legacy kernel"])
def test_grouped_gemm_order(tmp_path, transposed):
    source = megatron_case("v021-moe-dp2-ep2")

    def regroup(content):
        for key in [key for key in content if key.startswith("chained_1.") and "bucket_idx" in key]:
            # Backwards: for each of 2 layers and 2 experts, fc2 of 16 x 12, then fc1 of 24 x 16.
            stored = content[key].reshape(2, 2, 576)
            parts = [stored[:, :, :192].reshape(2, 2, 16, 12), stored[:, :, 192:].reshape(2, 2, 24, 16)]
            if transposed:  # one parameter holds all experts, first to last
                parts = [part[:, ::-1].swapaxes(2, 3) for part in parts]
            content[key] = np.concatenate([part.reshape(2, -1) for part in parts], axis=1).ravel()

    rewrite_store(source.copy(tmp_path), regroup, keep_chunks=False)
    assert differing(exported(tmp_path / "checkpoint", tmp_path), source.truth()) == []


def test_an_order_of_the_jobs_own_is_found_and_said(tmp_path):
    source = megatron_case("v021-llama-tp2-pp2")
    ckpttool.reshard(source.checkpoint, tmp_path / "run", tp=1, pp=1, settings=FLAT)

    def head_second(content):
        for key in [key for key in content if "bucket_idx" in key]:
            content[key] = np.concatenate([content[key][1024:-1024], content[key][:1024], content[key][-1024:]])

    rewrite_store(tmp_path / "run", head_second, keep_chunks=False)
    assert differing(exported(tmp_path / "run", tmp_path), source.truth()) == []
    assert "order of the job's own" in ckpttool.verify(tmp_path / "run").assumptions[0]


def test_frozen_norms_with_equal_values_need_the_order_given(tmp_path):
    source, run = megatron_case("v021-qwen3-moe-uneven-frozen"), tmp_path / "run"
    ckpttool.reshard(source.checkpoint, run)

    def untrained_norms(content):
        for key in content:
            if key.endswith(("q_layernorm.weight", "k_layernorm.weight")) and "exp_avg" not in key:
                content[key][:] = 1

    rewrite_store(run, untrained_norms)
    ckpttool.reshard(run, tmp_path / "flat", settings=FLAT)
    assert ckpttool.verify(tmp_path / "flat").ok
    with pytest.raises(ckpttool.UnsupportedError, match=r"k_layernorm.*q_layernorm.*--param-order"):
        ckpttool.reshard(tmp_path / "flat", tmp_path / "out")
    with ckpttool.open(run) as opened:
        order = list(opened.state.parameters)
    assert differing(exported(tmp_path / "flat", tmp_path, param_order=order), exported(run, tmp_path)) == []


def test_precision_aware_masters_are_completed_and_written_back(tmp_path):
    source = megatron_case("v016-tied-tp2-dp2")
    run = source.copy(tmp_path)

    def low_bits(content):
        for key in [key for key in content if key.endswith(".param")]:
            content[key] = content[key].view(np.int32).astype(np.int16)

    rewrite_store(run, low_bits)
    assert ckpttool.verify(run).findings == ()
    assert differing(exported(run, tmp_path), source.truth()) == []
    ckpttool.reshard(run, tmp_path / "out", pp=2)
    assert ckpttool.diff(source.checkpoint, tmp_path / "out").equal
    assert ckpttool.inspect(tmp_path / "out").bytes_by_role == ckpttool.inspect(run).bytes_by_role
    with pytest.raises(ckpttool.UsageError, match="remainders"):
        ckpttool.reshard(run, tmp_path / "other", settings={"optimizer_format": "fully_reshardable"})


def test_fp8_weights_need_not_be_their_rounded_masters(tmp_path):
    run = tmp_path / "run"
    ckpttool.reshard(megatron_case("v016-tied-tp2-dp2").checkpoint, run)

    def quantize(content):
        key = "decoder.layers.mlp.linear_fc1.weight"
        content[key] = content[key].astype("float8_e4m3fn").astype(content[key].dtype)

    rewrite_store(run, quantize)
    assert not ckpttool.verify(run).ok
    rewrite_common(run, fp8_param_gather=True)
    assert ckpttool.verify(run).findings == ()


def test_weights_alone_with_an_empty_common_dict_and_no_run_folder(tmp_path):
    source = megatron_case("v016-tied-tp2-dp2")
    run = source.copy(tmp_path)
    rewrite_store(run, without_optimizer)
    save(run / STEP / "common.pt", {})
    bare = shutil.move(run / STEP, tmp_path / "weights-of-a-job")
    report = ckpttool.verify(bare)
    assert report.findings == () and (report.step, report.topology.tp) == (None, 2)
    ckpttool.reshard(bare, tmp_path / "out", tp=1, pp=2)
    assert (tmp_path / "out/metadata.json").exists()
    assert differing(exported(tmp_path / "out", tmp_path), weights_of(source.truth())) == []


def test_flat_buffers_without_args(tmp_path):
    source = megatron_case("v016-tied-tp2-dp2")
    edit(source.copy(tmp_path) / STEP / "common.pt", lambda common: common.pop("args"))
    assert differing(exported(tmp_path / "checkpoint", tmp_path), source.truth()) == []


def test_bridge_keeps_its_settings_in_yaml_alone(tmp_path):
    source = megatron_case("v021-tied-pp2-vpp2")
    rewrite_store(source.copy(tmp_path), lambda content: content["common_state/shard_0_1"][0].pop("args"))
    ckpttool.reshard(tmp_path / "checkpoint", tmp_path / "out", pp=4, vpp=1, settings=FLAT)
    config = yaml.safe_load((tmp_path / "out" / STEP / "run_config.yaml").read_text())
    assert config["model"]["transformer"]["pipeline_model_parallel_size"] == 4 and not config["checkpoint"]["save_rng"]
    assert differing(exported(tmp_path / "out", tmp_path), source.truth()) == []


def test_nemo_wraps_the_store_and_prefixes_its_keys(tmp_path):
    source, nemo = megatron_case("v016-tied-tp2-dp2"), tmp_path / "nemo"

    def prefix(content):
        without_optimizer(content)
        content.update({f"module.{key}": content.pop(key) for key in list(content)})

    run = source.copy(tmp_path)
    rewrite_store(run, prefix)
    save(run / STEP / "common.pt", {"global_step": 7, "pytorch-lightning_version": "2.4.0", "optimizer_states": []})
    (nemo / "context").mkdir(parents=True)
    config = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 4, "num_query_groups": 2}
    (nemo / "context/model.yaml").write_text(yaml.safe_dump({"config": config}))
    shutil.move(run / STEP, nemo / "weights")
    ckpttool.reshard(nemo, tmp_path / "out", tp=1)
    assert (tmp_path / "out/context/model.yaml").exists()
    for folder in (nemo, tmp_path / "out"):
        report = ckpttool.verify(folder)
        assert report.findings == () and report.step == 7
        expected = {key.replace("/", "/module."): tensor for key, tensor in weights_of(source.truth()).items()}
        assert differing(exported(folder, tmp_path), expected) == []


def test_extra_state_of_transformer_engine_is_carried(tmp_path):
    run, scales = megatron_case("v016-tied-tp2-dp2").copy(tmp_path), np.arange(9, dtype=np.uint8)
    keys = ["decoder.final_layernorm._extra_state/shard_0_1", "decoder.layers.mlp.linear_fc1._extra_state/shard_1_2"]
    rewrite_store(run, lambda content: content.update({key: [constant(scales)] for key in keys}))
    ckpttool.reshard(run, tmp_path / "out", pp=2)
    found = {}
    rewrite_store(tmp_path / "out", lambda content: found.update({key: fetch(content[key][0]) for key in keys}))
    assert [found[key].tolist() for key in keys] == [scales.tolist()] * 2


def test_legacy_files_with_transformer_engines_grouped_experts(tmp_path):
    source = megatron_case("v021-mixtral-legacy-ep2")
    run = source.copy(tmp_path)

    def regroup(saved):
        prefix, model = "decoder.layers.0.mlp.experts.", saved["model"]
        sequential = [key for key in model if key.startswith(prefix)]
        grouped = {
            f"{prefix}linear_fc{n}.weight{e}": model[f"{prefix}local_experts.{e}.linear_fc{n}.weight"]
            for n in (1, 2)
            for e in (0, 1)
        }
        saved["model"] = {key: value for key, value in model.items() if key not in sequential} | grouped
        del saved["optimizer"]

    for path in run.glob("*/mp_rank_*/model_optim_rng.pt"):
        edit(path, regroup)
    assert differing(exported(run, tmp_path), weights_of(source.truth())) == []


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda step: edit(step / "common.pt", lambda common: set_arguments(common, moe_mlp_glu_interleave_size=32)),
            "moe_mlp_glu_interleave_size",
        ),
    ],
)
def test_what_is_not_read_is_refused_by_name(tmp_path, spoil, message):
    run = megatron_case("v016-tied-tp2-dp2").copy(tmp_path)
    spoil(step_of(run))
    with pytest.raises(ckpttool.UnsupportedError, match=message):
        ckpttool.reshard(run, tmp_path / "out")


def test_models_from_before_megatron_core_are_refused_by_name(tmp_path):
    (tmp_path / "release/mp_rank_00").mkdir(parents=True)
    save(tmp_path / "release/mp_rank_00/model_optim_rng.pt", {"model": {"language_model": {}}})
    with pytest.raises(ckpttool.UnsupportedError, match="use-legacy-models"):
        ckpttool.verify(tmp_path)


@pytest.mark.parametrize(
    ("settings", "layers", "pp", "vpp", "expected"),
    [
        ({}, 126, 16, 1, None),
        (
            {"account_for_embedding_in_pipeline_split": True, "account_for_loss_in_pipeline_split": True},
            126,
            16,
            1,
            (7, *[8] * 14, 7),
        ),
        ({"decoder_first_pipeline_num_layers": 2, "decoder_last_pipeline_num_layers": 4}, 12, 3, 2, (1, 3, 2, 1, 3, 2)),
        ({"pipeline_model_parallel_layout": "Et*3|(tt|)*2,mL"}, 7, 2, 2, (3, 2, 2, 0)),
    ],
)
def test_stages(settings, layers, pp, vpp, expected):
    stages = stages_of(settings, layers, pp, vpp)
    assert stages == (expected and Stages(expected))
    assert stages is None or stages_of(stage_settings(stages, pp, 0), layers, pp, vpp) == stages


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"tokenizer_type": "HuggingFaceTokenizer", "vocab_size": None}, None),
        ({"tokenizer_type": "HuggingFaceTokenizer", "vocab_size": 100}, None),
        ({"tokenizer_type": "HuggingFaceTokenizer", "vocab_size": 250}, 250),
        ({"tokenizer_type": "NullTokenizer", "vocab_size": 250, "vocab_extra_ids": 0}, 251),
    ],
)
def test_the_real_vocabulary_is_only_taken_where_the_settings_show_it(settings, expected):
    assert true_vocabulary(settings | {"make_vocab_size_divisible_by": 128}, 256) == expected
