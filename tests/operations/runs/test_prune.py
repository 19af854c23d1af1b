"""What `prune` deletes, and above all what it does not."""

import os
import shutil

import pytest
import torch

import ckpttool
from ckpttool.operations.runs import save_state as examining
from tests.corpus import case, snapshot
from tests.operations.runs.folders import (
    DEEPSPEED,
    LOGS,
    MEGATRON,
    NANOTRON,
    TITAN,
    TRAINER,
    diverge,
    each,
    log_to,
    tear,
)
from tests.small_runs import SmallRun


def left(saves):
    return [step for step, save in saves.items() if save.exists()]


@each(DEEPSPEED, MEGATRON, NANOTRON, TITAN, TRAINER)
def test_only_good_saves_count_and_only_they_go(framework, tmp_path, run):
    folder, saves = framework.run(tmp_path, 1, 2, 9, 10, 11)
    tear(saves[1])
    diverge(saves[11])
    assert run("prune", folder, "--keep", 2, "--yes").exit_code == 0
    assert left(saves) == [1, 9, 10, 11]


def test_lists_unless_told_to_delete(tmp_path, run):
    folder, saves = DEEPSPEED.run(tmp_path, 5, 10, 15, 16)
    before = snapshot(folder)
    assert "Would remove 2 saves" in run("prune", folder, "--keep", 1, "--keep-every", 10).stdout
    assert run("prune", folder, "--keep", 0, "--yes").exit_code == 2
    assert run("prune", saves[5], "--keep", 1, "--yes").exit_code == 2
    assert snapshot(folder) == before
    ckpttool.prune(folder, 1, keep_every=10, yes=True)
    assert left(saves) == [10, 16]


def test_both_of_megatrons_pointers_protect(tmp_path):
    folder, saves = MEGATRON.run(tmp_path, 1, 2, 3, 4)
    (folder / MEGATRON.pointer).write_text("1")
    shutil.copy(saves[3] / "train_state.pt", folder / "latest_train_state.pt")
    ckpttool.prune(folder, 1, yes=True)
    assert left(saves) == [1, 3, 4]


def test_links_and_other_peoples_files_stay(tmp_path):
    folder, saves = TITAN.run(tmp_path, 2, 3, 4, 5, 6)
    outside = TITAN.save(tmp_path / "elsewhere", 1)
    for step in (1, 7):
        (folder / f"step-{step}").symlink_to(outside)
    (folder / "best").symlink_to("step-2")
    (saves[3] / "eval.json").write_text("{}")
    (saves[4] / "__0_0.distcp").unlink()
    (saves[4] / "__0_0.distcp").symlink_to(outside / "__0_0.distcp")
    (saves[6] / "__0_0.distcp").unlink()
    (saves[6] / "__0_0.distcp").symlink_to(saves[5] / "__0_0.distcp")
    TITAN.save(folder, 0, "step-0.bak")
    TITAN.save(folder, 0, "warm")
    (folder / "step-0").mkdir()
    (folder / "step-0" / "notes.txt").write_text("mine")
    before, names = snapshot(outside), set(os.listdir(folder))
    ckpttool.prune(folder, 1, yes=True)
    assert set(os.listdir(folder)) == names - {"step-4"}
    assert snapshot(outside) == before


def test_weights_alone_do_not_displace_the_last_resumable_save(tmp_path):
    folder, saves = TITAN.run(tmp_path, 1, 2)
    ckpttool.convert(saves[2], folder / "step-3", "dcp", weights_only=True)
    ckpttool.prune(folder, 1, yes=True)
    assert left(saves) == [2]


def test_single_files(tmp_path):
    (source,) = case("dcp/torch-save-zip").checkpoint.iterdir()
    for name in ("step_9.pt", "step_10.pt", "tokens.pt"):
        shutil.copy(source, tmp_path / name)
    ckpttool.prune(tmp_path, 1, yes=True)
    assert sorted(os.listdir(tmp_path)) == ["step_10.pt", "tokens.pt"]


def test_shards_of_one_step_count_once(tmp_path):
    (source,) = case("dcp/torch-save-zip").checkpoint.iterdir()
    shards = {(step, rank): tmp_path / f"step{step}_rank{rank}.pt" for step in (1, 2, 3) for rank in (0, 1)}
    for shard in shards.values():
        shutil.copyfile(source, shard)
    os.truncate(shards[3, 0], 1000)
    ckpttool.prune(tmp_path, 1, yes=True)
    assert left(shards) == [(2, 0), (2, 1), (3, 0), (3, 1)]


def test_a_save_that_is_unchecked_or_changing_is_neither_counted_nor_removed(tmp_path, monkeypatch):
    folder, saves = TITAN.run(tmp_path, 1, 2, 3, 4, 5, 6)

    def verify(path, **options):
        if path in (str(saves[1]), str(saves[6])):
            raise ckpttool.StorageError("Input/output error")
        if path == str(saves[5]):  # during its own check, and after that of step 2
            os.utime(saves[5] / ".metadata")
            os.utime(saves[2] / ".metadata")
        return ckpttool.verify(path, **options)

    monkeypatch.setattr(examining, "verify", verify)
    ckpttool.prune(folder, 1, yes=True)
    assert left(saves) == [1, 2, 4, 5, 6]


def test_a_kill_halfway_leaves_nothing_that_looks_like_a_save(tmp_path, monkeypatch):
    folder, _ = TITAN.run(tmp_path, 1, 2)
    unlink = os.unlink

    def killed_after_one(path, **options):
        unlink(path, **options)
        if os.fspath(path).endswith((".distcp", ".metadata")):  # and not the file with which renaming is tried out
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "unlink", killed_after_one)
        ckpttool.prune(folder, 1, yes=True)
    assert sorted(os.listdir(folder)) == [".ckpttool-pruned", "step-2"]
    assert ckpttool.verify_all(folder).ok
    ckpttool.prune(folder, 1, yes=True)
    assert os.listdir(folder) == ["step-2"]


@pytest.mark.parametrize("name", ["ckpt_{total}.pt", "epoch_{epoch}_step_{step}.pt"])
@pytest.mark.parametrize("restarts", ["step", "epoch"])
def test_a_count_that_starts_again_does_not_cost_the_newest_saves(name, restarts, tmp_path):
    job, names = SmallRun(tmp_path), []
    for total in range(2, 14, 2):
        counts = {"epoch": total // 5, "step": total % 5} if restarts == "step" else {"epoch": total % 8, "step": total}
        names.append(name.format(total=total, **counts))
        state = {"model": job.train(2).model.state_dict(), "optimizer": job.optimizer.state_dict()}
        torch.save(state | counts, tmp_path / names[-1])
    assert ckpttool.latest(tmp_path).path == str(tmp_path / names[-1])
    assert ckpttool.diagnose(tmp_path).ok
    ckpttool.prune(tmp_path, keep=2, yes=True)
    assert {path.name for path in tmp_path.glob("*.pt")} == set(names[-2:])


def test_nothing_goes_if_epochs_and_steps_disagree_and_no_optimizer_tells(tmp_path):
    for name in "epoch_0_step_4.pt", "epoch_1_step_1.pt", "epoch_1_step_3.pt":
        torch.save({"weight": torch.randn(4, 4)}, tmp_path / name)
    before = snapshot(tmp_path)
    ckpttool.prune(tmp_path, keep=1, yes=True)
    assert snapshot(tmp_path) == before
    with pytest.raises(ckpttool.UsageError, match="epochs and steps"):
        ckpttool.latest(tmp_path)
    for path in tmp_path.glob("epoch_1_*"):
        os.truncate(path, 100)
    assert ckpttool.latest(tmp_path).step == 4


@pytest.mark.parametrize("first", [1, 5])
def test_one_job_does_not_displace_another_whose_names_differ_in_a_number(first, tmp_path, run):
    for stage, step in (1, 3), (1, 4), (2, first), (2, first + 1):
        torch.save({"weight": torch.randn(4, 4)}, tmp_path / f"stage{stage}_step_{step}.pt")
    result = run("prune", tmp_path, "--keep", 1, "--yes")
    if first == 1:
        assert "several runs" in result.stderr and len(os.listdir(tmp_path)) == 4
    else:
        assert sorted(os.listdir(tmp_path)) == ["stage1_step_4.pt", "stage2_step_6.pt"]


def written_at(save, seconds):
    for path in save.rglob("*"):
        os.utime(path, (seconds, seconds))


@each(DEEPSPEED, TITAN, TRAINER)
def test_the_saves_of_a_job_that_was_rolled_back_outlive_those_that_it_abandoned(framework, tmp_path):
    folder, saves = framework.run(tmp_path, 10, 20, 30, 40, 50, 60, 70, 80)
    for minute, step in enumerate([10, 20, 60, 70, 80, 30, 40, 50]):
        written_at(saves[step], 1e9 + 60 * minute)
    for _ in range(2):
        report = ckpttool.prune(folder, 2, yes=True)
        assert left(saves) == [20, 40, 50, 70, 80]
    assert "was abandoned, move it away" in report.saves[2].reason
    written_at(framework.save(folder, 90), 1e9 + 600)
    ckpttool.prune(folder, 2, yes=True)
    assert left(saves) == [80]


def test_a_save_goes_whose_ranks_named_their_files_otherwise(tmp_path):
    folder, saves = DEEPSPEED.run(tmp_path, 1, 2)
    for file in list(saves[1].glob("bf16_*")):
        file.rename(file.with_name(file.name.removeprefix("bf16_")))  # as a conversion from float32 writes them
    ckpttool.prune(folder, 1, yes=True)
    assert left(saves) == [2]


def written_in_order(saves, *steps):
    for minute, step in enumerate(steps):
        written_at(saves[step], 1e9 + 60 * minute)


def test_a_job_that_began_again_keeps_its_saves_too(tmp_path):
    folder, saves = TITAN.run(tmp_path, 10, 20, 30, 70, 80)
    written_in_order(saves, 70, 80, 10, 20, 30)
    ckpttool.prune(folder, 2, yes=True)
    assert left(saves) == [20, 30, 70, 80]


def test_neither_slimming_nor_a_later_evaluation_hides_a_rollback(tmp_path):
    folder, saves = DEEPSPEED.run(tmp_path, 10, 20, 30, 80)
    written_in_order(saves, 10, 20, 80, 30)
    for expected in ("slim", "leave"):
        actions = [save.action for save in ckpttool.prune(folder, 1, slim=True, yes=True).saves]
        assert actions == [expected, "keep", "keep", "keep"]
        (saves[80] / "eval.json").write_text("{}")


def test_a_touched_oldest_save_is_no_fresh_start(tmp_path):
    folder, saves = TITAN.run(tmp_path, 10, 20, 30)
    written_in_order(saves, 20, 30, 10)
    ckpttool.prune(folder, 1, yes=True)
    assert left(saves) == [30]


def after_each_check(monkeypatch, action):
    def verify(path, **options):
        report = ckpttool.verify(path, **options)
        action()
        return report

    monkeypatch.setattr(examining, "verify", verify)


@pytest.mark.parametrize("name", LOGS)
def test_a_growing_log_is_no_change_to_a_save(name, tmp_path, monkeypatch):
    folder, saves = TITAN.run(tmp_path, 1, 2)
    for save in saves.values():
        log_to(save / name)
    after_each_check(monkeypatch, lambda: [log_to(save / name) for save in saves.values()])
    ckpttool.prune(folder, 1, yes=True)
    assert left(saves) == [2]


def test_a_save_stays_in_which_someone_has_just_begun_a_log(tmp_path, monkeypatch):
    folder, saves = TITAN.run(tmp_path, 1, 2)
    after_each_check(monkeypatch, lambda: log_to(saves[1] / "eval.log"))
    ckpttool.prune(folder, 1, yes=True)
    assert left(saves) == [1, 2]
