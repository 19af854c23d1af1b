"""The fault matrix of `docs/faults.md`: each damage, on each format that it can occur in."""

import re
from dataclasses import dataclass

import numpy as np
import pytest
import safetensors.numpy
import torch

import ckpttool
from ckpttool.containers.torch.read import read_torch
from ckpttool.containers.torch.write import torch_file
from ckpttool.core.arrays.views import narrow
from ckpttool.storage.files import entry_at
from tests import damage
from tests.containers.torch.test_torch_files import write
from tests.corpus import FIXTURES, ROOT, case


@dataclass(frozen=True)
class Subject:
    case: str
    files: tuple[str, str]
    """Globs of two ranks' data files."""
    index: str
    unwritten: tuple[str, ...]
    """What a save that crashed halfway has not got to."""
    replicated: str | None = None
    """Another case, where this one stores nothing twice."""


SUBJECTS = {
    "DCP": Subject(
        "dcp/fsdp2-dp2-tp2",
        ("__1_0.distcp", "__2_0.distcp"),
        ".metadata",
        (".metadata", "__3_0.distcp"),
        "dcp/hsdp-async-threads",
    ),
    "Megatron": Subject(
        "megatron/v021-llama-tp2-pp2",
        ("__1_0.distcp", "__2_0.distcp"),
        ".metadata",
        (".metadata", "metadata.json", "latest*"),
    ),
    "ZeRO-2": Subject(
        "deepspeed/zero2_bf16_dp2",
        ("*rank_1_*optim*", "*rank_0_*optim*"),
        "mp_rank_00*",
        ("*optim_states.pt", "latest"),
        "deepspeed/autotp_tp2_dp2_zero2",
    ),
    "ZeRO-3": Subject(
        "deepspeed/zero3_bf16_dp3",
        ("*rank_1_*optim*", "*rank_0_*optim*"),
        "*rank_0_*model*",
        ("*rank_2_*", "latest"),
        "deepspeed/hf_trainer_zero3_dp2",
    ),
    "nanotron": Subject(
        "nanotron/v12-tp2-dp2-zero1",
        ("optimizer_*dp-1*tp-0*", "optimizer_*dp-0*tp-1*"),
        "checkpoint_metadata.json",
        ("checkpoint_metadata.json", "tp-*.pt", "lr_scheduler.pt"),
    ),
    "Hugging Face": Subject(
        "hf/llama-sharded", ("model-00002-*", "model-00003-*"), "*.index.json", ("*.index.json", "model-00004-*")
    ),
}


def one(root, pattern):
    (path,) = root.rglob(pattern)
    return path


def change_file(change):
    def apply(root, subject):
        path = one(root, subject.files[0])
        data = change(path.read_bytes())
        path.unlink() if data is None else damage.rewrite(path, data)
        return [path.name]

    return apply


def flip_in(role):
    def apply(root, subject):
        spot = damage.spots(root, role)[5]
        damage.flip(spot.path, spot.offset)
        return [spot.path.name, spot.key.partition("/")[2]]

    return apply


def flip_index(root, subject):
    path = one(root, subject.index)
    data = path.read_bytes()
    words = (b"1_0.distcp", b"param_shapes", b"last_train_step", b"2-of-00004", b"data_offsets")
    damage.flip(path, next(data.index(word) for word in words if word in data), bit=2)
    return []


def swap_ranks(root, subject):
    first, second = (one(root, pattern) for pattern in subject.files)
    damage.swap(first, second)
    return [f"{first.name}|{second.name}"]


def from_another_step(root, subject):
    (later,) = (FIXTURES / "later_step" / subject.case).iterdir()
    path = one(root, later.name)
    damage.rewrite(path, later.read_bytes())
    return [path.name]


def edit_chunks(root, subject, change):
    def edit(metadata):
        key = next(
            key for key in metadata.state_dict_metadata if key.endswith(("lm_head.weight", "output_layer.weight"))
        )
        change(metadata.state_dict_metadata[key].chunks)
        names.append("lm_head.weight" if "lm_head" in key else "output_layer.weight")

    names = []
    damage.edit_dcp_index(one(root, ".metadata").parent, edit)
    return names


def missing_chunk(root, subject):
    if subject.index == ".metadata":
        return edit_chunks(root, subject, list.pop)
    if subject.case.startswith("nanotron"):
        (path := one(root / "model/model/lm_head", "*tp-rank-1*")).unlink()
        return [path.name]
    path = one(root, subject.files[0])
    if subject.case.startswith("hf"):
        tensors = safetensors.numpy.load_file(path)
        name, _ = tensors.popitem()
        damage.rewrite(path, safetensors.numpy.save(tensors))
        return [name]
    saved = read_torch(entry_at(str(path))).value  # DeepSpeed fills a short master with zeros
    state = saved["optimizer_state_dict"]
    masters = state.get("fp32_flat_groups") or state["single_partition_of_fp32_groups"]
    masters[0] = narrow(masters[0], 0, 0, masters[0].size - 16)
    write(root / "short", torch_file("", saved)).replace(path)
    return [path.name]


def overlapping_chunk(root, subject):
    def grow(chunks):
        first = min(chunks, key=lambda chunk: tuple(chunk.offsets))
        first.sizes = torch.Size([first.sizes[0] + 1, *first.sizes[1:]])

    if subject.index == ".metadata":
        return edit_chunks(root, subject, grow)
    if subject.case.startswith("nanotron"):
        first, second = sorted((root / "model/model/lm_head").rglob("*.safetensors"))
        damage.rewrite(second, first.read_bytes())
        return ["lm_head"]
    first, second = (one(root, pattern) for pattern in subject.files)
    name, tensor = safetensors.numpy.load_file(first).popitem()
    damage.rewrite(second, safetensors.numpy.save(safetensors.numpy.load_file(second) | {name: tensor}))
    return [name]


def saved_nan(root, subject):
    spot = (damage.spots(root, "exp_avg") or damage.spots(root, "model"))[3]
    damage.save_instead(spot, lambda value: np.nan)
    return [spot.path.name, spot.key]


def changed_replica(root, subject):
    spot = (damage.spots(root, "exp_avg", replica=True) or damage.spots(root, "model", replica=True))[0]
    damage.save_instead(spot, lambda value: value + 1)
    return [spot.path.name, spot.key]


def crashed_save(root, subject):
    for pattern in subject.unwritten:
        for path in list(root.rglob(pattern)):
            path.unlink()
    return []


DAMAGES = {
    "deleted file": change_file(lambda data: None),
    "empty file": change_file(lambda data: b""),
    "cut file": change_file(lambda data: data[: len(data) // 2]),
    "zeroed tail": change_file(lambda data: data[:-256] + bytes(256)),
    "flipped weight": flip_in("model"),
    "flipped master": flip_in("master"),
    "flipped moment": flip_in("exp_avg_sq"),
    "flipped index": flip_index,
    "swapped rank files": swap_ranks,
    "rank file from another step": from_another_step,
    "missing chunk": missing_chunk,
    "overlapping chunk": overlapping_chunk,
    "NaN under a valid CRC": saved_nan,
    "changed replica": changed_replica,
    "crashed save": crashed_save,
}


def documented_matrix():
    first_section = (ROOT / "docs/faults.md").read_text().partition("\n## ")[0]
    lines = [line for line in first_section.splitlines() if line.startswith("| ")]
    (_, *formats), *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    assert (formats, [row[0] for row in rows]) == (list(SUBJECTS), list(DAMAGES))
    return [(row[0], name, cell) for row in rows for name, cell in zip(formats, row[1:], strict=True) if cell != "-"]


def copy_for(fault, subject, tmp_path):
    return case(subject.replicated or subject.case if fault == "changed replica" else subject.case).copy(tmp_path)


def assert_fails_naming(root, names):
    failures = [finding for finding in ckpttool.verify(root).findings if finding.failed]
    assert any(finding.file or finding.tensors for finding in failures)
    told = " ".join(f"{finding.file} {finding.message} {finding.tensors}" for finding in failures)
    assert [name for name in names if not re.search(name, told)] == [], told


@pytest.mark.parametrize(("fault", "name", "caught"), documented_matrix())
def test_without_a_seal(fault, name, caught, tmp_path):
    root = copy_for(fault, SUBJECTS[name], tmp_path)
    names = DAMAGES[fault](root, SUBJECTS[name])
    if caught == "seal":
        assert ckpttool.verify(root).ok
        return
    assert_fails_naming(root, names)
    if fault != "NaN under a valid CRC":  # that is copied faithfully, and found again in the copy
        with pytest.raises(ckpttool.DamagedError):
            ckpttool.convert(root, tmp_path / "new" / "out.safetensors", "safetensors")
        assert list(tmp_path.iterdir()) == [root]


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "name"), [(fault, name) for fault, name, _ in documented_matrix()])
def test_with_a_seal(fault, name, tmp_path):
    root = copy_for(fault, SUBJECTS[name], tmp_path)
    assert ckpttool.verify(root, seal=True).seal_written
    assert_fails_naming(root, DAMAGES[fault](root, SUBJECTS[name]))
    with pytest.raises(ckpttool.DamagedError):
        ckpttool.convert(root, tmp_path / "out.pt", "torch")
    assert list(tmp_path.iterdir()) == [root]


@pytest.mark.parametrize("name", ["Megatron", "ZeRO-2", "nanotron"])
def test_a_wrong_master_under_a_valid_crc_stops_every_write(name, tmp_path):
    root = case(SUBJECTS[name].case).copy(tmp_path)
    spot = damage.spots(root, "master")[4]
    damage.save_instead(spot, lambda value: value + 0.5)
    assert {finding.code for finding in ckpttool.verify(root).findings} <= {"master-mismatch", "replica-mismatch"}
    writes = [
        lambda: ckpttool.reshard(root, tmp_path / "out", dp=1),
        lambda: ckpttool.convert(root, tmp_path / "out", "hdf5"),
        lambda: ckpttool.convert(root, tmp_path / "out", "safetensors", weights_only=True),
    ]
    for attempt in writes:
        with pytest.raises(ckpttool.DamagedError, match=f"{spot.path.name}.*do not round.*{spot.key}"):
            attempt()
    assert list(tmp_path.iterdir()) == [root]
    ckpttool.convert(root, tmp_path / "out", "safetensors", weights_only=True, allow_loss="optimizer")
    assert ckpttool.diff(case(SUBJECTS[name].case).checkpoint, tmp_path / "out", only="model").equal


@pytest.mark.parametrize("name", ["DCP", "Megatron", "ZeRO-2", "ZeRO-3", "nanotron"])
def test_a_bad_checksum_stops_a_reshard_but_not_a_rescue_of_the_weights(name, tmp_path):
    root = case(SUBJECTS[name].case).copy(tmp_path)
    spot = damage.spots(root, "exp_avg")[2]
    damage.flip(spot.path, spot.offset)
    with pytest.raises(ckpttool.DamagedError, match=f"{spot.path.name}.*CRC-32.*{spot.key}"):
        ckpttool.reshard(root, tmp_path / "out", dp=1)
    assert list(tmp_path.iterdir()) == [root]
    ckpttool.convert(root, tmp_path / "out", "torch", weights_only=True)
    assert ckpttool.diff(case(SUBJECTS[name].case).checkpoint, tmp_path / "out", only="model").equal
