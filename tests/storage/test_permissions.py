"""What may not be read is exit 2, and neither damage nor a reason to delete. What may not be written is still read."""

import ctypes
import os
import signal
import sys

import pytest

import ckpttool
from ckpttool.cli.commands import watch as watch_command
from tests.corpus import case
from tests.operations.runs.folders import DEEPSPEED, MEGATRON, NANOTRON, TITAN, TRAINER, each
from tests.storage.system import in_child, tree
from tests.storage.test_peoples_files import TRAINING, every_format

pytestmark = pytest.mark.skipif(os.geteuid() == 0 and sys.platform != "linux", reason="root is never refused")


def drop_privileges():
    """Root stays the owner, and so can still import Python's modules, but modes now bind it as they bind anyone."""
    if os.geteuid() == 0:
        version_3, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(version_3, no_capabilities) == 0


@pytest.fixture
def unprivileged(run):
    """(exit code, output) of each command, run while some paths have other modes."""

    def under(modes, *commands):
        def child():
            drop_privileges()
            return [(result.exit_code, result.output) for result in (run(*words) for words in commands)]

        before = {path: path.stat().st_mode for path in modes}
        for path, mode in modes.items():
            path.chmod(mode)
        try:
            return in_child(child)
        finally:
            for path, mode in before.items():
                path.chmod(mode)

    return under


def assert_denied(results):
    for status, output in results:
        assert (status, "Permission denied" in output, "damaged" in output.lower()) == (2, True, False), output


@pytest.mark.slow
@every_format
def test_each_kind_of_file_and_folder(name, tmp_path, unprivileged):
    root = case(name).copy(tmp_path)
    kinds = {(path.suffix or path.name, len(path.parts)): path for path in sorted(root.rglob("*")) if path.is_file()}
    folders = {root, *(path.parent for path in kinds.values())}
    commands = [["verify", root, "--seal"], ["convert", root, tmp_path / "out", "--to", "safetensors"]]
    for path in kinds.values():
        assert_denied(unprivileged({path: 0}, commands[0]))
    for folder in sorted(folders)[:3]:
        assert_denied(unprivileged({folder: 0}, *commands) + unprivileged({folder: 0o444}, commands[0]))


@every_format
def test_a_read_only_source_in_a_folder_that_cannot_be_listed(name, tmp_path, unprivileged):
    root = case(name).copy(tmp_path / "home")
    step = ckpttool.inspect(root).path
    modes = {path: 0o555 if path.is_dir() else 0o444 for path in (root, *root.rglob("*"))}
    modes[root.parent] = 0o111
    if os.path.dirname(step) == str(root) and os.path.isdir(step):
        modes[root] = 0o111
    before, out = tree(root), tmp_path / "out"
    writing = ["reshard", step, out, "--dp", 1] if name in TRAINING else ["convert", step, out, "--to", "torch"]
    *reads, seal = unprivileged(modes, ["verify", step], ["inspect", step], writing, ["verify", step, "--seal"])
    assert [status for status, _ in reads] == [0, 0, 0], reads
    assert_denied([seal])
    assert tree(root) == before
    assert all(path.stat().st_mode & 0o200 for path in (out, *out.rglob("*")))


@each(DEEPSPEED, MEGATRON, NANOTRON, TITAN, TRAINER)
@pytest.mark.parametrize("what", ["folder", "file"])
def test_a_run_whose_newest_save_is_closed(framework, what, tmp_path, unprivileged):
    """The older save is no answer, and must not go."""
    folder, saves = framework.run(tmp_path, 1, 2, 3)
    closed = saves[3] if what == "folder" else max(saves[3].rglob("*"), key=lambda p: p.is_file() and p.stat().st_size)
    before = tree(folder)
    commands = [["latest", folder], ["latest", folder, "--set-pointer"], ["prune", folder, "--keep", 1, "--yes"]]
    assert_denied(unprivileged({closed: 0}, *commands, ["verify", folder], ["verify", folder, "--all", "--quick"]))
    assert tree(folder) == before


def test_closed_folders_around_the_saves(tmp_path, unprivileged):
    folder, saves = DEEPSPEED.run(tmp_path, 1, 2)
    commands = [["latest", folder, "--set-pointer"], ["prune", folder, "--keep", 1, "--yes"]]
    best = DEEPSPEED.save(folder, 0, "best")
    (folder / "latest").write_text("best")
    (saves[1] / "eval").mkdir()
    (folder / "lost+found").mkdir()
    before = tree(folder)
    assert_denied(unprivileged({folder: 0}, *commands, ["watch", folder]))
    assert_denied(unprivileged({folder / "latest": 0}, *commands))
    assert_denied(unprivileged({best: 0}, *commands))
    assert_denied(unprivileged({saves[1] / "eval": 0}, commands[1]))
    assert unprivileged({folder / "lost+found": 0, saves[1]: 0}, ["latest", folder]) == [(0, f"{best}\n")]
    assert tree(folder) == before
    only = TITAN.save(tmp_path / "other", 0, "final")
    assert_denied(unprivileged({only: 0}, ["latest", only.parent]))  # 1 would start the job afresh


def test_what_cannot_be_deleted_whole_is_not_begun_on(tmp_path, unprivileged):
    folder, saves = NANOTRON.run(tmp_path, 1, 2, 3)
    before = tree(tmp_path)
    prune, force = ["prune", folder, "--keep", 1, "--yes"], ["reshard", saves[3], saves[2], "--force"]
    for protected in (saves[2] / "optimizer", folder):
        assert_denied(unprivileged({protected: 0o555}, prune, force))
    assert tree(tmp_path) == before


def test_a_watch_goes_on_and_ends_with_2(tmp_path, unprivileged, monkeypatch):
    folder, saves = TITAN.run(tmp_path, 1, 2)

    def stopped_after_both(*arguments, **options):
        reports = ckpttool.watch(*arguments, **options)
        yield from (next(reports), next(reports))
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(watch_command, "watch", stopped_after_both)
    words = ["watch", folder, "--poll", "1ms", "--settle", "1ms", "--on-failure", f"touch {tmp_path}/paged"]
    assert_denied(results := unprivileged({saves[1] / ".metadata": 0}, words))
    assert ("good" in results[0][1], os.listdir(tmp_path)) == (True, ["run"])
