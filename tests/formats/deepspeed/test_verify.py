"""DeepSpeed's own rules, each broken once."""

import json
import shutil

import pytest

import ckpttool
from ckpttool.core.arrays.views import narrow
from tests import damage
from tests.formats.deepspeed.files import edit, one, saved


def findings(root):
    return [(f.code.value, (f.file or "").rpartition("/")[2]) for f in ckpttool.verify(root).findings]


def inner(file):
    state = file["optimizer_state_dict"]
    return state.get("base_optimizer_state") or state["optimizer_state_dict"]


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("zero2_bf16_dp2", "mp_rank_00*"),
        ("zero1_fp16_dp4", "zero_pp_rank_3*"),
        ("zero3_bf16_dp3", "zero_pp_rank_0*"),
        ("zero3_bf16_dp3", "bf16_zero_pp_rank_2*"),
        ("autotp_tp2_dp2_zero2", "mp_rank_01*"),
        ("pipe_pp2_dp2_bf16", "layer_00*"),
        ("pipe_pp2_dp2_bf16", "layer_03*"),
        ("pipe_pp3_zero0_fp16", "layer_01*"),
        ("moe_ep2_dp4_zero2", "layer_1_expert_3*"),
        ("moe_top2_ep2_zero0", "expp_rank_1*"),
        ("universal_from_zero2", "lm_head.weight/step.pt"),
        ("universal_from_zero3", "model.norm.weight/exp_avg.pt"),
        ("universal_from_zero3", "optimizer_state.pt"),
        ("hf_trainer_zero3_dp2", "rng_state_1.pth"),
        ("hf_trainer_zero3_dp2", "trainer_state.json"),
    ],
)
def test_a_missing_file_is_named(name, pattern, tmp_path):
    root = saved(name).copy(tmp_path)
    (path := one(root, pattern)).unlink()
    assert findings(root) == [("file-missing", path.name)]


def test_a_gap_of_whole_nodes_is_remarked(tmp_path):
    ckpttool.reshard(saved("zero2_bf16_dp2").checkpoint, root := tmp_path / "dp8", dp=8)
    for rank in range(4, 8):
        one(root, f"*pp_rank_{rank}_*").unlink()
    assert any("whole nodes of 4" in finding.message for finding in ckpttool.verify(root).findings)


def test_a_save_that_crashed_before_its_first_file(tmp_path):
    (tmp_path / "global_step9").mkdir()
    assert findings(tmp_path / "global_step9") == [("save-incomplete", "global_step9")]


@pytest.mark.parametrize(
    ("name", "original", "left", "code"),
    [
        ("zero2_bf16_dp2", "mp_rank_00*", "mp_rank_01_model_states.pt", "file-stale"),
        ("pipe_pp2_dp2_bf16", "layer_01*", "layer_01-model_01-model_states.pt", "file-stale"),
        ("zero2_bf16_dp2", "*pp_rank_1*", "bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt", "file-stray"),
    ],
)
def test_a_leftover_fails_only_if_deepspeed_would_pick_it_up(name, original, left, code, tmp_path):
    root = saved(name).copy(tmp_path)
    shutil.copy(path := one(root, original), path.with_name(left))
    assert findings(root)[0] == (code, left)
    assert ckpttool.verify(root).ok is (code == "file-stray")


@pytest.mark.parametrize(
    ("name", "pattern", "change", "told"),
    [
        ("zero1_fp16_dp4", "*rank_2_*optim*", lambda file: inner(file)["state"][1].update(step=9), "Adam step"),
        ("zero1_fp16_dp4", "*rank_2_*optim*", lambda file: inner(file)["param_groups"][0].update(lr=0.5), "lr of"),
        ("zero1_fp16_dp4", "*rank_2_*optim*", lambda file: file.update(ds_version="0.9"), "ds_version"),
        (
            "zero1_fp16_dp4",
            "*rank_2_*optim*",
            lambda file: file["optimizer_state_dict"]["loss_scaler"].state.update(cur_scale=2.0),
            "loss scale",
        ),
        ("zero3_bf16_dp3", "*rank_1_*model*", lambda file: file.update(global_steps=4), "global_steps"),
        (
            "zero3_bf16_dp3",
            "*rank_1_*model*",
            lambda file: file["lr_scheduler"].update(last_batch_iteration=0),
            "sched",
        ),
        ("pipe_pp3_zero0_fp16", "mp_rank_02*", lambda file: file["optimizer"].update(cur_scale=2.0), "loss scale"),
        (
            "pipe_pp3_zero0_fp16",
            "mp_rank_02*",
            lambda file: file["lr_scheduler"].update(last_batch_iteration=0),
            "sched",
        ),
    ],
)
def test_the_rank_that_disagrees_is_named(name, pattern, change, told, tmp_path):
    root = saved(name).copy(tmp_path)
    edit(root, pattern, change)
    (finding,) = ckpttool.verify(root).findings
    assert (finding.code, finding.file) == ("ranks-disagree", str(one(root, pattern)))
    assert told in finding.message


def test_a_stage_from_another_step(tmp_path):
    root = saved("pipe_pp2_dp2_bf16").copy(tmp_path)
    edit(root, "*mp_rank_01_optim*", lambda file: [state.update(step=2) for state in inner(file)["state"].values()])
    assert findings(root) == [("ranks-disagree", "bf16_zero_pp_rank_0_mp_rank_01_optim_states.pt")]


def test_steps_that_do_not_add_up_are_a_warning(tmp_path):
    root = saved("hf_trainer_zero3_dp2").copy(tmp_path)
    edit(root, "*model_states.pt", lambda file: file.update(skipped_steps=2))
    progress = json.loads((root / "trainer_state.json").read_text())
    (root / "trainer_state.json").write_text(json.dumps({**progress, "global_step": 7}))
    assert ckpttool.verify(root).ok
    assert [code for code, _ in findings(root)] == ["step-unexpected"] * 2


@pytest.mark.parametrize("name", ["zero2_bf16_dp2", "bf16opt_dp3", "zero3_bf16_dp3"])
def test_a_short_moment(name, tmp_path):
    root = saved(name).copy(tmp_path)
    edit(
        root,
        "*rank_1_*optim*",
        lambda file: (s := inner(file)["state"][0]).update(exp_avg=narrow(s["exp_avg"], 0, 0, 8)),
    )
    assert findings(root) == [("layout-mismatch", one(root, "*rank_1_*optim*").name)]


def test_an_optimizer_file_from_a_save_with_more_ranks(tmp_path):
    root = saved("zero2_bf16_dp2").copy(tmp_path)
    shutil.copy(one(saved("v0.14.4_zero2_bf16_dp3").checkpoint, "*pp_rank_1*"), path := one(root, "*pp_rank_1*"))
    assert findings(root) == [("layout-mismatch", path.name)]


def test_swapped_expert_files(tmp_path):
    root = saved("moe_ep2_dp4_zero2").copy(tmp_path)
    damage.swap(first := one(root, "layer_0_expert_1*"), one(root, "layer_0_expert_2*"))
    assert findings(root) == [("layout-mismatch", first.name)]


@pytest.mark.parametrize(
    ("name", "first", "second", "code"),
    [
        ("pipe_pp2_dp2_bf16", "layer_01*", "layer_02*", "master-mismatch"),
        ("moe_ep2_dp4_zero2", "*pp_rank_0*", "*pp_rank_1*", "master-mismatch"),
        ("hf_trainer_zero3_dp2", "*rank_0_*optim*", "*rank_1_*optim*", "replica-mismatch"),
        ("zero3_bf16_dp3_tied_frozen", "*rank_0_*model*", "*rank_1_*model*", "layout-mismatch"),
    ],
)
def test_swapped_files(name, first, second, code, tmp_path):
    root = saved(name).copy(tmp_path)
    damage.swap(one(root, first), one(root, second))
    assert {found for found, _ in findings(root)} == {code}


def test_a_frozen_parameter_without_its_fragments(tmp_path):
    root, name = saved("zero3_bf16_dp3_tied_frozen").copy(tmp_path), "model.layers.0.mlp.up_proj.weight"
    edit(root, "*rank_2_*model*", lambda file: file["frozen_param_fragments"].pop(name))
    assert findings(root) == [("layout-mismatch", "zero_pp_rank_2_mp_rank_00_model_states.pt")]
    edit(root, "*model_states.pt", lambda file: file["frozen_param_fragments"].pop(name, None))
    (finding,) = ckpttool.verify(root).findings
    assert (finding.code, finding.tensors) == ("tensor-missing", (f"model/{name}",))


def test_a_trained_parameter_without_its_weight(tmp_path):
    root = saved("zero2_bf16_dp2").copy(tmp_path)
    edit(root, "mp_rank*", lambda file: file["module"].pop("lm_head.weight"))
    (finding,) = ckpttool.verify(root).findings
    assert (finding.code, finding.tensors) == ("tensor-missing", ("model/lm_head.weight",))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("pipe_pp2_dp2_bf16", "tied_modules.embed.weight"),
        ("autotp_tp2_dp2_zero3_tied", "o_proj.bias"),
        ("moe_top2_ep2_zero0", "lm_head.weight"),
    ],
)
def test_a_second_copy_of_a_moment_is_compared(name, tensor, tmp_path):
    root = saved(name).copy(tmp_path)
    damage.save_instead(damage.spots(root, "exp_avg", tensor, replica=True)[0], lambda value: value + 1)
    (finding,) = ckpttool.verify(root).findings
    assert finding.code == "replica-mismatch" and tensor in finding.tensors[0]


@pytest.mark.parametrize("name", ["zero0_bf16_tied_frozen", "zero0_bf16_fusedadam", "pipe_pp3_zero0_fp16"])
def test_a_wrong_nameless_master_is_damage_and_not_an_unknown_order(name, tmp_path):
    root = saved(name).copy(tmp_path)
    spot = damage.spots(root, "master", "q_proj")[0]
    damage.save_instead(spot, lambda value: value + 1)
    (finding,) = ckpttool.verify(root).findings
    assert finding.code == "master-mismatch" and spot.key in finding.tensors
