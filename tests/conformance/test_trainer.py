"""A real Trainer goes on with the uninterrupted run's losses: under another back end, and after a crash."""

import json
import os
import shutil
from itertools import permutations

import pytest

import ckpttool
from tests.discovery.layouts import cut, edit
from tests.judges import judge

BACK_ENDS = {"trainer": ("single", 1), "dcp": ("fsdp", 2), "deepspeed": ("z2", 2)}
MODELS = {
    "full": "tied=1",
    "lora": "lora=1",
    # transformers saves these two otherwise than it trains them.
    "experts": "model_type=qwen3_moe state_dict=FULL_STATE_DICT",
    "vision": "model_type=gemma3 tied=1",
    # At this rate a lost weight decay or schedule shows in the losses.
    "sgd": "optim=sgd lr=0.5 tied=1",
    "adagrad": "optim=adagrad",
}
MOVES = [(model, source, target) for model in ("full", "lora") for source, target in permutations(BACK_ENDS, 2)]
MOVES += [("experts", "dcp", "trainer"), ("vision", "trainer", "dcp"), ("vision", "trainer", "deepspeed")]
MOVES += [("sgd", "trainer", "deepspeed"), ("sgd", "trainer", "dcp"), ("sgd", "dcp", "trainer")]
MOVES += [("adagrad", "trainer", "deepspeed")]
CRASHES = {"full-trainer": ("ddp", 2), "lora-trainer": ("ddp", 2), "experts-dcp": ("fsdp", 3)}
"""The runs that lose their newest saves, and how each goes on."""
CONTROLS = ("full", "lora")
TOLERANCE = 1e-4


def job(out, model, mode, dp):
    return f"out={out} mode={mode} dp={dp} {MODELS[model]}"


def losses(out):
    return json.loads(out.with_name(f"{out.name}.losses.json").read_text())


def recover(run, out, dp):
    """Damages the two newest saves of a run, and does what a launch script would."""
    assert [save.findings for save in ckpttool.verify_all(run, resumable=True).saves] == [()] * 4
    cut(next(run.glob("checkpoint-8/optimizer.*")))
    shutil.copyfile(run / "checkpoint-2/scheduler.pt", run / "checkpoint-6/scheduler.pt")
    found = ckpttool.latest(run, resumable=True).path
    ckpttool.prune(run, 1, yes=True)
    assert sorted(os.listdir(run)) == ["checkpoint-4", "checkpoint-6", "checkpoint-8"]
    assert found == str(run / "checkpoint-4")
    ckpttool.reshard(found, out / "checkpoint-4", dp=dp)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, resumes = tmp_path_factory.mktemp("trainer"), {}
    sources = dict.fromkeys((model, source) for model, source, _ in MOVES)
    judge(
        "deepspeed", "field/trainer_job.py", *(job(root / f"{m}-{b}", m, *BACK_ENDS[b]) + " save=2" for m, b in sources)
    )
    for model, source, target in MOVES:
        out = root / f"{model}-{source}-{target}"
        ckpttool.convert(root / f"{model}-{source}/checkpoint-4", out / "checkpoint-4", target, dp=BACK_ENDS[target][1])
        resumes[out] = (model, *BACK_ENDS[target])
    for model in CONTROLS:  # all is as it should be, but Adam starts anew
        out = shutil.copytree(root / f"{model}-deepspeed-trainer", root / f"{model}-control")
        edit(out / "checkpoint-4/optimizer.pt", lambda saved: saved["state"].clear())
        resumes[out] = (model, *BACK_ENDS["trainer"])
    out = shutil.copytree(root / "sgd-dcp-trainer", root / "sgd-control")
    edit(out / "checkpoint-4/optimizer.pt", lambda saved: saved["param_groups"][1].update(weight_decay=0.1))
    resumes[out] = ("sgd", *BACK_ENDS["trainer"])
    for name, (mode, dp) in CRASHES.items():
        recover(root / name, out := root / f"{name}-recovered", dp)
        resumes[out] = (name.partition("-")[0], mode, dp)
    jobs = (f"{job(out, *how)} resume={out}/checkpoint-4" for out, how in resumes.items())
    judge("deepspeed", "field/trainer_job.py", *jobs)
    return root


def assert_goes_on(out, whole):
    assert list(losses(out)) == list(map(str, range(1, 9)))
    assert losses(out) == pytest.approx(losses(whole), abs=TOLERANCE)


@pytest.mark.parametrize(("model", "source", "target"), MOVES)
def test_the_run_goes_on_under_another_back_end_and_saves_again(runs, model, source, target):
    assert_goes_on(out := runs / f"{model}-{source}-{target}", runs / f"{model}-{source}")
    for step in (4, 8):
        assert ckpttool.verify(out / f"checkpoint-{step}", resumable=True).findings == ()


@pytest.mark.parametrize("name", CRASHES)
def test_a_crashed_run_goes_on_from_the_last_good_save_on_other_ranks(runs, name):
    assert_goes_on(runs / f"{name}-recovered", runs / name)


@pytest.mark.parametrize("model", CONTROLS)
def test_a_restart_of_adam_would_be_caught(runs, model):
    whole, restarted = losses(runs / f"{model}-deepspeed"), losses(runs / f"{model}-control")
    assert restarted["5"] == pytest.approx(whole["5"], abs=TOLERANCE)
    assert max(abs(restarted[step] - whole[step]) for step in whole) > 10 * TOLERANCE


def test_a_wrong_group_of_sgd_would_be_caught(runs):
    assert losses(runs / "sgd-control") != pytest.approx(losses(runs / "sgd-dcp"), abs=10 * TOLERANCE)
