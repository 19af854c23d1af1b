"""What is special to gcsfuse and Mountpoint. `tests/storage/backends/test_storage.py` runs every command on both."""

import errno
import os
import shutil
from types import SimpleNamespace

import pytest

import ckpttool
from ckpttool.engine.distributed.nodes import on_all_nodes
from ckpttool.storage import mounts
from ckpttool.storage.commit import mount_staging
from ckpttool.storage.commit.journal import Job
from ckpttool.storage.commit.staging import attached, free_space, replace_file, staged
from ckpttool.storage.files import entry_at
from tests.corpus import case, snapshot
from tests.storage.mounts import Gcsfuse, Mountpoint
from tests.storage.system import KILLED, System, fail, in_child, tiny_model, tree, visible

ZERO = case("deepspeed/zero2_bf16_dp2")


@pytest.fixture
def root(tmp_path):
    (tmp_path / "mount").mkdir()
    return tmp_path / "mount"


@pytest.fixture(params=[Gcsfuse, Mountpoint])
def mount(request, root):
    return request.param(root)


def attempt(mount, command, before=lambda number, call: None):
    with mount.installed(), System(mount.root, before).installed() as system:
        command()
    return system.calls


def kill_at(n):
    """A write is torn first."""
    return lambda number, call: 1 if number == n and call.name == "write" else number >= n and os._exit(KILLED)


def files_of(root):
    return {path: data for path, data in visible(tree(root)).items() if data is not None}


def empty(root):
    shutil.rmtree(root)
    root.mkdir()


def test_markers_go_last_and_nothing_is_written_twice(mount, root):
    calls = attempt(mount, lambda: ckpttool.reshard(ZERO.checkpoint, root / "out", dp=3, workers=1))
    made = [call.paths[-1] for call in calls if call.name in ("create", "rename")]
    shown = [os.path.basename(path) for path in made if "ckpttool-partial" not in path]
    assert shown[-3:] == ["ckpttool-seal.json", "mp_rank_00_model_states.pt", "latest"]
    assert len(shown) == len(set(shown)) == len(files_of(root))
    assert tree(root) == visible(tree(root))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["folder", "file"])
def test_a_kill_or_an_error_leaves_nothing_that_seems_whole(kind, mount, root, tmp_path, run, monkeypatch):
    monkeypatch.setattr(mount_staging, "_HELD_END", 1000)
    source, out = tiny_model(tmp_path / "model.safetensors"), root / "out"

    def write():
        ckpttool.convert(source, out, "dcp" if kind == "folder" else "safetensors", workers=1)

    calls, whole = attempt(mount, write), tree(root)
    for n in (n for n, call in enumerate(calls) if call.changes and call.name not in ("fsync", "rmdir")):
        empty(root)
        assert in_child(lambda n=n: attempt(mount, write, kill_at(n))) == KILLED
        if visible(tree(root)) != whole:
            assert run("verify", out, "--quick").exit_code in (1, 2), calls[n]
            attempt(mount, write)
            assert tree(root) == whole, calls[n]
        empty(root)
        try:
            attempt(mount, write, lambda number, _, n=n: number == n and fail(errno.EIO))
        except ckpttool.StorageError:
            assert not files_of(root), calls[n]
        else:
            assert visible(tree(root)) == whole, calls[n]


def test_force_is_refused_before_anything_is_written_unless_it_takes_one_step(mount, root, tmp_path, run):
    source = tiny_model(tmp_path / "model.safetensors")
    with mount.installed():
        ckpttool.convert(source, root / "folder", "dcp", force=True)
        ckpttool.convert(source, root / "file", "torch")
        ckpttool.verify(root / "file", seal=True)
        before = tree(root)
        for name, to in (("folder", "dcp"), ("folder", "torch"), ("file", "dcp")):
            result = run("convert", source, root / name, "--to", to, "--force")
            assert (result.exit_code, "cannot rename it" in result.stderr, tree(root)) == (2, True, before)
        result = run("convert", source, root / "file", "--to", "safetensors", "--force")
    if isinstance(mount, Mountpoint):
        assert (result.exit_code, tree(root)) == (2, before)
    else:
        assert (result.exit_code, sorted(os.listdir(root))) == (0, ["file", "folder"])
        assert tree(root)["file"] != before["file"]


def test_the_later_of_two_commands_takes_over(mount, root, tmp_path):
    def meanwhile(number, call):
        if call.name == "create" and call.paths[0].endswith(".receipt") and not (root / "out/latest").exists():
            ckpttool.reshard(ZERO.checkpoint, root / "out", dp=1, workers=1)

    with pytest.raises(ckpttool.StorageError, match="another ckpttool has taken over"):
        attempt(mount, lambda: ckpttool.reshard(ZERO.checkpoint, root / "out", dp=3, workers=1), meanwhile)
    ckpttool.reshard(ZERO.checkpoint, tmp_path / "out", dp=1)
    assert files_of(root / "out") == snapshot(tmp_path / "out")


def test_another_rank_writes_in_place_too(mount, root):
    def write(staging, name, held):
        (sink := staging.create(name, 4, held)).write(memoryview(b"data"))
        sink.finish()

    job, out = Job("job", ["step/theirs", "marker"]), str(root / "out")
    with mount.installed(), staged(out, job=job) as leading:
        write(leading, "marker", held=True)
        with attached(out, job, leading.claim) as other:
            write(other, "step/theirs", held=False)
        assert (other.in_place, list(files_of(root))) == (True, ["out/step/theirs"])
    assert files_of(root) == {"out/step/theirs": b"data", "out/marker": b"data"}


def test_a_file_that_someone_makes_meanwhile_is_left(mount, root, tmp_path):
    def meanwhile(number, call):
        if call.name == "create" and call.paths[0].endswith("job.json"):
            (root / "out").write_text("mine")

    source = tiny_model(tmp_path / "model.safetensors")
    with pytest.raises(ckpttool.CkpttoolError, match="exists"):
        attempt(mount, lambda: ckpttool.convert(source, root / "out", "torch", workers=1), meanwhile)
    assert tree(root) == {"out": b"mine"}


def test_a_seal_that_cannot_be_written_is_not_left_empty(mount, root):
    model = tiny_model(root / "model.safetensors")
    calls = attempt(mount, lambda: ckpttool.verify(model, seal=True, workers=1))
    os.unlink(f"{model}.ckpttool-seal.json")
    last = max(number for number, call in enumerate(calls) if call.name == "write")
    with pytest.raises(ckpttool.StorageError):
        attempt(mount, lambda: ckpttool.verify(model, seal=True, workers=1), lambda n, _: n == last and fail(errno.EIO))
    assert list(tree(root)) == [model.name]


def test_a_prune_that_is_cut_short_has_taken_the_marker(mount, root):
    for step in (1, 2):
        shutil.copytree(case("dcp/fsdp2-dp3").checkpoint, root / f"step-{step}")

    def stop(number, call):
        if call.name == "unlink" and call.paths[0].endswith(".distcp"):
            fail(errno.EIO)

    before = files_of(root)
    with pytest.raises(ckpttool.StorageError):
        attempt(mount, lambda: ckpttool.prune(root, keep=1, yes=True, workers=1), stop)
    assert before.keys() - files_of(root).keys() == {"step-1/.metadata"}


def test_mountpoint_without_its_flags_takes_new_output_and_keeps_a_pointer(root):
    with Mountpoint(root, deletes=False, overwrites=False).installed():
        ckpttool.reshard(ZERO.checkpoint, root / "out", dp=3)
        assert ckpttool.verify(root / "out").checks[ckpttool.Check.SEAL].status == "ok"
        with pytest.raises(ckpttool.UsageError, match="already exists"):
            ckpttool.reshard(ZERO.checkpoint, root / "out", dp=2)
        with pytest.raises(ckpttool.StorageError, match="--allow-overwrite"):
            replace_file(str(root / "out/latest"), b"other")
    assert (root / "out/latest").read_text() == "global_step3"


@pytest.mark.parametrize("mounted", ["fuse.gcsfuse bucket", "fuse mountpoint-s3"])
def test_a_bucket_s_rename_is_not_relied_on_even_where_it_works(mounted, root, tmp_path, monkeypatch):
    """With `--rename-dir-limit`, gcsfuse moves the files one by one."""
    device = root.stat().st_dev
    (table := tmp_path / "mountinfo").write_text(f"1 2 {os.major(device)}:{os.minor(device)} / /m rw - {mounted} rw\n")
    monkeypatch.setattr(mounts, "_MOUNTS", str(table))
    monkeypatch.setattr("ckpttool.storage.backends.local.makes_up_inodes", lambda device: True)
    with System(root).installed() as system:
        ckpttool.reshard(ZERO.checkpoint, root / "out", dp=1, workers=1)
    assert [call.paths[1] for call in system.calls if call.name == "rename"][-1] == str(root / "out/latest")
    ckpttool.reshard(ZERO.checkpoint, root / "out", dp=3, force=True)
    assert ckpttool.verify(root / "out").ok


@pytest.mark.parametrize(("mounted", "folders"), [("fuse.gcsfuse bucket", 1), ("ext4 /dev/sda", 2)])
def test_nodes_share_a_bucket_though_each_makes_up_its_inodes(mounted, folders, root, tmp_path, monkeypatch):
    """On the nodes' own disks, other inodes mean other folders."""
    device = root.stat().st_dev
    (table := tmp_path / "mountinfo").write_text(f"1 2 {os.major(device)}:{os.minor(device)} / /m rw - {mounted} rw\n")
    monkeypatch.setattr(mounts, "_MOUNTS", str(table))
    folder, seen = entry_at(str(root)), []

    def exchange(topic, own):
        seen.append(own)
        return seen

    team = SimpleNamespace(rank=0, size=2, exchange=exchange)
    on_all_nodes(folder, team)
    root.rename(tmp_path / "as the first node saw it")
    root.mkdir()
    found = on_all_nodes(folder, team)
    assert (len(found), found[0] is folder) == (folders, folders == 1)


def test_a_mount_that_reports_no_size_is_not_full(root, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=0, free=0))
    assert free_space(str(root / "out")) is None
