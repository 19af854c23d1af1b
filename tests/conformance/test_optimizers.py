"""Runs on other optimizers than Adam resume in the real frameworks, and take the uninterrupted run's next steps."""

import json

import pytest

import ckpttool
from tests import damage
from tests.corpus import case
from tests.formats.megatron.files import frontier_case
from tests.judges import judge

NAMES = ("sgd", "amsgrad", "lion", "schedulefree", "muon")
MOVES = {"dcp to dcp": 1, "zero2 to zero2": 3, "zero2 to zero3": 1, "zero2 to dcp": 1, "dcp to zero2": 3}
ROUNDING, OTHER_MUON = 1e-4, 0.1
"""Shares of the distance that a weight moves in three steps. The two Muons iterate differently, and in 16 bits."""


def written(source, out, framework, ranks):
    target = {"to": "dcp"} if framework == "dcp" else {"to": "deepspeed", "zero_stage": int(framework[-1])}
    is_new = framework != "dcp" and "dcp" in source.name and "muon" not in source.name
    settings = {"param_groups": "one"} if is_new else {}
    ckpttool.convert(source.checkpoint, out, **target, dp=ranks, settings=settings, allow_loss="data")
    return out


@pytest.fixture(scope="module")
def gaps(tmp_path_factory):
    scratch, runs = tmp_path_factory.mktemp("optimizers"), {}
    for name in NAMES:
        for move, ranks in MOVES.items():
            (old, _, new), label = move.split(), f"{name}: {move}"
            source = case(f"optimizers/{name}-{old}")
            runs[label] = [str(source.folder), str(written(source, scratch / label, new, ranks)), new, ranks]
    source = case("optimizers/muon-zero2")
    control = written(source, scratch / "control", "dcp", 1)
    damage.save_instead(damage.spots(control, "momentum_buffer")[0], lambda value: value + 1)
    runs["control"] = [str(source.folder), str(control), "dcp", 1]
    (scratch / "runs").write_text(json.dumps(runs))
    judge("deepspeed", "optimizers/job.py", "resume", scratch / "runs")
    return dict(map(json.loads, (scratch / "runs.results").read_text().splitlines()))


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("name", NAMES)
def test_the_next_steps_are_the_uninterrupted_runs(gaps, name, move):
    changes_muon = name == "muon" and move.count("dcp") == 1
    assert gaps[f"{name}: {move}"] < (OTHER_MUON if changes_muon else ROUNDING)


def test_one_wrong_element_of_momentum_shows(gaps):
    assert gaps["control"] > 2 * OTHER_MUON


AS_THE_JOB = {"lr": 0.01, "min_lr": 0.001, "lr_decay_style": "cosine", "lr_warmup_iters": 2, "lr_decay_iters": 20}
AS_THE_JOB |= {"global_batch_size": 4, "params_dtype": "bf16", "make_vocab_size_divisible_by": 8}
MEGATRON = {
    "muon-dp2": ({"dp": 1, "pp": 2}, "--ranks 2 --preset gqa -- --pipeline-model-parallel-size 2"),
    "muon-distributed-dp2": ({"dp": 1}, "--ranks 1 --preset gqa dist --"),
    "dist-muon-moe-dp2": (
        {"dp": 2, "ep": 2, "settings": {"optimizer_format": "dp_reshardable"}},
        "--ranks 2 --preset gqa moe dist -- --expert-model-parallel-size 2",
    ),
}


def resume_megatron(name, path, job):
    words = ("resume", frontier_case(name).folder, "--from", path, "--shim", "muon", *job.split())
    judge("megatron-muon", "megatron/modern_job.py", *words, "--optimizer", "muon")


@pytest.mark.parametrize("name", MEGATRON)
def test_megatron_resumes_muon_at_another_topology(name, tmp_path):
    ckpttool.reshard(frontier_case(name).checkpoint, tmp_path / "out", **MEGATRON[name][0])
    resume_megatron(name, tmp_path / "out", MEGATRON[name][1])


def test_megatron_resumes_muon_that_has_been_through_dcp_and_deepspeed(tmp_path):
    source = frontier_case("muon-distributed-dp2").checkpoint
    ckpttool.convert(source, tmp_path / "model", "hf")
    config = {"config": tmp_path / "model/config.json"}
    ckpttool.convert(source, tmp_path / "dcp", "dcp", dp=3)
    ckpttool.convert(tmp_path / "dcp", tmp_path / "zero", "deepspeed", dp=3, **config)
    ckpttool.convert(tmp_path / "zero", tmp_path / "back", "megatron", settings=AS_THE_JOB, **config)
    resume_megatron("muon-distributed-dp2", tmp_path / "back", "--ranks 1 --preset gqa dist --")


def test_megatron_resumes_sgd_that_has_been_through_dcp(tmp_path):
    job = ("--shim", "sgd", "--preset", "gqa", "--", "--optimizer", "sgd")
    judge("megatron-0.21", "megatron/modern_job.py", "save", tmp_path / "case", *job)
    ckpttool.convert(tmp_path / "case/checkpoint", tmp_path / "model", "hf")
    ckpttool.convert(tmp_path / "case/checkpoint", tmp_path / "dcp", "dcp", dp=2)
    config = tmp_path / "model/config.json"
    ckpttool.convert(tmp_path / "dcp", tmp_path / "back", "megatron", dp=2, settings=AS_THE_JOB, config=config)
    words = ("resume", tmp_path / "case", "--from", tmp_path / "back", "--ranks", 2)
    judge("megatron-0.21", "megatron/modern_job.py", *words, *job)
