"""ZeRO state that is not understood is checked and compared, and never goes from one rank to another."""

import pickle

import numpy as np
import pytest
import torch

import ckpttool
from ckpttool.core.arrays.lazy import constant
from tests.corpus import FIXTURES, exported, writable_copy
from tests.damage import flip, read, save_instead, spots, swap
from tests.formats.deepspeed.files import edit, one, saved

QUANTISED = "__bnb_optimizer_quant_state__"
each_job = pytest.mark.parametrize("name", ["zero2-ademamix", "zero3-lamb"])


def copy_of(name, into):
    return writable_copy(FIXTURES / "opaque" / name, into / name)


def opaque_keys(root):
    return {key for state in read(root).opaque for key in state.keys}


def test_every_rank_has_its_own_tensors(tmp_path):
    root = FIXTURES / "opaque/zero2-ademamix"
    got, expected = exported(root, tmp_path), {}
    for rank in range(2):
        file = one(root, f"*_rank_{rank}_mp_*")
        stored = torch.load(file, weights_only=False, pickle_module=_Lenient)
        for key, tensor in stored["optimizer_state_dict"]["base_optimizer_state"]["state"][0][QUANTISED].items():
            expected[f"extra/{file.stem}.0.{QUANTISED}.{key}"] = tensor.numpy().tobytes()
    assert len(expected) == 12
    assert {key: got[key][2] for key in opaque_keys(root)} == expected


class _Lenient:
    """A pickle module for torch.load without DeepSpeed, whose own classes hold no tensor."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            ignored = type(name, (), {"__init__": lambda *_: None})
            return ignored if module.startswith("deepspeed") else super().find_class(module, name)


@each_job
def test_a_reshard_is_refused_and_the_weights_export(name, tmp_path):
    root = FIXTURES / "opaque" / name
    for options in ({"dp": 3}, {"dp": 1}, {}):
        with pytest.raises(ckpttool.UnsupportedError, match="optimizer is not understood"):
            ckpttool.reshard(root, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    weights = exported(root, tmp_path, weights_only=True)
    assert sorted(weights) == ["model/0.bias", "model/0.weight", "model/2.bias", "model/2.weight"]


@each_job
def test_a_healthy_save_passes_and_a_flipped_bit_does_not(name, tmp_path):
    root = copy_of(name, tmp_path)
    report = ckpttool.verify(root)
    assert report.findings == ()
    assert ckpttool.verify(root, resumable=True).ok
    spot = spots(root, "extra", "rank_1")[0]
    flip(spot.path, spot.offset)
    assert "checksum-mismatch" in {finding.code for finding in ckpttool.verify(root).findings}


@each_job
def test_nan_on_any_rank_fails(name, tmp_path):
    root = copy_of(name, tmp_path)
    spot = spots(root, "extra", "rank_1")[-1]
    save_instead(spot, lambda value: np.nan)
    (finding,) = ckpttool.verify(root).findings
    assert (finding.code, finding.tensors) == ("value-nonfinite", (spot.key,))


def test_diff_sees_the_moments_of_each_rank(tmp_path):
    root = copy_of("zero3-lamb", tmp_path)
    assert ckpttool.diff(FIXTURES / "opaque/zero3-lamb", root).equal
    swap(*sorted(root.rglob("*optim_states.pt")))
    assert opaque_keys(root) <= {change.key for change in ckpttool.diff(FIXTURES / "opaque/zero3-lamb", root).tensors}


def test_a_pipeline_whose_order_is_unknown_is_still_checked(tmp_path):
    source = saved("pipe_pp3_zero0_fp16")
    root = source.copy(tmp_path)

    def backwards(file):
        file["optimizer"] = file["optimizer"]["optimizer_state_dict"]
        for group in file["optimizer"]["param_groups"]:
            group["params"].reverse()

    edit(root, "mp_rank*", backwards)
    assert ckpttool.verify(root).findings == ()
    weights = {key: tensor for key, tensor in source.truth().items() if key.startswith("model/")}
    assert sorted(exported(root, tmp_path, weights_only=True).values()) == sorted(weights.values())
    spot = spots(root, "extra", "exp_avg")[-1]
    save_instead(spot, lambda value: np.nan)
    assert [finding.code for finding in ckpttool.verify(root).findings] == ["value-nonfinite"]


def test_scalars_that_follow_the_step_are_copied(tmp_path):
    root = saved("zero2_bf16_dp2").copy(tmp_path)

    def as_nadam(file):
        for state in file["optimizer_state_dict"]["base_optimizer_state"]["state"].values():
            state["mu_product"] = constant(np.array(0.25, np.float32))

    edit(root, "*optim_states.pt", as_nadam)
    assert ckpttool.reshard(root, tmp_path / "out", dp=3).resume["optimizer"].fate == "copied"
    assert ckpttool.diff(root, tmp_path / "out").equal
    assert opaque_keys(tmp_path / "out") == opaque_keys(root) != set()
    with pytest.raises(ckpttool.UnsupportedError, match="mu_product"):
        ckpttool.convert(root, tmp_path / "dcp", to="dcp")


@pytest.mark.parametrize("place", [(), ("optimizer_state_dict",), ("optimizer_state_dict", "base_optimizer_state")])
def test_an_unknown_entry_of_an_optimizer_file_is_declared(place, tmp_path):
    root = saved("zero2_bf16_dp2").copy(tmp_path)

    def add(entries):
        for key in place:
            entries = entries[key]
        entries["error_feedback"] = [(constant(np.ones(3, np.float32)),)]

    edit(root, "*optim_states.pt", add)
    stems = [f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states" for rank in range(2)]
    assert opaque_keys(root) == {f"extra/{stem}.error_feedback.0.0" for stem in stems}


def test_plain_sgd_whose_groups_cannot_be_named_is_not_taken_for_no_optimizer(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
    names = [["0.weight", "1.weight"], ["0.bias", "1.bias"]]
    optimizer = torch.optim.SGD([{"params": list(map(model.get_parameter, own))} for own in names])
    engine = {"global_steps": 3, "skipped_steps": 0, "dp_world_size": 2, "mp_world_size": 1, "ds_version": "0.20.3"}
    engine |= {"module": model.state_dict(), "optimizer": optimizer.state_dict(), "lr_scheduler": {"last_epoch": 3}}
    (source := tmp_path / "global_step3").mkdir()
    torch.save(engine, source / "mp_rank_00_model_states.pt")

    assert ckpttool.verify(source, resumable=True)
    with pytest.raises(ckpttool.UnsupportedError, match=r"param.order"):
        ckpttool.reshard(source, tmp_path / "out", dp=1)
    ckpttool.reshard(source, tmp_path / "out", dp=1, param_order=[*names[0], *names[1]])
    written = torch.load(tmp_path / "out/mp_rank_00_model_states.pt")
    assert (written["global_steps"], written["optimizer"]) == (3, optimizer.state_dict())
