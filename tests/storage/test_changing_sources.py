"""A source that changes or vanishes while it is read gives an error: never damage, a crash or mixed data."""

import os
import shutil

import numpy as np
import pytest

import ckpttool
from ckpttool.core.arrays.records import read_bytes
from ckpttool.storage import mounts
from ckpttool.storage.backends import local
from ckpttool.storage.descriptors import DescriptorPool
from ckpttool.storage.files import entry_at
from tests.corpus import case
from tests.storage.system import System

WITH_CHECKSUMS = ["dcp/lightning-dp2", "deepspeed/zero0_bf16_tied_frozen"]
WITHOUT = ["hf/llama-sharded", "dcp/torch-save-legacy", "hdf5"]
OTHERS = ["megatron/v021-llama-single-torch-adam", "nanotron/v12-tp1", "fsdp_ranks/torch-2.6-fsdp1-dp2", "dcp/zstd-dp2"]


def other_bytes(path):
    with open(path, "rb") as file:
        return bytes(byte ^ 1 for byte in file.read())


def truncate(path):
    os.truncate(path, os.path.getsize(path) // 2)


def rewrite(path):
    data = other_bytes(path)
    with open(path, "r+b") as file:
        file.write(data)


def rewrite_keeping_its_time(path):
    before = os.stat(path)
    rewrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    while os.stat(path).st_ctime_ns == before.st_ctime_ns:  # a coarse clock
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path):
    with open(f"{path}.new", "wb") as file:
        file.write(other_bytes(path))
    shutil.copystat(path, f"{path}.new")
    os.rename(f"{path}.new", path)


CHANGES = [truncate, rewrite, rewrite_keeping_its_time, replace, os.unlink]


def source_in(folder, name):
    if name != "hdf5":
        return case(name).copy(folder)
    ckpttool.convert(case("hf/qwen2-tied-bf16").checkpoint, folder / "checkpoint/model.h5", "hdf5")
    return folder / "checkpoint"


@pytest.fixture
def one_descriptor(monkeypatch):
    """As with thousands of rank files: each is opened again and again."""
    monkeypatch.setattr(local, "POOL", pool := DescriptorPool(capacity=1))
    yield
    pool.close_idle()


def disturbed(run, scratch, name, command, changes):
    """Change the file that is about to be read: in the first read, in the last, and in some between."""
    clean = source_in(scratch / "clean", name)
    source, out = scratch / "source", scratch / "out"
    words = {"diff": [source, clean], "convert": [source, out, "--to", "safetensors"], "inspect": [source, "--stats"]}
    words = [command, *words.get(command, [source, "--seal"]), "--workers", 1]

    def attempt(before):
        shutil.rmtree(source, ignore_errors=True)
        shutil.copytree(clean, source)
        with System(source, before).installed() as system:
            return run(*words), system.calls

    result, calls = attempt(lambda number, call: None)
    assert result.exit_code == 0
    out.unlink(missing_ok=True)
    reads = [call for call in calls if call.name == "preadv"]
    for position, change in changes:
        left = [round(position * (len(reads) - 1))]

        def before(number, call, left=left, change=change):
            left[0] -= call.name == "preadv"
            if call.name == "preadv" and left[0] == -1:
                change(call.paths[0])

        result, _ = attempt(before)
        assert (result.exit_code, result.stdout) == (2, ""), (position, change)
        assert "while it was being read" in result.stderr
        assert sorted(os.listdir(scratch)) == ["clean", "source"]
        assert not list(source.rglob("*ckpttool*")) or name == "hdf5"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["verify", "diff", "convert", "inspect"])
@pytest.mark.parametrize("name", WITH_CHECKSUMS + WITHOUT + OTHERS)
def test_a_change_at_any_time_is_an_error(name, command, run, tmp_path):
    positions = (0, 0.3, 0.6, 0.9, 1)
    shift = len(name) + len(command)  # so that each change meets each position somewhere
    changes = [(position, CHANGES[(number + shift) % 5]) for number, position in enumerate(positions)]
    disturbed(run, tmp_path, name, command, changes[1::2] if name in OTHERS else changes)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["hf/llama-sharded", "dcp/lightning-dp2"])
def test_between_the_index_and_a_lazy_read(name, change, tmp_path, one_descriptor):
    root = source_in(tmp_path, name)
    with ckpttool.open(root) as checkpoint:
        key = next(iter(checkpoint))
        checkpoint[key].numpy()
        for path in [*root.glob("*.safetensors"), *root.glob("*.distcp")]:
            change(path)
        for tensor in checkpoint.values():
            with pytest.raises(ckpttool.StorageError, match="while it was being read"):
                tensor.numpy()


@pytest.mark.parametrize("command", ["verify", "convert"])
def test_a_save_that_is_replaced_whole_after_its_index_was_read(command, tmp_path, run, one_descriptor, monkeypatch):
    """The same names, sizes and times, and no checksum to tell the two apart."""
    root, other = case("hf/llama-sharded").copy(tmp_path), case("hf/llama-sharded").copy(tmp_path / "other")
    within = ckpttool.engine.workers.Workers.run

    def swapping(workers, tasks):
        if other.exists():
            root.rename(tmp_path / "old")
            other.rename(root)
        within(workers, tasks)

    monkeypatch.setattr(ckpttool.engine.workers.Workers, "run", swapping)
    result = run(command, root, *[tmp_path / "out", "--to", "torch"] * (command == "convert"))
    assert (result.exit_code, "changed while it was being read" in result.stderr) == (2, True)
    assert not (tmp_path / "out").exists()


def test_a_backup_s_hard_links_and_a_chmod_are_no_change(tmp_path):
    root = case("hf/qwen3").copy(tmp_path)
    with ckpttool.open(root) as checkpoint:
        tensor = next(iter(checkpoint.values()))
        before = tensor.numpy()
        os.link(root / "model.safetensors", tmp_path / "backup")
        assert np.array_equal(tensor.numpy(), before)
        (root / "model.safetensors").chmod(0o444)
        assert np.array_equal(tensor.numpy(), before)


@pytest.mark.parametrize("kind", ["fuse.s3fs", "fuse", "cifs", "ext4"])
def test_a_mount_that_makes_up_inode_numbers(kind, tmp_path, one_descriptor, monkeypatch):
    """Simulated: each file gets a new inode and change time, and keeps its bytes and its own time."""
    root = case("hf/llama-sharded").copy(tmp_path)
    device = next(root.iterdir()).stat().st_dev
    (tmp_path / "mounts").write_text(f"36 35 {os.major(device)}:{os.minor(device)} / /mnt rw shared:1 - {kind} x rw\n")
    monkeypatch.setattr(mounts, "_MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr(local, "makes_up_inodes", mounts.makes_up_inodes.__wrapped__)
    file = entry_at(str(path := root / "config.json"))
    os.rename(shutil.copy2(path, tmp_path / "copy"), path)
    if kind != "ext4":
        assert read_bytes(file) == path.read_bytes()
        os.utime(path, (1, 1))
    with pytest.raises(ckpttool.StorageError, match="changed while"):
        read_bytes(file)
