"""One suite for every kind of storage: a disk, mounted buckets, S3, and another fsspec file system."""

import itertools
import json
import os
import threading
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import fsspec
import pytest

import ckpttool
from ckpttool.core.arrays.records import read_bytes
from ckpttool.discovery.runs.pointers import MARKERS
from ckpttool.engine import write
from ckpttool.storage.commit import trash
from ckpttool.storage.commit.staging import remove_file, replace_file, staged
from ckpttool.storage.files import File, ensure_all_unchanged, entry_at, folder_at
from tests import damage
from tests.corpus import case, differing, raw_tensors, snapshot, writable_copy
from tests.storage.mounts import Gcsfuse, Mountpoint

ZERO = case("deepspeed/zero2_bf16_dp2")
FORMATS = ["dcp/fsdp2-dp3", "deepspeed/zero3_bf16_dp3", "megatron/v016-tied-tp2-dp2", "nanotron/v12-tp1"]


@dataclass
class Storage:
    root: str
    snapshot: Callable
    """By another way than the product's."""

    def put(self, folder, name):
        for path, data in snapshot(folder).items():
            replace_file(f"{self.root}/{name}/{path}", data)
        return f"{self.root}/{name}"


MOUNTS = {"gcsfuse": Gcsfuse, "mountpoint": Mountpoint}


@pytest.fixture(params=["local", "memory", *(pytest.param(k, marks=pytest.mark.slow) for k in (*MOUNTS, "s3"))])
def storage(request, tmp_path):
    if request.param in MOUNTS:
        (cleanup := ExitStack()).enter_context(MOUNTS[request.param](tmp_path / "storage").installed())
        request.addfinalizer(cleanup.close)
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        return Storage(f"{s3.url}/a b", s3.snapshot)
    if request.param == "memory":
        return Storage(f"memory://{uuid.uuid4().hex}", lambda url: dict(fsspec.get_mapper(url)))
    return Storage(str(tmp_path / "storage"), lambda path: snapshot(Path(path)))


def test_files_are_listed_read_replaced_and_removed(storage):
    for name in ("b/inner/x+y", "a", "empty", ".DS_Store"):
        replace_file(f"{storage.root}/{name}", b"" if name == "empty" else name.encode() * 9)
    top = entry_at(storage.root + "/")
    assert (list(top.files), list(top.folders)) == (["a", "empty"], ["b"])
    assert [path for path, _ in folder_at(storage.root).walk()] == ["a", "empty", "b/inner/x+y"]
    file = top.require("b/inner/x+y")
    assert entry_at(f"{storage.root}/b/inner/x+y") == file
    assert isinstance(entry_at(f"{storage.root}/empty"), File)
    assert list(top.folders["b"].parent.files) == ["a", "empty"]
    assert (read_bytes(file, 2, 5), top.find("../a"), entry_at(f"{storage.root}/b/inn")) == (b"inner", None, None)
    with pytest.raises(ckpttool.DamagedError, match="needs 100"):
        read_bytes(file, 0, 100)
    ensure_all_unchanged([file, top.files["a"]])
    replace_file(file.path, b"other")
    with pytest.raises(ckpttool.StorageError, match="changed while"):
        ensure_all_unchanged([file, top.files["a"]])
    remove_file(file.path)
    assert entry_at(file.path) is None


@pytest.mark.parametrize("size", [3, 9 << 20])
def test_a_file_appears_whole_or_not_at_all(size, storage):
    def attempt(name, error):
        with staged(f"{storage.root}/{name}") as staging:
            (sink := staging.create("", size)).write(memoryview(bytes(size)))
            sink.finish()
            if error:
                raise error

    with pytest.raises(KeyError):
        attempt("failed", KeyError)
    attempt("whole", None)
    assert storage.snapshot(storage.root) == {"whole": bytes(size)}


@pytest.mark.parametrize("name", FORMATS)
def test_every_command_gives_what_it_gives_on_a_disk(name, storage, tmp_path, run):
    local = case(name).checkpoint
    source, out = storage.put(local, "source"), f"{storage.root}/out"
    assert ckpttool.verify(source).checks == ckpttool.verify(local).checks
    assert (
        ckpttool.inspect(source, fingerprint=True).fingerprint == ckpttool.inspect(local, fingerprint=True).fingerprint
    )
    assert run("reshard", source, out, "--dp", 4, "--dry-run").exit_code == 0
    ckpttool.reshard(source, out, dp=4)
    ckpttool.reshard(local, tmp_path / "out", dp=4)
    assert storage.snapshot(out) == snapshot(tmp_path / "out")
    assert ckpttool.verify(out).checks[ckpttool.Check.SEAL].status == "ok"
    assert not ckpttool.diff(source, out).tensors


@pytest.mark.parametrize("to", ["safetensors", "torch", "hdf5"])
def test_one_file_goes_there_and_back(to, storage, tmp_path):
    ckpttool.convert(ZERO.checkpoint, path := f"{storage.root}/export", to)
    assert ckpttool.verify(path, seal=True).seal_written == f"{path}.ckpttool-seal.json"
    assert ckpttool.verify(path).checks[ckpttool.Check.SEAL].status == "ok"
    ckpttool.convert(path, tmp_path / "back", "safetensors")
    assert differing(raw_tensors(tmp_path / "back"), ZERO.truth()) == []


def test_damage_is_found_and_never_copied(storage, tmp_path, run):
    spot = damage.spots(root := ZERO.copy(tmp_path), "exp_avg")[2]
    damage.flip(spot.path, spot.offset)
    source = storage.put(root, "source")
    result = run("verify", f"{source}/global_step3/{spot.path.name}", "--json")
    (finding,) = json.loads(result.stdout)["findings"]
    assert (result.exit_code, finding["file"]) == (1, f"{source}/global_step3/{spot.path.name}")
    before = storage.snapshot(storage.root)
    assert run("reshard", source, f"{storage.root}/out", "--dp", 3).exit_code == 1
    assert storage.snapshot(storage.root) == before


def test_nothing_is_overwritten(storage, run):
    source = storage.put(ZERO.checkpoint, "source")
    replace_file(f"{storage.root}/taken/keep", b"mine")
    before = storage.snapshot(storage.root)
    refusals = {"taken": "already exists", "taken/keep": "already exists", "source/global_step3/x": "inside the source"}
    for name, cause in refusals.items():
        result = run("reshard", source, f"{storage.root}/{name}", "--dp", 3)
        assert (result.exit_code, cause in result.stderr) == (2, True)
    assert "no such file or folder" in run("verify", f"{storage.root}/sourc").stderr
    assert storage.snapshot(storage.root) == before


def interrupt(monkeypatch, source, out, after=2, **options):
    """As SIGTERM does, when some files are finished."""
    begun, append = set(), write._FileWriter._append

    def appending(writer, *arguments):
        begun.add(writer.file.path)
        if len(begun) > after:
            raise SystemExit(143)
        append(writer, *arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(write._FileWriter, "_append", appending)
        ckpttool.reshard(source, out, workers=1, **options)


def test_a_rerun_keeps_the_finished_files(storage, tmp_path, monkeypatch):
    interrupt(monkeypatch, ZERO.checkpoint, out := f"{storage.root}/out", after=4, dp=5)
    assert not any(path.endswith("latest") for path in storage.snapshot(storage.root))
    assert len(ckpttool.reshard(ZERO.checkpoint, out, dp=5).kept_files) >= 3
    ckpttool.reshard(ZERO.checkpoint, tmp_path / "out", dp=5)
    assert storage.snapshot(storage.root) == {f"out/{path}": data for path, data in snapshot(tmp_path / "out").items()}


@pytest.mark.parametrize("change", ["options", "source"])
def test_a_rerun_of_something_else_starts_afresh(change, storage, tmp_path, monkeypatch):
    interrupt(monkeypatch, root := ZERO.copy(tmp_path), out := f"{storage.root}/out", after=4, dp=5)
    if change == "source":
        damage.save_instead(damage.spots(root, "exp_avg")[0], lambda value: value / 2)
    dp = 3 if change == "options" else 5
    assert ckpttool.reshard(root, out, dp=dp).kept_files == ()
    ckpttool.reshard(root, tmp_path / "out", dp=dp)
    assert storage.snapshot(out) == snapshot(tmp_path / "out")


def test_a_rerun_trusts_neither_the_source_s_times_nor_a_touched_file(storage, tmp_path, monkeypatch):
    interrupt(monkeypatch, root := ZERO.copy(tmp_path), out := f"{storage.root}/out", after=5, dp=5)
    finished = sorted(path for path in storage.snapshot(storage.root) if path.endswith("optim_states.pt"))
    replace_file(f"{storage.root}/{finished[-1]}", b"meddled with")
    spot = damage.spots(root, "exp_avg")[0]
    before = spot.path.stat()
    damage.save_instead(spot, lambda value: value / 2)
    os.utime(spot.path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert len(ckpttool.reshard(root, out, dp=5).kept_files) in (2, 3)
    ckpttool.reshard(root, tmp_path / "out", dp=5)
    assert storage.snapshot(out) == snapshot(tmp_path / "out")


def test_kept_files_do_not_launder_damage(storage, tmp_path, monkeypatch):
    spot = damage.spots(root := ZERO.copy(tmp_path), "exp_avg")[0]
    damage.flip(spot.path, spot.offset)
    interrupt(monkeypatch, root, out := f"{storage.root}/out", after=5, dp=5)
    with pytest.raises(ckpttool.DamagedError, match="CRC-32"):
        ckpttool.reshard(root, out, dp=5)
    assert storage.snapshot(storage.root) == {}


def four_saves(tmp_path):
    """A DeepSpeed run whose pointer names its oldest save."""
    run = case("deepspeed/zero2_bf16_dp2").copy(tmp_path)
    for tag in ("global_step4", "global_step5", "global_step6"):
        writable_copy(run / "global_step3", run / tag)
    next((run / "global_step6").glob("*rank_1*")).unlink()
    return run


def test_a_run_is_looked_after(storage, tmp_path):
    run = storage.put(four_saves(tmp_path), "run")
    assert ckpttool.latest(run).path == f"{run}/global_step5"
    actions = [save.action.value for save in ckpttool.prune(run, keep=1, yes=True).saves]
    assert actions == ["keep", "remove", "keep", "leave"]
    assert {path.partition("/")[0] for path, _ in entry_at(run).walk()} == {
        "latest",
        *(f"global_step{n}" for n in (3, 5, 6)),
    }
    ckpttool.latest(run, set_pointer=True)
    assert ckpttool.verify(run).path == f"{run}/global_step5"


@pytest.mark.parametrize("name", ["dcp/fsdp2-dp3", "deepspeed/zero3_bf16_dp3", "nanotron/v12-tp1"])
def test_a_deletion_in_a_store_that_is_cut_short_leaves_nothing_whole(name, tmp_path, monkeypatch):
    url = f"memory://{tmp_path.name}/save"
    for path, data in snapshot(case(name).checkpoint).items():
        replace_file(f"{url}/{path}", data)

    def remove_one(path):
        remove_file(path)
        raise KeyboardInterrupt

    monkeypatch.setattr(trash, "remove_file", remove_one)
    with pytest.raises(KeyboardInterrupt):
        trash.discard(url, MARKERS)
    assert not ckpttool.verify(url, quick=True).ok


def test_a_run_is_watched(storage, tmp_path):
    run = storage.put(four_saves(tmp_path), "run")
    stop = threading.Event()
    deadline = threading.Timer(60, stop.set)  # so that a save that is never reported fails the test, not hangs it
    deadline.start()
    reports = list(itertools.islice(ckpttool.watch(run, poll=0.01, settle=0.01, stop=stop), 4))
    deadline.cancel()
    assert {report.path: report.ok for report in reports} == {f"{run}/global_step{n}": n != 6 for n in (3, 4, 5, 6)}
