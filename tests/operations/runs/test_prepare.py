"""`prepare`: which save, whether it is resharded, when a result is reused, and what the job is given."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

import ckpttool
from tests import damage
from tests.corpus import case, snapshot

TRACKER = "latest_checkpointed_iteration.txt"
WHOLE = "megatron/v021-tied-pp2-dp2-fully-reshardable"
FLAT = "megatron/v021-llama-tp2-pp2"
ZERO = "deepspeed/zero2_bf16_dp2"


def crashed(name, into):
    """A run whose pointer names a newer save, which is torn."""
    run = case(name).copy(into)
    (good,) = filter(Path.is_dir, run.iterdir())
    torn = shutil.copytree(good, run / good.name.replace("3", "4"))
    os.truncate(max(torn.iterdir(), key=lambda file: file.stat().st_size), 1000)
    pointer, text = (TRACKER, "4") if name.startswith("megatron") else ("latest", torn.name)
    (run / pointer).write_text(text)
    return run


@pytest.mark.parametrize(
    ("name", "options", "action"),
    [
        (FLAT, {}, "unchanged"),
        (FLAT, {"tp": 2, "pp": 2, "dp": 1}, "unchanged"),
        (FLAT, {"dp": 2}, "resharded"),
        (FLAT, {"pp": 1}, "resharded"),
        (WHOLE, {"pp": 1, "dp": 3}, "unchanged"),
        (WHOLE, {"pp": 1, "settings": {"optimizer_format": "dp_reshardable"}}, "resharded"),
        ("megatron/v021-gpt2-tp2-nondistributed", {"tp": 4}, "resharded"),  # the vocabulary is padded anew
        ("megatron/v021-mixtral-legacy-ep2", {"dp": 4}, "resharded"),
        (ZERO, {"tp": 1, "pp": 1, "dp": 2}, "unchanged"),
        (ZERO, {"dp": 3}, "resharded"),
        (ZERO, {"zero_stage": 3}, "resharded"),
        ("deepspeed/universal_from_zero2", {"dp": 2}, "resharded"),
        ("deepspeed/hf_trainer_zero3_dp2", {"dp": 2}, "unchanged"),
        ("deepspeed/hf_trainer_zero3_dp2", {"dp": 3}, "resharded"),
        ("dcp/fsdp2-dp3", {"dp": 4, "tp": 2}, "unchanged"),
        ("dcp/zstd-dp2", {"dp": 3}, "unchanged"),
        ("dcp/per-rank-metadata-dp2", {"dp": 3}, "resharded"),
        ("dcp/safetensors-format-dp2", {}, "resharded"),
        ("dcp/accelerate-dp2", {"dp": 3}, "resharded"),
        ("dcp/torchtitan-0.2-pp2-dp2", {"dp": 2, "pp": 2}, "unchanged"),
        ("dcp/torchtitan-0.2-pp2-dp2", {"dp": 3, "allow_loss": "data"}, "resharded"),
        ("nanotron/v12-tp2-pp2", {"tp": 2, "pp": 2, "dp": 1, "ep": 1}, "unchanged"),
        ("nanotron/v12-tp2-pp2", {"tp": 1}, "resharded"),
        ("fsdp_ranks/fsdp1-dp3-tied", {"tp": 1, "dp": 3}, "unchanged"),
        ("fsdp_ranks/fsdp1-dp3-tied", {"dp": 2}, "resharded"),
    ],
)
def test_only_what_the_job_could_not_load_is_resharded(name, options, action, tmp_path):
    report = ckpttool.prepare(case(name).checkpoint, tmp_path / "work", **options)
    assert report.action == action
    assert (tmp_path / "work").exists() == (action == "resharded")
    verified = ckpttool.verify(report.path, resumable=True)
    assert (verified.ok, verified.step) == (True, report.step)
    if name.startswith(("megatron", "deepspeed")):
        assert {TRACKER, "latest"} & set(os.listdir(report.path))
    if action == "resharded" and "dp" in options:
        assert (verified.topology.dp or verified.topology.ranks) == options["dp"]


@pytest.mark.parametrize("name", [FLAT, WHOLE, ZERO])
@pytest.mark.parametrize("options", [[], ["--dp", 4]])
def test_the_job_gets_a_pointer_to_the_good_save_and_the_run_stays(name, options, tmp_path, run):
    before = snapshot(root := crashed(name, tmp_path))
    first, again = (run("prepare", root, tmp_path / "work", *options) for _ in range(2))
    assert (first.exit_code, again.exit_code, again.stdout) == (0, 0, first.stdout)
    assert "Passed over" in first.stderr
    given = Path(first.stdout.removesuffix("\n"))
    pointer, text = ("latest", "global_step3") if name == ZERO else (TRACKER, "3")
    assert (given.parent, (given / pointer).read_text()) == (tmp_path / "work", text)
    assert ckpttool.verify(given).findings == ()
    assert snapshot(root) == before


def test_a_step_s_folder_is_never_the_answer(tmp_path):
    shutil.copytree(case(FLAT).checkpoint / "iter_0000003", tmp_path / "best")
    for source in (case(FLAT).checkpoint / "iter_0000003", tmp_path / "best"):
        given = Path(ckpttool.prepare(source, tmp_path / "work").path)
        assert ((given / TRACKER).read_text(), (given / "iter_0000003").resolve()) == ("3", source)


def test_without_links_the_save_is_written_again(tmp_path, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    root = crashed(ZERO, tmp_path)
    monkeypatch.setattr(os, "symlink", refuse)
    assert [ckpttool.prepare(root, tmp_path / "work").action for _ in range(2)] == ["resharded", "reused"]


def test_a_flipped_bit_sends_the_job_to_the_save_before(examples):
    spot = damage.spots(examples / "crashed/global_step7", "exp_avg")[0]
    damage.flip(spot.path, spot.offset)
    assert ckpttool.prepare("crashed", "work").save == "crashed/global_step6"


def test_a_result_is_reused_only_for_that_very_save_and_those_options(tmp_path):
    root, work = case(ZERO).copy(tmp_path), tmp_path / "work"
    first, again = (ckpttool.prepare(root, work, dp=3, workers=count) for count in (1, 2))
    assert (again.action, again.path, again.launch) == ("reused", first.path, first.launch)
    assert first.launch
    assert ckpttool.prepare(root, work, dp=3, force=True).action == "resharded"
    others = [ckpttool.prepare(root, work, dp=3, zero_stage=1), ckpttool.prepare(case(ZERO).checkpoint, work, dp=3)]

    spot = damage.spots(root, "exp_avg")[0]
    old = spot.path.stat()
    damage.save_instead(spot, lambda value: value * 2)
    os.utime(spot.path, ns=(old.st_atime_ns, old.st_mtime_ns))
    others.append(ckpttool.prepare(root, work, dp=3))
    assert [(other.action, other.path == first.path) for other in others] == [("resharded", False)] * 3
    assert ckpttool.diff(root, others[-1].path).equal


@pytest.mark.parametrize("is_silent", [False, True])
def test_a_damaged_result_is_made_again(is_silent, tmp_path, monkeypatch):
    if is_silent:  # a disk that rots leaves the files' times alone
        monkeypatch.setattr("ckpttool.operations.runs.prepare.state_of", lambda save: "")
    path = ckpttool.prepare(case(ZERO).checkpoint, tmp_path, dp=3).path
    spot = damage.spots(path, "exp_avg")[0]
    damage.flip(spot.path, spot.offset)
    assert ckpttool.prepare(case(ZERO).checkpoint, tmp_path, dp=3).action == "resharded"
    assert ckpttool.verify(path).ok


def test_a_job_that_saved_where_it_loaded_is_not_sent_back(tmp_path):
    given = Path(ckpttool.prepare(case(ZERO).checkpoint, tmp_path, dp=3).path)
    shutil.copytree(given / "global_step3", given / "global_step9")
    with pytest.raises(ckpttool.UsageError, match="global_step9"):
        ckpttool.prepare(case(ZERO).checkpoint, tmp_path, dp=3)


def test_only_an_empty_run_exits_with_1(examples, run):
    for name in ("empty", "emptied"):
        os.mkdir(name)
    Path("emptied", TRACKER).write_text("3")
    empty = run("prepare", "empty", "work", "--dp", 2)
    assert (empty.exit_code, empty.stdout) == (1, "")
    assert not json.loads(run("prepare", "empty", "work", "--json").stdout)["ok"]
    refusals = {
        ("nowhere", "work"): "no such",
        ("emptied", "work"): "and no save",
        ("node0/run", "work"): "none to resume from",
        ("llama", "work"): "not resumable",
        ("zero", "zero/work"): "never changed",
        ("run", "work", "--tp", 3): "divide",
        ("dcp", "work", "--zero-stage", 2): "does not apply",
        ("empty", "work", "--dp", 0): "at least 1",
    }
    for arguments, cause in refusals.items():
        done = run("prepare", *arguments)
        assert (done.exit_code, done.stdout, cause in done.stderr) == (2, "", True), done.stderr
    assert not os.path.exists("work")


def test_damage_that_the_reshard_meets_is_exit_2(examples, run, monkeypatch):
    def rotting(*arguments, **options):
        found = ckpttool.latest(*arguments, **options)
        damage.flip((spot := damage.spots("zero", "exp_avg")[0]).path, spot.offset)
        return found

    monkeypatch.setattr("ckpttool.operations.runs.prepare.latest", rotting)
    done = run("prepare", "zero", "work", "--dp", 3)
    assert (done.exit_code, done.stdout, "damaged" in done.stderr) == (2, "", True)


def test_parts_are_joined_and_a_dry_run_writes_nothing(examples):
    planned = ckpttool.prepare("node0/run", "work", parts="node1/run", dry_run=True)
    assert ckpttool.prepare("crashed", "work", dry_run=True).action == "unchanged"
    assert not os.path.exists("work")
    assert ckpttool.prepare("node0/run", "work", parts="node1/run").path == planned.path
    assert ckpttool.diff("zero", planned.path).equal
