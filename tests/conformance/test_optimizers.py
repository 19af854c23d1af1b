"""Runs on other optimizers than Adam resume in the real frameworks, and take the uninterrupted run's next steps."""

import json

import pytest

import ckpttool
from tests import damage
from tests.corpus import case
from tests.formats.megatron.files import frontier_case
from tests.judges import judge

ROUNDING, OTHER_MUON, REQUANTISED = 1e-4, 0.1, 0.05
"""Shares of the distance that a weight moves in three steps. The two Muons iterate differently, and in 16 bits."""
BY_ELEMENT = {"dcp to dcp": 1, "zero2 to zero2": 3, "zero2 to zero3": 1, "zero2 to dcp": 1, "dcp to zero2": 3}
TRANSLATED = {"zero2 to dcp": 1, "dcp to zero2": 3, "export to dcp": 1}
PER_RANK = {"fsdp1 to fsdp1": 3, "fsdp2 to fsdp2": 3, "fsdp1 to dcp": 1, "zero2 to fsdp1": 3, "dcp to fsdp2": 3}
WHOLE = {"dcp to dcp": 3, "zero0 to zero0": 1}
OF_OTHERS = ("adopt", "galore", "otherfree")
MOVES = {
    **dict.fromkeys(("sgd", "amsgrad", "lion", "schedulefree", "muon"), BY_ELEMENT),
    **dict.fromkeys(("nadam", "asgd", "adagrad", "rmsprop"), TRANSLATED),
    "plainsgd": BY_ELEMENT | TRANSLATED | PER_RANK | {"dcp to zero0": 1, "dcp to zero3": 3},
    "adafactor": {"dcp to dcp": 3, "dcp to zero0": 3, "zero0 to zero0": 3, "zero0 to dcp": 1, "export to dcp": 1},
    "hfadafactor": {"dcp to dcp": 1, "dcp to zero0": 1, "zero2 to zero2": 3, "zero2 to zero3": 1, "export to dcp": 3},
    "hfrelative": {"dcp to zero0": 1, "export to dcp": 1},
    "normuon": {"dcp to dcp": 3, "export to dcp": 1},
    **dict.fromkeys(("soap", "shampoo", "scalable"), WHOLE),
    **dict.fromkeys(OF_OTHERS, TRANSLATED),
    "hollow": {"zero2 to dcp": 1, "dcp to zero2": 3, "dcp to zero0": 1, "zero0 to zero0": 1, "zero0 to dcp": 1},
    "ao8": {"dcp to dcp": 1, "fsdp2 to fsdp2": 1, "fsdp2 to dcp": 1, "zero2 to zero3": 1, "zero3 to zero2": 1},
    "ao4": {"dcp to dcp": 1},
    "aofp8": {"dcp to dcp": 1},
    "bnb8": {"dcp to dcp": 3, "zero2 to zero2": 1, "zero2 to zero3": 1, "fsdp1 to zero2": 1, "fsdp1 to fsdp1": 1},
    "bnblion": {"zero3 to zero2": 1},
}
"""The ranks of each new job. Those that saved were two."""
DEQUANTISED = {
    "ao8: dcp to dcp": ("ao8", 3),
    "ao8: dcp to zero2": ("ao8", 1),
    "ao8: fsdp2 to fsdp2": ("ao8", 3),
    "bnb8: zero2 to zero2": ("bnb8", 3),
    "bnb8: fsdp1 to fsdp1": ("bnb8", 3),
    "bnb8: zero2 to dcp": ("plain", 3),
}
"""The optimizer and the ranks of jobs for which the blocks do not stay whole."""
SAVED_HERE = [f"{name}-{kind}" for name in ("soap", "shampoo", "scalable") for kind in ("dcp", "zero0")]
"""Eigenvectors and inverse roots magnify the last bit, so only the machine that made a run can repeat its steps."""
SAVED_HERE += [f"{name}-{kind}" for name in (*OF_OTHERS, "hollow") for kind in ("dcp", "zero2")] + ["hollow-zero0"]
EXACT = [f"{name}: {move}" for name, moves in MOVES.items() for move in moves]


def written(label, out, ranks, job=None, allow_loss="data"):
    """Returns what the judge needs. By way of an export, a run is translated where it would be resharded."""
    name, old, _, new = label.replace(":", "").split()
    saved = f"{name}-{old.replace('export', 'dcp')}"
    folder = out.with_name(saved) if saved in SAVED_HERE else case(f"optimizers/{saved}").folder
    path, options = folder / "checkpoint", {"to": new.rstrip("12")}
    if old == "export":
        ckpttool.convert(folder / "checkpoint", path := out.with_suffix(".pt"), "torch")
    if new.startswith("zero"):
        is_new = not old.startswith("zero") and name != "muon"
        options = {"to": "deepspeed", "zero_stage": int(new[-1]), "settings": {"param_groups": "one"} if is_new else {}}
    if is_per_rank := new.startswith("fsdp") and not old.startswith("fsdp"):
        options["like"] = case(f"optimizers/{name}-{new}").checkpoint
    ckpttool.convert(path, out, **options, dp=ranks, allow_loss=allow_loss)
    out = next(out.glob("global_step*")) if is_per_rank else out
    return [str(folder), str(out), f"{job or name}-{new}", ranks]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("optimizers")


@pytest.fixture(scope="module")
def gaps(scratch):
    runs = {}
    judge("deepspeed", "optimizers/job.py", "save", scratch, *SAVED_HERE, "shampoo-zero2")
    for label in EXACT:
        name, _, move = label.partition(": ")
        runs[label] = written(label, scratch / label, MOVES[name][move])
    for label, (job, ranks) in DEQUANTISED.items():
        runs[f"cut {label}"] = written(label, scratch / f"cut {label}", ranks, job, "data,optimizer")
    runs["control"] = written("muon: zero2 to dcp", scratch / "control", 1)
    damage.save_instead(damage.spots(scratch / "control", "momentum_buffer")[0], lambda value: value + 1)
    (scratch / "runs").write_text(json.dumps(runs))
    judge("deepspeed", "optimizers/job.py", "resume", scratch / "runs")
    lines = map(json.loads, (scratch / "runs.results").read_text().splitlines())
    return {label: max(by_weight.values()) for label, by_weight in lines}


@pytest.mark.parametrize("label", EXACT)
def test_the_next_steps_are_the_uninterrupted_runs(gaps, label):
    changes_muon = label.startswith("muon") and label.count("dcp") == 1
    assert gaps[label] < (OTHER_MUON if changes_muon else ROUNDING)


@pytest.mark.parametrize("label", DEQUANTISED)
def test_dequantised_state_differs_only_by_the_rounding_of_the_codes(gaps, label):
    assert ROUNDING < gaps[f"cut {label}"] < REQUANTISED


def test_one_wrong_element_of_momentum_shows(gaps):
    assert gaps["control"] > 2 * OTHER_MUON


def test_shampoo_on_the_partitions_of_zero_is_refused_by_name(scratch, gaps):
    with pytest.raises(ckpttool.UnsupportedError, match=r"not understood.*pre_cond_0"):
        ckpttool.reshard(scratch / "shampoo-zero2/checkpoint", scratch / "refused", dp=3)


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


@pytest.mark.parametrize(
    ("name", "job"),
    [
        ("lion-dp2", "--shim lion --preset gqa -- --optimizer lion"),
        ("adamuon-distributed-dp2", "--shim muon --preset gqa dist -- --optimizer adaptive_muon"),
    ],
)
def test_megatron_resumes_its_other_optimizers_of_matrices_at_another_dp(name, job, tmp_path):
    ckpttool.reshard(frontier_case(name).checkpoint, out := tmp_path / "out", dp=1)
    judge("megatron-muon", "megatron/modern_job.py", "resume", frontier_case(name).folder, "--from", out, *job.split())


def test_torchtitan_resumes_muon_on_other_ranks_and_after_each_other_framework(tmp_path):
    source = case("optimizers/muon-titan")
    config, outs = {"config": source.folder / "config.json"}, [tmp_path / "resharded"]
    ckpttool.reshard(source.checkpoint, outs[0], dp=1)
    schedule = {"lr": 0.01, "min_lr": 0, "lr_decay_style": "linear", "lr_warmup_iters": 2, "lr_decay_iters": 10}
    of_megatron = schedule | {"global_batch_size": 12, "params_dtype": "fp32", "make_vocab_size_divisible_by": 8}
    for to, settings in {"dcp": {}, "deepspeed": {}, "megatron": of_megatron}.items():
        ckpttool.convert(source.checkpoint, tmp_path / to, to, dp=3, settings=settings, **config)
        outs.append(tmp_path / f"from {to}")
        ckpttool.convert(tmp_path / to, outs[-1], "torchtitan", settings={"version": "0.4"}, **config)
    lines = judge("torchtitan-0.4", "optimizers/titan_muon.py", "resume", source.folder, *outs).splitlines()
    gaps = dict(json.loads(line[3:]) for line in lines if line.startswith("## "))
    assert gaps == pytest.approx({out.name: 0 for out in outs}, abs=ROUNDING)


def test_megatron_resumes_muon_that_has_been_through_dcp_and_deepspeed(tmp_path):
    source = frontier_case("muon-distributed-dp2").checkpoint
    ckpttool.convert(source, tmp_path / "model", "hf")
    config = {"config": tmp_path / "model/config.json"}
    ckpttool.convert(source, tmp_path / "dcp", "dcp", dp=3)
    ckpttool.convert(tmp_path / "dcp", tmp_path / "zero", "deepspeed", dp=3, **config)
    ckpttool.convert(tmp_path / "zero", tmp_path / "back", "megatron", settings=AS_THE_JOB, **config)
    resume_megatron("muon-distributed-dp2", tmp_path / "back", "--ranks 1 --preset gqa dist --")


@pytest.mark.parametrize("momentum", [0.9, 0])
def test_megatron_resumes_sgd_that_has_been_through_dcp(momentum, tmp_path):
    job = ("--shim", "sgd", "--preset", "gqa", "--", "--optimizer", "sgd", "--sgd-momentum", momentum)
    judge("megatron-0.21", "megatron/modern_job.py", "save", tmp_path / "case", *job)
    ckpttool.convert(tmp_path / "case/checkpoint", tmp_path / "model", "hf")
    ckpttool.convert(tmp_path / "case/checkpoint", tmp_path / "dcp", "dcp", dp=2)
    config = tmp_path / "model/config.json"
    ckpttool.convert(tmp_path / "dcp", tmp_path / "back", "megatron", dp=2, settings=AS_THE_JOB, config=config)
    words = ("resume", tmp_path / "case", "--from", tmp_path / "back", "--ranks", 2)
    judge("megatron-0.21", "megatron/modern_job.py", *words, *job)
