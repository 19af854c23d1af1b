"""Reshards, judged by the files that DeepSpeed itself saved. `conformance/test_deepspeed.py` resumes them."""

import random

import pytest

import ckpttool
from ckpttool.core.arrays.dtypes import FLOAT32
from ckpttool.core.arrays.lazy import zeros
from ckpttool.formats.deepspeed.write.stages import balanced_borders
from tests.corpus import case, differing, each, exported, healthy_cases, snapshot
from tests.damage import read
from tests.formats.deepspeed.files import config_as_path, contents, edit, load, one, saved

pytestmark = pytest.mark.slow

UNIFORM = {"partition_method": "uniform"}


def layout_of(source):
    topology = source.facts["topology"]
    return {"zero_stage": source.facts["stage"], **{axis: topology[axis] for axis in ("dp", "tp", "pp", "ep")}}


def without_hints(files):
    """The batch may be split in another way, and with round robin DeepSpeed's own slice mappings are wrong."""
    for file in files.values():
        if not file.get("frozen_param_shapes", True):  # an empty table and None load alike
            file.update(frozen_param_shapes=None, frozen_param_fragments=None)
        if file.pop("ds_config", {}).get("zero_optimization", {}).get("round_robin_gradients"):
            file.get("optimizer_state_dict", {}).pop("param_slice_mappings", None)
    return files


@pytest.mark.parametrize(
    ("name", "away", "settings"),
    [
        ("zero2_bf16_dp2", {"dp": 3, "zero_stage": 3}, {}),
        ("zero2_bf16_dp2_fusedadam", {"dp": 5, "zero_stage": 0}, {}),
        ("zero2_bf16_dp2_roundrobin", {"dp": 3}, {}),
        ("zero2_bf16_dp3_roundrobin_aligned", {"dp": 2, "zero_stage": 3}, {}),
        ("zero2_bf16_dp3_elastic", {"dp": 4}, {}),
        ("zero1_fp16_dp4", {"dp": 1, "zero_stage": 0}, {}),
        ("bf16opt_dp3", {"dp": 4, "zero_stage": 2}, {}),
        ("zero3_bf16_dp3_tied_frozen", {"dp": 2, "zero_stage": 1}, {}),
        ("zero0_fp32_dp2", {"dp": 3, "zero_stage": 3}, {}),
        ("zero0_bf16_tied_frozen", {"dp": 3, "zero_stage": 3}, {}),
        ("zero0_bf16_fusedadam", {"dp": 3, "zero_stage": 2}, {}),
        ("v0.14.4_zero2_bf16_dp3", {"dp": 2, "zero_stage": 3}, {}),
        ("autotp_tp2_dp2_zero2", {"tp": 1}, {}),
        ("autotp_tp2_dp2_zero3_tied", {"tp": 1, "zero_stage": 2}, {}),
        ("pipe_pp2_dp2_bf16", {"pp": 1, "dp": 3}, UNIFORM),
        ("pipe_pp2_parameters_frozen", {"pp": 3}, {}),
        ("pipe_pp3_zero0_fp16", {"pp": 1, "zero_stage": 1}, UNIFORM),
        ("moe_ep2_dp4_zero2", {"ep": 4}, {}),
        ("moe_top2_ep2_zero0", {"ep": 1, "dp": 3, "zero_stage": 2}, {}),
    ],
)
def test_there_and_back_gives_the_files_that_deepspeed_saved(name, away, settings, tmp_path):
    source = saved(name)
    ckpttool.reshard(source.checkpoint, tmp_path / "away", **away)
    ckpttool.reshard(tmp_path / "away", tmp_path / "back", **layout_of(source), settings=settings)
    ours, theirs = without_hints(contents(tmp_path / "back")), without_hints(contents(source.checkpoint))
    assert ours.keys() == theirs.keys()
    for file in theirs:
        assert ours[file] == theirs[file], file


def random_layout(source, rng):
    facts = source.facts
    layout = {"dp": rng.choice([1, 2, 3, 4, 7]), "zero_stage": rng.randrange(4)}
    settings = {"round_robin_gradients": rng.random() < 0.4, "parameter_alignment": rng.random() < 0.4}
    if facts["layout"]["pipeline"]:
        layout |= {"pp": rng.choice([1, 2, 3]), "zero_stage": 1 if facts["dtype"] == "bf16" else rng.randrange(2)}
        settings["partition_method"] = rng.choice(["uniform", "parameters"])
    elif facts["recipe"]["experts"]:
        ep = rng.choice([1, 2, 4])
        layout |= {"ep": ep, "dp": ep * rng.choice([1, 2, 3]), "zero_stage": rng.randrange(3)}
    else:
        layout["tp"] = rng.choice([1, 1, 2])
        settings["sub_group_size"] = rng.choice([1, 200, 10**9]) if layout["tp"] == 1 else 10**9
    if "elastic" in source.name:
        layout["zero_stage"] = rng.choice([1, 2])
    elif facts["dtype"] == "fp32":  # ZeRO would add masters
        layout["zero_stage"] = 0
    elif not facts["recipe"]["experts"]:
        settings["universal"] = rng.random() < 0.2
    return {**layout, "settings": settings}


@each(healthy_cases("deepspeed"))
def test_random_chains_change_nothing(case, tmp_path):
    rng, current = random.Random(case.name), case.checkpoint
    for hop, layout in enumerate([*(random_layout(case, rng) for _ in range(3)), layout_of(case)]):
        layout.setdefault(
            "settings", {"sub_group_size": 10**9, **(UNIFORM if case.facts["layout"]["pipeline"] else {})}
        )
        ckpttool.reshard(current, current := tmp_path / str(hop), **layout)
        assert ckpttool.verify(current, resumable=True).findings == (), layout
        assert ckpttool.diff(case.checkpoint, current).equal, layout
    assert ckpttool.inspect(current, fingerprint=True).fingerprint == (
        ckpttool.inspect(case.checkpoint, fingerprint=True).fingerprint
    )


def test_the_form_of_the_source_is_kept(tmp_path):
    source = saved("zero2_bf16_dp2").checkpoint
    ckpttool.reshard(source, tmp_path / "run", dp=1)
    ckpttool.reshard(source / "global_step3", tmp_path / "step", dp=1)
    assert (tmp_path / "run" / "latest").read_text() == "global_step3"
    assert snapshot(tmp_path / "run" / "global_step3") == snapshot(tmp_path / "step")


def test_launch_settings_keep_the_global_batch(tmp_path):
    launch = ckpttool.reshard(saved("zero2_bf16_dp2").checkpoint, tmp_path / "out", dp=1, dry_run=True).launch
    assert (launch["train_micro_batch_size_per_gpu"], launch["gradient_accumulation_steps"]) == (6, 2)
    report = ckpttool.reshard(saved("autotp_tp2_dp2_zero2").checkpoint, tmp_path / "out", dp=3, dry_run=True)
    assert [report.launch[key] for key in ("world_size", "train_micro_batch_size_per_gpu")] == [6, 4]
    report = ckpttool.reshard(saved("zero2_bf16_dp2").checkpoint, tmp_path / "out", dp=5, dry_run=True)
    assert "gradient_accumulation_steps" not in report.launch
    assert "global batch of 12 does not divide by DP 5" in report.assumptions[-1]


@pytest.mark.parametrize(
    "source", [saved("hf_trainer_zero3_dp2"), case("peft/lora-zero3-trainer-dp2")], ids=["full", "lora"]
)
@pytest.mark.parametrize(("dp", "names"), [(1, ["rng_state.pth"]), (3, [f"rng_state_{rank}.pth" for rank in range(3)])])
def test_a_trainer_folder_comes_out_whole(source, dp, names, tmp_path):
    report = ckpttool.reshard(source.checkpoint, tmp_path / "out", dp=dp)
    before, after = snapshot(source.checkpoint), snapshot(tmp_path / "out")
    kept = [name for name in before if not name.startswith(("global_step", "rng_state"))]
    assert [after[name] for name in kept] == [before[name] for name in kept]
    assert sorted(name for name in after if name.startswith("rng_state")) == names
    assert [after[name] for name in names] == [before[f"rng_state_{rank % 2}.pth"] for rank in range(dp)]
    assert report.resume[ckpttool.Part.RNG].fate == "remapped"
    assert ckpttool.verify(tmp_path / "out", resumable=True).findings == ()
    ckpttool.reshard(tmp_path / "out", tmp_path / "again", dp=2)
    assert ckpttool.verify(tmp_path / "again").findings == ()


@pytest.mark.parametrize(
    ("name", "options", "told"),
    [
        ("hf_trainer_zero3_dp2", {"tp": 4}, "2 KV heads do not divide by TP 4; use 1 or 2"),
        ("zero2_bf16_dp2", {"tp": 3}, "k_proj.weight do not divide by TP 3; use 1, 2, 4 or 8"),
        ("zero2_bf16_dp2", {"ep": 2}, "no deepspeed.moe layers"),
        ("zero2_bf16_dp2", {"vpp": 2}, "--vpp does not apply"),
        ("zero2_bf16_dp2", {"pp": 2}, "cannot run at ZeRO stage 2"),
        ("zero1_fp16_dp4", {"settings": {"bf16_optimizer": True}}, "needs bf16 weights"),
        ("moe_ep2_dp4_zero2", {"ep": 3}, "do not divide by EP 3; use 1, 2 or 4"),
        ("moe_ep2_dp4_zero2", {"dp": 3}, "DP 3 does not divide by EP 2; use DP 2 or 4"),
        ("moe_ep2_dp4_zero2", {"zero_stage": 3}, "use stage 0, 1 or 2"),
        ("pipe_pp2_dp2_bf16", {"zero_stage": 0}, "bf16 pipeline at stage 0"),
        ("pipe_pp2_dp2_bf16", {"tp": 2}, "AutoTP cuts neither"),
        ("pipe_pp2_dp2_bf16", {"pp": 6}, "use PP 5 or fewer"),
        ("pipe_pp2_dp2_bf16", {"pp_layout": [1, 1]}, "at least 5 layers"),
        ("pipe_pp2_dp2_bf16", {"pp": 3, "pp_layout": [2, 3]}, "has 2 stages"),
    ],
)
def test_an_impossible_layout_is_refused(name, options, told, tmp_path):
    with pytest.raises(ckpttool.UsageError, match=told):
        ckpttool.reshard(saved(name).checkpoint, tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "options", "told"),
    [
        ("zero3_bf16_dp3_tied_frozen", {"tp": 2, "dp": 1}, "sub-groups; try another"),
        ("pipe_pp2_dp2_bf16", {"pp": 3, "settings": {"bf16_optimizer": False}}, "1 to 2 parameter groups"),
        ("zero1_fp16_dp4", {"zero_stage": 0}, "does not scale it before backward"),
        ("zero0_bf16_tied_frozen", {"settings": {"universal": True}}, "a universal load skips"),
    ],
)
def test_a_defect_of_deepspeed_at_the_new_layout_is_pointed_out(name, options, told, tmp_path):
    report = ckpttool.reshard(saved(name).checkpoint, tmp_path / "out", **options, dry_run=True)
    assert any(told in text for text in report.assumptions)


def test_attention_is_cut_between_heads(tmp_path):
    settings = {"num_key_value_heads": 4}
    ckpttool.reshard(saved("zero2_bf16_dp2").checkpoint, tmp_path / "out", tp=3, settings=settings)
    modules = [load(one(tmp_path, f"mp_rank_0{rank}*"))["module"] for rank in range(3)]
    assert [module["model.layers.0.self_attn.q_proj.weight"].shape[0] for module in modules] == [12, 6, 6]
    assert [module["model.layers.0.mlp.down_proj.weight"].shape[1] for module in modules] == [10, 9, 9]


def stage_layers(root):
    return [[owner.removeprefix("tied_modules.") for owner in stage] for stage in read(root).native.pipeline.stages]


def test_the_partition_method_is_inferred_or_asked_for(tmp_path):
    report = ckpttool.reshard(saved("pipe_pp2_dp2_bf16").checkpoint, tmp_path / "pp3", pp=3)
    assert report.launch["partition_method"] == "uniform"
    assert stage_layers(tmp_path / "pp3") == [["embed", "1"], ["2", "3"], ["embed"]]
    ckpttool.reshard(tmp_path / "pp3", tmp_path / "pp1", pp=1)
    with pytest.raises(ckpttool.UsageError, match=r"both fit.*--set partition_method=.*--pp-layout"):
        ckpttool.reshard(tmp_path / "pp1", tmp_path / "out", pp=2)
    ckpttool.reshard(tmp_path / "pp1", tmp_path / "listed", pp_layout=[1, 4])
    assert stage_layers(tmp_path / "listed") == [["embed"], ["embed", "1", "2", "3"]]
    with pytest.raises(ckpttool.UsageError, match="neither fits"):
        ckpttool.reshard(tmp_path / "listed", tmp_path / "out", pp=3)


def test_balanced_borders():
    assert balanced_borders([5, 1, 1, 1, 1, 1], 2) == (0, 1, 6)
    assert balanced_borders([1, 0, 1], 2) == (0, 2, 3)


def test_a_plain_model_enters_a_pipeline_and_leaves_it(tmp_path):
    source = saved("zero2_bf16_dp3_roundrobin_aligned")
    ckpttool.reshard(source.checkpoint, tmp_path / "pipe", pp=2, zero_stage=1, settings=UNIFORM)
    assert stage_layers(tmp_path / "pipe") == [["embed", "1", "2"], ["embed", "3"]]
    ckpttool.reshard(tmp_path / "pipe", tmp_path / "plain", zero_stage=3, settings={"pipeline": False})
    assert differing(exported(tmp_path / "plain", tmp_path), source.truth()) == []


def test_sub_groups_that_no_known_size_explains_need_the_option(tmp_path):
    root = saved("zero3_bf16_dp3_tied_frozen").copy(tmp_path)
    config_as_path(root)
    with pytest.raises(ckpttool.UsageError, match="--set sub_group_size"):
        ckpttool.reshard(root, tmp_path / "out", dp=2)
    ckpttool.reshard(root, tmp_path / "out", dp=2, settings={"sub_group_size": 300})
    ckpttool.reshard(tmp_path / "out", tmp_path / "back", dp=3)
    assert contents(tmp_path / "back") == contents(root)


def test_expert_groups_are_cut_by_size(tmp_path):
    source, limit = saved("moe_ep2_dp4_zero2").checkpoint, {"max_group_size": 1500}
    ckpttool.reshard(source, tmp_path / "ep1", ep=1, settings=limit)
    assert [len(group) for group in load(one(tmp_path, "mp_rank*"))["param_shapes"][2:]] == [8, 8, 8]
    with pytest.raises(ckpttool.UsageError, match="--set max_group_size"):
        ckpttool.reshard(tmp_path / "ep1", tmp_path / "ep4", ep=4)
    ckpttool.reshard(tmp_path / "ep1", tmp_path / "ep4", ep=4, settings=limit)
    assert [len(group) for group in load(one(tmp_path / "ep4", "mp_rank*"))["param_shapes"][2:]] == [6]
    assert ckpttool.diff(source, tmp_path / "ep4").equal


def test_a_place_in_the_data_that_differs_by_rank_needs_consent(tmp_path):
    root, shards = saved("zero3_bf16_dp3").copy(tmp_path), iter(range(3))
    edit(root, "*model_states.pt", lambda file: file.update(data_position=next(shards), ema=zeros(FLOAT32, (2,))))
    ckpttool.reshard(root, tmp_path / "same", settings={"sub_group_size": 100})
    assert [load(path)["data_position"] for path in sorted((tmp_path / "same").rglob("*model_states.pt"))] == [0, 1, 2]
    with pytest.raises(ckpttool.UsageError, match=r"data_position.*--allow-loss data"):
        ckpttool.reshard(root, tmp_path / "out", dp=2)
    ckpttool.reshard(root, tmp_path / "out", dp=2, allow_loss="data")
    assert load(one(tmp_path / "out", "*rank_0_*model*"))["ema"].shape == (2,)


def test_parameters_at_different_steps_cannot_share_a_partition(tmp_path):
    root = saved("zero0_fp32_dp2").copy(tmp_path)
    edit(root, "mp_rank*", lambda file: file["optimizer"]["state"][2].update(step=1))
    with pytest.raises(ckpttool.UnsupportedError, match=r"k_proj.*different numbers of updates"):
        ckpttool.reshard(root, tmp_path / "out", zero_stage=2)


def test_each_state_has_a_step_tensor_of_its_own(tmp_path):
    ckpttool.reshard(saved("zero3_bf16_dp3_tied_frozen").checkpoint, tmp_path / "out", dp=1)
    states = load(one(tmp_path, "*optim_states.pt"))["optimizer_state_dict"]["optimizer_state_dict"]["state"]
    assert len({state["step"].data.record for state in states.values()}) == len(states) > 2


def test_another_dtype_brings_its_loss_scaler(tmp_path):
    ckpttool.convert(saved("zero2_bf16_dp2").checkpoint, tmp_path / "out", "deepspeed", dtype="fp16")
    checkpoint = read(tmp_path / "out")
    assert (checkpoint.state.loss_scale, checkpoint.get("model", "lm_head.weight").dtype.name) == (2.0**16, "float16")
    assert ckpttool.verify(tmp_path / "out").findings == ()
    assert ckpttool.diff(saved("zero2_bf16_dp2").checkpoint, tmp_path / "out", only="master").tensors == ()


def test_accelerate_names_its_files_differently(tmp_path):
    root = saved("hf_trainer_zero3_dp2").copy(tmp_path)
    for old, new in {
        "scheduler.pt": "scheduler.bin",
        **{f"rng_state_{r}.pth": f"random_states_{r}.pkl" for r in (0, 1)},
    }.items():
        (root / old).rename(root / new)
    for name in ("trainer_state.json", "training_args.bin"):
        (root / name).unlink()
    ckpttool.reshard(root, tmp_path / "out", dp=1)
    assert [path.name for path in (tmp_path / "out").glob("random_states*")] == ["random_states_0.pkl"]
    assert ckpttool.verify(tmp_path / "out", resumable=True).findings == ()


def test_a_tied_module_can_have_a_parameter_that_is_not_kept_equal(tmp_path):
    root, name = saved("pipe_pp2_dp2_bf16").copy(tmp_path), "tied_modules.embed.positions"
    # Give one norm of each stage to the tied module: their states differ, as those of untied positions do.
    moved = ("1.input_layernorm.weight", "3.weight")

    def rename(file):
        file["param_shapes"][1] = {
            name if key in moved else key: shape for key, shape in file["param_shapes"][1].items()
        }

    edit(root, "mp_rank*", rename)
    edit(root, "layer_00*", lambda file: file.update(positions=load(one(root, "layer_01*"))["input_layernorm.weight"]))
    edit(root, "layer_01*", lambda file: file.pop("input_layernorm.weight"))
    edit(root, "layer_03*", lambda file: file.clear())
    assert ckpttool.verify(root).findings == ()
    assert exported(root, tmp_path)[f"exp_avg/{name}@1"] == saved("pipe_pp2_dp2_bf16").truth()["exp_avg/3.weight"]
    ckpttool.reshard(root, tmp_path / "dp3", dp=3)
    assert ckpttool.diff(root, tmp_path / "dp3").equal
    with pytest.raises(ckpttool.UsageError, match=r"positions.*--allow-loss optimizer"):
        ckpttool.reshard(root, tmp_path / "pp1", pp=1)


@pytest.mark.parametrize(
    ("name", "options", "samples"),
    [
        ("zero2_bf16_dp2", {"tp": 2, "dp": 1}, 36),
        ("autotp_tp2_dp2_zero2", {"tp": 1}, 36),
        ("autotp_tp2_dp2_zero2", {"skip_samples": 12}, 48),
    ],
)
def test_the_samples_are_right_when_the_job_has_saved_again(name, options, samples, tmp_path):
    ckpttool.convert(saved(name).checkpoint, tmp_path / "out", "deepspeed", **options)
    edit(tmp_path / "out", "mp_rank*", lambda file: None)  # the job's save has no notes of ours
    assert read(tmp_path / "out").state.consumed_samples == samples


@pytest.mark.parametrize("tp", [None, 2])
@pytest.mark.parametrize("name", ["zero2_bf16_dp2", "autotp_tp2_dp2_zero2", "universal_from_zero3"])
def test_a_universal_checkpoint_counts_as_the_job_that_loads_it(name, tp, tmp_path):
    report = ckpttool.reshard(saved(name).checkpoint, out := tmp_path / "out", tp=tp, settings={"universal": True})
    assert [load(file)["global_samples"] for file in out.glob("*/*model_states.pt")] == [36 * (tp or 1)] * 2
    assert report.launch["train_batch_size"] == 12 * (tp or 1)
    assert any("AutoTP" in note for note in report.assumptions) == (tp is None)
    ckpttool.reshard(out, tmp_path / "native", dp=1)
    assert load(one(tmp_path / "native", "mp_rank*"))["global_samples"] == read(out).state.consumed_samples == 36
