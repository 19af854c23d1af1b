"""The fixtures in `fixtures/further/`: their truth, and their fault matrix in `docs/faults.md`."""

import shutil
import tarfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import zstandard

import ckpttool
from ckpttool.containers.compressed import stored_record
from ckpttool.containers.tar import Member
from ckpttool.core.arrays.records import InMemory, read_bytes
from ckpttool.engine.placements import place
from tests import damage
from tests.checks.test_faults import assert_fails_naming
from tests.corpus import FIXTURES, ROOT, case, differing, each, exported

CASES = [case(str(path.parent.relative_to(FIXTURES))) for path in sorted(FIXTURES.glob("further/*/*/case.json"))]


@dataclass(frozen=True)
class Subject:
    case: str
    files: tuple[str, ...]
    """Globs of a data file, and of another rank's. The largest match counts."""
    index: tuple[str, bytes]
    """A file, and a word in it that loading depends on."""
    unwritten: tuple[str, ...] = ()

    def copy(self, into):
        root = case(f"further/{self.case}").copy(into)
        return next(root.glob("*.nemo"), root)


SUBJECTS = {
    "torchtitan's own": Subject(
        "torch_checkpointing/dp2", ("optimizer_1.pt", "optimizer_0.pt"), ("metadata.pkl", b"Shard"), ("metadata.pkl",)
    ),
    "Orbax": Subject("orbax/manager", ("ocdbt.process_0/d/*",), ("state/manifest.ocdbt", b"\x28\xb5"), ("_METADATA",)),
    ".nemo": Subject("nemo/one-file", ("*.nemo",), ("*.nemo", b"./model_weights.ckpt")),
    "zarr": Subject(
        "zarr/v012-tp2",
        ("output_layer.weight/1.0", "output_layer.weight/0.0"),
        ("output_layer.weight/.zarray", b"chunks"),
        ("metadata.json", "latest*"),
    ),
    "NVMe": Subject(
        "nvme/zero3_nvme_dp2",
        ("rank01/0_4.tensor.swp", "rank00/0_4.tensor.swp"),
        ("*rank_1*optim_states.pt", b"ds_id"),
        ("rank01", "latest"),
    ),
}


def found(root, pattern):
    return root if root.is_file() else max(root.rglob(pattern), key=lambda path: path.stat().st_size)


def change_file(change):
    def apply(root, subject):
        path = found(root, subject.files[0])
        data = change(path.read_bytes())
        path.unlink() if data is None else damage.rewrite(path, data)
        return [path.name]

    return apply


def silent_byte(packed):
    """Finds a bit of a zstd stream whose flip changes one value a little. Many others break the stream."""
    data = read_bytes(packed.source, packed.offset, packed.length)
    before = np.frombuffer(zstandard.decompress(data), np.float32)
    for at in range(16, len(data)):
        with suppress(zstandard.ZstdError):
            after = np.frombuffer(zstandard.decompress(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]), np.float32)
            if np.count_nonzero(after != before) == 1 and np.allclose(after, before, rtol=0.1):
                return at
    raise AssertionError(packed)


def first_value(root, role):
    """Returns a file, and the place of a tensor's value in it."""
    placements, _ = place(t for t in damage.read(root).tensors.values() if t.role in role and t.dtype.is_float)
    for tensor, _, piece, _ in placements:
        record = stored_record(piece.origin)
        if not isinstance(source := record.source, InMemory):
            path, start = (source.archive.path, source.start) if isinstance(source, Member) else (source.path, 0)
            skipped = piece.offset * tensor.dtype.itemsize if record is piece.origin else silent_byte(record)
            return Path(path), start + record.offset + skipped
    raise AssertionError(role)


def flip_in(*role):
    def apply(root, subject):
        path, offset = first_value(root, role)
        damage.flip(path, offset + 2 * (role == ("master",)))
        return []

    return apply


def flip_index(root, subject):
    path = found(root, subject.index[0])
    damage.flip(path, path.read_bytes().rindex(subject.index[1]) + 1, bit=2)
    return []


def swap_ranks(root, subject):
    damage.swap(*(found(root, pattern) for pattern in subject.files))
    return []


def saved_nan(root, subject):
    if subject.case.startswith("orbax"):
        tree = {"driver": "ocdbt", "base": f"file://{root}/3/state/", "path": "params.layers.0.kernel/"}
        tensorstore.open({"driver": "zarr", "kvstore": tree}).result()[3, 4] = np.nan
        return ["model/params.layers.0.kernel"]
    if root.is_file():  # the CRC lies in the member, so that is changed on its own
        with tarfile.open(root) as archive:
            (inner := root.with_name("model_weights.ckpt")).write_bytes(
                whole := archive.extractfile("./model_weights.ckpt").read()
            )
        spot = damage.spots(inner, "model")[0]
        damage.save_instead(spot, lambda value: np.nan)
        damage.rewrite(root, root.read_bytes().replace(whole, inner.read_bytes()))
        inner.unlink()
    else:
        damage.save_instead(spot := damage.spots(root, "exp_avg")[3], lambda value: np.nan)
    return [spot.key]


def crashed_save(root, subject):
    for path in [path for pattern in subject.unwritten for path in root.rglob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return []


DAMAGES = {
    "deleted file": change_file(lambda data: None),
    "empty file": change_file(lambda data: b""),
    "cut file": change_file(lambda data: data[: len(data) // 4]),
    "zeroed file": change_file(lambda data: bytes(len(data))),
    "flipped weight": flip_in("model"),
    "flipped master": flip_in("master"),
    "flipped moment": flip_in("exp_avg", "extra"),
    "flipped index": flip_index,
    "swapped rank files": swap_ranks,
    "NaN under a valid CRC": saved_nan,
    "crashed save": crashed_save,
}


def documented_matrix():
    section = (ROOT / "docs/faults.md").read_text().partition("## Further formats")[2].partition("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("| ")]
    (_, *formats), *rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines)
    assert (formats, [row[0] for row in rows]) == (list(SUBJECTS), list(DAMAGES))
    return [(row[0], name, cell) for row in rows for name, cell in zip(formats, row[1:], strict=True) if cell != "-"]


@pytest.mark.parametrize(("fault", "name", "caught"), documented_matrix())
def test_the_fault_matrix(fault, name, caught, tmp_path):
    root = SUBJECTS[name].copy(tmp_path)
    if caught == "seal":
        unsealed = SUBJECTS[name].copy(tmp_path / "unsealed")
        DAMAGES[fault](unsealed, SUBJECTS[name])
        assert ckpttool.verify(unsealed).ok
        assert ckpttool.verify(root, seal=True).seal_written
    names = DAMAGES[fault](root, SUBJECTS[name])
    assert_fails_naming(root, names)
    if fault != "NaN under a valid CRC":
        with pytest.raises(ckpttool.DamagedError):
            ckpttool.convert(root, tmp_path / "out.safetensors", "safetensors")
        assert not (tmp_path / "out.safetensors").exists()


@each(CASES)
def test_verifies_and_exports_to_its_truth(case, tmp_path):
    for quick in (False, True):
        report = ckpttool.verify(case.checkpoint, quick=quick)
        assert (report.findings, report.unchecked) == ((), ())
    assert ckpttool.inspect(case.checkpoint).step == case.facts.get("step")
    assert differing(exported(case.checkpoint, tmp_path), case.truth()) == []
    assert ckpttool.diff(case.checkpoint, tmp_path / "export.safetensors").equal


@pytest.mark.parametrize(("name", "topology"), [("nvme/zero3_nvme_dp2", {"dp": 3}), ("zarr/v012-tp2", {"tp": 1})])
def test_a_reshard_writes_the_frameworks_usual_files(name, topology, tmp_path):
    source, out = case(f"further/{name}"), tmp_path / "out"
    report = ckpttool.reshard(source.checkpoint, out, **topology)
    assert "other than nvme" in " ".join(report.assumptions) or report.launch["ckpt_format"] == "torch_dist"
    assert ckpttool.verify(out).findings == ()
    assert not [*out.rglob("*.swp"), *out.rglob(".zarray")]
    assert ckpttool.diff(source.checkpoint, out).equal


def test_a_zarr_save_that_has_lost_a_tensors_folder_fails(tmp_path):
    root = SUBJECTS["zarr"].copy(tmp_path)
    shutil.rmtree(found(root, "decoder.layers.mlp.linear_fc2.weight"))
    assert_fails_naming(root, ["linear_fc2"])


def test_swap_files_outside_a_ranks_folder_are_refused(tmp_path):
    root = SUBJECTS["NVMe"].copy(tmp_path)
    (swapped := found(root, "rank00/0_4.tensor.swp")).rename(swapped.parent.parent / swapped.name)
    with pytest.raises(ckpttool.UnsupportedError, match="outside a rank's folder"):
        ckpttool.verify(root)
