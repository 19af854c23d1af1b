"""Runs of other frameworks go on in Megatron's precision-aware optimizer, started from the printed command line.

Megatron's parser, loader and distributed optimizer are real. Transformer Engine's layers and `FusedAdam` are stand-ins.
"""

import json
from typing import NamedTuple

import numpy as np
import pytest
from ml_dtypes import bfloat16

import ckpttool
from tests.conformance.test_cross import (
    BATCH,
    CONFIGS,
    CONTROL_GAP,
    LOSS_TOLERANCE,
    SHAPE,
    largest_gap,
    result_of,
    run_jobs,
)
from tests.corpus import differing, raw_tensors
from tests.judges import judge

AWARE, MOMENTS = {"use_precision_aware_optimizer": True}, ("exp_avg", "exp_avg_sq")
NARROW = AWARE | {"exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "bf16"}
WHOLE = {"store_param_remainders": False}
NARROW_FLAGS, RECIPE = "--exp-avg-dtype bf16 --exp-avg-sq-dtype bf16", "--fp8-recipe tensorwise"
EXPERTS = {"dp": 2, "ep": 2}
SOURCES = {"dcp": {"topology": {"dp": 1}}, "deepspeed": {"topology": EXPERTS, "moe": True}}
LIKES = {
    "remainders": {"flags": f"{NARROW_FLAGS} --main-grads-dtype bf16"},
    "recipe": {"flags": f"{NARROW_FLAGS} {RECIPE}"},
    "experts": {"flags": "", "moe": True},
    "old engine": {"flags": "", "moe": True, "old_engine": True},
}


class Move(NamedTuple):
    source: str
    settings: dict
    like: str | None = None
    topology: dict = {}  # noqa: RUF012
    job: dict = {}  # noqa: RUF012
    """What the printed line cannot say."""
    narrow: bool = False
    remainders: bool = True
    weights: type = bfloat16


MOVES = {
    "set, fp32 moments": Move("dcp", AWARE, topology={"tp": 2}),
    "set, bf16 moments": Move("deepspeed", NARROW, topology=EXPERTS, narrow=True),
    "set, fp32 moments, whole masters": Move("deepspeed", AWARE | WHOLE, job={"flags": RECIPE}, remainders=False),
    "set, bf16 moments, whole masters": Move(
        "dcp", NARROW | WHOLE, job={"old_engine": True}, narrow=True, remainders=False
    ),
    "set, fp16 weights": Move(
        "dcp",
        AWARE | {"params_dtype": "fp16"},
        job={"flags": "--initial-loss-scale 1024"},
        remainders=False,
        weights=np.float16,
    ),
    "like, fp32 moments": Move("deepspeed", {}, "experts"),
    "like, bf16 moments": Move("dcp", {}, "remainders", {"pp": 2}, narrow=True),
    "like, fp32 moments, whole masters": Move(
        "deepspeed", {}, "old engine", job={"old_engine": True}, remainders=False
    ),
    "like, bf16 moments, whole masters": Move("dcp", AWARE, "recipe", narrow=True, remainders=False),
}
CONTROLLED = "set, fp32 moments"
CONTROLS = {"reset moments": {"reset_moments": True}, "no remainders": {"flags": RECIPE}}


def in_megatron(jobs, path):
    path.write_text(json.dumps(jobs, default=str))
    judge("megatron-0.21", "cross/run_megatron_engine.py", path)


def converted(root, name, move):
    """Returns the job that goes on with the source's run."""
    is_moe, out = move.source == "deepspeed", root / name / "converted"
    settings = move.settings | (BATCH | SHAPE if move.source == "dcp" and not move.like else {})
    options = {"config": CONFIGS["mixtral" if is_moe else "llama"], "settings": settings, **move.topology}
    like = move.like and root / move.like / "checkpoint"
    report = ckpttool.convert(root / move.source / "checkpoint", out, "megatron", like=like, **options)
    job = {"resume": out, "line": report.launch["command_line"], "topology": move.topology, "moe": is_moe}
    return job | move.job | {"out": root / name / "resumed"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("precision")
    for framework, job in SOURCES.items():
        run_jobs(framework, [job | {"out": root / framework}], root / f"{framework}.json")
    flag = "--use-precision-aware-optimizer"
    likes = [job | {"out": root / name, "flags": f"{flag} {job['flags']}"} for name, job in LIKES.items()]
    in_megatron(likes, root / "likes.json")
    jobs = {name: converted(root, name, move) for name, move in MOVES.items()}
    controls = [jobs[CONTROLLED] | change | {"out": root / name} for name, change in CONTROLS.items()]
    in_megatron([*jobs.values(), *controls], root / "resumes.json")
    return root


def as_held(truth, move):
    """The source's state, with moments as narrow as the job keeps them, and weights as it rounds their masters."""
    held = dict(truth)
    for key, (dtype, shape, data) in truth.items():
        role, _, name = key.partition("/")
        if role in MOMENTS and move.narrow:
            held[key] = dtype, shape, np.frombuffer(data, np.float32).astype(bfloat16).astype(np.float32).tobytes()
        elif role == "master":
            half_up = ((np.frombuffer(data, np.uint32) + 0x8000) >> 16).astype(np.uint16)
            weight = half_up if move.remainders else np.frombuffer(data, np.float32).astype(move.weights)
            held[f"model/{name}"] = "BF16" if move.weights is bfloat16 else "F16", shape, weight.tobytes()
    return held


def wrong_tensors(root, resumed, move):
    truth = raw_tensors(root / move.source / "state.safetensors")
    return differing(raw_tensors(resumed / "state.safetensors"), as_held(truth, move))


@pytest.mark.parametrize("name", MOVES)
def test_the_job_has_the_sources_state_and_its_next_losses(root, name):
    move, resumed = MOVES[name], root / name / "resumed"
    source, target = result_of(root / move.source), result_of(resumed)
    assert ckpttool.verify(root / name / "converted", resumable=True).ok
    assert wrong_tensors(root, resumed, move) == []
    assert target["counters"] == {"consumed_samples": 60} | source["counters"]
    assert largest_gap(source, target) <= LOSS_TOLERANCE


@pytest.mark.parametrize("name", CONTROLS)
def test_lost_state_would_show_in_the_losses(root, name):
    assert largest_gap(result_of(root / "dcp"), result_of(root / name)) >= CONTROL_GAP


def test_a_job_without_remainders_loads_them_as_masters_and_says_nothing(root):
    wrong = wrong_tensors(root, root / "no remainders", MOVES[CONTROLLED])
    assert {key.partition("/")[0] for key in wrong} == {"master"}


@pytest.mark.parametrize("name", LIKES)
def test_the_jobs_own_save_is_healthy(root, name):
    assert ckpttool.verify(root / name / "checkpoint", resumable=True).findings == ()
