"""Damage any one file or stored tensor of any fixture, and `verify` does not say plain good.

The exceptions are those that `docs/faults.md` names. Each kind of file and of tensor is tried once, chosen by a seed.
"""

import os
import random
import re
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
import tensorstore

import ckpttool
from ckpttool.core.arrays.records import Record
from ckpttool.discovery.runs.names import series_of
from ckpttool.engine.placements import place
from ckpttool.storage.files import File
from tests import damage
from tests.corpus import DAMAGED, FIXTURES, writable_copy

SAVES = [path for path in sorted(FIXTURES.glob("*/*/checkpoint")) if DAMAGED not in str(path)]
SAVES += sorted(FIXTURES.glob("further/*/*/checkpoint"))
SAVES += [
    max(path.iterdir(), key=lambda save: (save.name != "last.ckpt", save.name))
    for path in sorted(FIXTURES.glob("trainers/*/run"))
]
NO_STATE = re.compile(r".*\.(py|md)|commit_success\.txt")
"""Scripts, model cards and notes."""
EXCUSED = {("cut", ".yaml"), ("zeroed", ".swp")}
"""Half of a YAML file is often valid YAML, and a swap file has no checksum."""


def each_save(saves):
    return pytest.mark.parametrize("source", saves, ids=lambda path: "/".join(path.relative_to(FIXTURES).parts[:-1]))


def copy_of(source, tmp_path):
    if source.is_file():
        (tmp_path / source.name).write_bytes(source.read_bytes())
        return tmp_path / source.name
    return writable_copy(source, tmp_path / source.name)


def said(save):
    """What `verify` finds, or the error with which it declines to say."""
    try:
        return set(ckpttool.verify(save, workers=1).findings)
    except ckpttool.CkpttoolError as error:
        return {str(error)}


@contextmanager
def restored(path):
    whole, before = path.read_bytes(), path.stat()
    yield whole
    path.write_bytes(whole)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def one_of_each(things, kind, seed):
    by_kind = {}
    for thing in things:
        by_kind.setdefault(kind(thing), []).append(thing)
    return [random.Random(seed).choice(alike) for alike in by_kind.values()]


def kind_of_file(path):
    """nanotron has a file for each weight, and DeepSpeed's universal layout a folder."""
    return path.suffix if "-rank-" in path.name or path.suffix == ".safetensors" else series_of(path.name)


def holds_state(path):
    """Orbax leaves each process's own index behind. tensorstore says whether the merged database needs a file."""
    if not (process := next((folder for folder in path.parents if folder.name.startswith("ocdbt.process_")), None)):
        return not NO_STATE.fullmatch(path.name)

    def contents():
        store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{process.parent}/"}).result()
        return {key: store[key] for key in store.list().result()}

    before = contents()
    with restored(path) as whole, suppress(ValueError):
        damage.rewrite(path, bytes(len(whole)))
        return contents() != before
    return True


def halved(path, data):
    """A tar archive is padded with zeros, which are half of a tiny one."""
    return data[: len(data.rstrip(b"\0") if path.suffix == ".nemo" else data) // 2]


@each_save(SAVES)
@pytest.mark.slow
def test_any_file(source, tmp_path):
    save = copy_of(source, tmp_path)
    healthy, unnoticed = said(save), []
    home = save if save.is_file() else Path(ckpttool.inspect(save).path)
    files = [home] if home.is_file() else sorted(p for p in home.rglob("*") if p.is_file() and p.stat().st_size)
    for path in one_of_each(filter(holds_state, files), kind_of_file, source.parent.name):
        for name, change in {"cut": partial(halved, path), "zeroed": lambda data: bytes(len(data))}.items():
            if (name, path.suffix) in EXCUSED:
                continue
            with restored(path) as whole:
                damage.rewrite(path, change(whole))
                unnoticed += [f"{name} {path.relative_to(tmp_path)}"] * (said(save) <= healthy)
    assert unnoticed == []


@each_save([save for save in SAVES if save.parts[-3] not in ("orbax", "nemo")])  # their tensors lie in no plain file
@pytest.mark.slow
def test_any_stored_tensor(source, tmp_path):
    """A flipped bit in any record with a CRC, whether or not it is understood; and NaN under a valid CRC, or none."""
    save = copy_of(source, tmp_path)
    healthy, unnoticed, checkpoint = said(save), [], damage.read(save)
    placements, _ = place(checkpoint.tensors.values())
    records = [r for container in checkpoint.containers for r in container() if r.crc is not None and r.length]
    on_disk = [record for record in records if isinstance(record.source, File)]
    for record in one_of_each(on_disk, lambda r: kind_of_file(Path(r.source.path)), source.parent.name):
        with restored(path := Path(record.source.path)):
            damage.flip(path, record.offset + record.length // 2)
            unnoticed += [f"flip in {path.name} at {record.offset}"] * (said(save) <= healthy)

    already = {key for finding in healthy for key in finding.tensors}
    spots = [
        damage.Spot(t.key, t.dtype.numpy, Path(r.source.path), r.offset + piece.offset * t.dtype.itemsize, r)
        for t, _, piece, _ in placements
        if t.dtype.is_float and isinstance(r := piece.origin, Record) and isinstance(r.source, File)
        if t.key not in already
    ]
    kinds = {key: (tensor.role, tensor.kind, tensor.is_parameter) for key, tensor in checkpoint.tensors.items()}
    for spot in one_of_each(spots, lambda spot: kinds[spot.key], source.parent.name):
        with restored(spot.path):
            damage.save_instead(spot, lambda value: value * float("nan"))
            unnoticed += [f"NaN in {spot.key}"] * (said(save) <= healthy)
    assert unnoticed == []
    assert on_disk or spots or "zstd" in str(source)
