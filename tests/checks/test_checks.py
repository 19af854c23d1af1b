"""Each check fails or warns where it should, and keeps quiet where it should."""

import os
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.numpy import save_file

import ckpttool
from ckpttool import Check, Status
from tests import damage
from tests.corpus import case

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def codes(path, **options):
    return {finding.code.value: finding.tensors for finding in ckpttool.verify(path, **options).findings}


def run_state(dtype=torch.float32):
    def moments():
        mean = torch.randn(4, 4)
        return {"step": torch.tensor(5.0), "exp_avg": mean.to(dtype), "exp_avg_sq": (mean**2 + 1).to(dtype)}

    model = {name: torch.randn(4, 4).to(dtype) for name in ("a.weight", "b.weight", "frozen.weight")}
    groups = [{"lr": 0.1, "betas": (0.9, 0.99), "params": list(model)}]
    optimizer = {"state": {"a.weight": moments(), "b.weight": moments()}, "param_groups": groups}
    return {"model": model, "optimizer": optimizer, "scheduler": {"last_epoch": 5}, "step": 5}


def saved(state, tmp_path):
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    return tmp_path / "dcp"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_nonfinite_weights_and_moments_fail(dtype, value, tmp_path):
    state = run_state(dtype)
    state["model"]["frozen.weight"][3, 3] = state["optimizer"]["state"]["b.weight"]["exp_avg"][0, 1] = value
    assert set(codes(saved(state, tmp_path))["value-nonfinite"]) == {"model/frozen.weight", "exp_avg/b.weight"}


@pytest.mark.parametrize(
    ("value", "found"), [(-1e-30, {"value-negative-moment": ("exp_avg_sq/a.weight",)}), (-0.0, {})]
)
def test_a_negative_second_moment_fails(value, found, tmp_path):
    state = run_state()
    moments = state["optimizer"]["state"]["a.weight"]
    moments["exp_avg"][2, 2], moments["exp_avg_sq"][2, 2] = 0, value
    assert codes(saved(state, tmp_path)) == found


def test_suspect_values_only_warn(tmp_path):
    state = run_state()
    state["model"]["a.weight"].zero_()
    state["model"]["b.weight"][0, 0] = -1e20
    state["model"] |= {
        "mask": torch.full((2, 2), -np.inf),
        "x.lora_B.weight": torch.zeros(4, 4),
        "y.lora_B.weight": torch.ones(4, 4),
        "x.bias": torch.zeros(4),
    }
    state["stats"] = {"best_loss": torch.tensor(np.inf)}
    path = saved(state, tmp_path)
    assert codes(path) == {
        "value-all-zero": ("model/a.weight",),
        "value-extreme": ("model/b.weight",),
    }
    assert ckpttool.verify(path).ok


def test_nan_in_a_known_buffer_only_warns(tmp_path):
    root = case("deepspeed/zero3_bf16_dp3_tied_frozen").copy(tmp_path)
    damage.save_instead(damage.spots(root, "model", "token_average")[0], lambda value: np.nan)
    assert list(codes(root)) == ["value-nonfinite-unclassed"]


def test_identical_experts_warn(tmp_path):
    first, other = torch.randn(20, 8), torch.randn(20, 8)
    almost = first.clone()
    almost[-1, -1] += 1
    model = {f"mlp.experts.{i}.up.weight": w.clone() for i, w in enumerate([first, other, first, almost])}
    model["moe.experts.down_proj"] = torch.stack([other, almost, first, other])
    messages = [(f.message, f.tensors) for f in ckpttool.verify(saved({"model": model}, tmp_path)).findings]
    assert sorted(messages) == [
        ("experts 0, 2 are identical", ("model/mlp.experts.0.up.weight", "model/mlp.experts.2.up.weight")),
        ("experts 0, 3 are identical", ("model/moe.experts.down_proj",)),
    ]


def test_identical_experts_are_found_in_whatever_order_they_are_stored(tmp_path):
    first = torch.randn(20, 8)
    model = {"experts.0.up.weight": first, "experts.1.up.weight": first.T.contiguous().T}
    torch.save(model | {"experts.2.up.weight": first.T.reshape(20, 8)}, tmp_path / "model.pt")
    assert [f.message for f in ckpttool.verify(tmp_path / "model.pt").findings] == ["experts 0, 1 are identical"]


@pytest.mark.parametrize("odd", range(3))
def test_of_three_copies_the_odd_one_is_named(odd, tmp_path):
    for rank in range(3):
        weight = np.ones((2, 2), np.float32) + (rank == odd) * np.eye(2, dtype=np.float32)
        offsets = {"DCP_SHARDING_INFO": '{"a.weight": {"saved_offsets": [0, 0]}}'}
        save_file({"a.weight": weight}, tmp_path / f"shard-0000{rank + 1}-model-00001-of-00001.safetensors", offsets)
    (finding,) = ckpttool.verify(tmp_path).findings
    assert (finding.code, finding.message) == ("replica-mismatch", "its copy differs from 2 copies that agree")
    assert f"shard-0000{odd + 1}" in finding.file


@pytest.mark.parametrize(("remove", "part"), [("step", "step"), ("scheduler", "scheduler"), ("optimizer", "optimizer")])
def test_resumable_needs_step_scheduler_and_optimizer(remove, part, tmp_path):
    state = run_state()
    assert codes(saved(state, tmp_path), resumable=True) == {}
    del state[remove]
    path = saved(state, tmp_path)
    assert codes(path) == {}
    report = ckpttool.verify(path, resumable=True)
    assert [(f.code, f.message) for f in report.findings] == [("resume-part-missing", f"there is no {part}")]
    assert {p.value for p, there in report.resume.items() if not there} == {part, "rng", "data"}


@pytest.mark.parametrize("fields", [["exp_avg"], ["exp_avg", "exp_avg_sq"]])
def test_resumable_needs_the_moments_of_every_trained_parameter(fields, tmp_path):
    state = run_state()
    for field in fields:
        del state["optimizer"]["state"]["b.weight"][field]
    path = saved(state, tmp_path)
    assert codes(path) == {"optimizer-state-partial": ("model/b.weight",)}
    assert codes(path, resumable=True) == {"resume-part-missing": ("model/b.weight",)}


def test_resumable_is_not_fooled_by_state_that_is_gone_altogether(tmp_path):
    def forget(metadata):
        metadata.storage_data = {
            at: info for at, info in metadata.storage_data.items() if "state.lm_head" not in at.fqn
        }
        metadata.state_dict_metadata = {
            k: v for k, v in metadata.state_dict_metadata.items() if "state.lm_head" not in k
        }

    damage.edit_dcp_index(root := case("dcp/fsdp2-dp3").copy(tmp_path), forget)
    assert codes(root, resumable=True)["resume-part-missing"] == ("model/lm_head.weight",)
    state = run_state()
    state["optimizer"]["state"].clear()
    assert codes(saved(state, tmp_path), resumable=True) == {"resume-part-missing": ()}
    assert codes(saved(state | {"step": 0}, tmp_path), resumable=True) == {}


def test_a_parameter_that_went_unused_only_warns(tmp_path):
    state = run_state()
    state["optimizer"]["state"]["b.weight"]["step"] = torch.tensor(2.0)
    assert codes(saved(state, tmp_path)) == {"step-unexpected": ("b.weight",)}


def test_data_newer_than_its_index_warns(tmp_path):
    root = case("dcp/fsdp2-dp3").copy(tmp_path)
    later = (root / ".metadata").stat().st_mtime + 600
    os.utime(root / "__1_0.distcp", (later, later))
    (finding,) = ckpttool.verify(root).findings
    assert (finding.code, finding.failed) == ("data-newer-than-index", False)
    assert "__1_0.distcp" in finding.message


def test_stray_files_warn_and_litter_does_not(tmp_path):
    root = case("dcp/fsdp2-dp3").copy(tmp_path)
    shutil.copy(root / "__2_0.distcp", root / "__3_0.distcp")
    for litter in (".DS_Store", "._.metadata", ".nfs000001a"):
        (root / litter).write_bytes(b"x")
    assert [(f.code, f.file) for f in ckpttool.verify(root).findings] == [("file-stray", str(root / "__3_0.distcp"))]


def test_a_gap_of_whole_nodes_gets_a_remark(tmp_path):
    ckpttool.reshard(case("dcp/fsdp2-dp3").checkpoint, tmp_path / "wide", dp=16)
    for rank in range(8, 16):
        (tmp_path / f"wide/__{rank}_0.distcp").unlink()
    remarks = [f.message for f in ckpttool.verify(tmp_path / "wide").findings if f.code == "rank-missing"]
    assert remarks == ["the missing ranks are whole nodes of 8 (node 1); are they on local disks?"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("global_step9", "global_step9, which is not there"), ("", "names no step"), ("../x", "outside the run")],
)
def test_a_pointer_must_name_a_checkpoint(text, cause, tmp_path):
    root = case("deepspeed/zero2_bf16_dp2").copy(tmp_path)
    (root / "latest").write_text(text)
    (finding,) = ckpttool.verify(root).findings
    assert (finding.code, finding.file) == ("pointer-broken", str(root / "latest"))
    assert cause in finding.message


def test_a_run_folder_without_its_pointer_warns(tmp_path):
    root = case("deepspeed/zero2_bf16_dp2").copy(tmp_path)
    (root / "latest").unlink()
    assert (codes(root), codes(root / "global_step3")) == ({"pointer-missing": ()}, {})


@pytest.mark.parametrize("name", ["dcp/torch-save-zip-no-crc", "dcp/torch-save-legacy", "hf/qwen3"])
def test_data_without_checksums_is_not_shown_as_ok(name):
    assert ckpttool.verify(case(name).checkpoint).checks[Check.CHECKSUMS].status is Status.NOT_CHECKED


def test_quick_reads_no_tensor_data_and_says_so(tmp_path, bytes_read):
    state = run_state()
    state["model"]["large.weight"] = torch.randn(1000, 1000)
    path = saved(state, tmp_path)
    report = ckpttool.verify(path, quick=True)
    assert bytes_read() < 100_000
    skipped = {check for check, result in report.checks.items() if result.status is Status.NOT_CHECKED}
    assert skipped == {Check.CHECKSUMS, Check.VALUES, Check.BOUNDS, Check.MASTERS, Check.REPLICAS}


def test_a_sealed_verify_reads_each_byte_once(tmp_path, bytes_read):
    state = {"model": {f"{i}.weight": torch.randn(1000, 3000 + i) for i in range(4)}}
    path = saved(state, tmp_path)
    ckpttool.verify(path, seal=True)
    before = bytes_read()
    assert ckpttool.verify(path).checks[Check.SEAL].status is Status.OK
    assert 1 <= (bytes_read() - before) / (path / "__0_0.distcp").stat().st_size < 1.05


def test_moments_that_are_read_in_pairs_are_read_once_and_checked_whole(tmp_path, bytes_read):
    sizes = {f"{size}.weight": size for size in (100, 20_000, 17_000, 300_000, 1_300_000, 40_000)}
    means = {name: torch.randn(size) for name, size in sizes.items()}
    state = {name: {"step": torch.tensor(5.0), "exp_avg": m, "exp_avg_sq": m**2 + 1} for name, m in means.items()}
    optimizer = {"state": state, "param_groups": [{"lr": 0.1, "betas": (0.9, 0.99), "params": list(sizes)}]}
    path = saved({"model": {name: mean + 1 for name, mean in means.items()}, "optimizer": optimizer}, tmp_path)
    assert ckpttool.verify(path).checks[Check.BOUNDS].status is Status.OK
    assert 1 <= bytes_read() / (path / "__0_0.distcp").stat().st_size < 1.05

    spots = [spot for role in ("model", "exp_avg", "exp_avg_sq") for spot in damage.spots(path, role)]
    data = bytearray(spots[0].path.read_bytes())
    for number, spot in enumerate(spots):
        data[spot.offset + (spot.record.length - 4) * (number % 2)] ^= 1
    damage.rewrite(spots[0].path, data)
    found = [finding for finding in ckpttool.verify(path).findings if finding.code == "checksum-mismatch"]
    assert sorted(key for finding in found for key in finding.tensors) == sorted(spot.key for spot in spots)
