"""The groups and the peak rate of an ordinary job, which needs no `--like`."""

import math

import pytest

import ckpttool
from ckpttool.formats.deepspeed.convert.translator import counters_of
from tests.corpus import case, config_file, writable_copy
from tests.damage import read
from tests.formats.deepspeed.files import edit

ONE_GROUP, TWO_GROUPS = case("nanotron/v12-tp1").checkpoint, case("deepspeed/zero2_bf16_dp2")


def decays_of(folder):
    """Returns the weight decay of matrices, and that of vectors."""
    saved = read(folder)
    parameters = saved.state.parameters.items()
    found = {(len(saved.get("model", name).shape), own.settings["weight_decay"]) for name, own in parameters}
    return [decay for _, decay in sorted(found, reverse=True)]


@pytest.mark.parametrize("to", ["dcp", "deepspeed"])
@pytest.mark.parametrize(("grouping", "first_is_norm"), [("decay-first", False), ("no-decay-first", True)])
def test_one_group_becomes_the_jobs_two(to, grouping, first_is_norm, tmp_path):
    report = ckpttool.convert(ONE_GROUP, tmp_path / "out", to, settings={"param_groups": grouping}, allow_loss="all")
    assert decays_of(tmp_path / "out") == [0.1, 0.0]
    assert ("norm" in next(iter(read(tmp_path / "out").state.parameters))) == first_is_norm
    assert any("take the weight decay 0.0 of their group" in text for text in report.assumptions)


@pytest.mark.parametrize("to", ["dcp", "deepspeed"])
def test_two_groups_become_the_jobs_one(to, tmp_path):
    source, config = tmp_path / "megatron", config_file(TWO_GROUPS, tmp_path)
    ckpttool.convert(TWO_GROUPS.checkpoint, source, "megatron", config=config, allow_loss="all")
    matrices, vectors = decays_of(source)
    ckpttool.convert(source, tmp_path / "out", to, settings={"param_groups": "one"}, allow_loss="all")
    assert (vectors, decays_of(tmp_path / "out")) == (0, [matrices, matrices])


@pytest.mark.parametrize("to", ["dcp", "deepspeed"])
def test_like_and_a_grouping_are_refused_together(to, tmp_path):
    like = ckpttool.convert(ONE_GROUP, tmp_path / "like", to, allow_loss="all").destination
    with pytest.raises(ckpttool.UsageError, match="since --like gives the job's groups"):
        ckpttool.convert(ONE_GROUP, tmp_path / "out", to, like=like, settings={"param_groups": "one"})


def with_scheduler(scheduler, rate, tmp_path):
    """Returns a run after three steps whose optimizer the job's own code made."""
    run = writable_copy(TWO_GROUPS.checkpoint, tmp_path / "run")

    def of_engine(saved):
        saved["ds_config"] = {**saved["ds_config"], "scheduler": scheduler}
        saved["lr_scheduler"] = {"last_batch_iteration": 2}

    def of_optimizer(saved):
        for group in saved["optimizer_state_dict"]["base_optimizer_state"]["param_groups"]:
            group["lr"] = rate

    edit(run, "*model_states.pt", of_engine)
    edit(run, "*optim_states.pt", of_optimizer)
    return run


@pytest.mark.parametrize(
    ("warmup", "share"),
    [
        ({"warmup_num_steps": 2}, 0.1 + 0.45 * (1 + math.cos(math.pi / 8))),
        ({"warmup_num_steps": 5, "warmup_type": "linear", "warmup_min_ratio": 0.5}, 0.7),
        ({"warmup_num_steps": 9}, 0.5),
    ],
    ids=["cosine", "linear warm-up", "log warm-up"],
)
def test_the_peak_of_deepspeeds_cosine_is_found_from_the_present_rate(warmup, share, tmp_path):
    scheduler = {"type": "WarmupCosineLR", "params": {"total_num_steps": 10, "cos_min_ratio": 0.1, **warmup}}
    schedule = counters_of(read(with_scheduler(scheduler, 3e-4 * share, tmp_path))).schedule
    assert (schedule.peak_lr, schedule.min_lr) == (3e-4, 3e-5)


def test_a_peak_that_is_not_recorded_is_not_passed_over(tmp_path):
    run = with_scheduler({"type": "OneCycle"}, 2e-4, tmp_path)
    said = ckpttool.convert(run, tmp_path / "a", "dcp", allow_loss="all").assumptions
    assert any("peak, which is taken to be 0.0002; --set lr" in text for text in said)
    ckpttool.convert(run, tmp_path / "b", "dcp", allow_loss="all", settings={"lr": 5e-4})
    assert read(tmp_path / "b").state.scheduler["base_lrs"] == [5e-4, 5e-4]
