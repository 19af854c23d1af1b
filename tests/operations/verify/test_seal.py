import hashlib
import json
import shutil
import zlib
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp
import xxhash
from safetensors.torch import save_file

import ckpttool
from ckpttool import Check, Status
from ckpttool.containers.seal import read_manifest
from ckpttool.storage.files import entry_at
from tests import damage
from tests.corpus import case, snapshot

SEAL = "ckpttool-seal.json"
SHARD = "model-00002-of-00004.safetensors"


@pytest.fixture
def sealed(tmp_path):
    root = case("hf/llama-sharded").copy(tmp_path)
    assert ckpttool.verify(root, seal=True).seal_written == str(root / SEAL)
    return root


def found(path, **options):
    return [(f.code.value, f.file.rpartition("/")[2], f.failed) for f in ckpttool.verify(path, **options).findings]


@pytest.mark.parametrize(("name", "digest"), [("xxh3-128", xxhash.xxh3_128), ("sha256", hashlib.sha256)])
def test_the_manifest_is_as_documented(name, digest, tmp_path):
    root = case("hf/llama-sharded").copy(tmp_path)
    before = snapshot(root)
    ckpttool.verify(root, seal=True, hash=name)
    manifest = json.loads((root / SEAL).read_text())
    assert snapshot(root) == before | {SEAL: (root / SEAL).read_bytes()}
    assert (manifest["version"], manifest["algorithm"], manifest["files"].keys()) == (1, name, before.keys())
    for path, entry in manifest["files"].items():
        data, step = before[path], entry["block_size"]
        assert entry["size"] == len(data)
        assert entry["blocks"] == [digest(data[at : at + step]).hexdigest() for at in range(0, len(data), step)]
    assert ckpttool.verify(root).checks[Check.SEAL].status is Status.OK


def test_a_change_is_reported_with_the_tensors_hit(sealed, tmp_path):
    moved = shutil.copytree(sealed, tmp_path / "another name")
    assert found(moved) == []
    spot = damage.spots(moved, "model", "layers.1.mlp.up_proj")[0]
    damage.flip(spot.path, spot.offset)
    (finding,) = ckpttool.verify(moved).findings
    assert (finding.code, finding.file) == ("seal-file-changed", str(spot.path))
    assert finding.byte_range[0] <= spot.offset < finding.byte_range[1]
    assert spot.key in finding.tensors
    assert len(finding.tensors) < len(ckpttool.open(spot.path.parent)) / 4


def test_an_added_file_and_an_edited_config_only_warn(sealed):
    (sealed / "notes.txt").write_text("best run")
    (sealed / "config.json").write_text((sealed / "config.json").read_text().replace("50000.0", "60000.0"))
    assert sorted(found(sealed)) == [
        ("seal-config-edited", "config.json", False),
        ("seal-file-added", "notes.txt", False),
    ]
    ckpttool.verify(sealed, seal=True)
    assert found(sealed) == []


def test_a_missing_file_fails_even_quickly(sealed):
    (sealed / "generation_config.json").unlink()
    assert found(sealed, quick=True) == [("seal-file-missing", "generation_config.json", True)]


def test_a_damaged_checkpoint_is_not_sealed(sealed):
    before = (sealed / SEAL).read_bytes()
    damage.flip(sealed / SHARD, -1)
    assert ckpttool.verify(sealed, seal=True).seal_written is None
    assert (sealed / SEAL).read_bytes() == before


def test_a_damaged_seal_is_not_blamed_on_the_data(sealed):
    text = (sealed / SEAL).read_text()
    (sealed / SEAL).write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert found(sealed) == []
    (sealed / SEAL).write_text(text.replace('"blocks": ["', '"blocks": ["0', 1))
    assert found(sealed) == [("seal-corrupt", SEAL, True)]


def test_one_file_is_sealed_beside_itself_until_it_is_replaced(tmp_path):
    out = tmp_path / "w.safetensors"
    ckpttool.convert(case("hf/gpt2").checkpoint, out, "safetensors")
    ckpttool.verify(out, seal=True)
    damage.flip(out, -4)
    assert ("seal-file-changed", out.name, True) in found(out)
    ckpttool.convert(case("hf/qwen3").checkpoint, out, "safetensors", force=True)
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    "name",
    ["dcp/accelerate-dp2", "deepspeed/hf_trainer_zero3_dp2", "megatron/v016-tied-tp2-dp2", "nanotron/v12-tp2-pp2"],
)
def test_output_is_sealed_as_verify_would_seal_it(name, tmp_path):
    ckpttool.reshard(case(name).checkpoint, tmp_path / "out", dp=3)
    (seal,) = (tmp_path / "out").rglob(SEAL)
    as_written = seal.read_bytes()
    seal.unlink()
    assert ckpttool.verify(tmp_path / "out", seal=True).findings == ()
    assert seal.read_bytes() == as_written


def test_megatrons_integrity_file_is_honoured(tmp_path):
    step = case("megatron/v021-llama-tp2-pp2").copy(tmp_path) / "iter_0000003"
    digests = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in step.iterdir() if path.is_file()}
    (step / "integrity.json").write_text(json.dumps({"algorithm": "sha256", "files": digests}))
    assert found(step) == []
    damage.rewrite(step / "run_config.yaml", (step / "run_config.yaml").read_bytes() + b"\n")
    assert found(step) == [("seal-file-changed", "run_config.yaml", True)]
    with pytest.raises(ckpttool.DamagedError, match=r"integrity\.json"):
        ckpttool.reshard(step, tmp_path / "out", tp=1)


@pytest.fixture(params=["by verify", "by a write"])
def sealed_chunks(request, tmp_path):
    """Files of many records, each far smaller than a block of the seal."""
    weights = {f"layer{n}.weight": torch.randn(64, 128) for n in range(100)}
    dcp.save({"model": weights, "note": "copied with its container"}, checkpoint_id=tmp_path / "saved")
    if request.param == "by verify":
        ckpttool.verify(tmp_path / "saved", seal=True)
        return tmp_path / "saved"
    ckpttool.reshard(tmp_path / "saved", tmp_path / "written", dp=2)
    return tmp_path / "written"


def test_a_sealed_source_is_read_once(sealed_chunks, bytes_read, tmp_path):
    files, before = list(sealed_chunks.glob("*.distcp")), bytes_read()
    sealed = json.loads((sealed_chunks / SEAL).read_text())["files"]
    assert [sealed[file.name]["crc32"] for file in files] == [zlib.crc32(file.read_bytes()) for file in files]
    ckpttool.reshard(sealed_chunks, tmp_path / "out", dp=3)
    assert bytes_read() - before < 1.3 * sum(file.stat().st_size for file in files)


@pytest.fixture(params=["by verify", "by a write"])
def sealed_weights(request, tmp_path):
    """A safetensors file, whose records have no CRC."""
    (saved := tmp_path / "saved").mkdir()
    save_file({f"layer{n}.weight": torch.randn(640, 128) for n in range(20)}, saved / "model.safetensors")
    (saved / "config.json").write_text('{"model_type": "own"}')
    if request.param == "by verify":
        ckpttool.verify(saved, seal=True)
        return saved
    ckpttool.convert(saved, tmp_path / "written", "hf", config=saved / "config.json")
    return tmp_path / "written"


def takers(path, tmp_path):
    state = {"model": {f"layer{n}.weight": torch.empty(640, 128) for n in range(20)}}
    return lambda: ckpttool.convert(path, tmp_path / "out", "dcp", dp=3), lambda: ckpttool.load_into(state, path)


def test_sealed_safetensors_are_read_once(sealed_weights, bytes_read, tmp_path):
    data = (sealed_weights / "model.safetensors").read_bytes()
    assert json.loads((sealed_weights / SEAL).read_text())["files"]["model.safetensors"]["crc32"] == zlib.crc32(data)
    for take in takers(sealed_weights, tmp_path / "imports"):
        take()
    for take in takers(sealed_weights, tmp_path):
        before = bytes_read()
        take()
        assert bytes_read() - before < 1.1 * len(data)


@pytest.mark.parametrize("has_crc", [True, False])
def test_a_flipped_bit_in_sealed_safetensors_stops_whoever_takes_them(has_crc, sealed_weights, tmp_path):
    if not has_crc:
        manifest = read_manifest(entry_at(str(sealed_weights / SEAL)))
        files = {path: replace(file, crc32=None) for path, file in manifest.files.items()}
        (sealed_weights / SEAL).write_bytes(replace(manifest, files=files).to_bytes())
    damage.flip(sealed_weights / "model.safetensors", 3_000_000)
    for take in takers(sealed_weights, tmp_path):
        with pytest.raises(ckpttool.DamagedError, match=f"does not match {SEAL}"):
            take()


def test_a_record_with_other_data_and_a_valid_crc_stops_a_write(sealed_chunks, tmp_path):
    damage.save_instead(damage.spots(sealed_chunks, "model")[40], lambda value: value + 1)
    with pytest.raises(ckpttool.DamagedError, match=f"does not match {SEAL}"):
        ckpttool.reshard(sealed_chunks, tmp_path / "out", dp=3)
    (sealed_chunks / SEAL).unlink()
    assert ckpttool.verify(sealed_chunks).ok
