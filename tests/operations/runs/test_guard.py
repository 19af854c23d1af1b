"""What a guard does with a save that fails."""

import pytest

import ckpttool
from ckpttool.integrations import CheckpointGuard
from tests.corpus import snapshot
from tests.operations.runs.folders import DEEPSPEED, diverge, tear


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
