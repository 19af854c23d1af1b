"""What is gone altogether: a save of one file, and a node's pointer file."""

import os
import shutil

import pytest

import ckpttool
from tests.corpus import case, snapshot
from tests.engine.distributed.test_parts import on_nodes
from tests.operations.repair.saves import scribble
from tests.operations.runs.test_several_files import APART, EMA, THREE, written

ONE = {"step_{}.pt": "all"}


def protected(folder, layout=ONE, parity=1):
    saves = written(folder, layout)
    ckpttool.verify_all(folder, seal=True, parity=parity)
    return saves, snapshot(folder)


@pytest.mark.parametrize(("layout", "lost"), [(ONE, [0]), (EMA, [0]), (EMA, [0, 1]), (APART, [1]), (THREE, [0, 1, 2])])
def test_latest_brings_back_the_newest_save(layout, lost, tmp_path, run):
    saves, before = protected(tmp_path, layout)
    for which in lost:
        saves[15][which].unlink()
    done = run("latest", tmp_path)
    assert (done.stdout, "is gone" in done.stderr) == (f"{saves[10][0]}\n", True)
    report = ckpttool.latest(tmp_path, repair=True)
    assert (report.step, set(report.repaired)) == (15, {str(saves[15][which]) for which in lost})
    assert (snapshot(tmp_path), report.notes) == (before, ())


def test_also_if_it_was_the_last_one_and_its_seal_is_lost_too(tmp_path):
    saves, before = protected(tmp_path, parity=2)
    for path in (*tmp_path.glob("*.pt"), *tmp_path.glob("*seal.json")):
        path.unlink()
    assert ckpttool.latest(tmp_path, repair=True).path == str(saves[15][0])
    assert snapshot(tmp_path) == {name: data for name, data in before.items() if "15" in name or "parity" in name}


def test_one_that_cannot_come_back_gives_way_to_the_next(tmp_path):
    saves, _ = protected(tmp_path)
    for step in 10, 15:
        saves[step][0].unlink()
    scribble(next(tmp_path.glob("step_15*parity")))
    report = ckpttool.latest(tmp_path, repair=True)
    assert (report.step, "step_15.pt is gone" in report.notes[0]) == (10, True)


@pytest.mark.parametrize("step", [5, 15])
def test_a_save_that_the_job_has_left_behind_stays_away(step, tmp_path):
    saves, _ = protected(tmp_path)
    saves[step][0].unlink()
    if step == 15:  # the job went back, and has saved since
        for path in tmp_path.glob("step_15*"):
            os.utime(path, (1e9, 1e9))
    report = ckpttool.latest(tmp_path, repair=True)
    assert (report.repaired, report.notes, saves[step][0].exists()) == ((), (), False)


def replaced_node(scratch, lost, has_pointer=range(3)):
    nodes = on_nodes(case("deepspeed/zero3_bf16_dp3").checkpoint, scratch, 3)
    ckpttool.verify(nodes[0], parts=nodes[1:], seal=True, parity=1)
    for node in (node for number, node in enumerate(nodes) if number not in has_pointer):
        (node / "latest").unlink()
    shutil.rmtree(nodes[lost])
    nodes[lost].mkdir()
    return nodes


@pytest.mark.parametrize("lost", [0, 2])
@pytest.mark.parametrize("command", ["latest --repair", "latest --repair --set-pointer", "repair --yes"])
def test_a_new_node_gets_the_pointer_file(lost, command, tmp_path, run):
    nodes = replaced_node(tmp_path, lost)
    done = run(*command.split(), nodes[0], "--part", nodes[1], "--part", nodes[2])
    assert (done.exit_code, "latest" in done.stdout + done.stderr) == (0, True)
    assert [(node / "latest").read_text() for node in nodes] == ["global_step3"] * 3


def test_but_not_one_that_only_rank_0_keeps_up(tmp_path):
    nodes = replaced_node(tmp_path, 2, has_pointer=[0])
    assert ckpttool.latest(nodes[0], parts=nodes[1:], repair=True).repaired
    assert [(node / "latest").exists() for node in nodes] == [True, False, False]


def test_a_pointer_of_which_no_copy_is_left_is_not_guessed(tmp_path):
    nodes = replaced_node(tmp_path, 0, has_pointer=[0])
    assert "--set-pointer" in ckpttool.latest(nodes[0], parts=nodes[1:], repair=True).notes[0]
    assert not (nodes[0] / "latest").exists()
