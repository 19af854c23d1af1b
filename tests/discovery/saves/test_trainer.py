"""A transformers Trainer without sharding."""

import os
import shutil

import pytest
import torch

import ckpttool
from tests import damage
from tests.corpus import FIXTURES, differing, exported, raw_tensors, snapshot
from tests.discovery.layouts import cut, real_run


@pytest.mark.parametrize("name", ["trainer", "trainer-lora"])
@pytest.mark.parametrize("file", ["optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"])
def test_a_torn_newest_save_does_not_displace_the_whole_ones(name, file, tmp_path):
    run = real_run(name, tmp_path)
    os.truncate(run / "checkpoint-6" / file, 700)
    assert ckpttool.latest(run).step == 4
    ckpttool.prune(run, 1, yes=True)
    assert sorted(path.name for path in run.iterdir()) == ["checkpoint-4", "checkpoint-6"]


def codes(report):
    return [finding.code.value for finding in report.findings]


@pytest.mark.parametrize("name", ["trainer", "trainer-tied-qwen3"])
def test_the_moments_are_exported_under_their_names(name, tmp_path):
    case = FIXTURES / "trainers" / name
    report = ckpttool.verify(case / "run", resumable=True)
    assert (codes(report), report.step, report.not_understood) == ([], 6, ())
    assert [part.value for part, there in report.resume.items() if not there] == ["data"]
    assert differing(exported(case / "run", tmp_path), raw_tensors(case / "truth.safetensors")) == []


def test_an_adapters_moments_take_the_names_of_its_factors(tmp_path):
    case = FIXTURES / "trainers/trainer-lora"
    truth = {key.replace(".default", ""): tensor for key, tensor in raw_tensors(case / "truth.safetensors").items()}
    got = {key: tensor for key, tensor in exported(case / "run", tmp_path).items() if key.startswith("exp_avg")}
    assert got == {key: tensor for key, tensor in truth.items() if key.startswith("exp_avg")}


@pytest.mark.parametrize("file", ["optimizer.pt", "scheduler.pt", "trainer_state.json"])
def test_a_file_from_another_step_fails(file, tmp_path):
    run = real_run("trainer", tmp_path)
    shutil.copy(run / "checkpoint-2" / file, run / "checkpoint-6")
    (failure,) = ckpttool.verify(run / "checkpoint-6", previous=()).findings[:1]
    assert (failure.code, failure.file) == ("steps-disagree", str(run / "checkpoint-6" / file))


def test_counters_that_lag_together_are_right_only_with_a_loss_scaler(tmp_path):
    save = real_run("trainer", tmp_path) / "checkpoint-6"
    for file in ("optimizer.pt", "scheduler.pt"):
        shutil.copy(save.parent / "checkpoint-2" / file, save)
    assert codes(ckpttool.verify(save, previous=())) == ["step-unexpected"]
    assert not ckpttool.verify(save, previous=(), resumable=True)
    torch.save({"scale": 4096.0, "_growth_tracker": 2}, save / "scaler.pt")
    assert codes(ckpttool.verify(save, previous=(), resumable=True)) == []


@pytest.mark.parametrize("file", ["optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"])
def test_a_lost_file_is_noticed(file, tmp_path):
    run = real_run("trainer", tmp_path)
    (run / "checkpoint-6" / file).unlink()
    assert {finding.file for finding in ckpttool.verify(run / "checkpoint-6", previous=()).findings} == {
        str(run / "checkpoint-6" / file)
    }
    assert ckpttool.latest(run).step == 4


def test_the_weights_are_exported_beside_a_torn_optimizer(tmp_path):
    save = real_run("trainer", tmp_path) / "checkpoint-6"
    cut(save / "optimizer.pt")
    ckpttool.convert(save, tmp_path / "model", "hf")
    assert raw_tensors(tmp_path / "model/model.safetensors") == raw_tensors(save / "model.safetensors")
    with pytest.raises(ckpttool.DamagedError, match=r"optimizer\.pt"):
        ckpttool.convert(save, tmp_path / "out", "safetensors")


def test_reshard_gives_each_rank_its_generators(tmp_path):
    source = real_run("trainer", tmp_path)
    report = ckpttool.reshard(source, tmp_path / "out", dp=2)
    assert {part.value: outcome.fate for part, outcome in report.resume.items() if outcome.fate != "kept"} == {
        "rng": "remapped",
        "data": "absent",
    }
    old, new = snapshot(source / "checkpoint-6"), snapshot(tmp_path / "out/checkpoint-6")
    assert new.pop("rng_state_0.pth") == new.pop("rng_state_1.pth") == old.pop("rng_state.pth")
    assert new.pop("ckpttool-seal.json") and new == old
    assert ckpttool.diff(source, tmp_path / "out")
    with pytest.raises(ckpttool.UsageError, match="--tp does not apply"):
        ckpttool.reshard(source, tmp_path / "tp", tp=2)
    spot = damage.spots(source, "exp_avg")[0]
    damage.flip(spot.path, spot.offset)
    with pytest.raises(ckpttool.DamagedError, match="CRC"):
        ckpttool.reshard(source, tmp_path / "again", dp=2)


def test_a_file_is_not_compared_with_itself_as_its_folder(run):
    save = FIXTURES / "trainers/trainer/run/checkpoint-6"
    assert run("diff", save / "model.safetensors", save).exit_code == 1
    assert run("diff", save / "model.safetensors", save, "--only", "model").exit_code == 0


def test_weights_that_are_left_from_the_save_before_fail(tmp_path):
    run = real_run("trainer", tmp_path)
    shutil.copy(run / "checkpoint-4/model.safetensors", run / "checkpoint-6")
    assert codes(ckpttool.verify(run / "checkpoint-6")) == ["file-stale"]


def test_the_newest_save_is_meant_whatever_else_lies_in_the_run(tmp_path):
    run = real_run("trainer", tmp_path)
    shutil.copytree(FIXTURES / "dcp/fsdp2-dp3/checkpoint", run / "converted")
    assert ckpttool.latest(run).path == str(run / "checkpoint-6")
    (run / "checkpoint-6/model.safetensors").unlink()
    report = ckpttool.verify(run)
    assert (report.path, report.ok) == (str(run / "checkpoint-6"), False)
