"""No tensor of a state dict, of per-rank FSDP or of nanotron is passed over, however it is nested."""

import argparse

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckpttool
from ckpttool.core.arrays.boxes import Box
from ckpttool.core.arrays.lazy import constant
from ckpttool.core.arrays.reshaping import flatten
from ckpttool.engine.fetch import fetch
from tests.corpus import FIXTURES, case, exported, raw_tensors
from tests.damage import read
from tests.formats.deepspeed import files as deepspeed_files
from tests.formats.state_dict.test_state_dicts import job, saved

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

OPAQUE = FIXTURES / "opaque"
LIGHTNING = FIXTURES / "trainers/lightning-two-optimizers/run/last.ckpt"
MARK = 1234.5
NESTINGS = {
    "bare": lambda tensor: tensor,
    "dict": lambda tensor: {"inner": {3: tensor}},
    "tuple": lambda tensor: (1, [(tensor,)]),
    "object": lambda tensor: argparse.Namespace(inner=[tensor]),
}


def declared(path):
    """The values of every tensor that is declared as not understood."""
    checkpoint = read(path)
    return {key: fetch(checkpoint.tensors[key].array).tolist() for state in checkpoint.opaque for key in state.keys}


@pytest.mark.parametrize("container", ["torch", "dcp"])
@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("place", [(), ("optimizer",), ("optimizer", "state", 0), ("optimizer", "param_groups", 0)])
def test_a_tensor_anywhere_is_declared_and_compared(place, nesting, container, tmp_path):
    def with_mark(mark):
        state = inner = job()
        for key in place:
            inner = inner[key]
        inner["unheard_of"] = NESTINGS[nesting](torch.full((5,), mark))
        return saved(state, tmp_path / str(mark), container)

    source = with_mark(MARK)
    assert [MARK] * 5 in declared(source).values()
    assert ckpttool.verify(source).ok
    assert any("unheard_of" in change.key for change in ckpttool.diff(source, with_mark(1.0)).tensors)
    with pytest.raises(ckpttool.UnsupportedError):
        ckpttool.convert(source, tmp_path / "out", "deepspeed")
    if container == "dcp":
        ckpttool.reshard(source, tmp_path / "out", dp=2)
        assert ckpttool.diff(source, tmp_path / "out").equal


def test_an_export_remembers_what_was_not_understood(tmp_path):
    ckpttool.convert(source := case("optimizers/soap-dcp").checkpoint, tmp_path / "out.pt", "torch")
    assert declared(tmp_path / "out.pt") == declared(source) != {}
    with pytest.raises(ckpttool.UnsupportedError, match="optimizer is not understood"):
        ckpttool.convert(tmp_path / "out.pt", tmp_path / "dcp", "dcp")


def test_a_plain_file_of_an_8_bit_optimizer_is_healthy(tmp_path):
    source = saved(torch.load(OPAQUE / "bnb-8bit.pt")["optimizer"], tmp_path / "optimizer.pt")
    assert ckpttool.verify(source).findings == ()


def test_bitsandbytes_state_belongs_to_its_parameters():
    checkpoint = read(OPAQUE / "bnb-8bit.pt")
    assert ckpttool.verify(OPAQUE / "bnb-8bit.pt").findings == ()
    assert {name: state.step for name, state in checkpoint.state.parameters.items()} == {"0.weight": 2, "0.bias": 2}
    stored = torch.load(OPAQUE / "bnb-8bit.pt")["optimizer"]["state"]
    matrix, vector = (stored[number]["__bnb_optimizer_quant_state__"] for number in range(2))
    for n in "12":
        values = matrix[f"qmap{n}"][matrix[f"state{n}"].int()].view(-1, 256) * matrix[f"absmax{n}"][:, None]
        assert fetch(checkpoint.get(f"state{n}", "0.weight").array).tobytes() == values.numpy().tobytes()
        assert fetch(checkpoint.get(f"state{n}", "0.bias").array).tolist() == vector[f"state{n}"].tolist()


@pytest.mark.parametrize("name", ["8bit.pt", "4bit.pt", "fp8.pt", "8bit-dcp"])
def test_torchao_moments_read_as_torchao_dequantises_them(name, tmp_path):
    source, truth = OPAQUE / f"torchao-{name}", raw_tensors(OPAQUE / "torchao-truth.safetensors")
    assert ckpttool.verify(source).findings == ()
    got, kind = exported(source, tmp_path), name.replace("-", ".").partition(".")[0]
    for role in ("exp_avg", "exp_avg_sq"):
        assert got[f"{role}/0.weight"] == truth[f"{kind}/{role}"]
    moment = flatten(read(source).get("exp_avg", "0.weight").array)
    assert fetch(moment, Box((127,), (388,))).tobytes() == truth[f"{kind}/exp_avg"][2][127 * 4 : 515 * 4]
    with pytest.raises(ckpttool.UnsupportedError, match="torchao"):
        ckpttool.convert(source, tmp_path / "out", "dcp", dp=5)


@pytest.mark.parametrize("protocol", range(1, 6))
def test_the_old_format_reads_at_any_protocol(protocol, tmp_path):
    torch.save(job(), tmp_path / "old", pickle_protocol=protocol, _use_new_zipfile_serialization=False)
    assert ckpttool.verify(tmp_path / "old").findings == ()
    assert ckpttool.diff(tmp_path / "old", saved(job(), tmp_path / "zip")).equal


def test_both_of_lightnings_optimizers_are_named(tmp_path):
    stored = torch.load(LIGHTNING)
    ckpttool.convert(LIGHTNING, tmp_path / "out.pt", "torch")
    got = torch.load(tmp_path / "out.pt")
    for module, optimizer in zip(("generator", "critic"), stored["optimizer_states"], strict=True):
        for number, name in enumerate(("weight", "bias")):
            for role in ("exp_avg", "exp_avg_sq"):
                assert torch.equal(got[f"{role}/{module}.{name}"], optimizer["state"][number][role])
    assert ckpttool.verify(LIGHTNING, resumable=True).findings == ()
    assert read(LIGHTNING).opaque == ()


def twins():
    """Two models of the same shapes, each with its optimizer, so that nothing tells which is whose."""
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 3, bias=False) for name in "ab"})
    optimizers = [torch.optim.Adam(model[name].parameters()) for name in "ba"]
    for scale, optimizer in enumerate(optimizers, 1):
        optimizer.param_groups[0]["params"][0].grad = torch.full((3, 2), 10.0 * scale)
        optimizer.step()
    return {"state_dict": model.state_dict(), "optimizer_states": [each.state_dict() for each in optimizers]}


def test_a_second_optimizer_without_names_keeps_its_own_numbers(tmp_path):
    source = saved(twins(), tmp_path / "twins.ckpt")

    def moments(**options):
        ckpttool.convert(source, tmp_path / "out.pt", "torch", force=True, **options)
        return {key: round(t[0, 0].item()) for key, t in torch.load(tmp_path / "out.pt").items() if "exp_avg/" in key}

    assert moments() == {"exp_avg/0": 1, "exp_avg/optimizer_states.1.0": 2}
    assert moments(param_order=["b.weight", "a.weight"]) == {"exp_avg/b.weight": 1, "exp_avg/a.weight": 2}
    with pytest.raises(ckpttool.UsageError, match="2 optimizers together have 2"):
        moments(param_order=["a.weight"])


def test_groups_are_named_where_only_one_interleaving_fits(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
    optimizer = torch.optim.Adam([{"params": [p for p in model.parameters() if p.ndim == n]} for n in (2, 1)])
    model(torch.rand(4, 3)).square().sum().backward()
    optimizer.step()
    checkpoint = read(saved({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "job.pt"))
    for name, parameter in model.named_parameters():
        assert fetch(checkpoint.get("exp_avg", name).array).tolist() == optimizer.state[parameter]["exp_avg"].tolist()


def test_a_second_optimizer_over_the_same_names_is_declared(tmp_path):
    state = job() | {"other_optimizer": job()["optimizer"]}
    dcp.save(state, checkpoint_id=tmp_path)
    assert {key.rpartition(".")[2] for key in declared(tmp_path)} == {"step", "exp_avg", "exp_avg_sq"}


def ranks_that_differ(root, pattern, place, value):
    """Give each rank's file its own `value(tensor)` under the key `unheard_of`. Returns the tensors' values."""
    marks = []

    def add(entries):
        for key in place:
            entries = entries[key]
        marks.append([MARK + len(marks)] * 5)
        entries["unheard_of"] = value(constant(np.array(marks[-1], np.float32)))

    deepspeed_files.edit(root, pattern, add)
    return marks


@pytest.mark.parametrize(
    ("name", "pattern", "place"),
    [
        ("fsdp_ranks/fsdp2-dp3", "optim*.pt", ("state", 0)),
        ("fsdp_ranks/fsdp1-dp3-tied", "optim*.pt", ("state", 0)),
        ("fsdp_ranks/fsdp2-dp3", "optim*.pt", ()),
        ("fsdp_ranks/fsdp2-dp3", "model*.pt", ()),
        ("fsdp_ranks/fsdp2-dp3", "extra_state*.pt", ()),
        ("deepspeed/zero3_bf16_dp3", "*model_states.pt", ()),
        ("deepspeed/autotp_tp2_dp2_zero2", "*model_states.pt", ("module",)),
        ("nanotron/v12-tp2-dp2-zero1", "optimizer_*.pt", ("state", 0)),
        ("nanotron/v12-tp2-dp2-zero1", "optimizer_*.pt", ()),
    ],
)
def test_what_each_rank_keeps_is_listed_and_never_resharded(name, pattern, place, tmp_path):
    root = case(name).copy(tmp_path)
    marks = ranks_that_differ(root, pattern, place, lambda tensor: {"inner": (tensor,)})
    assert sorted(values for key, values in declared(root).items() if "unheard_of" in key) == marks
    assert ckpttool.verify(root).ok
    with pytest.raises(ckpttool.UnsupportedError, match="not understood"):
        ckpttool.reshard(root, tmp_path / "out", dp=4)
    weights = {key: tensor for key, tensor in case(name).truth().items() if key.startswith("model/")}
    assert exported(root, tmp_path, weights_only=True).keys() == weights.keys()


def test_unknown_state_of_a_whole_optimizer_goes_to_any_dp_and_into_no_partition(tmp_path):
    root = case("deepspeed/zero0_fp32_dp2").copy(tmp_path)
    (mark,) = ranks_that_differ(root, "*model_states.pt", ("optimizer", "state", 0), lambda t: {"inner": (t,)})
    assert ckpttool.reshard(root, tmp_path / "out", dp=4).resume["optimizer"].fate == "copied"
    assert mark in declared(tmp_path / "out").values() and ckpttool.diff(root, tmp_path / "out").equal
    with pytest.raises(ckpttool.UnsupportedError, match=r"not understood, so its .*only to stage 0"):
        ckpttool.reshard(root, tmp_path / "cut", zero_stage=1)


def test_an_fsdp_scalar_that_differs_between_ranks_is_not_copied(tmp_path):
    root = case("fsdp_ranks/fsdp2-dp3").copy(tmp_path)
    ranks_that_differ(root, "optim*.pt", ("state", 0), lambda tensor: float(fetch(tensor)[0]))
    assert declared(root) == {f"extra/rank_{rank}.optimizer.0.unheard_of": MARK + rank for rank in range(3)}
    with pytest.raises(ckpttool.UnsupportedError, match="scalars"):
        ckpttool.reshard(root, tmp_path / "out", dp=2)
