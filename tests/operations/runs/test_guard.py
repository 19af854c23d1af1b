"""What a guard does with a save that fails."""

import os
import re

import pytest
import torch

import ckpttool
from ckpttool.integrations import CheckpointGuard
from tests.corpus import FIXTURES, snapshot, writable_copy
from tests.operations.runs.folders import DEEPSPEED, TITAN, diverge, tear
from tests.small_runs import SmallRun


def test_a_bad_save_stops_the_run_and_nothing_is_pruned(tmp_path, caplog):
    folder, saves = DEEPSPEED.run(tmp_path, 1, 2, 3)
    diverge(saves[3])
    before, failures = snapshot(folder), []
    guard = CheckpointGuard(folder, keep=1, stop_on_failure=True, on_failure=failures.append)
    guard.saved(saves[3])
    assert guard.wait() == failures and failures[0].exit_code == 1
    assert (guard.should_stop(), snapshot(folder), "is not good" in caplog.text) == (True, before, True)
    assert guard.resume_path() == str(saves[2]) and (folder / "latest").read_text() == "global_step2"


def test_only_a_run_without_saves_is_a_first_start(tmp_path):
    assert CheckpointGuard(tmp_path / "new").resume_path() is None
    (tmp_path / "logged/runs").mkdir(parents=True)
    (tmp_path / "logged/train.log").write_text("started")
    assert CheckpointGuard(tmp_path / "logged").resume_path() is None
    folder, saves = DEEPSPEED.run(tmp_path, 1)
    tear(saves[1])
    with pytest.raises(ckpttool.DamagedError, match="none is good"):
        CheckpointGuard(folder).resume_path()


def test_a_save_that_could_not_be_checked_is_no_failure(tmp_path, caplog):
    folder, _ = DEEPSPEED.run(tmp_path, 1, 2)
    before, failures = snapshot(folder), []
    guard = CheckpointGuard(folder, keep=1, stop_on_failure=True, on_failure=failures.append)
    guard.saved(folder / "global_step3")
    assert [result.exit_code for result in guard.wait()] == [2] and "could not be checked" in caplog.text
    assert (guard.should_stop(), failures, snapshot(folder)) == (False, [], before)


def test_a_run_whose_newest_save_may_be_good_is_not_called_damaged(tmp_path):
    folder, saves = DEEPSPEED.run(tmp_path, 1, 2)
    (saves[2] / "optimizer.pt").symlink_to("nowhere")
    with pytest.raises(ckpttool.StorageError, match="global_step2 may be good"):
        CheckpointGuard(folder).resume_path()


def test_a_job_that_died_before_its_first_pointer_gets_one(tmp_path):
    folder, saves = DEEPSPEED.run(tmp_path, 1)
    (folder / "latest").unlink()
    assert (CheckpointGuard(folder).resume_path(), (folder / "latest").read_text()) == (str(saves[1]), "global_step1")


def test_a_save_that_is_made_again_is_not_held_to_its_old_seal(tmp_path):
    """The job repeats its steps exactly, so only the save's id differs."""
    folder, saves = TITAN.run(tmp_path, 3)
    os.utime(ckpttool.verify(saves[3], seal=True).seal_written, (0, 0))
    index = (saves[3] / ".metadata").read_bytes()
    (saves[3] / ".metadata").write_bytes(again := re.sub(rb"\w{8}(?=(-\w{4}){3})", b"0" * 8, index))
    (guard := CheckpointGuard(folder)).saved(saves[3])
    assert again != index and [result.reason for result in guard.wait()] == [""]


def test_a_diagnosis_counts_only_for_its_own_save(tmp_path, caplog):
    folder = writable_copy(FIXTURES / "spoiled", tmp_path / "run")
    guard = CheckpointGuard(folder, diagnose=True, stop_on_failure=True, on_failure=lambda _: 1 / 0)
    for step in 20, 30:
        guard.saved(folder / f"global_step{step}")
    healthy, stale = guard.wait()
    assert (healthy.ok, stale.exit_code, "shards-stale" in stale.reason, guard.should_stop()) == (True, 1, True, True)
    assert "on_failure failed" in caplog.text


@pytest.mark.parametrize("is_torn", [False, True])
def test_abandoned_saves_do_not_displace_those_after_a_rollback(is_torn, tmp_path, caplog):
    folder, saves = TITAN.run(tmp_path, 1, 9)
    if is_torn:
        tear(saves[9])
    for file in saves[9].iterdir():
        os.utime(file, (1, 1))
    guard = CheckpointGuard(folder, keep=1)
    guard.saved(new := TITAN.save(folder, 2))
    assert all(guard.wait()) and new.exists()
    assert saves[1].exists() == ("than step-9" in caplog.text) == (not is_torn)


def test_a_copy_named_last_raises_no_alarm(tmp_path):
    job = SmallRun(tmp_path).train(1)
    for name in "step_1.ckpt", "last.ckpt":
        torch.save({"model": job.model.state_dict(), "step": 1}, tmp_path / name)
    guard = CheckpointGuard(tmp_path, diagnose=True)
    guard.saved(tmp_path / "last.ckpt")
    assert all(guard.wait())
