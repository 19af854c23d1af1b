"""Parity: what it survives, and what it does not."""

import itertools
import json
import os
import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import ckpttool
from ckpttool.operations.repair.grouping import groups_of
from ckpttool.operations.repair.parity import read_all
from ckpttool.storage.files import File, folder_at
from tests import damage
from tests.corpus import FIXTURES, case, snapshot, writable_copy
from tests.engine.distributed.test_parts import on_nodes
from tests.operations.repair.saves import FRAMEWORKS, OTHERS, cut, each, largest, scribble, sealed
from tests.operations.runs.folders import DEEPSPEED

ZERO, SEAL = "deepspeed/zero2_bf16_dp2", "ckpttool-seal.json"


def codes(path):
    return [finding.code.value for finding in ckpttool.verify(path).findings]


def parity_of(home):
    return sorted(home.glob("*.ckpttool-parity"))


@each(*FRAMEWORKS, *OTHERS)
def test_any_two_files_may_be_lost_even_the_seal_and_the_parity(name, tmp_path):
    home, before = sealed(name, tmp_path, parity=2)
    assert not codes(home) and all("ckpttool" in path.name for path in parity_of(home))
    pairs = [pair for pair in itertools.combinations(sorted(before), 2) if not all("parity" in own for own in pair)]
    for pair in random.Random(name).sample(pairs, 6):
        for path in pair:
            (home / path).unlink()
        assert ckpttool.repair(home, yes=True).ok, pair
        assert snapshot(home) == before, pair


OWN_FILES = {
    "meta.json": b'{"tokens": 4096}',
    "logs/train.log": b"step 1\n" * 900,
    "config.yaml": b"lr: 0.5\n",
    "go.sh": b"srun train\n",
    "done.txt": b"",
}


def with_own_files(scratch, **options):
    """A run whose save also holds a config, and files that only the job knows."""
    home = next((run := case(ZERO).copy(scratch)).glob("global_step*"))
    for path, text in OWN_FILES.items():
        (home / path).parent.mkdir(exist_ok=True)
        (home / path).write_bytes(text)
    assert ckpttool.verify(home, seal=True, **options).ok
    sealed = json.loads((home / SEAL).read_bytes())["files"]
    assert [sealed[path]["kind"] for path in ("meta.json", "config.yaml")] == ["other", "config"]
    return run, home, snapshot(home)


def test_each_file_of_the_jobs_own_is_brought_back(tmp_path):
    _, home, before = with_own_files(tmp_path, parity=1)
    for path in before:
        (home / path).unlink()
        assert ckpttool.repair(home).repairable and not (home / path).exists(), path
        assert ckpttool.repair(home, yes=True).repaired and snapshot(home) == before, path


def test_edits_stay_and_use_up_no_parity(tmp_path):
    _, home, before = with_own_files(tmp_path, parity=1)
    edited = {"config.yaml": b"lr: 0.25\n", "go.sh": b"mpirun train\n", "logs/train.log": b"rotated\n"}
    for path, text in edited.items():
        (home / path).write_bytes(text)
    for path in (largest(home)[0], home / "meta.json"):
        path.unlink()
    assert ckpttool.repair(home, yes=True).repaired
    assert snapshot(home) == before | edited


def test_parity_that_is_written_anew_covers_what_is_still_as_sealed(tmp_path):
    _, home, before = with_own_files(tmp_path, parity=1)
    (home / "logs/train.log").write_bytes(before["logs/train.log"] + b"step 2\n")
    (home / "go.sh").unlink()
    parity_of(home)[-1].unlink()
    report = ckpttool.repair(home, yes=True)
    assert report.ok and report.parity_written and "go.sh" in report.notes[0]
    for path in ("logs/train.log", "meta.json"):
        (home / path).unlink()
        assert ckpttool.repair(home, yes=True).repaired and (home / path).read_bytes() == before[path]


def test_a_log_that_nothing_brings_back_does_not_stop_a_repair(tmp_path):
    _, home, before = with_own_files(tmp_path)
    (tmp_path / "copy").mkdir()
    shutil.move(largest(home)[0], tmp_path / "copy")
    (home / "logs/train.log").unlink()
    report = ckpttool.repair(home, copies=tmp_path / "copy", yes=True)
    assert report.repaired and "train.log" in report.notes[0]
    assert before.keys() - snapshot(home).keys() == {"logs/train.log"}


def test_latest_brings_back_a_file_that_only_the_job_reads(tmp_path):
    run, home, before = with_own_files(tmp_path, parity=1)
    (home / "meta.json").unlink()
    assert not ckpttool.latest(run).repaired
    assert ckpttool.latest(run, repair=True).repaired == (str(home / "meta.json"),)
    assert snapshot(home) == before


@pytest.mark.parametrize("seed", range(24))
def test_random_blocks_within_and_beyond_its_reach(seed, tmp_path):
    """No CRC and no master helps here, so the outcome follows from the count of bad cells in each stripe alone."""
    rng, shares, root = random.Random(seed), seed % 3 + 1, tmp_path / "model"
    values = np.random.default_rng(seed).random
    save_file({f"w{i}.weight": values(rng.randrange(3000, 9000), np.float32) for i in range(5)}, tmp_path / "all")
    ckpttool.convert(tmp_path / "all", root, "dcp", dp=5, weights_only=True, parity=shares)
    before, ((group, *others)) = snapshot(root), {f.header.group for f in read_all(folder_at(str(root)), SEAL)}
    assert not others
    columns = [column[0] for column in group.columns if column[0][0].endswith(".distcp")]
    stripes, beyond = min(size for _, size in columns) // group.cell, seed % 2
    for number, stripe in enumerate(rng.sample(range(stripes), 8)):
        for path, _ in rng.sample(columns, shares + 1 if beyond and not number else rng.randint(1, shares)):
            scribble(root / path, stripe * group.cell + rng.randrange(group.cell - 40), rng.randrange(2, 40))
    broken, report = snapshot(root), ckpttool.repair(root, yes=True)
    assert (report.ok, snapshot(root)) == ((False, broken) if beyond else (True, before))


def test_one_file_more_than_it_was_made_for_is_beyond_repair(tmp_path, run):
    home, _ = sealed("dcp/fsdp2-dp2-tp2", tmp_path, parity=1)
    for path in largest(home)[:2]:
        path.unlink()
    before = snapshot(home)
    assert (run("repair", home, "--yes").exit_code, snapshot(home)) == (1, before)


def test_a_copy_and_parity_mend_together_what_neither_does_alone(tmp_path):
    home, before = sealed("dcp/fsdp2-dp2-tp2", tmp_path, parity=1)
    first, second = largest(home)[:2]
    (tmp_path / "copy").mkdir()
    shutil.move(first, tmp_path / "copy")
    second.unlink()
    assert ckpttool.repair(home, copies=tmp_path / "copy", yes=True).repaired
    assert snapshot(home) == before


@pytest.mark.parametrize("fault", [os.unlink, cut, scribble, lambda path: scribble(path, 20)])
def test_damaged_parity_only_warns_and_is_written_anew(fault, tmp_path, run):
    home, before = sealed(ZERO, tmp_path, parity=2)
    fault(parity_of(home)[0])
    assert (codes(home), run("verify", home).exit_code) == (["parity-damaged"], 0)
    assert ckpttool.repair(home, yes=True).parity_written
    assert snapshot(home) == before


def test_parity_of_a_save_that_was_written_again_does_not_bring_the_old_one_back(tmp_path):
    file = tmp_path / "model.pt"
    ckpttool.convert(case(ZERO).checkpoint, file, "torch", weights_only=True, parity=1)
    ckpttool.convert(case("deepspeed/zero3_bf16_dp3").checkpoint, tmp_path / "later.pt", "torch")
    file.write_bytes(later := (tmp_path / "later.pt").read_bytes())
    os.utime(file, (2e9, 2e9))
    assert not ckpttool.repair(file, yes=True).files
    (tmp_path / f"model.pt.{SEAL}").unlink()
    assert not ckpttool.repair(file, yes=True).files
    assert file.read_bytes() == later


def test_a_whole_node_of_ranks_may_be_lost(tmp_path):
    out = tmp_path / "out"
    ckpttool.reshard(case("dcp/fsdp2-dp3").checkpoint, out, dp=12, parity=1, ranks_per_node=4)
    before = snapshot(out)
    for node in range(3):
        for rank in range(4 * node, 4 * node + 4):
            (out / f"__{rank}_0.distcp").unlink()
        assert ckpttool.repair(out, yes=True).repaired
        assert snapshot(out) == before


@pytest.mark.parametrize("lost", range(4))
def test_a_node_with_a_disk_of_its_own_may_be_lost_with_its_parity(lost, tmp_path):
    ckpttool.reshard(case("dcp/fsdp2-dp3").checkpoint, tmp_path / "eight", dp=8)
    (tmp_path / "eight" / SEAL).unlink()
    nodes = on_nodes(tmp_path / "eight", tmp_path, 4)
    ckpttool.verify(nodes[0], parts=nodes[1:], seal=True, parity=1)
    shutil.rmtree(nodes[lost])
    nodes[lost].mkdir()
    assert ckpttool.repair(nodes[0], parts=nodes[1:], yes=True).repaired
    together = {path: data for node in nodes for path, data in snapshot(node).items() if "ckpttool" not in path}
    assert together == snapshot(tmp_path / "eight")
    assert not ckpttool.verify(nodes[0], parts=nodes[1:]).findings


@pytest.mark.parametrize("seed", range(20))
def test_no_group_loses_more_columns_with_a_node_than_it_has_parity(seed):
    rng = random.Random(seed)
    shares, per_node = rng.randint(1, 4), rng.choice([1, 2, 8])
    sizes = {f"{rank}-{kind}": rng.randint(1, 10**6) for rank in range(rng.randint(9, 200)) for kind in "ab"}
    nodes = {path: int(path[:-2]) // per_node for path in sizes}
    groups = groups_of(sizes | {"index": 100}, nodes, shares)
    assert sorted(path for g in groups for column in g.columns for path, _ in column) == sorted([*sizes, "index"])
    for group, node in itertools.product(groups, set(nodes.values())):
        assert sum(any(nodes.get(path) == node for path, _ in column) for column in group.columns) <= shares


@pytest.mark.parametrize("to", ["dcp", "safetensors"])
def test_a_write_adds_parity_and_the_next_does_not_carry_it(to, tmp_path, run):
    out = tmp_path / "a" / "out"
    assert run("convert", case(ZERO).checkpoint, out, "--to", to, "--allow-loss", "all", "--parity", 1).exit_code == 0
    before = snapshot(tmp_path / "a")
    largest(tmp_path / "a")[0].unlink()
    assert (run("repair", out, "--yes").exit_code, snapshot(tmp_path / "a")) == (0, before)
    ckpttool.convert(out, tmp_path / "b" / "out", to)
    assert not any("parity" in path for path in snapshot(tmp_path / "b"))


def test_a_file_that_is_replaced_takes_its_parity_along(tmp_path):
    ckpttool.convert(case(ZERO).checkpoint, out := tmp_path / "out.safetensors", "safetensors", parity=1)
    ckpttool.convert(case(ZERO).checkpoint, out, "safetensors", weights_only=True, force=True)
    assert os.listdir(tmp_path) == [out.name]


def test_a_new_seal_keeps_parity_only_while_that_fits(tmp_path):
    home, before = sealed(ZERO, tmp_path, parity=2)
    assert (ckpttool.verify(home, seal=True).ok, snapshot(home)) == (True, before)
    assert len(ckpttool.verify(home, seal=True, parity=1).parity_written) == len(parity_of(home)) == 1
    ckpttool.verify(home, seal=True, hash="sha256")
    assert not parity_of(home) and not codes(home)


def test_watch_protects_each_good_save(tmp_path):
    folder, saves = DEEPSPEED.run(tmp_path, 1, 2)
    damage.flip((spot := damage.spots(saves[1], "exp_avg")[0]).path, spot.offset)
    assert len(list(itertools.islice(ckpttool.watch(folder, poll=0.01, settle=0, seal=True, parity=1), 2))) == 2
    assert [len(parity_of(save)) for save in saves.values()] == [0, 1]


@pytest.mark.parametrize(
    ("words", "said"),
    [("--parity 1", "add --seal"), ("--seal --parity 0", "from 1 to"), ("--seal --ranks-per-node 4", "without it")],
)
def test_options_that_cannot_work_are_refused(words, said, tmp_path, run):
    before = snapshot(root := writable_copy(case(ZERO).checkpoint, tmp_path / "save"))
    result = run("verify", root, *words.split())
    assert (result.exit_code, said in result.stderr, snapshot(root)) == (2, True, before)


def test_a_folder_gets_its_only_file_back(tmp_path):
    for step in (1, 2):
        ckpttool.convert(case(ZERO).checkpoint, tmp_path / f"step_{step}/state.pt", "torch", parity=1)
    before = snapshot(tmp_path)
    (tmp_path / "step_2/state.pt").unlink()
    assert ckpttool.repair(tmp_path / "step_2").repairable
    assert ckpttool.latest(tmp_path, repair=True).path == str(tmp_path / "step_2")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("is_link", [False, True])
def test_a_file_of_another_step_is_replaced_and_its_own_save_is_not_touched(is_link, tmp_path):
    run, name = writable_copy(FIXTURES / "spoiled", tmp_path / "run"), "mp_rank_00_model_states.pt"
    ckpttool.verify(home := run / "global_step20", seal=True, parity=1)
    before = snapshot(run)
    (home / name).unlink()
    (os.symlink if is_link else shutil.copy)(run / "global_step10" / name, home / name)
    assert ckpttool.repair(home, yes=True).repaired and snapshot(run) == before


def test_parity_is_not_written_through_a_link_into_another_save(tmp_path):
    home, before = sealed(ZERO, tmp_path, parity=1)
    view = shutil.copytree(home, tmp_path / "view" / home.name, copy_function=os.symlink)
    assert ckpttool.verify(view, seal=True, parity=2).parity_written
    assert snapshot(home) == before and not codes(view)


def test_a_trainers_pointer_is_mended_as_a_part_of_its_save(tmp_path):
    home, before = sealed("deepspeed/hf_trainer_zero3_dp2", tmp_path, parity=1)
    cut(home / "latest")
    assert ckpttool.repair(home, yes=True).repaired and snapshot(home) == before


def test_a_changed_file_that_is_taken_for_edited_is_named(tmp_path):
    _, home, _ = with_own_files(tmp_path, parity=1)
    cut(home / "meta.json")
    assert ckpttool.repair(home).notes[0].startswith("meta.json: changed")


@pytest.mark.parametrize("lost", range(3))
@pytest.mark.parametrize("how", ["as verify says", "latest", "by step"])
def test_a_new_node_gets_the_files_of_the_one_that_it_replaces(lost, how, tmp_path, run):
    nodes = on_nodes(case("deepspeed/zero3_bf16_dp3").checkpoint, tmp_path, 3)

    def words(below=""):
        return [word for node in nodes for word in ("--part", node / below)][1:]

    def rank_files():
        return [{path: data for path, data in snapshot(node).items() if "_rank_" in path} for node in nodes]

    assert run("verify", *words(), "--seal", "--parity", 1).exit_code == 0
    before = rank_files()
    shutil.rmtree(nodes[lost])
    nodes[lost].mkdir()
    if how == "latest":
        assert run("latest", *words(), "--repair", "--set-pointer").stdout.strip() == str(nodes[0] / "global_step3")
    elif how == "by step":
        nodes.append(nodes.pop(lost)), before.append(before.pop(lost))
        assert run("repair", *words("global_step3"), "--yes").exit_code == 0
    else:
        assert run(*run("verify", *words()).stdout.split("repairable: ckpttool ")[1].split()).exit_code == 0
    assert rank_files() == before
    assert not ckpttool.verify(nodes[0], parts=nodes[1:]).findings


def test_parity_still_protects_a_save_that_has_lost_its_optimizer_to_prune(tmp_path):
    home = (run := writable_copy(FIXTURES / "trainers/trainer/run", tmp_path / "run")) / "checkpoint-2"
    ckpttool.verify(home, seal=True, parity=1)
    ckpttool.prune(run, 1, component="optimizer.pt", yes=True)
    before = snapshot(home)
    (home / "model.safetensors").unlink()
    assert ckpttool.repair(home, yes=True).repaired and snapshot(home) == before


def test_what_stays_in_a_slim_save_is_not_taken_for_removed(tmp_path):
    home = (run := writable_copy(FIXTURES / "trainers/trainer/run", tmp_path / "run")) / "checkpoint-2"
    ckpttool.prune(run, 1, slim=True, yes=True)
    ckpttool.verify(home, seal=True, parity=1)
    before = snapshot(home)
    (home / "trainer_state.json").unlink()
    assert ckpttool.repair(home, yes=True).repaired and snapshot(home) == before


def test_a_log_that_grows_all_the_while_stops_nothing(tmp_path, monkeypatch):
    run, home, before = with_own_files(tmp_path)
    read_into, lost = File.read_into, largest(home)[0]

    def log_and_read(*arguments):
        with (home / "logs/train.log").open("a") as log:
            log.write("step\n")
        read_into(*arguments)

    monkeypatch.setattr(File, "read_into", log_and_read)
    assert ckpttool.verify(home, seal=True, parity=1).parity_written
    lost.unlink()
    assert ckpttool.latest(run, repair=True).path == str(home)
    assert lost.read_bytes() == before[lost.name]
