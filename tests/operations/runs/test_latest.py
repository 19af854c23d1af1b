"""`latest`, `verify --all` and `verify --wait`."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch

import ckpttool
from ckpttool import SaveState
from ckpttool.operations.runs import save_state as examining
from ckpttool.operations.verify import run as verify_run
from tests.corpus import case, snapshot, writable_copy
from tests.operations.runs.folders import (
    ACCELERATE,
    DEEPSPEED,
    MEGATRON,
    NANOTRON,
    TITAN,
    TRAINER,
    diverge,
    each,
    log_to,
    tear,
)
from tests.operations.runs.test_prune import written_in_order
from tests.small_runs import SmallRun


@each(DEEPSPEED, MEGATRON, NANOTRON, TITAN, ACCELERATE, TRAINER)
def test_prints_only_the_newest_good_save(framework, tmp_path, run):
    folder, saves = framework.run(tmp_path, 9, 10, 100)
    tear(saves[100])
    before = snapshot(folder)
    done = run("latest", folder)
    assert (done.exit_code, done.stdout) == (0, f"{saves[10]}\n")
    assert f"Passed over {saves[100]}: damaged" in done.stderr
    assert snapshot(folder) == before
    assert run("verify", saves[100]).stdout.endswith(f"checkpoint: ckpttool latest {folder}\n")


@each(DEEPSPEED, MEGATRON, NANOTRON)
def test_sets_the_pointer(framework, tmp_path):
    folder, saves = framework.run(tmp_path, 3, 4)
    diverge(saves[4])
    before = snapshot(folder)
    assert ckpttool.latest(folder, quick=True).path == str(saves[4])
    assert ckpttool.latest(folder, set_pointer=True).path == str(saves[3])
    assert snapshot(folder) == before | {framework.pointer: framework.text.format(3).encode()}


def test_megatrons_second_pointer_follows_or_goes(tmp_path):
    folder, saves = MEGATRON.run(tmp_path, 3)
    second = folder / "latest_train_state.pt"
    second.write_bytes(b"torn")
    ckpttool.latest(folder, set_pointer=True)
    assert second.read_bytes() == (saves[3] / "train_state.pt").read_bytes()
    saves[3].rename(folder / "iter_0000002")  # its state would send Megatron to step 3
    assert ckpttool.latest(folder, set_pointer=True).pointers_removed == (str(second),)
    assert not second.exists()


def test_a_run_without_a_pointer_is_not_said_to_be_mended(tmp_path, run):
    folder, saves = TITAN.run(tmp_path, 3, 4)
    tear(saves[4])
    done = run("latest", folder, "--set-pointer")
    assert (done.exit_code, done.stdout) == (2, "")
    assert "move step-4 out of the run" in done.stderr


def test_free_text_tags_go_by_the_recorded_step(tmp_path):
    folder, _ = DEEPSPEED.run(tmp_path, 2)
    DEEPSPEED.save(folder, 3, "a warm start")
    writable_copy(case("deepspeed/universal_from_zero2").checkpoint / "global_step3_universal", folder / "step9_u")
    assert ckpttool.latest(folder, set_pointer=True).step == 3
    assert (folder / "latest").read_text() == "a warm start"


def test_copies_and_half_saved_trainer_folders_are_not_chosen(tmp_path):
    folder, saves = TRAINER.run(tmp_path, 3, 4)
    TRAINER.save(folder, 5, "tmp-checkpoint-5")
    (saves[4] / "trainer_state.json").unlink()
    assert ckpttool.latest(folder).path == str(saves[3])


def test_exit_codes_without_a_good_save(tmp_path, run, monkeypatch):
    assert (run("latest", tmp_path).exit_code, run("latest", tmp_path / "typo").exit_code) == (1, 2)
    folder, saves = DEEPSPEED.run(tmp_path, 3)
    tear(saves[3])
    done = run("latest", folder)
    assert (done.exit_code, done.stdout) == (1, "")

    def unreadable(path, **options):
        raise ckpttool.StorageError("Input/output error")

    monkeypatch.setattr(examining, "verify", unreadable)
    assert run("latest", folder).exit_code == 2


def test_saves_of_one_file_and_layouts_that_are_not_understood(tmp_path, run):
    source = case("dcp/torch-save-zip").checkpoint
    for step in (9, 10):
        writable_copy(source, tmp_path / "known" / f"step_{step}")
        shutil.copy(next(source.iterdir()), tmp_path / f"model_{step}.pt")
    assert ckpttool.latest(tmp_path / "known").path == str(tmp_path / "known" / "step_10")
    assert ckpttool.latest(source).path == str(next(source.iterdir()))
    assert run("latest", tmp_path).exit_code == 2  # 1 would start the job afresh


def test_parts_are_merged_for_each_save(tmp_path):
    folder, saves = TITAN.run(tmp_path, 3, 4)
    (tmp_path / "node" / "step-3").mkdir(parents=True)
    (saves[3] / "__1_0.distcp").rename(tmp_path / "node" / "step-3" / "__1_0.distcp")
    (saves[4] / "__1_0.distcp").unlink()
    assert ckpttool.latest(folder).path is None
    assert ckpttool.latest(folder, parts=[tmp_path / "node"]).path == str(saves[3])


def test_all_gives_a_line_for_each_step_and_sees_tensors_go(tmp_path, run):
    folder, saves = ACCELERATE.run(tmp_path, 1, 2)
    shutil.rmtree(saves[2] / "optimizer_0")
    report = json.loads(run("verify", folder, "--all", "--json").stdout)
    (dropped,) = [f for save in report["saves"] for f in save["findings"] if f["code"] == "tensors-dropped"]
    assert {key.split("/")[0] for key in dropped["tensors"]} == {"exp_avg", "exp_avg_sq"}
    tear(saves[1])
    done = run("verify", folder, "--all")
    assert done.exit_code == 1
    assert "DAMAGED" in done.stdout.splitlines()[0]
    assert done.stdout.splitlines()[1].startswith("checkpoint_2")


def test_all_reports_a_pointer_to_nowhere(tmp_path, run):
    folder, _ = DEEPSPEED.run(tmp_path, 3)
    assert run("verify", folder, "--all").exit_code == 0
    (folder / "latest").write_text("global_step4")
    assert run("verify", folder, "--all").exit_code == 1


@pytest.fixture
def while_waiting(monkeypatch):
    """A clock on which each sleep takes no time, and runs the next of the given actions."""
    clock, actions = SimpleNamespace(now=0.0), []

    def sleep(seconds):
        clock.now += seconds
        if actions:
            actions.pop(0)()

    fake = SimpleNamespace(sleep=sleep, monotonic=lambda: clock.now, time=verify_run.time.time)
    monkeypatch.setattr(verify_run, "time", fake)
    return actions


def test_wait_tells_finished_from_being_written_from_broken(tmp_path, run, while_waiting):
    folder, saves = DEEPSPEED.run(tmp_path, 3, 4)
    (folder / "latest").write_text("global_step3")
    finish = tear(saves[4])
    broken = run("verify", folder, "--wait", "10s")
    assert (broken.exit_code, "nothing is writing" in broken.stdout) == (1, True)

    while_waiting += [lambda n=n: (saves[4] / "growing").write_bytes(bytes(n)) for n in range(10)]
    writing = run("verify", folder, "--wait", "10s")
    assert (writing.exit_code, "still being written" in writing.stdout) == (2, True)

    while_waiting += [lambda: None, finish]
    report = ckpttool.verify_when_done(folder, "1h")
    assert (report.state, report.step) == (SaveState.GOOD, 4)


def test_wait_for_a_folder_that_is_not_there_yet(tmp_path, run, while_waiting):
    assert run("verify", tmp_path / "step-3", "--wait", "3").exit_code == 2
    while_waiting.append(lambda: TITAN.save(tmp_path, 3))
    assert run("verify", tmp_path / "step-3", "--wait", "1m").exit_code == 0


@pytest.mark.parametrize("name", ["last.ckpt", "checkpoint_latest.pt"])
def test_a_file_that_is_written_over_may_be_the_newest(name, tmp_path):
    job = SmallRun(tmp_path)
    for names in ["step_1.pt"], ["step_2.pt", name], [name]:
        state = {"model": job.train(1).model.state_dict(), "optimizer": job.optimizer.state_dict(), "step": job.step}
        for own in names:
            torch.save(state, tmp_path / own)
        assert ckpttool.latest(tmp_path).path == str(tmp_path / names[0])
    assert ckpttool.diagnose(tmp_path).ok
    ckpttool.prune(tmp_path, keep=1, yes=True)
    assert {path.name for path in tmp_path.glob("*pt")} == {"step_2.pt", name}


def test_a_metric_that_changes_its_sign_makes_no_second_run(tmp_path):
    for step, loss in (1, 0.5), (2, -0.5):
        torch.save({"weight": torch.randn(4, 4)}, tmp_path / f"step={step}-val_loss={loss}.ckpt")
    assert ckpttool.latest(tmp_path).step == 2


def test_the_epoch_decides_among_saves_of_one_step(tmp_path):
    for epoch, accuracy in (8, 0.9), (9, 0.5):
        state = {"model": {"weight": torch.randn(4, 4)}, "step": 4}
        torch.save(state, tmp_path / f"acc_{accuracy}_epoch_{epoch}.pt")
    assert ckpttool.latest(tmp_path).path.endswith("epoch_9.pt")


def test_a_smaller_save_over_a_sealed_one_is_not_repaired_into_that(tmp_path):
    def save(name, step, note=""):
        torch.save({"model": {"weight": torch.randn(4, 4)}, "step": step, "note": note}, tmp_path / name)

    save("step_1.pt", 1)
    save("last.pt", 2, "long" * 50)
    ckpttool.verify(last := tmp_path / "last.pt", seal=True, parity=1)
    os.utime(tmp_path / "last.pt.ckpttool-seal.json", (1, 1))
    save("last.pt", 3)
    assert ckpttool.latest(tmp_path, repair=True).step == torch.load(last)["step"] == 3
    os.truncate(last, last.stat().st_size - 30)
    assert "seal-outdated" not in [finding.code.value for finding in ckpttool.verify(last).findings]


def test_a_torn_file_that_is_written_over_is_named_and_left(tmp_path):
    for step, name in enumerate(["step_1.pt", "step_2.pt", "last.ckpt"], 1):
        torch.save({"model": {"weight": torch.randn(4, 4)}, "step": step}, tmp_path / name)
    os.truncate(last := tmp_path / "last.ckpt", last.stat().st_size // 2)
    report = ckpttool.latest(tmp_path)
    assert (report.step, [save.path for save in report.passed_over]) == (2, [str(last)])
    ckpttool.prune(tmp_path, keep=1, yes=True)
    assert {path.name for path in tmp_path.iterdir()} == {"step_2.pt", "last.ckpt"}


def test_an_optimizers_file_is_not_named_in_place_of_the_model_beside_it(tmp_path):
    job = SmallRun(tmp_path)
    for step in 5, 6:
        torch.save(job.train(1).model.state_dict(), tmp_path / f"net_{step}.pt")
        torch.save(job.optimizer.state_dict(), tmp_path / f"optim_step_{step}.pt")
    with pytest.raises(ckpttool.UsageError, match=r"holds no weights, and net_5\.pt"):
        ckpttool.latest(tmp_path)


def test_a_growing_log_is_not_waited_for(tmp_path, while_waiting):
    save = TITAN.save(tmp_path, 3)
    tear(save)
    while_waiting += [lambda: log_to(save / "train.log")] * 10
    assert ckpttool.verify_when_done(save, "10s").state is SaveState.DAMAGED


@each(DEEPSPEED, TITAN, TRAINER)
@pytest.mark.parametrize("order", [(10, 20, 70, 80, 30), (70, 80, 10, 20, 30)], ids=["went back", "began again"])
def test_a_rollback_is_warned_of(framework, order, tmp_path, run):
    folder, saves = framework.run(tmp_path, *sorted(order))
    written_in_order(saves, *order)
    done = run("latest", folder)
    assert (done.exit_code, done.stdout) == (0, f"{saves[80]}\n")
    assert f"Warning: {saves[30].name} was written after {saves[80].name}" in done.stderr


@pytest.mark.parametrize("order", [(10, 20, 30), (20, 30, 10), (30, 20, 10)], ids=["plain", "touched", "copied"])
def test_other_file_times_are_no_rollback(order, tmp_path):
    folder, saves = DEEPSPEED.run(tmp_path, 10, 20, 30)
    written_in_order(saves, *order)
    assert not ckpttool.latest(folder).warnings
    ckpttool.prune(folder, 1, slim=True, yes=True)
    assert not ckpttool.latest(folder).warnings


def test_prepare_passes_the_warning_on(tmp_path):
    folder, saves = DEEPSPEED.run(tmp_path, 10, 20, 30)
    written_in_order(saves, 10, 30, 20)
    assert "was written after" in ckpttool.prepare(folder, tmp_path / "work", dp=3).notes[0]
