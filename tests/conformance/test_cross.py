"""A run trained in each framework is converted to each other one without `--like`, which loads it and trains on."""

import itertools
import json
from typing import NamedTuple

import pytest

import ckpttool
from tests.corpus import differing, raw_tensors
from tests.judges import OUR_PATHS, REFERENCE, judge

LOSS_TOLERANCE = 0.01
CONTROL_GAP = 3 * LOSS_TOLERANCE
LAUNCHERS = {"dcp": "torch", "megatron": "megatron-0.21", "deepspeed": "deepspeed", "nanotron": "nanotron-0.4"}
TRAINED_AT = {
    ("dcp", "llama"): {"dp": 2},
    ("dcp", "mixtral"): {"dp": 2},
    ("megatron", "llama"): {"tp": 2},
    ("megatron", "mixtral"): {"dp": 2, "ep": 2},
    ("deepspeed", "llama"): {"dp": 2, "zero_stage": 3},
    ("deepspeed", "mixtral"): {"dp": 2, "ep": 2, "zero_stage": 2},
    ("nanotron", "llama"): {"tp": 2, "zero_stage": 0},
}
CONFIGS = {"llama": REFERENCE / "cross/config.json", "mixtral": REFERENCE / "cross/moe_config.json"}


class Pair(NamedTuple):
    source: str
    target: str
    topology: dict
    settings: dict = {}  # noqa: RUF012
    """Only what no file of the source can tell."""
    has_control: bool = False
    loaded_family: str | None = None
    """The job calls `load_into` on the source's run of this family, and nothing is converted."""

    @property
    def family(self):
        """nanotron's release has no experts."""
        return self.loaded_family or ("llama" if "nanotron" in (self.source, self.target) else "mixtral")

    @property
    def name(self):
        return f"{self.source}-{'into' if self.loaded_family else 'to'}-{self.target}"


# A LambdaLR has its shape in the job's code, and a plain loop counts no samples.
BATCH = {"global_batch_size": 12}
SHAPE = {"lr_decay_style": "cosine", "lr_warmup_iters": 2, "lr_decay_iters": 16, "min_lr": 0.001, "lr": 0.01}
# nanotron's release writes version 1.2, and decays norms like all else.
RELEASE = {"version": "1.2", "weight_decay": 0.1}
PAIRS = [
    Pair("megatron", "dcp", {"dp": 3}, has_control=True),
    Pair("deepspeed", "dcp", {"dp": 1}),
    Pair("nanotron", "dcp", {"dp": 2}, {"param_groups": "decay-first"}, has_control=True),
    Pair("dcp", "megatron", {"dp": 2, "ep": 2}, BATCH | SHAPE, has_control=True),
    Pair("deepspeed", "megatron", {"pp": 2}),
    Pair("nanotron", "megatron", {"tp": 2}, has_control=True),
    Pair("dcp", "deepspeed", {"dp": 2, "zero_stage": 3}, {"train_batch_size": 12}),
    Pair("megatron", "deepspeed", {"dp": 2, "ep": 2, "zero_stage": 1}, has_control=True),
    Pair("nanotron", "deepspeed", {"dp": 3, "zero_stage": 2}, {"param_groups": "no-decay-first"}, has_control=True),
    Pair("dcp", "nanotron", {"pp": 2, "zero_stage": 0}, RELEASE | BATCH),
    Pair("megatron", "nanotron", {"dp": 2, "zero_stage": 1}, RELEASE, has_control=True),
    Pair("deepspeed", "nanotron", {"tp": 2, "zero_stage": 0}, RELEASE),
]
LOADS = [
    Pair("deepspeed", "dcp", {"dp": 3}, loaded_family="llama"),
    Pair("megatron", "dcp", {"dp": 3}, loaded_family="mixtral"),
    Pair("dcp", "torchtitan", {"dp": 1}, loaded_family="llama"),
    Pair("deepspeed", "torchtitan", {"dp": 3}, loaded_family="llama"),
    Pair("megatron", "torchtitan", {"dp": 2}, loaded_family="llama"),
]


def run_jobs(framework, jobs, path):
    path.write_text(json.dumps(jobs, default=str))
    judge(LAUNCHERS.get(framework, "torchtitan-0.2"), f"cross/run_{framework}.py", path)


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def largest_gap(first, second):
    return max(abs(a - b) for a, b in zip(first["next_losses"], second["next_losses"], strict=True))


def resumes(pair, root):
    """Converts the source's run, and yields the jobs that go on with it."""
    out, config = root / pair.name, CONFIGS[pair.family] if pair.source in ("dcp", "deepspeed") else None
    source = root / f"{pair.source}-{pair.family}/checkpoint"
    if pair.loaded_family:
        job = {"topology": pair.topology, "resume": source, "moe": pair.family == "mixtral", "out": out / "resumed"}
        yield job | {"load_into": {"paths": OUR_PATHS, "config": config}}
        return
    ckpttool.convert(source, out / "converted", pair.target, config=config, settings=pair.settings, **pair.topology)
    assert ckpttool.verify(out / "converted", resumable=True).ok
    job = {"topology": pair.topology, "resume": out / "converted", "moe": pair.family == "mixtral"}
    job["no_decay_first"] = pair.settings.get("param_groups") == "no-decay-first"
    yield job | {"out": out / "resumed"}
    if pair.has_control:
        yield job | {"out": out / "control", "reset_moments": True}


def problems(pair, root):
    trained, resumed = root / f"{pair.source}-{pair.family}", root / pair.name / "resumed"
    source, target = result_of(trained), result_of(resumed)
    if wrong := differing(raw_tensors(resumed / "state.safetensors"), raw_tensors(trained / "state.safetensors")):
        yield f"{len(wrong)} tensors differ, such as {wrong[0]}"
    # FSDP counts no samples, so as a source it leaves them to be derived from the step.
    expected = {"consumed_samples": source["counters"]["step"] * 12} | source["counters"]
    if pair.target in LAUNCHERS:  # torchtitan only resumes, and has one group
        expected["adam"] = result_of(root / f"{pair.target}-{pair.family}")["counters"]["adam"]
    for name, value in target["counters"].items():
        if value != expected[name]:
            yield f"{name} is {value}, not {expected[name]}"
    for rates, (rate, *_) in zip(target["next_rates"], source["next_rates"], strict=True):
        if rates != pytest.approx([rate] * len(rates), rel=1e-9):
            yield f"a step has the rates {rates}, not {rate}"
    if not (gap := largest_gap(source, target)) <= LOSS_TOLERANCE:
        yield f"the next losses are off by {gap}"
    if pair.has_control and not (gap := largest_gap(source, result_of(resumed.with_name("control")))) >= CONTROL_GAP:
        yield f"the control with reset moments is off by only {gap}"


def test_all_twelve_pairs(tmp_path):
    """One test, so that each framework is imported twice in all, however the suite is spread over workers."""
    assert {(pair.source, pair.target) for pair in PAIRS} == set(itertools.permutations(LAUNCHERS, 2))
    for framework in LAUNCHERS:
        own = {family: topology for (name, family), topology in TRAINED_AT.items() if name == framework}
        jobs = [{"out": tmp_path / f"{framework}-{f}", "topology": own[f], "moe": f == "mixtral"} for f in own]
        run_jobs(framework, jobs, tmp_path / f"{framework}.json")
    # From the same weights. This checks the judges' own name tables against each other.
    for family in CONFIGS:
        first_losses = [result_of(folder)["losses"][0] for folder in tmp_path.glob(f"*-{family}")]
        assert max(first_losses) - min(first_losses) <= LOSS_TOLERANCE

    for target in (*LAUNCHERS, "torchtitan"):
        jobs = [job for pair in PAIRS + LOADS if pair.target == target for job in resumes(pair, tmp_path)]
        run_jobs(target, jobs, tmp_path / f"{target}-resumes.json")
    found = [f"{pair.name}: {text}" for pair in PAIRS + LOADS for text in problems(pair, tmp_path)]
    assert not found, "\n".join(found)
