"""Fail the Nth storage call, for every N, in each command that changes anything; then look at what is left."""

import errno
import os
import shutil
import tempfile
from dataclasses import dataclass
from functools import cached_property

import pytest
import torch

import ckpttool
from ckpttool.storage.backends import disk
from tests.corpus import case
from tests.operations.runs.folders import DEEPSPEED, MEGATRON
from tests.storage.system import KILLED, System, fail, in_child, tiny_model, tree, visible


@dataclass(frozen=True)
class Command:
    words: list
    changes: tuple[str, ...]
    """The paths that it may change, each all at once."""
    in_one_step: bool = True
    """An error leaves all of them as they were."""


def reshard(root):
    ckpttool.convert(tiny_model(root / "model"), root / "in", "dcp", weights_only=True)
    return Command(["reshard", root / "in", root / "new/out", "--dp", 2], ("new/out", "new"))


def force_folder(root):
    tiny_model(root / "model")
    ckpttool.convert(root / "model", root / "out", "dcp", dp=2, weights_only=True)
    (root / "out/notes").mkdir()
    (root / "out/notes/mine.txt").write_text("old")
    return Command(["convert", root / "model", root / "out", "--to", "dcp", "--weights-only", "--force"], ("out",))


def force_file(root, to="safetensors"):
    tiny_model(root / "model")
    ckpttool.convert(root / "model", root / "out", to, dtype="bf16")
    ckpttool.verify(root / "out", seal=True)
    return Command(["convert", root / "model", root / "out", "--to", to, "--force"], ("out", "out.ckpttool-seal.json"))


def seal(root):
    ckpttool.verify(case("hf/qwen2-tied-bf16").copy(root), seal=True, hash="sha256")
    return Command(["verify", root / "checkpoint", "--seal"], ("checkpoint/ckpttool-seal.json",))


def pointer(root):
    run, _ = DEEPSPEED.run(root, 3)
    (run / "latest").write_text("global_step4")
    return Command(["latest", run, "--quick", "--set-pointer"], ("run/latest",))


def two_pointers(root):
    run, _ = MEGATRON.run(root, 3)
    (run / MEGATRON.pointer).write_text("4")
    (run / "latest_train_state.pt").write_bytes(b"torn")
    changes = (f"run/{MEGATRON.pointer}", "run/latest_train_state.pt")
    return Command(["latest", run, "--quick", "--set-pointer"], changes, in_one_step=False)


def prune_folders(root):
    for step in (1, 2, 3):
        tiny_model(root / f"run/step_{step}/model.safetensors")
        (root / f"run/step_{step}/notes.txt").write_text("mine")
    return Command(["prune", root / "run", "--keep", 1, "--yes"], ("run/step_1", "run/step_2"), in_one_step=False)


def prune_files(root):
    for step in (1, 2):
        ckpttool.verify(tiny_model(root / f"step_{step}.safetensors"), seal=True)
    changes = ("step_1.safetensors", "step_1.safetensors.ckpttool-seal.json")
    return Command(["prune", root, "--keep", 1, "--yes"], changes, in_one_step=False)


def repair(root):
    """One file is lost and another is cut."""
    ckpttool.convert(tiny_model(root / "model", 10), root / "save", "dcp", dp=2, weights_only=True, parity=2)
    (root / "save/__0_0.distcp").unlink()
    os.truncate(root / "save/__1_0.distcp", 100)
    return Command(["repair", root / "save", "--yes"], ("save/__0_0.distcp", "save/__1_0.distcp"), in_one_step=False)


def add_parity(root):
    ckpttool.verify(tiny_model(root / "model.safetensors"), seal=True)
    changes = ("model.safetensors.ckpttool-parity-0-0.ckpttool-parity",)
    return Command(["verify", root / "model.safetensors", "--seal", "--parity", 1], changes, in_one_step=False)


def slim(root):
    for step in (1, 2):
        weight = torch.nn.Parameter(torch.full((6, 100), float(step)))
        weight.grad = torch.ones_like(weight)
        (optimizer := torch.optim.AdamW([weight])).step()
        (folder := root / f"run/step_{step}").mkdir(parents=True)
        torch.save({"model": {"proj.weight": weight}, "optimizer": optimizer.state_dict()}, folder / "state.pt")
    return Command(["prune", root / "run", "--keep", 1, "--slim", "--yes"], ("run/step_1",), in_one_step=False)


class Trials:
    def __init__(self, make, exchanges, scratch, run):
        self.root, self._spare, self._exchanges, self._run = scratch / "root", scratch / "spare", exchanges, run
        self.root.mkdir()
        self.command = make(self.root)
        shutil.copytree(self.root, self._spare)
        self.old = tree(self.root)
        result, self.calls = self.attempt()
        assert result.exit_code == 0, result.output
        self.new = tree(self.root)
        assert self.new == visible(self.new) != self.old
        self.reset()
        # Up to the commit, it makes no difference whether the system can exchange.
        self.first = 0 if exchanges else self.numbers("link", "rename")[0]
        if make is two_pointers:  # `pointer` has the search for a good save
            self.first = self.numbers("mkdir")[0]

    def attempt(self, before=lambda number, call: None):
        with System(self.root, before, self._exchanges).installed() as system:
            return self._run(*self.command.words, "--workers", 1), system.calls

    def reset(self):
        shutil.rmtree(self.root)
        shutil.copytree(self._spare, self.root)

    def numbers(self, *names):
        return [number for number, call in enumerate(self.calls) if call.name in names]

    @cached_property
    def changes(self):
        return [number for number, call in enumerate(self.calls) if call.changes and number >= self.first]

    def judge(self, status, said, where):
        where = f"{where}: {said}"
        left = tree(self.root)
        assert status in (0, 2, KILLED), where
        assert "unexpected" not in said and ("damaged" not in said.lower() or self.command.words[0] == "repair"), where
        now, old, new = map(self._by_unit, (visible(left), self.old, self.new))
        assert now.pop(None) == old[None], where
        for unit, content in now.items():
            # Without an exchange it takes two renames to replace a folder, and a kill can come between them.
            is_folder = None in old[unit].values()
            may_go = status == KILLED and is_folder and not self._exchanges
            assert content in (old[unit], new[unit]) or (may_go and not content), where
            if status == 2 and self.command.in_one_step and unit != "new":
                assert content == old[unit], where
        if status == 0 and "not checked" not in said:
            assert visible(left) == self.new, where
        if left != self.old:  # from there, the first run has shown that the command succeeds
            self._rerun(left, where)
            self.reset()

    def _rerun(self, left, where):
        result, _ = self.attempt()
        if "already exists" in result.output:
            assert visible(left) == self.new, where
        else:
            assert (result.exit_code, tree(self.root)) == (0, self.new), where + result.output

    def _by_unit(self, found):
        units = {unit: {} for unit in (*self.command.changes, None)}
        for path, content in found.items():
            units[next((u for u in self.command.changes if f"{path}/".startswith(f"{u}/")), None)][path] = content
        return units


EVERY = [(make, True) for make in (reshard, force_folder, force_file, seal, pointer, two_pointers)]
EVERY += [(prune_folders, True), (prune_files, True), (force_folder, False), (force_file, False), (pointer, False)]
EVERY += [(repair, True), (add_parity, True), (slim, True), (slim, False)]


@pytest.fixture(params=EVERY, ids=lambda param: param[0].__name__ + "-without-exchange" * (not param[1]))
def trials(request, tmp_path, run):
    return Trials(*request.param, tmp_path, run)


@pytest.mark.slow
def test_an_io_error_in_any_call(trials):
    for n, call in list(enumerate(trials.calls))[trials.first :]:
        result, _ = trials.attempt(lambda number, _, n=n: number == n and fail(errno.EIO))
        if call.name in ("write", "fsync", "preadv") and trials.command.in_one_step and n < trials.numbers("fsync")[0]:
            assert result.exit_code == 2, call
        trials.judge(result.exit_code, result.output, call)


@pytest.mark.slow
def test_a_disk_that_is_full_from_any_call_on(trials):
    """A write first takes a part of its bytes, as a real one does."""
    taking = trials.numbers("create", "write", "fsync", "mkdir", "link")
    for n in (n for n in taking if n >= trials.first):

        def full(number, call, n=n):
            if number == n and call.name == "write":
                return 1
            return number >= n and call.name in ("create", "write", "fsync", "mkdir", "link") and fail(errno.ENOSPC)

        result, _ = trials.attempt(full)
        assert result.exit_code == 0 or "No space left" in result.stderr
        trials.judge(result.exit_code, result.output, trials.calls[n])


@pytest.mark.parametrize("make", [prune_folders, prune_files])
def test_prune_needs_no_room(make, tmp_path, run):
    trials = Trials(make, True, tmp_path, run)
    result, _ = trials.attempt(lambda _, call: call.name in ("create", "mkdir") and fail(errno.EDQUOT))
    assert (result.exit_code, tree(trials.root)) == (0, trials.new)


def test_short_reads_and_writes_change_nothing(trials):
    result, calls = trials.attempt(lambda _, call: {"write": 97, "preadv": 1021}.get(call.name))
    assert len(calls) > len(trials.calls)
    assert (result.exit_code, tree(trials.root)) == (0, trials.new)


@pytest.mark.slow
def test_a_short_write_in_any_call(trials):
    for n in trials.numbers("write"):
        result, _ = trials.attempt(lambda number, _, n=n: number == n and 1)
        assert (result.exit_code, tree(trials.root)) == (0, trials.new)
        trials.reset()


@pytest.mark.slow
def test_a_kill_before_any_change(trials):
    """A kill at a call that only looks leaves what a kill at the next change does. A write is torn first."""
    for n in trials.changes:

        def kill(number, call, n=n):
            if number == n and call.name == "write":
                return 1
            return number >= n and os._exit(KILLED)

        assert in_child(lambda kill=kill: trials.attempt(kill)) == KILLED
        trials.judge(KILLED, "", trials.calls[n])


def test_all_is_synced_before_the_rename_and_the_parent_after_it(trials):
    unsynced, moved, steps = set(), set(), 0
    for call in trials.calls:
        path = call.paths[0]
        if call.name in ("create", "mkdir", "write"):
            unsynced |= {path} if call.name == "write" else {path, os.path.dirname(path)}
        elif call.name == "fsync":
            unsynced.discard(path)
            moved.discard(path)
        elif call.name in ("rename", "exchange") and (shown := list(visible(dict.fromkeys(call.paths)))):
            if shown == [call.paths[1]]:
                inside = (p.removeprefix(path) for p in unsynced if f"{p}/".startswith(f"{path}/"))
                assert not visible(dict.fromkeys(inside)), call  # a write within the output has removed its own work
            moved.add(os.path.dirname(shown[0]))
            steps += 1
        elif call.name in ("unlink", "rmdir") and "/journal/" not in path:
            assert not moved, f"{call} comes before the rename is on the disk"
    assert steps and not moved
    assert not visible(dict.fromkeys(unsynced)).keys() & {str(trials.root / "new")}


@pytest.mark.parametrize(
    "make",
    [reshard, force_folder, seal, two_pointers, prune_folders]
    + [lambda root, to=to: force_file(root, to) for to in ("safetensors", "torch", "hdf5")],
)
def test_no_change_goes_past_the_seam(make, tmp_path, run, monkeypatch):
    """Not one made in C either, as h5py could: between two calls of `storage.disk`, the files stay as they are."""
    trials = Trials(make, True, tmp_path, run)
    assert {call.caller for call in trials.calls if call.changes and call.name != "exchange"} == {disk.__name__}
    monkeypatch.chdir(trials.root)
    monkeypatch.setenv("TMPDIR", str(trials.root))
    monkeypatch.setattr(tempfile, "tempdir", str(trials.root))
    expected = [trials.old]

    def compare(number, call):
        if call.changes or expected[0] is None:
            now = tree(trials.root)
            assert expected[0] in (None, now), call
            expected[0] = None if call.changes else now

    result, _ = trials.attempt(compare)
    assert result.exit_code == 0, result.output
    assert expected[0] in (None, tree(trials.root))
