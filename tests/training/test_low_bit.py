"""Quantised state moves bit for bit where its blocks stay whole. The real libraries judge the resumes."""

import random

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import ckpttool
from ckpttool.containers.torch.quantised import Blocks, Dequantised
from ckpttool.core.arrays.boxes import Box
from ckpttool.core.arrays.lazy import constant
from ckpttool.core.arrays.reshaping import flatten, reshape
from ckpttool.core.arrays.tiling import concatenate, pad
from ckpttool.core.arrays.views import crop, narrow, permute
from ckpttool.engine.fetch import fetch
from ckpttool.training.optimizers.whole_blocks import CutBlockError, blocks_of
from tests import damage
from tests.corpus import FIXTURES, case, exported, raw_tensors, writable_copy

BLOCK = 4


def quantised(size, seed, in_a_byte=1):
    """Each block has a scale of its own, which therefore names it."""
    generator, count = np.random.default_rng(seed), -(-size // BLOCK)
    codes = constant(generator.integers(0, 256, size // in_a_byte, np.uint8))
    scales = np.arange(count, dtype=np.float32) + 1000 * seed + 1
    table = constant(np.arange(2 ** (8 // in_a_byte), dtype=np.float32) - 3)
    return Dequantised(Blocks(size, BLOCK, codes, constant(scales), table)), constant(scales.repeat(BLOCK)[:size])


@pytest.mark.parametrize("in_a_byte", [1, 2])
def test_codes_are_given_if_blocks_stay_whole_and_always_stand_for_the_same_values(in_a_byte):
    chance, moved = random.Random(0), 0
    sources = [quantised(64, seed, in_a_byte) for seed in range(2)]
    for _ in range(300):
        cuts = [sorted(chance.sample(range(0, 65, chance.choice([2, 4, 4])), 2)) for _ in sources]
        padding = chance.choice([0, 0, 2, 6])

        def viewed(side, cuts=cuts, padding=padding):
            joined = concatenate([narrow(pair[side], 0, *cut) for pair, cut in zip(sources, cuts, strict=True)])
            return pad(joined, 0, joined.size + padding)

        try:
            blocks = blocks_of(viewed(0))
        except CutBlockError:
            assert any(end % BLOCK for cut in cuts for end in cut)
            continue
        moved += 1
        assert fetch(Dequantised(blocks)).tolist() == fetch(viewed(0)).tolist()
        owners = fetch(viewed(1))
        assert all(len(set(owners[at : at + BLOCK]) - {0}) <= 1 for at in range(0, len(owners), BLOCK))
    assert 100 < moved < 300


def test_a_cut_across_rows_keeps_blocks_that_lie_within_a_row():
    matrix = reshape(quantised(64, 1)[0], (4, 16))
    half = crop(matrix, Box((0, 8), (4, 8)))
    assert fetch(Dequantised(blocks_of(half))).tolist() == fetch(flatten(half)).tolist()
    for view in (crop(matrix, Box((0, 2), (4, 8))), permute(matrix, (1, 0))):
        with pytest.raises(CutBlockError):
            blocks_of(view)


def test_plain_values_share_no_tensor_with_codes():
    plain = constant(np.ones(8, np.float32))
    assert blocks_of(pad(plain, 0, 12)) is None
    with pytest.raises(CutBlockError):
        blocks_of(concatenate([quantised(8, 1)[0], plain]))


def stored_codes(path):
    """The bytes of the codes and the scales of each moment of the matrix."""
    found = (
        blocks_of(t.array) for t in damage.read(path).tensors.values() if t.name == "weight" and t.role != "master"
    )
    return [(fetch(own.codes).tobytes(), fetch(own.scales).tobytes()) for own in found if own]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ao8-dcp", {"to": "dcp", "dp": 4}),
        ("ao4-dcp", {"to": "trainer"}),
        ("aofp8-dcp", {"to": "deepspeed", "zero_stage": 0}),
        ("ao8-zero3", {"to": "dcp", "dp": 2}),
        ("ao8-dcp", {"to": "fsdp", "dp": 4, "like": FIXTURES / "optimizers/ao8-fsdp2/checkpoint"}),
        ("bnb8-zero2", {"to": "trainer"}),
        ("bnb8-zero2", {"to": "fsdp", "dp": 2, "like": FIXTURES / "optimizers/bnb8-fsdp1/checkpoint"}),
        ("bnb8-dcp", {"to": "deepspeed", "dp": 2, "settings": {"param_groups": "decay-first"}}),
        ("bnblion-zero3", {"to": "deepspeed", "dp": 1, "zero_stage": 1}),
    ],
)
def test_the_codes_move_bit_for_bit_without_consent(name, options, tmp_path):
    source = case(f"optimizers/{name}").checkpoint
    report = ckpttool.convert(source, tmp_path / "out", allow_loss="data", **options)
    assert "dequantised" not in report.resume["optimizer"].note
    assert ckpttool.verify(tmp_path / "out").ok
    assert stored_codes(tmp_path / "out") == stored_codes(source) != []


@pytest.mark.parametrize("name", ["ao8-dcp", "ao8-fsdp2", "ao8-zero2", "bnb8-zero2", "bnb8-fsdp1", "bnblion-zero3"])
@pytest.mark.parametrize("dry_run", [False, True])
def test_cut_blocks_need_consent_by_name(name, dry_run, tmp_path):
    source, options = case(f"optimizers/{name}").checkpoint, {"dp": 3, "dry_run": dry_run}
    with pytest.raises(ckpttool.UnsupportedError, match=r"do not stay whole.*--allow-loss optimizer"):
        ckpttool.reshard(source, tmp_path / "out", allow_loss="all", **options)
    outcome = ckpttool.reshard(source, tmp_path / "out", allow_loss="optimizer", **options).resume["optimizer"]
    assert outcome.fate == "remapped" and outcome.note.startswith("dequantised where blocks are cut")


@pytest.mark.parametrize("name", ["torchao-8bit.pt", "torchao-8bit-dcp"])
def test_dequantised_moments_are_those_that_torchao_computes(name, tmp_path):
    source, truth = FIXTURES / "opaque" / name, raw_tensors(FIXTURES / "opaque/torchao-truth.safetensors")
    ckpttool.convert(source, tmp_path / "out", "dcp", dp=3, allow_loss="optimizer")
    dcp_to_torch_save(tmp_path / "out", tmp_path / "plain.pt")
    (state,) = (
        own["state"] for own in torch.load(tmp_path / "plain.pt").values() if "state" in getattr(own, "keys", list)()
    )
    assert state["0.weight"]["exp_avg_sq"].numpy().tobytes() == truth["8bit/exp_avg_sq"][2]


@pytest.mark.parametrize("name", ["opaque/zero2-bnb-8bit", "opaque/zero3-bnb-32bit"])
def test_a_job_without_the_library_gets_adams_moments_with_consent(name, tmp_path):
    with pytest.raises(ckpttool.UnsupportedError, match="Adam of bitsandbytes, which this job does not have"):
        ckpttool.convert(FIXTURES / name, tmp_path / "out", "dcp", allow_loss="all")
    ckpttool.convert(FIXTURES / name, tmp_path / "out", "dcp", allow_loss="optimizer")
    before, after = exported(FIXTURES / name, tmp_path), exported(tmp_path / "out", tmp_path)
    assert [after[f"{role}/2.weight"] for role in ("exp_avg", "exp_avg_sq")] == [
        before[f"state{n}/2.weight"] for n in "12"
    ]


def test_like_shows_a_job_that_keeps_plain_moments(tmp_path):
    ckpttool.convert(case("optimizers/bnb8-zero2").checkpoint, like := tmp_path / "like", "dcp", allow_loss="optimizer")
    source = case("optimizers/ao8-zero2").checkpoint
    with pytest.raises(ckpttool.UnsupportedError, match="Adam of torchao"):
        ckpttool.convert(source, tmp_path / "out", "dcp", like=like)
    report = ckpttool.convert(source, tmp_path / "out", "dcp", like=like, allow_loss="optimizer")
    assert (report.resume["optimizer"].note, stored_codes(tmp_path / "out")) == ("dequantised", [])


def test_an_optimizer_of_one_state_is_not_guessed(tmp_path):
    with pytest.raises(ckpttool.UnsupportedError, match="whether it is Lion, SGD"):
        ckpttool.convert(case("optimizers/bnblion-zero3").checkpoint, tmp_path / "out", "dcp")


def test_a_short_last_block_stays_whole_in_the_same_partitions(tmp_path):
    source = FIXTURES / "opaque/zero2-bnb-8bit"
    ckpttool.reshard(source, tmp_path / "out", zero_stage=1)
    assert exported(tmp_path / "out", tmp_path) == exported(source, tmp_path)


@pytest.mark.parametrize("name", ["ao8-zero2", "bnb8-zero2", "ao4-dcp"])
@pytest.mark.parametrize("part", ["codes", "scales", "table"])
def test_damaged_codes_are_found_and_not_written_again(name, part, tmp_path):
    root = writable_copy(case(f"optimizers/{name}").checkpoint, tmp_path / "in")
    moment = next(
        t for t in damage.read(root).tensors.values() if t.role in ("exp_avg", "state1") and t.name == "weight"
    )
    array = getattr(blocks_of(moment.array), part)
    record = next(array.pieces(array.box)).origin
    damage.flip(root / record.source.path, record.offset + 5)
    assert "checksum-mismatch" in {finding.code for finding in ckpttool.verify(root).findings}
    with pytest.raises(ckpttool.DamagedError):
        ckpttool.reshard(root, tmp_path / "out", dp=1)


def test_a_dequantised_second_moment_of_zero_is_no_damage_unless_the_first_is_large(tmp_path):
    ckpttool.convert(case("optimizers/aofp8-dcp").checkpoint, out := tmp_path / "out.safetensors", "safetensors")
    tensors = load_file(out)
    assert ((tensors["exp_avg_sq/weight"] == 0) & (tensors["exp_avg/weight"] != 0)).any()
    assert ckpttool.verify(out).findings == ()
    damage.save_instead(damage.spots(out, "exp_avg_sq", "weight")[0], lambda value: 0)
    assert "bound-broken" in {finding.code for finding in ckpttool.verify(out).findings}
