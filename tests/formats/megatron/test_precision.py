"""Which precision-aware jobs get remainders. `tests/conformance/test_megatron_precision.py` starts such jobs."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ckpttool
from ckpttool.containers.pickle.inert import named
from tests.corpus import case, differing, exported
from tests.formats.megatron.files import (
    chunk_grid,
    frontier_case,
    megatron_case,
    rewrite_common,
    rewrite_store,
    step_of,
)
from tests.formats.megatron.test_start import precision_aware  # noqa: F401  (a fixture)

AWARE = {"use_precision_aware_optimizer": True}
MASTERS = "optimizer.state.param."
WITHOUT_REMAINDERS = [
    ({"fp8_recipe": "mxfp8"}, "--fp8-recipe mxfp8"),
    ({"optimizer_cpu_offload": True}, "--optimizer-cpu-offload"),
    ({"main_params_dtype": named("torch", "float16")}, "--main-params-dtype fp16"),
    ({"store_param_remainders": False}, "--use-precision-aware-optimizer"),
]


def has_remainders(run):
    return any(dtype.name == "int16" for dtype, *_ in chunk_grid(run).values())


def has_whole_masters(run):
    return any(key.startswith(MASTERS) for key in chunk_grid(run))


@pytest.fixture
def run(tmp_path):
    ckpttool.reshard(megatron_case("v016-tied-tp2-dp2").checkpoint, tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.parametrize("arguments", [arguments for arguments, _ in WITHOUT_REMAINDERS])
def test_a_job_whose_arguments_rule_remainders_out_gets_none(run, arguments, tmp_path):
    rewrite_common(run, **arguments)
    ckpttool.reshard(run, tmp_path / "out", settings=AWARE)
    assert has_whole_masters(tmp_path / "out")


@pytest.mark.parametrize(("arguments", "flag"), WITHOUT_REMAINDERS)
def test_the_command_line_says_why_like_has_no_remainders(run, arguments, flag, tmp_path):
    rewrite_common(like := megatron_case("v016-tied-tp2-dp2").copy(tmp_path), **AWARE, **arguments)
    ckpttool.convert(run, tmp_path / "nanotron", to="nanotron")
    report = ckpttool.convert(tmp_path / "nanotron", tmp_path / "out", "megatron", like=like, settings=AWARE)
    assert flag in report.launch["command_line"] and "remainders" not in report.launch["command_line"]
    assert has_whole_masters(tmp_path / "out")


def test_remainders_that_no_file_shows_are_an_assumption_and_a_setting(run, tmp_path):
    report = ckpttool.reshard(run, tmp_path / "assumed", settings=AWARE)
    assert has_remainders(tmp_path / "assumed") and "store_param_remainders=false" in str(report.assumptions)
    report = ckpttool.reshard(run, tmp_path / "asked", settings=AWARE | {"store_param_remainders": True})
    assert has_remainders(tmp_path / "asked") and "store_param_remainders" not in str(report.assumptions)
    ckpttool.reshard(tmp_path / "asked", tmp_path / "whole", settings={"store_param_remainders": False})
    assert has_whole_masters(tmp_path / "whole")
    assert differing(exported(tmp_path / "whole", tmp_path), exported(run, tmp_path)) == []


def test_a_model_that_bridge_alone_builds_gets_whole_masters(tmp_path):
    model, roles = case("families/gemma3").folder / "model", ("model", "exp_avg", "exp_avg_sq")
    weights = load_file(model / "model.safetensors")
    save_file(
        {f"{r}/{name}": abs(w) for r in roles for name, w in weights.items()}, run := tmp_path / "run.safetensors"
    )
    report = ckpttool.convert(run, tmp_path / "out", "megatron", config=model, settings=AWARE | {"lr": 0.01})
    assert has_whole_masters(tmp_path / "out") and "as Bridge does" in str(report.assumptions)


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ({}, {}, "needs --set use_precision_aware_optimizer=true"),
        ({"fp8_recipe": "blockwise"}, AWARE, "fp8_recipe=blockwise keeps no remainders"),
        ({}, AWARE | {"ckpt_format": "fsdp_dtensor"}, "does not apply to fsdp_dtensor"),
    ],
)
def test_remainders_are_refused_for_a_job_that_keeps_none(run, arguments, settings, message, tmp_path):
    rewrite_common(run, **arguments)
    with pytest.raises(ckpttool.UsageError, match=message):
        ckpttool.reshard(run, tmp_path / "out", settings=settings | {"store_param_remainders": True})


@pytest.mark.parametrize("name", ["muon-distributed-dp2", "lion-dp2"])
def test_only_adam_is_precision_aware(name, tmp_path):
    with pytest.raises(ckpttool.UsageError, match="Adam alone"):
        ckpttool.reshard(frontier_case(name).checkpoint, tmp_path / "out", settings=AWARE)


def test_what_only_that_optimizer_allows_is_switched_off_with_it(run, tmp_path):
    rewrite_common(run, **AWARE, optimizer_cpu_offload=True, main_grads_dtype=named("torch", "bfloat16"))
    launch = ckpttool.reshard(run, tmp_path / "out", settings={"use_precision_aware_optimizer": False}).launch
    assert (launch["optimizer_cpu_offload"], launch["main_grads_dtype"]) == (False, "fp32")


@pytest.mark.parametrize("target", ["deepspeed", "nanotron"])
def test_weights_that_were_rounded_half_up_are_no_damage_in_another_framework(precision_aware, target, tmp_path):  # noqa: F811
    run, like = precision_aware
    ckpttool.reshard(run, tmp_path / "remainders", like=like)
    for source in "run", "remainders":
        ckpttool.convert(tmp_path / source, tmp_path / f"from-{source}", target)
    assert ckpttool.verify(tmp_path / "from-remainders").findings == ()
    assert ckpttool.diff(tmp_path / "from-run", tmp_path / "from-remainders").tensors == ()


def test_prepare_reshards_remainders_that_their_own_job_cannot_load(run, tmp_path):
    def as_remainders(content):
        masters = {key: value for key, value in content.items() if key.startswith(MASTERS)}
        content.update({k: v.view(np.int32).astype(np.int16).astype(np.float32) for k, v in masters.items()})

    assert ckpttool.prepare(run, tmp_path / "work").path == str(run)
    rewrite_store(run, as_remainders)
    rewrite_common(run, **AWARE)
    assert has_remainders(Path(ckpttool.prepare(run, tmp_path / "work").path))


@pytest.fixture
def with_stale_masters(run, tmp_path):
    """A float32 run, and the same with masters that were left as they began."""
    ckpttool.convert(run, tmp_path / "true", "megatron", dtype="float32", settings=AWARE)
    ckpttool.reshard(tmp_path / "true", stale := tmp_path / "stale")
    rewrite_store(stale, lambda content: [v.fill(0.25) for key, v in content.items() if key.startswith(MASTERS)])
    return tmp_path / "true", stale


def test_a_float32_weight_is_its_own_master(with_stale_masters, tmp_path):
    true, stale = with_stale_masters
    assert ckpttool.verify(stale).findings == ()
    for source in true, stale:
        ckpttool.convert(source, tmp_path / f"from-{source.name}", "dcp")
    assert ckpttool.diff(tmp_path / "from-true", tmp_path / "from-stale").tensors == ()


def test_stale_masters_are_damage_where_megatron_holds_them(with_stale_masters):
    rewrite_common(stale := with_stale_masters[1], fp8_recipe="mxfp8")
    assert {finding.code.value for finding in ckpttool.verify(stale).findings} == {"master-mismatch"}


def test_stale_masters_keep_their_checksums(with_stale_masters):
    file = next(step_of(stale := with_stale_masters[1]).glob("*.distcp"))
    quarters = np.full(8, 0.25, np.float32).tobytes()
    file.write_bytes(file.read_bytes().replace(quarters, bytes(len(quarters)), 1))
    assert not ckpttool.verify(stale).ok
