"""Every healthy case of every format verifies, and exports to its truth bit for bit."""

import re

import numpy as np
import pytest

import ckpttool
from tests.corpus import DAMAGED, case, differing, each, exported, healthy_cases, raw_tensors

AXES = ("tp", "pp", "dp", "ep", "ranks")
RECORDED = {
    "dcp/torch-save": (),
    "dcp/torchtitan-0.2": ("dp", "ranks"),
    "dcp/": ("ranks",),
    "deepspeed/": AXES,
    "fsdp_ranks/": ("dp", "ranks"),
    "hf/": (),
    "megatron/": AXES,
    "nanotron/": ("tp", "pp", "dp"),
}
"""The axes that the cases record, by the start of their names. `inspect` must give these, and no others."""


def fused_experts(tensors):
    """As transformers holds experts in memory, from one tensor for each in the files."""
    fused, experts = {}, {}
    for key, tensor in tensors.items():
        key = key.replace("block_sparse_moe", "mlp")
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)\.weight", key):
            part = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.get(match[3], match[3])
            experts.setdefault(match[1], {}).setdefault(int(match[2]), {})[part] = tensor
        else:
            fused[key] = tensor
    for prefix, by_number in experts.items():
        ordered = [by_number[number] for number in range(len(by_number))]
        for name, parts in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
            dtype, (rows, columns), _ = ordered[0][parts[0]]
            data = b"".join(expert[part][2] for expert in ordered for part in parts)
            fused[f"{prefix}.{name}"] = (dtype, [len(ordered), rows * len(parts), columns], data)
    return fused


def under_the_truths_keys(case, tensors):
    """The differences that `fixtures/README.md` lists."""
    if case.name == "dcp/lightning-dp2":
        return {key.replace("/net.", "/", 1): tensor for key, tensor in tensors.items()}
    if case.name.startswith(("dcp/oddities", "dcp/torch-save-")):
        tensors = {key.replace("extra/extra.", "extra/", 1): tensor for key, tensor in tensors.items()}
        # The truth does not look inside tuples.
        assert tensors.pop("extra/values.tensor_in_tuple.0") == ("I64", [2], bytes([1, *[0] * 7, 2, *[0] * 7]))
        return tensors
    if case.name == "deepspeed/zero0_fp32_dp2":
        assert not any(key.startswith("master/") for key in tensors)
        return tensors | {
            key.replace("model/", "master/", 1): t for key, t in tensors.items() if key.startswith("model/")
        }
    if case.name in ("hf/mixtral", "hf/qwen3-moe"):
        return fused_experts(tensors)
    return tensors


@each(healthy_cases())
def test_verifies_without_a_finding(case):
    for quick in (False, True):
        assert ckpttool.verify(case.checkpoint, quick=quick).findings == ()


@each(healthy_cases())
def test_export_equals_the_truth(case, tmp_path):
    assert differing(under_the_truths_keys(case, exported(case.checkpoint, tmp_path)), case.truth()) == []


def recorded_sizes(case):
    """The sizes of the job that wrote a case, as far as its files record them."""
    job = case.facts["topology"]
    job = job | {"ranks": job["tp"] * job["pp"] * job["dp"]}
    axes = next(axes for prefix, axes in RECORDED.items() if case.name.startswith(prefix))
    return {axis: job[axis] for axis in axes}


@each(healthy_cases())
def test_inspect_agrees_with_the_case(case):
    report = ckpttool.inspect(case.checkpoint, tensors=True)
    weights_only = not any(key.startswith("exp_avg/") for key in case.truth())
    assert report.resume[ckpttool.Part.OPTIMIZER] is not weights_only
    if not weights_only and case.facts.get("architecture") != "convnet":
        assert report.step == case.facts["step"]
    assert {axis: size for axis in AXES if (size := getattr(report.topology, axis))} == recorded_sizes(case)
    for name in {"vpp", "zero_stage"} & case.facts["topology"].keys():
        assert getattr(report.topology, name) == case.facts["topology"][name], name


@each([case(name) for name in ("dcp/oddities", "dcp/hsdp-async-threads", "deepspeed/zero3_bf16_dp3_tied_frozen")])
@pytest.mark.parametrize("to", ["safetensors", "torch", "hdf5"])
def test_each_export_is_a_source_again(case, to, tmp_path):
    ckpttool.convert(case.checkpoint, tmp_path / "out", to)
    assert ckpttool.verify(tmp_path / "out").findings == ()
    assert differing(under_the_truths_keys(case, exported(tmp_path / "out", tmp_path)), case.truth()) == []
    assert ckpttool.diff(case.checkpoint, tmp_path / "out").equal


def test_a_truth_file_reads_under_its_own_keys():
    truth = case("deepspeed/zero2_bf16_dp2").folder / "truth.safetensors"
    tensors = ckpttool.open(truth)
    assert {key: np.asarray(t).tobytes() for key, t in tensors.items()} == {
        k: t[2] for k, t in raw_tensors(truth).items()
    }


def test_the_checkpoint_that_megatron_wrote_wrongly_fails(tmp_path):
    report = ckpttool.verify(case(DAMAGED).checkpoint)
    assert ckpttool.Code.MASTER_MISMATCH in {finding.code for finding in report.findings}
    with pytest.raises(ckpttool.DamagedError, match="do not round"):
        ckpttool.convert(case(DAMAGED).checkpoint, tmp_path / "out", "safetensors")
    assert list(tmp_path.iterdir()) == []
