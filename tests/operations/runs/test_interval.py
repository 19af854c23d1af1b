"""The checkpoint ledger."""

import random

import pytest

import ckpttool
from tests.corpus import case


@pytest.mark.parametrize(
    ("options", "figures"),
    [
        ("--mtbf 3.09h --duration 1296h --every 1h --pause 0.05h", ["419.42", "0.50 h", "64.80 h", "78.82%"]),
        ("--mtbf 3.09h --duration 54d --every 0.28h --pause 45s", ["57.86 h", "91.00%"]),
        ("--failures 419 --period 54d --pause 3m", ["3.09 h", "419.00", "0.56 h"]),
    ],
)
def test_worked_figures(options, figures, run):
    printed = run("interval", *options.split()).stdout
    assert [figure for figure in figures if figure not in printed] == []


def simulated_share(mtbf, pause, every, restart, failures=20_000):
    """Between two failures a job restarts, and then keeps only the intervals whose save it finished."""
    rng = random.Random(0)
    lives = [rng.expovariate(1 / mtbf) for _ in range(failures)]
    return sum(max(0, life - restart) // every * (every - pause) for life in lives) / sum(lives)


@pytest.mark.parametrize(("pause", "every", "restart"), [(0.0125, 0.28, 0), (0.005, 0.1, 0.05), (0.002, 0.2, 0)])
def test_a_simulation_agrees(pause, every, restart):
    report = ckpttool.interval(mtbf="3.09h", pause=f"{pause}h", every=f"{every}h", restart=f"{restart}h")
    # The formula leaves out products of two losses, which come to 0.003 at most here.
    assert report.effective_share == pytest.approx(simulated_share(3.09, pause, every, restart), abs=0.004)


def test_the_pause_from_a_real_checkpoint():
    folder = case("dcp/fsdp2-dp3").checkpoint
    size = sum(path.stat().st_size for path in folder.iterdir())
    assert ckpttool.interval(mtbf="3h", checkpoint=folder, bandwidth="10kB/s").pause_hours == size / 10_000 / 3600


def test_an_asynchronous_save():
    options = {"mtbf": "3h", "size": "6TB", "staging_bandwidth": "1TB/s", "bandwidth": "5GB/s", "keep": 3}
    report = ckpttool.interval(every="10m", **options)
    assert (report.pause_hours, report.write_hours, report.storage_bytes) == (6 / 3600, 1200 / 3600, 18e12)
    assert "longer than the interval" in report.warnings[0]
    assert ckpttool.interval(every="30m", **options).warnings == ()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--mtbf 3 --pause 1m", "with its unit"),
        ("--mtbf 0h --pause 1m", "more than zero"),
        ("--mtbf 3h --pause -1m", "with its unit"),
        ("--mtbf 3h --pause 2h", "no time to train"),
        ("--mtbf 3h --pause 1m --restart 3h", "no time to train"),
        ("--mtbf 3h --pause 10m --every 5m", "longer than the pause"),
        ("--mtbf 3h --pause 1m --every 7h", "more is lost"),
        ("--mtbf 3h --pause 1m --every 2h --duration 1h", "nothing is saved"),
        ("--failures nan --period 1d --pause 1m", "--failures"),
        ("--mtbf 3h --failures 4 --period 1d --pause 1m", "either"),
        ("--mtbf 3h --bandwidth 1GB/s", "needs --checkpoint"),
        ("--mtbf 3h --size 1TB --bandwidth 100Gb/s", "bits"),
        ("--mtbf 3h --size 1TB --bandwidth 1GB/s --pause 1m", "--async"),
    ],
)
def test_refuses_what_means_nothing(options, cause, run):
    done = run("interval", *options.split())
    assert (done.exit_code, cause in done.stderr) == (2, True)
