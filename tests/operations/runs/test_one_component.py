"""`--component` on the commands that change a run, and on `watch`."""

import os
import shutil
import threading

import pytest

import ckpttool
from ckpttool import Check, Part
from tests import damage
from tests.corpus import snapshot
from tests.discovery import layouts
from tests.discovery.layouts import cut, real_run


def codes(report):
    return [finding.code.value for finding in report.findings]


def test_prune_removes_one_component_from_the_older_saves(tmp_path, run):
    root = real_run("trainer", tmp_path)
    ckpttool.verify_all(root, seal=True)
    before = snapshot(root)
    options = ("--keep", 1, "--keep-every", 4, "--component", "optimizer")
    assert "Would remove optimizer from 1 save" in run("prune", root, *options).stdout
    assert snapshot(root) == before
    report = ckpttool.prune(root, 1, component="optimizer", yes=True)
    assert before.keys() - snapshot(root).keys() == {f"checkpoint-{step}/optimizer.pt" for step in (2, 4)}
    assert report.bytes_freed == 2 * len(before["checkpoint-2/optimizer.pt"])
    assert [codes(save) for save in ckpttool.verify_all(root).saves] == [[], [], []]
    assert not ckpttool.verify(root / "checkpoint-4", resumable=True)
    assert ckpttool.prune(root, 1, component="optimizer").saves[0].reason == "it has no optimizer"
    ckpttool.prune(root, 1, yes=True)
    assert os.listdir(root) == ["checkpoint-6"]


def test_a_pruned_component_is_not_missed_but_a_lost_one_is(tmp_path):
    saves = [layouts.verl(tmp_path, step) for step in (2, 3, 4)]
    ckpttool.prune(tmp_path, 1, keep_every=2, component="critic", yes=True)
    assert [(save / "critic").exists() for save in saves] == [True, False, True]
    assert ckpttool.verify(saves[1])
    (saves[1] / "data.pt").unlink()
    assert [f.file for f in ckpttool.verify(saves[1]).findings if f.failed] == [str(saves[1] / "data.pt")]


def test_a_component_goes_only_on_the_word_of_a_save_that_is_good_as_a_whole(tmp_path):
    root = real_run("trainer", tmp_path)
    cut(root / "checkpoint-6/scheduler.pt")
    ckpttool.prune(root, 1, component="optimizer.pt", yes=True)
    assert [(root / f"checkpoint-{step}/optimizer.pt").exists() for step in (2, 4, 6)] == [False, True, True]


def test_prune_takes_no_component_that_a_save_cannot_do_without(tmp_path):
    root = real_run("trainer", tmp_path)
    before = snapshot(root)
    for name, message in (("model", "is the main model"), ("critic", "no good save has it")):
        with pytest.raises(ckpttool.UsageError, match=message):
            ckpttool.prune(root, 1, component=name, yes=True)
    assert "incomplete without" in ckpttool.prune(root, 1, component="trainer_state", yes=True).saves[0].reason
    assert snapshot(root) == before


def test_prune_follows_no_link_to_a_component(tmp_path):
    older, _ = (layouts.nemo_rl(tmp_path / "run", step) for step in (2, 3))
    (older / "policy").symlink_to(shutil.move(older / "policy", tmp_path / "elsewhere"))
    assert "link" in ckpttool.prune(older.parent, 1, component="policy/optimizer", yes=True).saves[0].reason
    assert (tmp_path / "elsewhere/optimizer/.metadata").exists()


def test_one_component_is_sealed_by_itself(tmp_path):
    save = real_run("accelerate-two-models", tmp_path) / "checkpoints/checkpoint_1"
    seal = ckpttool.verify(save, component="model_1", seal=True).seal_written
    report = ckpttool.verify(save)
    assert (codes(report), report.checks[Check.SEAL].note) == ([], os.path.basename(seal))
    damage.flip(save / "model.safetensors", -4)
    assert ckpttool.verify(save)
    damage.flip(save / "model_1.safetensors", -4)
    assert codes(ckpttool.verify(save)) == ["seal-file-changed"]
    damage.flip(save / "model_1.safetensors", -4)
    ckpttool.verify(save, seal=True)
    assert [path.name for path in save.glob("*seal*")] == ["ckpttool-seal.json"]


def test_a_pointer_is_set_only_to_a_save_that_is_good_as_a_whole(tmp_path):
    layouts.verl(tmp_path, 2)
    cut(layouts.verl(tmp_path, 3) / "critic/optim_world_size_3_rank_2.pt")
    assert ckpttool.latest(tmp_path, component="actor").step == 3
    with pytest.raises(ckpttool.UsageError, match="no such component"):
        ckpttool.latest(tmp_path, component="reward", set_pointer=True)
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "3"
    report = ckpttool.latest(tmp_path, component="actor", set_pointer=True)
    assert (report.step, "whole saves" in report.notes[0]) == (2, True)
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "2"


@pytest.mark.parametrize(("component", "is_good"), [("actor", True), ("critic", False)])
def test_watch_judges_one_component(component, is_good, tmp_path):
    cut(layouts.verl(tmp_path, 3) / "critic/optim_world_size_3_rank_2.pt")
    report = next(ckpttool.watch(tmp_path, component=component, poll="10ms", settle=0, stop=threading.Event()))
    assert report.ok is is_good
    assert (Part.OPTIMIZER in report.parts) is is_good
