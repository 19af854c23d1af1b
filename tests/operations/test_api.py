import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ckpttool
from tests import damage
from tests.corpus import case

CASE = case("megatron/v021-moe-dp2-ep2")
KEY = "decoder.layers.1.mlp.experts.experts.linear_fc1.weight"
INDEXES = [(), 1, -1, (slice(1, 3), ...), (..., 2), (0, slice(None, None, 5), slice(3, -2, 2)), (1, 2, 3), slice(3, 1)]


@pytest.mark.parametrize("role", ["model", "exp_avg"])
@pytest.mark.parametrize("index", INDEXES, ids=str)
def test_slices_equal_torchs(role, index):
    expected = load_file(CASE.folder / "truth.safetensors")[f"{role}/{KEY}"][index]
    with ckpttool.open(CASE.checkpoint) as checkpoint:
        part = checkpoint[f"{role}/{KEY}"][index]
        assert part.shape == expected.shape
        assert part.torch().dtype == expected.dtype
        assert torch.equal(part.torch(), expected)
        assert np.array_equal(np.asarray(part, np.float32), expected.float().numpy())


@pytest.mark.parametrize(
    ("index", "error"),
    [(4, IndexError), ((0, 0, 0, 0), IndexError), (slice(None, None, -1), IndexError), ([0], TypeError)],
)
def test_bad_indexes_are_refused(index, error):
    with pytest.raises(error):
        ckpttool.open(CASE.checkpoint)[f"model/{KEY}"][index]


def test_an_open_checkpoint_describes_itself():
    checkpoint = ckpttool.open(CASE.checkpoint)
    assert (checkpoint.format, checkpoint.step, checkpoint.topology.ep) == ("megatron", 3, 2)
    assert checkpoint.keys() == CASE.truth().keys()
    assert checkpoint.state.parameters[KEY].step == 3


def test_a_slice_of_a_damaged_record_is_refused_and_others_are_not(tmp_path, bytes_read):
    root = case("dcp/fsdp2-dp3").copy(tmp_path)
    spot = damage.spots(root, "model", "lm_head")[0]
    damage.flip(spot.path, spot.offset)
    checkpoint = ckpttool.open(root)
    before = bytes_read()
    row = checkpoint[spot.key][1]
    assert bytes_read() == before
    with pytest.raises(ckpttool.DamagedError, match=spot.key):
        row.numpy()
    assert (
        checkpoint["model/model.norm.weight"].numpy().tobytes()
        == case("dcp/fsdp2-dp3").truth()["model/model.norm.weight"][2]
    )
    assert np.array_equal(
        ckpttool.open(root, check=False)[spot.key][1], ckpttool.open(case("dcp/fsdp2-dp3").checkpoint)[spot.key][1]
    )


def test_statistics_equal_torchs():
    truth = load_file(CASE.folder / "truth.safetensors")
    report = ckpttool.inspect(CASE.checkpoint, tensors="*router*", stats=True)
    assert {tensor.key for tensor in report.tensors} == {key for key in truth if "router" in key}
    for tensor in report.tensors:
        values = truth[tensor.key].double()
        expected = (
            values.norm().item(),
            values.min().item(),
            values.max().item(),
            (values == 0).double().mean().item(),
        )
        assert tuple(vars(tensor.stats).values()) == pytest.approx(expected, rel=1e-12)


def test_inspect_counts_a_tied_weight_once():
    tied = case("hf/qwen2-tied-bf16")
    stored = [tensor for key, tensor in tied.truth().items() if key != "model/lm_head.weight"]
    report = ckpttool.inspect(tied.checkpoint)
    assert report.parameters == sum(np.prod(shape) for _, shape, _ in stored)
    assert report.bytes_by_role == {"model": {"bfloat16": sum(len(data) for _, _, data in stored)}}


def test_a_fingerprint_follows_the_values_alone(tmp_path):
    source = case("hf/llama-tied-bin")
    before = ckpttool.inspect(source.checkpoint, fingerprint=True)
    assert before.fingerprint.whole == "11fee0fa13b39e4282053788036b9fb7"  # version 1 must never change
    ckpttool.convert(source.checkpoint, tmp_path / "x.h5", "hdf5")
    assert ckpttool.inspect(tmp_path / "x.h5", fingerprint=True, workers=1).fingerprint == before.fingerprint
    root = source.copy(tmp_path)
    damage.save_instead(spot := damage.spots(root, "model", "up_proj")[0], lambda value: -value)
    after = ckpttool.inspect(root, fingerprint=True)
    assert after.fingerprint.whole != before.fingerprint.whole
    assert [a.key for a, b in zip(before.tensors, after.tensors, strict=True) if a.fingerprint != b.fingerprint] == [
        spot.key
    ]


def test_every_public_name_is_there():
    assert all(getattr(ckpttool, name).__name__ == name for name in ckpttool.__all__)
    assert not hasattr(ckpttool, "nothing")
