"""What NaN and infinity mean depends on the evidence of what a tensor is."""

import re
from dataclasses import replace

import pytest
import torch

import ckpttool
from ckpttool.checks.suite import index_verdicts, scan_checkpoint
from ckpttool.core.checkpoint import Opaque
from ckpttool.core.state import Part
from ckpttool.engine.workers import Workers
from tests import damage
from tests.checks.sharded import Job, codes
from tests.corpus import case

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

NAN, INF = float("nan"), float("inf")
FAILS, WARNS, HEALTHY = ["value-nonfinite"], ["value-nonfinite-unclassed"], []


def spoiled(value, shape=(4, 6)):
    tensor = torch.rand(shape) + 1
    tensor.view(-1)[1] = value
    return tensor


def mask(value):
    return torch.full((8, 8), value).triu(1)


def found(state, tmp_path):
    torch.save(state, tmp_path / "job.pt")
    return list(codes(tmp_path / "job.pt"))


@pytest.mark.parametrize(
    ("name", "values", "alone", "with_optimizer"),
    [
        ("mixer.A_log", spoiled(NAN), FAILS, WARNS),
        ("attn.sinks", spoiled(NAN, (4,)), FAILS, WARNS),
        ("cls_token", torch.full((1, 1, 4), NAN), FAILS, WARNS),
        ("bn.running_mean", spoiled(NAN, (4,)), FAILS, WARNS),
        ("mixer.D", spoiled(INF), WARNS, WARNS),
        ("mixer.A_log", spoiled(-INF), WARNS, WARNS),
        ("frozen.weight", spoiled(-INF), FAILS, FAILS),
        ("frozen.weight", torch.full((4, 4), -INF), FAILS, FAILS),
        ("attention_mask", mask(-INF), HEALTHY, HEALTHY),
        ("attention_mask", mask(NAN), FAILS, WARNS),
        ("future", mask(-INF), HEALTHY, HEALTHY),
        ("future", mask(-INF) - torch.rand(8, 8), HEALTHY, HEALTHY),
        ("block.bias", mask(-INF), HEALTHY, HEALTHY),
        ("block.position_bias", mask(torch.finfo(torch.float32).min), HEALTHY, HEALTHY),
        ("observer.min_val", torch.tensor(INF), HEALTHY, HEALTHY),
        ("observer.max_val", torch.full((4,), -INF), HEALTHY, HEALTHY),
    ],
)
def test_a_tensor_of_the_model_that_no_optimizer_holds(name, values, alone, with_optimizer, tmp_path):
    state = Job().train(2).state()
    state["model"][name] = values
    assert found(state, tmp_path) == with_optimizer
    assert found({"model": state["model"]}, tmp_path) == alone


def test_even_a_plain_mask_fails_if_the_optimizer_trains_it(tmp_path):
    state = Job().train(2).state()
    state["model"]["embed.weight"] = torch.full((16, 8), -INF).triu(1)
    assert found(state, tmp_path) == FAILS


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ({"ema": {"embed.weight": spoiled(NAN, (16, 8))}}, FAILS),
        ({"ema": {"module.embed.weight": spoiled(INF, (16, 8))}}, FAILS),
        ({"ema": {"future": mask(-INF)}}, HEALTHY),
        ({"ema": {"shadow_params": {"0": torch.rand(16, 8), "1": spoiled(NAN, (8,))}}}, FAILS),
        ({"critic": {"score.weight": spoiled(NAN)}}, FAILS),
        ({"critic": {"score.weight": torch.rand(3, 3), "cls_token": spoiled(NAN)}}, FAILS),
        ({"stats": {"losses": spoiled(NAN)}}, WARNS),
        ({"stats": {"losses": torch.tensor([NAN, INF, -INF, 2.0])}}, WARNS),
        ({"stats": {"sentinels": torch.tensor([NAN, INF, -INF, 0.0])}}, HEALTHY),
        ({"stats": {"best": torch.tensor(INF), "top": spoiled(INF, (3,))}}, HEALTHY),
    ],
)
def test_a_tensor_beside_the_model(extra, expected, tmp_path):
    state = Job().train(2).state()
    state["model"]["future"] = mask(-INF)
    assert found(state | extra, tmp_path) == expected


def test_four_bit_codes_in_a_float_type_are_no_numbers(tmp_path):
    packed = {"a.weight": spoiled(NAN, (32, 1)).bfloat16(), "a.weight.absmax": torch.rand(1)}
    assert found(packed, tmp_path) == HEALTHY


def test_opaque_optimizer_state_is_judged_and_counts_as_present(tmp_path):
    state = Job().train(2).state(optimizer=False) | {"scheduler": {"last_epoch": 2}, "x": {"y": spoiled(NAN)}}
    torch.save(state, tmp_path / "job.pt")
    checkpoint = replace(damage.read(tmp_path / "job.pt"), opaque=(Opaque(("extra/x.y",), "unknown", Part.OPTIMIZER),))
    verdicts = scan_checkpoint(checkpoint, {}, Workers.within()).verdicts
    assert [finding.code.value for verdict in verdicts for finding in verdict.findings] == FAILS
    resume = index_verdicts(checkpoint, resumable=True)[-1]
    assert not resume.findings
    assert "optimizer (not understood)" in resume.note


def test_experts_may_share_their_scales(tmp_path):
    model = {f"experts.{n}.up.weight": torch.rand(8, 8) for n in range(2)}
    model |= {f"experts.{n}.up.scale.weight": torch.ones(2, 2) for n in range(2)}
    assert found(model, tmp_path) == HEALTHY


def test_the_biases_of_stacked_experts_may_be_zero(tmp_path):
    assert found({"experts.down_proj_bias": torch.zeros(4, 8)}, tmp_path) == HEALTHY


def test_the_checksums_line_names_the_files_that_have_none():
    checks = ckpttool.verify(case("nanotron/v12-tp1").checkpoint).checks
    assert re.fullmatch(
        r"\d+% of the tensor data has none: model_.*safetensors.*", checks[ckpttool.Check.CHECKSUMS].note
    )
