"""Runs that write several files for each save, and no folder."""

import os
import shutil

import pytest
import torch

import ckpttool
from ckpttool.discovery.runs.step_files import step_files
from tests.corpus import snapshot
from tests.operations.repair.saves import cut, scribble
from tests.small_runs import SmallRun

EMA = {"step_{}.pt": "all", "step_{}_ema.pt": "ema"}
APART = {"model_{}.pt": "model", "optim_step_{}.pt": "optimizer"}
THREE = {"gpt-iter{:04d}.pt": "model", "gpt-opt-iter{:04d}.pt": "optimizer", "gpt-lr_sched-iter{:04d}.pt": "scheduler"}
EPOCHS = {"epoch_{}.pt": "model", "ema_epoch_{}.pt": "ema"}
each_layout = pytest.mark.parametrize("layout", [EMA, APART, THREE, EPOCHS], ids=lambda layout: next(iter(layout)))


def written(folder, layout):
    """Returns the files of the saves at steps 5, 10 and 15, the model's first."""
    job, saves = SmallRun(folder), {}
    job.scheduler = torch.optim.lr_scheduler.StepLR(job.optimizer, 100)
    for step in 5, 10, 15:
        model = job.train(5).model.state_dict()
        state = {"model": model, "optimizer": job.optimizer.state_dict(), "scheduler": job.scheduler.state_dict()}
        state |= {"all": state | {"step": step}, "ema": {key: own / 2 for key, own in model.items()}}
        saves[step] = [folder / name.format(step) for name in layout]
        for path, content in zip(saves[step], layout.values(), strict=True):
            torch.save(state[content], path)
    return saves


@each_layout
def test_the_files_of_a_step_are_one_save(layout, tmp_path, run):
    saves = written(tmp_path, layout)
    assert run("latest", tmp_path).stdout == f"{saves[15][0]}\n"
    assert (ckpttool.verify(tmp_path).files, ckpttool.verify(saves[15][0]).files) == (len(layout), 1)
    report = ckpttool.verify_all(tmp_path, seal=True, parity=1)
    assert [(save.ok, save.findings) for save in report.saves] == [(True, ())] * 3
    assert report.saves[0].bytes == sum(path.stat().st_size for path in saves[5])
    before = snapshot(tmp_path)
    ckpttool.prune(tmp_path, keep=1, yes=True)
    assert snapshot(tmp_path) == {name: data for name, data in before.items() if "15" in name or "model_" in name}


def test_a_file_with_a_bare_number_outlives_its_save(tmp_path):
    saves = written(tmp_path, APART)
    sizes = [saves[step][1].stat().st_size for step in (5, 10)]
    report = ckpttool.prune(tmp_path, keep=1, yes=True)
    assert [save.path for save in report.saves] == [str(optimizer) for _, optimizer in saves.values()]
    assert report.bytes_freed == sum(sizes)
    assert set(tmp_path.iterdir()) == {saves[5][0], saves[10][0], *saves[15]}
    assert ckpttool.latest(tmp_path).path == str(saves[15][0])


@pytest.mark.parametrize(
    ("layout", "removed"),
    [
        ({"checkpoint_{}.pt": "model", "optimizer_{}.pt": "optimizer"}, 0),
        ({"model_{}.pt": "all", "ema_ckpt_{}.pt": "ema"}, 0),
        ({"checkpoint_{}.pt": "all", "scheduler_{}.pt": "scheduler"}, 1),
        (APART, 1),
    ],
)
def test_keep_every_goes_by_no_file_with_a_bare_number(layout, removed, tmp_path):
    written(tmp_path, layout)
    report = ckpttool.prune(tmp_path, keep=1, keep_every=10)
    assert [save.action for save in report.saves].count("remove") == removed


def test_stages_are_counted_apart_and_folds_refused_though_the_model_has_a_bare_number(tmp_path):
    saves = written(tmp_path, {f"stage1_{name}": content for name, content in APART.items()})
    for path in saves[15]:
        path.rename(path.with_name(path.name.replace("stage1", "stage2")))
    assert [save.action for save in ckpttool.prune(tmp_path, keep=1).saves] == ["remove", "keep", "keep"]
    for path in saves[5]:
        shutil.copy(path, path.with_name(path.name.replace("stage1", "stage2")))
    with pytest.raises(ckpttool.UsageError, match="several runs"):
        ckpttool.prune(tmp_path, keep=1)


def test_a_run_may_be_named_like_a_save_though_the_model_has_a_bare_number(tmp_path):
    saves = written(folder := tmp_path / "resnet_epoch90", APART)
    assert ckpttool.latest(folder).path == str(saves[15][0])
    assert [save.action for save in ckpttool.prune(folder, keep=2).saves] == ["remove", "keep", "keep"]


@each_layout
@pytest.mark.parametrize("which", [0, -1])
@pytest.mark.parametrize("fault", [cut, os.unlink])
def test_a_save_is_only_as_good_as_each_of_its_files(layout, which, fault, tmp_path):
    saves = written(tmp_path, layout)
    fault(saves[15][which])
    assert not ckpttool.verify(tmp_path).ok
    assert ckpttool.latest(tmp_path).path == str(saves[10][0])
    ckpttool.prune(tmp_path, keep=1, yes=True)
    assert set(tmp_path.iterdir()) == {*saves[10], *filter(os.path.exists, saves[15]), *saves[5][: layout is APART]}


def test_the_files_together_are_resumable(tmp_path):
    saves = written(tmp_path, THREE)
    assert ckpttool.latest(tmp_path, resumable=True).step == 15
    assert not ckpttool.verify(saves[15][0], resumable=True)
    assert ckpttool.verify(saves[15][0], beside=saves[15][1:], resumable=True)


@pytest.mark.parametrize("which", range(3))
def test_each_file_is_mended_from_its_own_parity(which, tmp_path):
    saves = written(tmp_path, THREE)
    ckpttool.verify_all(tmp_path, seal=True, parity=1)
    before = snapshot(tmp_path)
    scribble(saves[15][which])
    assert ckpttool.latest(tmp_path, repair=True).step == 15
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("which", [[0], [1], [2], [0, 1], [1, 2]])
@pytest.mark.parametrize("means", ["parity", "copy"])
def test_a_repair_of_the_run_mends_any_file_of_its_newest_save(which, means, tmp_path):
    saves = written(folder := tmp_path / "run", THREE)
    ckpttool.verify_all(folder, seal=True, parity=1 if means == "parity" else None)
    copies = [shutil.copytree(folder, tmp_path / "copy")] if means == "copy" else []
    before = snapshot(folder)
    for at in which:
        cut(saves[15][at])
    assert ckpttool.repair(folder, copies=copies).repairable and snapshot(folder) != before
    report = ckpttool.repair(folder, copies=copies, yes=True)
    assert report.repaired and [file.path for file in report.files] == [str(saves[15][at]) for at in which]
    assert snapshot(folder) == before


def test_no_file_of_a_save_is_mended_unless_all_can_be(tmp_path):
    model, ema = written(tmp_path, EMA)[15]
    ckpttool.verify(ema, seal=True, parity=1)
    cut(model)
    cut(ema)
    before = snapshot(tmp_path)
    report = ckpttool.repair(tmp_path, yes=True)
    assert not report.ok and snapshot(tmp_path) == before
    assert f"{ema} can be mended if it is named alone" in report.notes
    ema.unlink()
    with pytest.raises(ckpttool.UsageError, match="name the lost file"):
        ckpttool.repair(tmp_path)


@pytest.mark.parametrize("layout", [APART, {"step_{}.pt": "model", "optim_{}.pt": "optimizer"}])
def test_a_run_that_is_pruned_to_one_save_still_means_that_save(layout, tmp_path):
    written(folder := tmp_path / "run", layout)
    before = ckpttool.inspect(folder, fingerprint=True)
    ckpttool.prune(folder, keep=1, yes=True)
    assert ckpttool.inspect(folder, fingerprint=True) == before


def sparse_run(folder, layout, steps):
    """Has five saves of the layout's first file, and its second only at these steps."""
    job = SmallRun(folder)
    for step in range(5, 30, 5):
        state = {"model": job.train(5).model.state_dict(), "optimizer": job.optimizer.state_dict()}
        for name, content in list(layout.items())[: 1 + (step in steps)]:
            torch.save(state[content], folder / name.format(step))


@pytest.mark.parametrize(
    ("layout", "steps", "keep"),
    [
        ({"optim_step_{}.pt": "optimizer", "model_{}.pt": "model"}, (5, 10, 15), 1),
        ({"step_{}.pt": "model", "optimizer_{}.pt": "optimizer"}, (20,), 2),
        ({"step_{}.pt": "model", "optimizer_{}.pt": "optimizer"}, (5, 15, 20), 1),
    ],
)
def test_latest_finds_the_same_save_after_prune(layout, steps, keep, tmp_path):
    sparse_run(tmp_path, layout, steps)
    before = ckpttool.latest(tmp_path)
    for _ in range(2):
        ckpttool.prune(tmp_path, keep=keep, yes=True)
        assert ckpttool.latest(tmp_path).path == before.path


def test_an_optimizer_stays_beside_what_may_be_its_model(tmp_path):
    sparse_run(tmp_path, {"optim_step_{}.pt": "optimizer", "model_{}.pt": "model"}, (10,))
    assert ckpttool.prune(tmp_path, keep=2).saves[1].reason == "model_10.pt may be its model"


def test_optimizers_that_count_from_zero_are_no_earlier_saves(tmp_path):
    saves = written(tmp_path / "run", APART)
    (folder := tmp_path / "save").mkdir()
    for name, source in {"checkpoint_1.pt": 0, "optimizer_0.pt": 1, "optimizer_1.pt": 1}.items():
        shutil.copy(saves[5][source], folder / name)
    assert ckpttool.verify(folder).files == 3


def test_what_may_be_an_export_or_is_linked_to_stays(tmp_path):
    saves = written(tmp_path, EMA | {"model_{}.pt": "model", "ema_{}.pt": "ema"})
    (tmp_path / "best.pt").symlink_to(saves[5][1].name)
    before = set(tmp_path.iterdir())
    ckpttool.prune(tmp_path, keep=1, yes=True)
    assert before - set(tmp_path.iterdir()) == set(saves[10][:2])


def test_an_average_that_no_kept_save_has_stays(tmp_path):
    saves = written(tmp_path, EMA)
    for step in 5, 15:
        saves[step].pop().unlink()
    ckpttool.prune(tmp_path, keep=1, yes=True)
    # Without the first save, the last would seem to have lost its average.
    assert set(tmp_path.iterdir()) == {*saves[5], *saves[10], *saves[15]}
    assert ckpttool.latest(tmp_path).step == 15


def test_slimming_leaves_the_other_files(tmp_path):
    saves = written(tmp_path, EMA)
    ema = saves[5][1].read_bytes()
    report = ckpttool.prune(tmp_path, keep=2, slim=True, yes=True)
    assert "optimizer" not in torch.load(saves[5][0]) and saves[5][1].read_bytes() == ema
    assert report.saves[0].bytes_left == sum(path.stat().st_size for path in saves[5])


def test_no_other_file_stands_in_for_the_model_or_is_written_over(tmp_path):
    saves = written(folder := tmp_path / "run", EMA)
    with pytest.raises(ckpttool.UsageError):
        ckpttool.convert(folder, saves[15][1], "torch", force=True)
    saves[15][0].unlink()
    with pytest.raises(ckpttool.DamagedError, match="no model file"):
        ckpttool.average(folder, tmp_path / "mean.pt", "torch", last=2)


@pytest.mark.parametrize(
    "names",
    [
        ["a_step_5.pt", "b_step_5.pt"],
        ["a_step_5.pt", "b_step_5_ema.pt"],
        ["step_5.pt", "step_5.safetensors"],
        ["step_5.pt", "step_5_best.pt"],
        ["epoch_5.pt", "step_5_ema.pt"],
        ["step_5.pt", "step_05.pt", "step_5_ema.pt"],
        ["optim_step_5.pt", "tokens_5.pt"],
        ["ema_step_5.pt", "model_5.pt"],
        [*(f"model_{epoch}.pt" for epoch in range(1, 6)), *(f"optim_step_{5 * epoch}.pt" for epoch in range(1, 6))],
    ],
)
def test_names_that_leave_a_doubt_are_not_joined(names):
    assert step_files(names) == {}


def test_a_rank_need_not_have_what_another_has_at_its_step():
    saves = step_files(["step_5_rank0.pt", "step_5_rank1.pt", "rng_step_5_rank0.pt"])
    assert [save.lacks for save in saves.values()] == [(), ()]
