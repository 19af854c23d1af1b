"""The one-file formats, judged by torch, safetensors and h5py."""

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpttool
from tests import damage
from tests.corpus import case, differing, exported

ZERO = case("deepspeed/zero3_bf16_dp3_tied_frozen")
ODD = case("dcp/oddities")


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).tolist()


def truth(case):
    return {key: t for key, t in load_file(case.folder / "truth.safetensors").items() if not key.startswith("probe/")}


def test_torch_loads_an_export_with_its_ties(tmp_path):
    ckpttool.convert(ZERO.checkpoint, tmp_path / "x.pt", "torch")
    loaded = torch.load(tmp_path / "x.pt", weights_only=True)
    assert {key: bits(t) for key, t in loaded.items()} == {key: bits(t) for key, t in truth(ZERO).items()}
    assert loaded["model/lm_head.weight"].data_ptr() == loaded["model/model.embed_tokens.weight"].data_ptr()


def test_torch_and_h5py_read_every_dtype(tmp_path):
    for to in ("torch", "hdf5"):
        ckpttool.convert(ODD.checkpoint, tmp_path / to, to)
    loaded, expected = torch.load(tmp_path / "torch", weights_only=True), ODD.truth()
    assert loaded.pop("extra/values.tensor_in_tuple.0").tolist() == [1, 2]  # the truth has only DCP's own tensors
    with h5py.File(tmp_path / "hdf5") as file:
        for key, tensor in loaded.items():
            role, name = key.split("/", 1)
            dataset, data = file[role][name.replace("/", "%2F")], expected[key.replace("extra/extra.", "extra/")][2]
            assert bytes(bits(tensor)[2]) == np.asarray(dataset).tobytes() == data
            assert (dataset.shape, f"torch.{dataset.attrs['dtype']}") == (tensor.shape, str(tensor.dtype))
            assert ("encoding" in dataset.attrs) is dataset.attrs["dtype"].startswith(("bfloat", "float8"))
    assert len(loaded) == len(expected)


@pytest.mark.parametrize("to", ["torch", "hdf5"])
def test_a_flipped_bit_in_an_export_is_found(to, tmp_path):
    ckpttool.convert(ZERO.checkpoint, tmp_path / "x", to)
    spot = damage.spots(tmp_path / "x", "exp_avg")[1]
    damage.flip(spot.path, spot.offset)
    assert [(f.code, f.tensors) for f in ckpttool.verify(tmp_path / "x").findings] == [
        ("checksum-mismatch", (spot.key,))
    ]


@pytest.mark.parametrize("name", ["x.safetensors", "x.pt", "x.h5"])
@pytest.mark.parametrize("keep", [0, 0.01, 0.9])
def test_a_cut_export_is_damaged(name, keep, tmp_path):
    ckpttool.convert(ZERO.checkpoint, tmp_path / name, name[2:])
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(data[: int(len(data) * keep)])
    assert [finding.code for finding in ckpttool.verify(tmp_path / name).findings] == ["file-short"]


def test_a_repacked_hdf5_file_still_reads_and_checks(tmp_path):
    ckpttool.convert(ZERO.checkpoint, tmp_path / "x.h5", "hdf5")
    with h5py.File(tmp_path / "x.h5") as source, h5py.File(tmp_path / "packed.h5", "w") as target:

        def repack(path, item):
            if isinstance(item, h5py.Dataset):
                target.create_dataset(path, data=item, compression="gzip").attrs.update(item.attrs)

        source.visititems(repack)
        target.attrs.update(source.attrs)
    assert ckpttool.verify(tmp_path / "packed.h5").checks["checksums"].status == "ok"
    assert differing(exported(tmp_path / "packed.h5", tmp_path), ZERO.truth()) == []


@pytest.mark.parametrize(("dtype", "from_masters"), [("fp32", True), ("float16", False), ("torch.bfloat16", False)])
def test_dtype_affects_floating_weights_and_widens_from_masters(dtype, from_masters, tmp_path):
    ckpttool.convert(ZERO.checkpoint, tmp_path / "x", "safetensors", dtype=dtype)
    stored, target = truth(ZERO), {"fp32": torch.float32, "float16": torch.float16}.get(dtype, torch.bfloat16)
    expected = dict(stored)
    for key, tensor in stored.items():
        if key.startswith("model/") and tensor.is_floating_point():
            master = stored.get(key.replace("lm_head", "model.embed_tokens").replace("model/", "master/", 1))
            expected[key] = (master if from_masters and master is not None else tensor).to(target)
    assert {k: bits(t) for k, t in load_file(tmp_path / "x").items()} == {k: bits(t) for k, t in expected.items()}
    assert ckpttool.verify(tmp_path / "x").findings == ()


def test_weights_only_says_what_it_leaves_out(tmp_path):
    report = ckpttool.convert(ZERO.checkpoint, tmp_path / "x", "safetensors", weights_only=True)
    assert load_file(tmp_path / "x").keys() == {key for key in truth(ZERO) if key.startswith("model/")}
    assert [outcome.fate for outcome in report.resume.values()] == [
        "kept",
        "dropped",
        "dropped",
        "absent",
        "dropped",
        "kept",
    ]


@pytest.mark.parametrize(
    ("weight", "dtype", "cause"),
    [
        (torch.tensor([1e6]), "fp16", "beyond the range of float16"),
        (torch.ones(1).to(torch.float8_e4m3fn), "bf16", "without its scales"),
        (torch.ones(1), "int8", "use float32"),
        (torch.ones(1), "single", "unknown dtype"),
    ],
)
def test_a_cast_that_would_be_wrong_is_refused(weight, dtype, cause, tmp_path):
    save_file({"a.weight": weight}, tmp_path / "in.safetensors")
    with pytest.raises(ckpttool.CkpttoolError, match=cause):
        ckpttool.convert(tmp_path / "in.safetensors", tmp_path / "out", "torch", dtype=dtype)
    assert not (tmp_path / "out").exists()


def test_a_plain_training_script_s_file_gets_names_where_they_are_certain(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    for parameters, named in ((list(model.parameters()), True), (list(model[1].parameters()), False)):
        optimizer = torch.optim.Adam(parameters)
        model(torch.ones(3)).sum().backward()
        optimizer.step()
        torch.save(
            {"model_state_dict": model.state_dict(), "opt": optimizer.state_dict(), "step": 1}, tmp_path / "c.pt"
        )
        key = "exp_avg/1.weight" if named else "exp_avg/0"
        assert torch.equal(ckpttool.open(tmp_path / "c.pt")[key].torch(), optimizer.state[model[1].weight]["exp_avg"])
    assert "exp_avg/1.weight" in ckpttool.open(tmp_path / "c.pt", param_order=["1.weight", "1.bias"])
