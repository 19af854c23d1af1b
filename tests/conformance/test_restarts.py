"""Real jobs go on through a guard after a kill inside a save, and from a checkpoint whose state was edited."""

import json
import re
import sys
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from tests.judges import OUR_PATHS, judge

LAUNCHERS = {"megatron": "megatron-0.21", "nanotron": "nanotron-0.4", "torchtitan": "torchtitan-0.2"}
LAUNCHERS |= {"deepspeed": "deepspeed", "dcp": "deepspeed"}
GUARDED = ("megatron", "nanotron", "torchtitan")
TOKENS, SHARE_OF_RATE = 64, 0.4


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("restarts")

    @cache
    def run(launcher):
        names = (name for name in LAUNCHERS if LAUNCHERS[name] == launcher)
        judge(launcher, "cross/restarts.py", root, sys.executable, OUR_PATHS, *names)
        return root

    return lambda name: run(LAUNCHERS[name]) / name


def result(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def steps_in(names):
    return {int(step) for name in names for step in re.findall(r"\d+", name)}


@pytest.mark.parametrize("name", GUARDED)
def test_a_job_that_was_killed_inside_a_save_has_the_uninterrupted_losses(name, folder_of):
    whole, killed, restarted = (result(folder_of(name), job) for job in ("whole", "killed", "restarted"))
    assert steps_in(killed["left"]) == {2, 4}
    assert restarted["losses"] == whole["losses"][2:6]
    assert steps_in(restarted["left"]) == {4, 6}


@pytest.mark.parametrize("name", LAUNCHERS)
def test_a_job_resumes_at_the_edited_step_rate_and_position(name, folder_of):
    whole, edited = (result(folder_of(name), job) for job in ("whole", "edited"))
    counters = edited["counters"]
    assert (counters["step"], counters["adam_steps"], counters["scheduler_step"]) == (11, [11], 11)
    assert counters.get("consumed_samples") == (None if name in ("dcp", "torchtitan") else 5 * 12 + 36)
    # Megatron works the first rate out as it loads. The others take the one that was saved.
    first = whole["rates"][11 if name == "megatron" else 5]
    for rates, (rate, *_) in zip(edited["rates"], [first, *whole["rates"][12:]], strict=True):
        assert rates == pytest.approx([SHARE_OF_RATE * rate] * len(rates), rel=1e-9)
    assert all(loss < 6 for loss in edited["losses"])


@pytest.mark.parametrize("name", LAUNCHERS)
def test_new_tokens_are_the_mean_and_all_else_is_as_it_was(name, folder_of):
    before, after = (load_file(folder_of(name) / f"{job}.safetensors") for job in ("whole", "edited"))
    grown = [key for key in before if before[key].shape != after[key].shape]
    assert len(grown) == (6 if name == "torchtitan" else 8)
    assert [key for key in before if not torch.equal(after[key][: len(before[key])], before[key])] == []
    for key in grown:
        role, _, own = key.partition("/")
        mean = before.get(f"master/{own}", before[f"model/{own}"]).double().mean(0)
        expected = mean if role in ("model", "master") else 0 * mean
        torch.testing.assert_close(after[key][TOKENS:].double(), expected.expand(16, -1), rtol=2**-8, atol=0)
