"""An earlier release's files still open, a later one's are refused, and no layout changes under its version."""

import hashlib
import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import h5py
import pytest

import ckpttool
from ckpttool import Check, Code, Status
from ckpttool.containers import parity
from ckpttool.containers import seal as manifest
from ckpttool.formats.single import hdf5_layout, notes
from ckpttool.storage.files import entry_at
from tests import damage
from tests.corpus import FIXTURES, case, differing, exported, snapshot, writable_copy

STORED = FIXTURES / "stored"
FROZEN = {
    "export-v1.h5": "aa121097eeb8d64e",
    "export-v1.pt": "cf75d7c96442132b",
    "export-v1.safetensors": "40aa4563960350f3",
    "parity-v1": "3a1d4c5056749144",
    "seal-v1-crc32.json": "505cd2c20f6b2555",
    "seal-v1-sha256.json": "e3547608a37887ec",
    "seal-v1.json": "0ed1a6807225d8e6",
    "summary-v1.json": "ad8130053a8cf8a9",
}
"""The start of each file's SHA-256. Add to this, and change nothing in it."""
SEALED, EXPORTED = case("hf/gpt2"), case("dcp/oddities")
IN_TUPLE = "extra/values.tensor_in_tuple.0"
SUFFIXES = {"hdf5": "h5", "safetensors": "safetensors", "torch": "pt"}


def test_the_stored_files_are_as_they_were_written():
    assert {name: hashlib.sha256(data).hexdigest()[:16] for name, data in snapshot(STORED).items()} == FROZEN


@pytest.mark.parametrize("name", [name for name in FROZEN if name.startswith("seal-")])
def test_a_stored_seal_still_guards_its_files(name, tmp_path):
    root = SEALED.copy(tmp_path)
    shutil.copy(STORED / name, root / manifest.SEAL)
    assert ckpttool.verify(root).checks[Check.SEAL].status is Status.OK
    damage.flip(root / "model.safetensors", -4)
    assert [finding.code for finding in ckpttool.verify(root).findings] == [Code.SEAL_FILE_CHANGED]


@pytest.mark.parametrize("name", [name for name in FROZEN if name.startswith("export-")])
def test_a_stored_export_still_gives_its_tensors(name, tmp_path):
    assert ckpttool.verify(STORED / name).findings == ()
    report = ckpttool.diff(STORED / name, EXPORTED.checkpoint)
    # The release that wrote it passed over a tensor inside a tuple.
    assert ([(t.key, t.change) for t in report.tensors], report.state) == ([(IN_TUPLE, "added")], ())
    tensors = {key.replace("extra/extra.", "extra/"): t for key, t in exported(STORED / name, tmp_path).items()}
    assert differing(tensors, EXPORTED.truth()) == []


@pytest.mark.parametrize(("hash", "suffix"), [("xxh3-128", ""), ("sha256", "-sha256")])
def test_a_seal_is_written_as_its_version_was(hash, suffix, tmp_path):
    written = Path(ckpttool.verify(SEALED.copy(tmp_path), seal=True, hash=hash).seal_written)
    assert written.read_bytes() == (STORED / f"seal-v{manifest.VERSION}{suffix}.json").read_bytes()


def test_stored_parity_still_brings_back_a_file_and_the_seal(tmp_path):
    before = snapshot(root := SEALED.copy(tmp_path))
    shutil.copy(STORED / "parity-v1", root / "ckpttool-parity-0-0.ckpttool-parity")
    (root / "model.safetensors").unlink()
    assert ckpttool.repair(root, yes=True).repaired
    assert snapshot(root).items() >= {**before, manifest.SEAL: (STORED / "seal-v1.json").read_bytes()}.items()


def test_parity_is_written_as_its_version_was(tmp_path, monkeypatch):
    """The bytes of its header depend on the build of zlib. Which files are grouped is the writer's choice."""
    old = parity.read_parity(entry_at(str(STORED / f"parity-v{parity.VERSION}")))
    monkeypatch.setattr("ckpttool.operations.repair.parity.groups_of", Mock(side_effect=[[old.header.group], []]))
    (written,) = ckpttool.verify(SEALED.copy(tmp_path), seal=True, parity=1).parity_written
    new, stripes = parity.read_parity(entry_at(written)), range(old.header.group.stripes)
    assert (new.header, list(map(new.stripe, stripes))) == (old.header, list(map(old.stripe, stripes)))


def test_parity_of_a_later_version_is_not_used_and_not_called_damaged(tmp_path, run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(parity, "VERSION", 2)
        ckpttool.verify(root := SEALED.copy(tmp_path), seal=True, parity=1)
    result = run("repair", root)
    assert (result.exit_code, "upgrade ckpttool" in result.stderr) == (2, True)


def hdf5_contents(path):
    """As h5py shows it, since the bytes around the data depend on its release."""
    with h5py.File(path) as file:
        file.visit((names := []).append)
        datasets = {name: file[name] for name in names if isinstance(file[name], h5py.Dataset)}
        found = {name: (d.dtype, d.shape, d.chunks, dict(d.attrs), d[()].tobytes()) for name, d in datasets.items()}
        return found, sorted(file.attrs), file.attrs["ckpttool_version"], json.loads(file.attrs["ckpttool"])


def test_hdf5_is_written_as_its_version_was(tmp_path):
    ckpttool.convert(STORED / "export-v1.pt", tmp_path / "new.h5", "hdf5")
    assert hdf5_contents(tmp_path / "new.h5") == hdf5_contents(STORED / f"export-v{hdf5_layout.VERSION}.h5")


def assert_refused(path, version, run, scratch):
    """With exit 2, since it is not damaged; and it is left as it is."""
    before = snapshot(scratch)
    for command in (["verify", path], ["verify", path, "--seal"], ["convert", path, scratch / "out", "--to", "torch"]):
        done = run(*command)
        assert done.exit_code == 2
        assert all(word in done.output for word in (str(path), f" {version}", "upgrade")), done.output
    assert snapshot(scratch) == before


def test_a_later_seal_is_refused_whatever_else_has_changed(tmp_path, run):
    root = SEALED.copy(tmp_path)
    (root / manifest.SEAL).write_text(json.dumps({"format": "ckpttool-seal", "version": 99, "trees": []}))
    assert_refused(root, 99, run, tmp_path)


@pytest.mark.parametrize(("to", "layout"), [("hdf5", hdf5_layout), *((to, notes) for to in SUFFIXES)])
def test_a_later_export_is_refused(to, layout, tmp_path, run, monkeypatch):
    with monkeypatch.context() as later_release:
        later_release.setattr(layout, "VERSION", 99)
        ckpttool.convert(EXPORTED.checkpoint, path := tmp_path / f"later.{SUFFIXES[to]}", to)
    assert_refused(path, 99, run, tmp_path)


def test_a_stored_summary_still_holds_what_was_accepted(tmp_path):
    run = writable_copy(FIXTURES / "spoiled", tmp_path / "run")
    (run / ".ckpttool-diagnosis").mkdir()
    shutil.copy(STORED / "summary-v1.json", summary := run / ".ckpttool-diagnosis/global_step30.json")
    report = ckpttool.diagnose(run)
    assert (report.last_healthy_step, report.saves[-1].notes) == (30, ("shards-stale was accepted",))
    assert json.loads(summary.read_text()).keys() == json.loads((STORED / "summary-v1.json").read_text()).keys()
