"""`verify` and the guard on writes hold each first moment against its second."""

import numpy as np
import pytest
import torch

import ckpttool
from ckpttool import Check, Code, DamagedError, Status
from ckpttool.training.optimizers.registry import slot_named
from tests import damage
from tests.corpus import case, each, healthy_cases
from tests.small_runs import SmallRun

CASES = ["dcp/fsdp2-dp3", "deepspeed/zero3_bf16_dp3", "megatron/v021-llama-tp2-pp2", "nanotron/v12-tp2-pp2"]


def line(path):
    return ckpttool.verify(path).checks[Check.BOUNDS]


@each(healthy_cases("dcp", "deepspeed", "fsdp_ranks", "megatron", "nanotron"))
def test_it_holds_wherever_there_are_moments_and_betas(case):
    state = damage.read(case.checkpoint)
    has_betas = any("betas" in own.settings for own in state.state.parameters.values())
    assert (line(case.checkpoint).status is Status.OK) == bool(state.role("exp_avg_sq") and has_betas)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("role", "factor"), [("exp_avg", 1e4), ("exp_avg_sq", 1e-8)])
def test_one_wrong_element_is_damage_and_stops_a_write(name, role, factor, tmp_path):
    root = case(name).copy(tmp_path)
    spot = next(spot for spot in reversed(damage.spots(root, role)) if "norm" not in spot.key)
    damage.save_instead(spot, lambda value: value * factor)
    (finding,) = ckpttool.verify(root).findings
    assert (finding.code, spot.key in finding.tensors) == (Code.BOUND_BROKEN, True)
    assert str(spot.path) in (finding.file, *finding.message.replace(")", " ").split())
    with pytest.raises(DamagedError, match="the ratio that Adam can reach"):
        ckpttool.reshard(root, tmp_path / "out", dp=2)
    assert not (tmp_path / "out").exists()
    assert ckpttool.convert(root, tmp_path / "weights.safetensors", "safetensors", weights_only=True).bytes


@pytest.mark.parametrize("sealed", [False, True])
def test_large_moments_are_read_together_and_once(sealed, tmp_path, bytes_read):
    run = SmallRun(tmp_path, width=1800, betas=(0.9, 0.95)).train(2)
    if sealed:
        ckpttool.verify(run.save().path, seal=True)
        assert line(run.path).status is Status.OK
        return
    run.memory("exp_avg")[1700, 9] = 1e3
    run.memory("exp_avg", 2)[900, 0] = np.nan
    before, report = bytes_read(), ckpttool.verify(run.save().path)
    assert bytes_read() - before < 1.1 * report.bytes
    found = {finding.code: finding for finding in report.findings}
    assert found.keys() == {Code.BOUND_BROKEN, Code.VALUE_NONFINITE}
    assert "element [1700, 9]" in found[Code.BOUND_BROKEN].message
    (spot,) = damage.spots(run.path, "exp_avg", "layers.0.weight")
    damage.flip(spot.path, spot.offset + spot.record.length // 2)
    assert Code.CHECKSUM_MISMATCH in {finding.code for finding in ckpttool.verify(run.path).findings}


@pytest.mark.parametrize("steps_since", range(0, 40, 3))
def test_changed_betas_are_never_damage(steps_since, tmp_path):
    run = SmallRun(tmp_path, betas=(0.9, 0.999)).train(10)
    run.optimizer.param_groups[0]["betas"] = (0.9, 0.95)
    report = ckpttool.verify(run.train(steps_since).save().path)
    assert report.findings == ()
    assert steps_since or report.checks[Check.BOUNDS].status is Status.NOT_CHECKED
    assert ckpttool.reshard(run.path, tmp_path / "out", dp=2).bytes


def test_bfloat16_that_was_widened_to_be_saved_gets_its_own_margin(tmp_path):
    run = SmallRun(tmp_path, betas=(0.9, 0.95)).train(3)
    for state in run.optimizer.state.values():
        state["exp_avg_sq"] = state["exp_avg_sq"].bfloat16().float()
        state["exp_avg"] = (1.3 * state["exp_avg_sq"].sqrt()).bfloat16().float()
    assert line(run.save().path).status is Status.OK


def test_an_optimizer_without_the_bound_is_not_checked(tmp_path):
    assert line(SmallRun(tmp_path, torch.optim.RMSprop).saves(1).path).status is Status.NOT_CHECKED


def test_moments_that_megatron_keeps_scaled_are_not_checked(tmp_path):
    settings = {"use_precision_aware_optimizer": True, "exp_avg_sq_dtype": "fp16"}
    ckpttool.reshard(case("megatron/v021-llama-tp2-pp2").checkpoint, tmp_path / "out", settings=settings)
    assert line(tmp_path / "out").status is Status.NOT_CHECKED


def test_a_large_ratio_that_the_bound_allows_is_no_extreme_value(tmp_path):
    """The limit that the bound sets on a first moment is above what a first moment may be, and the moment is not."""
    run = SmallRun(tmp_path, width=300, betas=(0.9, 0.95)).train(2)
    run.memory("exp_avg_sq")[...] += 1e-12
    run.memory("exp_avg_sq")[3, 3] = slot_named("exp_avg").limit ** 2 * 1e4
    assert not any("exp_avg/" in key for f in ckpttool.verify(run.save().path).findings for key in f.tensors)


def test_the_framing_of_a_first_moment_that_is_read_along_is_still_checked(tmp_path):
    path = SmallRun(tmp_path, width=300, betas=(0.9, 0.95)).train(2).save().path
    (spot,) = damage.spots(path, "exp_avg", "layers.0.weight")
    damage.flip(spot.path, spot.path.read_bytes().index(b"3\n", spot.record.offset + spot.record.length))
    assert not ckpttool.verify(path)
