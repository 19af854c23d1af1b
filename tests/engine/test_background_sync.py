"""With several workers, finished files are synced on other threads. The commit still depends on each sync."""

import errno
import itertools
import threading

import pytest

import ckpttool
from ckpttool.storage.backends import disk
from tests.corpus import case

SOURCE = case("deepspeed/zero2_bf16_dp2").checkpoint
FILES = 5  # three optimizer files, the model file, and the seal or the pointer


@pytest.mark.parametrize("failing", range(FILES))
def test_a_failed_sync_leaves_nothing(failing, tmp_path, monkeypatch):
    calls, sync = itertools.count(), disk.NewFile.sync

    def sometimes(file):
        if next(calls) == failing:
            raise OSError(errno.EIO, "Input/output error")
        return sync(file)

    monkeypatch.setattr(disk.NewFile, "sync", sometimes)
    with pytest.raises(ckpttool.StorageError, match="Input/output error"):
        ckpttool.reshard(SOURCE, tmp_path / "out", dp=3, workers=2)
    assert list(tmp_path.iterdir()) == []
    ckpttool.reshard(SOURCE, tmp_path / "out", dp=3, workers=2)
    assert ckpttool.verify(tmp_path / "out").ok


def test_the_rename_waits_for_a_slow_sync(tmp_path, monkeypatch):
    renamed, calls, late = threading.Event(), itertools.count(), []
    sync, rename = disk.NewFile.sync, disk.rename

    def slow(file):
        late.append(renamed.wait(0.5 if next(calls) == 0 else 0))
        return sync(file)

    monkeypatch.setattr(disk.NewFile, "sync", slow)
    monkeypatch.setattr(disk, "rename", lambda old, new: (renamed.set(), rename(old, new)))
    ckpttool.reshard(SOURCE, tmp_path / "out", dp=3, workers=2)
    assert late == [False] * sum(path.is_file() for path in (tmp_path / "out").rglob("*"))
