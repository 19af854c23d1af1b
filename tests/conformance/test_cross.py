"""A run trained in each framework is converted to each other one, which loads it and trains on."""

import itertools
import json

import ckpttool
from tests.corpus import differing, raw_tensors
from tests.judges import REFERENCE, judge

LOSS_TOLERANCE = 0.01
LAUNCHERS = {"dcp": "torch", "megatron": "megatron-0.21", "deepspeed": "deepspeed", "nanotron": "nanotron-0.4"}
TRAINED_AT = {
    "dcp": {"dp": 2},
    "megatron": {"tp": 2},
    "deepspeed": {"dp": 2, "zero_stage": 2},
    "nanotron": {"tp": 2, "zero_stage": 0},
}
RESUMED_AT = {
    "dcp": [{"dp": 1}, {"dp": 2}, {"dp": 3}],
    "megatron": [{"pp": 2}, {"tp": 2}, {"dp": 2}],
    "deepspeed": [{"dp": 2, "zero_stage": 3}, {"dp": 1, "zero_stage": 1}, {"dp": 3, "zero_stage": 2}],
    "nanotron": [{"pp": 2, "zero_stage": 0}, {"dp": 2, "zero_stage": 1}, {"tp": 2, "zero_stage": 0}],
}
"""For each target, one topology for each of the three sources."""


def script_and_jobs(framework, scratch, jobs):
    path = scratch / f"{framework}-{len(jobs)}.json"
    path.write_text(json.dumps(jobs, default=str))
    return LAUNCHERS[framework], f"cross/run_{framework}.py", path


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def largest_gap(first, second):
    return max(abs(a - b) for a, b in zip(first["next_losses"], second["next_losses"], strict=True))


def problems(trained, resumed, control):
    source, target = result_of(trained), result_of(resumed)
    if wrong := differing(raw_tensors(resumed / "state.safetensors"), raw_tensors(trained / "state.safetensors")):
        yield f"{len(wrong)} tensors differ, such as {wrong[0]}"
    # FSDP counts no samples, so as a source it leaves them to be derived from the step.
    expected = {"consumed_samples": source["counters"]["step"] * 12} | source["counters"]
    for name, value in target["counters"].items():
        if value != expected[name]:
            yield f"{name} is {value}, not {expected[name]}"
    if not (gap := largest_gap(source, target)) <= LOSS_TOLERANCE:
        yield f"the next losses are off by {gap}"
    if not (gap := largest_gap(source, result_of(control))) >= 3 * LOSS_TOLERANCE:
        yield f"the control with reset moments is off by only {gap}"


def test_all_twelve_pairs(tmp_path):
    """One test, so that each framework is imported twice in all, however the suite is spread over workers."""
    for framework, topology in TRAINED_AT.items():
        judge(*script_and_jobs(framework, tmp_path, [{"out": tmp_path / framework, "topology": topology}]))
    # From the same weights. This checks the judges' own name tables against each other.
    first_losses = [result_of(tmp_path / framework)["losses"][0] for framework in LAUNCHERS]
    assert max(first_losses) - min(first_losses) <= LOSS_TOLERANCE

    for target, topologies in RESUMED_AT.items():
        jobs = []
        for source, topology in zip((name for name in LAUNCHERS if name != target), topologies, strict=True):
            pair = tmp_path / f"{source}-to-{target}"
            pair.mkdir()
            config = REFERENCE / "cross/config.json" if source in ("dcp", "deepspeed") else None
            given = {"like": tmp_path / target / "checkpoint", "config": config, **topology}
            ckpttool.convert(tmp_path / source / "checkpoint", pair / "converted", to=target, **given)
            assert ckpttool.verify(pair / "converted", resumable=True).ok
            job = {"topology": topology, "resume": pair / "converted"}
            jobs += [job | {"out": pair / "resumed"}, job | {"out": pair / "control", "reset_moments": True}]
        judge(*script_and_jobs(target, tmp_path, jobs))

    found = []
    for source, target in itertools.permutations(LAUNCHERS, 2):
        pair = tmp_path / f"{source}-to-{target}"
        found += [f"{pair.name}: {text}" for text in problems(tmp_path / source, pair / "resumed", pair / "control")]
    assert not found, "\n".join(found)
