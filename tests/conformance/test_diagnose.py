"""`diagnose` on runs of the real frameworks. `scripts/fault_table.py` measures the same on many more."""

import pytest

import ckpttool
from tests.live_faults import HEALTHY, LAUNCHERS, SLOTS, faults_in, moved_runs, train

FLIPS = [{"kind": "flip", "slot": slot, "bit": 30, "seed": 1} for slot in SLOTS]
"""None hits a second moment of zero. That would become 2, which a large gradient could have caused."""
HEALTHY_RUNS = {"dcp": 8, "deepspeed": 2, "megatron": 1}


@pytest.fixture(scope="module", params=LAUNCHERS)
def trained(request, tmp_path_factory):
    framework = request.param
    faults = [*FLIPS, *(fault for fault, _ in faults_in(framework).values())]
    healthy = HEALTHY[framework][: HEALTHY_RUNS[framework]]
    return framework, *train(framework, tmp_path_factory.mktemp(framework), healthy, faults)


def test_healthy_runs_pass(trained):
    _, runs, trial = trained
    reports = [*map(ckpttool.diagnose, runs), trial.diagnosed(None)]
    assert [(report.exit_code, report.findings) for report in reports] == [(0, ())] * len(reports)


def test_a_flipped_bit_is_traced_to_its_step_and_rank(trained):
    for report in map(trained[2].diagnosed, range(len(FLIPS))):
        assert report.last_healthy_step == 20
        assert {(finding.step, finding.ranks) for finding in report.findings} == {(30, (1,))}


def test_each_fault_is_named(trained):
    framework, _, trial = trained
    for number, (label, (fault, code)) in enumerate(faults_in(framework).items(), len(FLIPS)):
        report = trial.diagnosed(number)
        found = {finding.code: finding for finding in report.findings}
        assert (report.exit_code, report.last_healthy_step) == (1, 20), label
        # Megatron's shards have other borders on each rank, so a swap of one slot lines up with nothing.
        if framework != "megatron" or fault != {"kind": "swap", "slot": "exp_avg_sq"}:
            assert code in found, (label, report.findings)
        if fault["kind"] in ("stale", "zero"):
            assert found[code].ranks == (1,), label


def test_saves_are_compared_across_topologies_and_frameworks(trained, tmp_path):
    framework, _, trial = trained
    for run in moved_runs(framework, trial.folder, tmp_path / "sound"):
        report = ckpttool.diagnose(run)
        assert (report.findings, report.last_healthy_step, report.saves[-1].notes) == ((), 30, ())
    lost = len(FLIPS) + [fault["kind"] for fault, _ in faults_in(framework).values()].index("lose moments")
    for run in moved_runs(framework, trial.folder, tmp_path / "lost", f"fault-{lost}"):
        assert [finding.code for finding in ckpttool.diagnose(run).findings] == ["optimizer-lost"]
