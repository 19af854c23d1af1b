"""To and from other formats. `conformance/test_deepspeed.py` and `test_cross.py` resume the results."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import ckpttool
from ckpttool.formats.deepspeed.convert.translator import counters_of
from tests.corpus import case, config_file, differing, exported, raw_tensors
from tests.damage import read
from tests.formats.deepspeed.files import contents, load, one, saved

pytestmark = pytest.mark.slow

FSDP = case("dcp/fsdp2-dp2-tp2")


def test_the_schedule_of_each_kind_of_scheduler():
    counters = counters_of(read(saved("autotp_tp2_dp2_zero2").checkpoint))
    schedule = counters.schedule
    assert (counters.step, counters.consumed_samples, counters.global_batch) == (3, 36, 12)
    assert (schedule.position, schedule.peak_lr, schedule.warmup_steps, schedule.total_steps) == (3, 0.01, 2, 20)
    schedule = counters_of(read(saved("hf_trainer_zero3_dp2").checkpoint)).schedule
    assert (schedule.position, schedule.peak_lr, schedule.torch_state["_step_count"]) == (3, 0.01, 4)


def test_float32_weights_become_the_masters(tmp_path):
    ckpttool.convert(FSDP.checkpoint, tmp_path / "out", "deepspeed", dp=3, zero_stage=2, dtype="bf16")
    assert list(ckpttool.inspect(tmp_path / "out").bytes_by_role["model"]) == ["bfloat16"]
    got, truth = exported(tmp_path / "out", tmp_path), FSDP.truth()
    expected = {key.replace("model/", "master/", 1): tensor for key, tensor in truth.items()}
    assert differing({key: tensor for key, tensor in got.items() if not key.startswith("model/")}, expected) == []
    assert ckpttool.verify(tmp_path / "out", resumable=True).findings == ()


def test_a_float32_run_stays_float32_unless_asked(tmp_path):
    ckpttool.convert(FSDP.checkpoint, tmp_path / "out", "deepspeed", dp=3)
    got = exported(tmp_path / "out", tmp_path)
    assert differing({key: tensor for key, tensor in got.items() if not key.startswith("master/")}, FSDP.truth()) == []


def test_samples_are_counted_as_autotp_counts_them(tmp_path):
    ckpttool.convert(FSDP.checkpoint, tmp_path / "out", "deepspeed", tp=2, settings={"train_batch_size": 8})
    file = load(one(tmp_path, "mp_rank_00*"))
    assert file["global_samples"] == 2 * 8 * FSDP.facts["step"] == 2 * read(tmp_path / "out").state.consumed_samples
    assert file["lr_scheduler"]["last_batch_iteration"] + 1 == file["lr_scheduler"]["last_epoch"] == FSDP.facts["step"]


@pytest.mark.parametrize(
    "name",
    [
        "zero2_bf16_dp3_roundrobin_aligned",
        "autotp_tp2_dp2_zero3_tied",
        "pipe_pp2_dp2_bf16",
        "pipe_pp2_parameters_frozen",
        "moe_top2_ep2_zero0",
    ],
)
def test_through_dcp_and_back_like_the_source(name, tmp_path):
    source, config = saved(name), config_file(saved(name), tmp_path)
    layout = {axis: source.facts["topology"][axis] for axis in ("dp", "tp", "pp", "ep")}
    ckpttool.convert(source.checkpoint, tmp_path / "dcp", "dcp", config=config)
    ckpttool.convert(tmp_path / "dcp", tmp_path / "back", "deepspeed", config=config, like=source.checkpoint, **layout)
    assert differing(exported(tmp_path / "back", tmp_path), source.truth()) == []
    ours, theirs = contents(tmp_path / "back"), contents(source.checkpoint)
    assert ours.keys() == theirs.keys()
    for key in ("param_shapes", "optimizer", "lr_scheduler", "global_steps", "global_samples"):
        assert {file: content.get(key) for file, content in ours.items()} == (
            {file: content.get(key) for file, content in theirs.items()}
        ), key


def test_like_never_gives_counters(tmp_path):
    like = tmp_path / "like"
    ckpttool.convert(FSDP.checkpoint, like, "deepspeed", weights_only=True, zero_stage=3)
    ckpttool.convert(FSDP.checkpoint, tmp_path / "out", "deepspeed", like=like, dp=2)
    checkpoint = read(tmp_path / "out")
    assert (checkpoint.state.step, str(checkpoint.topology)) == (FSDP.facts["step"], "ZeRO-3, DP 2")


def test_a_model_of_no_known_family_keeps_its_names(tmp_path):
    source = saved("zero3_bf16_dp3_tied_frozen")
    ckpttool.convert(source.checkpoint, tmp_path / "dcp", "dcp")
    report = ckpttool.convert(tmp_path / "dcp", tmp_path / "back", "deepspeed", dtype="bf16", dp=2, zero_stage=3)
    assert any("optimizer has these groups" in text for text in report.assumptions)
    assert differing(exported(tmp_path / "back", tmp_path), source.truth()) == []


def test_an_alphabetical_order_is_refused_where_position_matters(tmp_path):
    save_file(
        {f"{layer}.weight": np.ones((2, 2), np.float32) for layer in ("a", "b", "c")}, tmp_path / "net.safetensors"
    )
    with pytest.raises(ckpttool.UsageError, match=r"loads by position.*--like"):
        ckpttool.convert(tmp_path / "net.safetensors", tmp_path / "out", "deepspeed", zero_stage=3)
    report = ckpttool.convert(tmp_path / "net.safetensors", tmp_path / "out", "deepspeed", zero_stage=2)
    assert report.launch["load_checkpoint"] == "load_module_only=True"
    assert list(load(one(tmp_path, "*.pt"))["module"]) == ["a.weight", "b.weight", "c.weight"]


@pytest.mark.parametrize("name", ["zero2_bf16_dp2", "zero3_bf16_dp3", "pipe_pp2_dp2_bf16", "moe_ep2_dp4_zero2"])
def test_weights_only_keeps_the_layout(name, tmp_path):
    source = saved(name).checkpoint
    report = ckpttool.convert(source, tmp_path / "out", "deepspeed", weights_only=True)
    assert report.launch["load_checkpoint"] == "load_module_only=True"
    assert ckpttool.verify(tmp_path / "out").findings == ()
    assert not read(tmp_path / "out").role("exp_avg")
    assert ckpttool.diff(source, tmp_path / "out", only="model").tensors == ()


def test_a_pipeline_exports_under_the_names_of_transformers(tmp_path):
    source = saved("pipe_pp2_parameters_frozen")
    ckpttool.convert(source.checkpoint, tmp_path / "hf", "hf", config=config_file(source, tmp_path))
    weights, truth = raw_tensors(tmp_path / "hf" / "model.safetensors"), source.truth()
    assert weights["model.layers.3.mlp.up_proj.weight"] == truth["model/4.mlp.up_proj.weight"]
    assert (weights["model.norm.weight"], weights["lm_head.weight"]) == (
        truth["model/5.weight"],
        truth["model/6.weight"],
    )


def test_routing_that_deepspeed_moe_does_not_compute_is_refused(tmp_path):
    source = saved("moe_top2_ep2_zero0")
    config = config_file(source, tmp_path)
    config.write_text(json.dumps({**json.loads(config.read_text()), "num_experts_per_tok": 1}))
    with pytest.raises(ckpttool.UnsupportedError, match=r"deepspeed\.moe with k=1"):
        ckpttool.convert(source.checkpoint, tmp_path / "hf", "hf", config=config)
