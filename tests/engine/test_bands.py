"""Where bands are cut changes no byte. Fixtures are smaller than a real band, so these tests shrink it."""

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckpttool
from ckpttool.core.arrays.lazy import Watched, constant
from ckpttool.core.arrays.views import narrow
from ckpttool.engine import gather, scan, write
from ckpttool.engine.fetch import fetch
from ckpttool.storage.files import File
from tests import damage
from tests.corpus import case, snapshot

WRITES = [
    ("megatron/v021-llama-tp2-pp2", "megatron", {"tp": 1, "pp": 1, "dp": 3}),
    ("megatron/v021-llama-tp2-pp2", "deepspeed", {"dp": 3}),
    ("megatron/v021-llama-tp2-pp2", "megatron", {"tp": 4, "pp": 2}),
    ("megatron/v021-llama-tp2-pp2", "dcp", {"tp": 2, "dp": 2}),
    ("megatron/v016-tied-tp2-dp2", "hf", {"dtype": "fp16"}),
]


@pytest.fixture
def shrink(monkeypatch):
    return lambda size: [monkeypatch.setattr(module, "BAND", size) for module in (gather, scan, write)]


@pytest.mark.parametrize(("name", "to", "options"), WRITES)
def test_output_does_not_depend_on_the_band(name, to, options, shrink, tmp_path):
    def output(folder):
        ckpttool.convert(case(name).checkpoint, tmp_path / folder, to, allow_loss="all", **options)
        return snapshot(tmp_path / folder)

    usual = output("usual")
    for size in (1008, 4096):
        shrink(size)
        assert output(str(size)) == usual
        assert ckpttool.verify(tmp_path / str(size)).ok


def test_a_wrong_master_stops_a_column_split_in_any_band(shrink, tmp_path):
    root = case("megatron/v021-llama-tp2-pp2").copy(tmp_path)
    shrink(1008)
    damage.save_instead(damage.spots(root, "master")[3], lambda value: value + 1)
    with pytest.raises(ckpttool.DamagedError, match="do not round"):
        ckpttool.convert(root, tmp_path / "out", "megatron", tp=4, allow_loss="all")


def test_columns_of_a_computed_array_are_computed_alone():
    values, seen = np.arange(24, dtype=np.int32).reshape(4, 6), []
    array = constant(values)
    watched = Watched(array.dtype, lambda first, second: seen.extend(second.tolist()), array, constant(-values))
    assert fetch(narrow(watched, 1, 2, 4)).tolist() == values[:, 2:4].tolist()
    assert seen == (-values[:, 2:4]).ravel().tolist()


def test_rows_longer_than_a_band_are_cut_too(shrink, tmp_path):
    weights = {"a": torch.randn(3, 2000), "b": torch.randn(5, 7, 90).transpose(0, 2), "c": torch.arange(999).char()}
    torch.save(weights, tmp_path / "in.pt")
    shrink(1008)
    ckpttool.convert(tmp_path / "in.pt", tmp_path / "out.pt", "torch")
    found = torch.load(tmp_path / "out.pt")
    assert all(torch.equal(found[f"model/{name}"], tensor) for name, tensor in weights.items())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_wide_rows_are_split_from_a_few_large_reads(monkeypatch, tmp_path):
    weight, name = torch.randn(512, 8192), "model.layers.0.self_attn.o_proj.weight"
    dcp.save({"model": {name: weight}}, checkpoint_id=tmp_path / "in", no_dist=True)
    lengths, read_into = [], File.read_into
    monkeypatch.setattr(File, "read_into", lambda *call: (lengths.append(len(call[2])), read_into(*call)))
    ckpttool.reshard(tmp_path / "in", tmp_path / "out", tp=8)
    assert len(lengths) < 100 and sum(lengths) < 1.2 * weight.nbytes

    dcp.load(loaded := {"model": {name: torch.empty_like(weight)}}, checkpoint_id=tmp_path / "out", no_dist=True)
    assert torch.equal(loaded["model"][name], weight) and len(list((tmp_path / "out").glob("*.distcp"))) == 8
