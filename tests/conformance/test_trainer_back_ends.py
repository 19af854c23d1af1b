"""A real Trainer goes on under each of its back ends from a save of each other, with the uninterrupted run's losses."""

import json
import shutil
from itertools import permutations

import pytest

import ckpttool
from tests.formats.deepspeed.files import edit
from tests.judges import judge

pytestmark = pytest.mark.conformance

MODES = {"trainer": ("single", 1), "dcp": ("fsdp", 2), "deepspeed": ("z2", 2)}
MODELS = {"full": "tied=1", "lora": "lora=1"}
MOVES = [(model, source, target) for model in MODELS for source, target in permutations(MODES, 2)]
TOLERANCE = 1e-4


def job(out, model, back_end):
    mode, dp = MODES[back_end]
    return f"out={out} mode={mode} dp={dp} {MODELS[model]}"


def losses(out):
    return json.loads(out.with_name(f"{out.name}.losses.json").read_text())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("back-ends")
    judge("deepspeed", "field/trainer_job.py", *(job(root / f"{m}-{b}", m, b) for m in MODELS for b in MODES))
    resumes = []
    for model, source, target in MOVES:
        out = root / f"{model}-{source}-{target}"
        ckpttool.convert(root / f"{model}-{source}/checkpoint-4", out / "checkpoint-4", target, dp=MODES[target][1])
        resumes.append(f"{job(out, model, target)} resume={out}/checkpoint-4")
    for model in MODELS:  # the controls: all is as it should be, but Adam starts anew
        control = shutil.copytree(root / f"{model}-deepspeed-trainer", root / f"{model}-control")
        edit(control, "optimizer.pt", lambda saved: saved["state"].clear())
        resumes.append(f"{job(control, model, 'trainer')} resume={control}/checkpoint-4")
    judge("deepspeed", "field/trainer_job.py", *resumes)
    return root


@pytest.mark.parametrize(("model", "source", "target"), MOVES)
def test_the_run_goes_on_and_saves_again(runs, model, source, target):
    out = runs / f"{model}-{source}-{target}"
    assert list(losses(out)) == list(map(str, range(1, 9)))
    assert losses(out) == pytest.approx(losses(runs / f"{model}-{source}"), abs=TOLERANCE)
    for step in (4, 8):
        report = ckpttool.verify(out / f"checkpoint-{step}", resumable=True)
        assert report.findings == ()


@pytest.mark.parametrize("model", MODELS)
def test_a_restart_of_adam_would_be_caught(runs, model):
    whole, restarted = losses(runs / f"{model}-deepspeed"), losses(runs / f"{model}-control")
    assert restarted["5"] == pytest.approx(whole["5"], abs=TOLERANCE)
    assert max(abs(restarted[step] - whole[step]) for step in whole) > 10 * TOLERANCE
