"""A name in a checkpoint cannot lead out of it. A symbolic link can, as in a Hugging Face cache."""

import hashlib
import json
import os
import shutil

import h5py
import numpy as np
import pytest
import torch

import ckpttool
from ckpttool.containers.seal import SEAL, Manifest, SealedFile
from ckpttool.storage.commit.staging import staged
from ckpttool.storage.files import File
from tests.corpus import case, snapshot
from tests.hostile.files import capped, edit_json, edit_pickle

WAYS_OUT = pytest.mark.parametrize("way", ["../outside/{name}", "{outside}/{name}", "./.././outside/{name}"])


@pytest.fixture
def outside(tmp_path, monkeypatch):
    """A folder beside the checkpoint. The test fails if anything in it is read."""
    read_into, read = File.read_into, []
    monkeypatch.setattr(File, "read_into", lambda file, *rest: read.append(file.path) or read_into(file, *rest))
    (folder := tmp_path / "outside").mkdir()
    yield folder
    assert not [path for path in read if os.path.realpath(path).startswith(os.path.realpath(folder))]


def moved(path, outside, way):
    shutil.move(path, outside)
    return way.format(name=path.name, outside=outside)


def refused(root, run, tmp_path):
    exits = [
        run(*words).exit_code for words in (["verify", root], ["convert", root, tmp_path / "x.h5", "--to", "hdf5"])
    ]
    return exits == [1, 1] and not (tmp_path / "x.h5").exists()


@WAYS_OUT
def test_a_dcp_index(way, outside, run, tmp_path):
    def change(metadata):
        for info in metadata.state["storage_data"].values():
            info.state["relative_path"] = info.state["relative_path"].replace("__1_0.distcp", name)

    root = case("dcp/fsdp2-dp3").copy(tmp_path)
    name = moved(root / "__1_0.distcp", outside, way)
    edit_pickle(root / ".metadata", change)
    assert refused(root, run, tmp_path)


@WAYS_OUT
def test_a_weight_map(way, outside, run, tmp_path):
    root, shard = case("hf/llama-sharded").copy(tmp_path), "model-00002-of-00004.safetensors"
    name, index = moved(root / shard, outside, way), root / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(shard, name))
    assert refused(root, run, tmp_path)


@WAYS_OUT
@pytest.mark.parametrize(
    ("name", "pointer", "step"),
    [
        ("deepspeed/zero2_bf16_dp2", "latest", "global_step3"),
        ("megatron/v016-tied-tp2-dp2", "latest_checkpointed_iteration.txt", "iter_*"),
        ("fsdp_ranks/fsdp2-dp3", "latest_checkpointed_iteration.txt", "global_step_3"),
    ],
)
def test_a_pointer_file(name, pointer, step, way, outside, run, tmp_path):
    root = case(name).copy(tmp_path)
    (root / pointer).write_text(moved(next(root.glob(step)), outside, way))
    before = snapshot(outside)
    assert refused(root, run, tmp_path)
    run("latest", root, "--set-pointer"), run("prune", root, "--keep", 1, "--yes")
    assert snapshot(outside) == before


@WAYS_OUT
def test_a_seal(way, outside, tmp_path):
    root = case("hf/qwen3").copy(tmp_path)
    (outside / "secret").write_bytes(b"1234")
    sealed = SealedFile("data", 4, 4096, [hashlib.sha256(b"1234").hexdigest()])
    (root / SEAL).write_bytes(Manifest("sha256", {way.format(name="secret", outside=outside): sealed}).to_bytes())
    assert ckpttool.verify(root).findings[0].code == "seal-file-missing"


@WAYS_OUT
def test_megatrons_list_of_digests(way, outside, tmp_path):
    step = next(case("megatron/v016-tied-tp2-dp2").copy(tmp_path).glob("iter_*"))
    (outside / "secret").write_bytes(b"1234")
    files = {"../" * (way[0] == ".") + way.format(name="secret", outside=outside): hashlib.sha256(b"1234").hexdigest()}
    (step / "integrity.json").write_text(json.dumps({"algorithm": "sha256", "files": files}))
    assert ckpttool.verify(step).findings[0].code == "seal-file-missing"


def link(file, other):
    file["w"] = h5py.ExternalLink(other, "w")


def link_as_checksums(file, other):
    file[".crc32"] = h5py.ExternalLink(other, "w")


def storage(file, other):
    file.create_dataset("w", (4,), "u1", external=[(other, 0, 4)])


def storage_as_checksums(file, other):
    file.create_dataset(".crc32", (1,), "u4", external=[(other, 0, 4)])


def virtual(file, other):
    layout = h5py.VirtualLayout((4,), "u1")
    layout[:] = h5py.VirtualSource(other, "w", (4,))
    file.create_virtual_dataset("w", layout)


@pytest.mark.parametrize("lead_out", [link, link_as_checksums, storage, storage_as_checksums, virtual])
def test_an_hdf5_file(lead_out, tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as other, h5py.File(tmp_path / "x.h5", "w") as file:
        other["w"] = file["own"] = np.ones(4, "u1")
        lead_out(file, other.filename)
    with pytest.raises(ckpttool.UnsupportedError, match="other file"):
        ckpttool.verify(tmp_path / "x.h5")


@pytest.mark.parametrize("to", ["dcp", "hf", "deepspeed", "nanotron", "megatron", "fsdp", "hdf5"])
def test_a_tensors_name_is_never_a_path(to, run, tmp_path):
    (source := tmp_path / "a/b/c").mkdir(parents=True)
    names = ("../../escaped", f"{tmp_path}/escaped", "x/../../../../escaped", "..")
    torch.save({name: torch.ones(2) for name in names}, source / "x.pt")
    done = run("convert", source / "x.pt", source / "out", "--to", to, "--allow-loss", "all")
    assert done.exit_code in (0, 2)
    assert [name for name in snapshot(tmp_path) if not name.startswith("a/b/c/out")] == ["a/b/c/x.pt"]


@pytest.mark.parametrize("name", ["../escaped", "model/../../escaped", "{}/escaped"])
def test_no_writer_can_name_a_file_outside_its_destination(name, tmp_path):
    with pytest.raises(ckpttool.UsageError, match="outside"), staged(str(tmp_path / "out")) as staging:
        staging.create(name.format(tmp_path))
    assert not snapshot(tmp_path)


def as_in_a_cache(checkpoint, cache):
    """Every file is a relative link to a blob without a name of its own."""
    (cache / "blobs").mkdir(parents=True)
    for name, data in snapshot(checkpoint).items():
        (blob := cache / "blobs" / hashlib.sha256(data).hexdigest()).write_bytes(data)
        (path := cache / "snapshots/0123abc" / name).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.path.relpath(blob, path.parent))
    return cache / "snapshots/0123abc"


def with_linked_folders(checkpoint, root):
    root.mkdir()
    for path in checkpoint.iterdir():
        (root / path.name).symlink_to(path)
    return root


@pytest.mark.parametrize("linked", [as_in_a_cache, with_linked_folders])
@pytest.mark.parametrize(
    "name",
    [
        "hf/llama-sharded",
        "dcp/accelerate-dp2",
        "deepspeed/zero2_bf16_dp2",
        "megatron/v016-tied-tp2-dp2",
        "nanotron/v12-tp1",
    ],
)
def test_symbolic_links_work(name, linked, tmp_path):
    original = case(name).copy(tmp_path)
    root = linked(original, tmp_path / "linked")
    assert ckpttool.verify(root, seal=True).ok
    ckpttool.convert(root, tmp_path / "out", to=name.partition("/")[0])
    assert ckpttool.diff(original, tmp_path / "out").equal
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_symlink()]


def test_a_linked_file_is_found_by_its_own_name(tmp_path):
    root = as_in_a_cache(case("hf/llama-sharded").checkpoint, tmp_path)
    assert ckpttool.inspect(root / "model-00001-of-00004.safetensors").format == "hf"


@pytest.mark.slow
@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to("/dev/zero")], ids=["fifo", "device"])
def test_a_fifo_or_a_device_is_never_opened(make, tmp_path):
    root = case("hf/llama-sharded").copy(tmp_path)
    (shard := root / "model-00001-of-00004.safetensors").unlink()
    make(shard)
    done = capped("verify", root)
    assert (done.returncode, shard.name in done.stdout) == (1, True)
    assert capped("inspect", shard).returncode == 2


def test_names_cannot_drive_the_terminal(run, tmp_path):
    odd = "\x1b]0;title\x07\x9b2J\u202e\r"
    root = case("hf/llama-sharded").copy(tmp_path)
    (root / f"stray{odd}.safetensors").write_bytes(b"x")
    edit_json(root / "config.json", lambda config: config.update(transformers_version=odd))
    shown = run("inspect", root).output + run("verify", root).output
    edit_json(root / "model.safetensors.index.json", lambda index: index["weight_map"].update({odd: odd}))
    shown += "".join(run(command, root, *more).output for command in ("inspect", "verify") for more in ([], ["--json"]))
    assert shown.count(r"\x1b]0;title\x07\x9b2J\u202e\r") >= 4
    assert shown.replace("\n", "").isprintable()
