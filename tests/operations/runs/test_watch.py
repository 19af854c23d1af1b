"""`watch`, and the check in the background."""

import json
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

import ckpttool
from ckpttool.operations.runs.save_state import Checking
from ckpttool.operations.runs.watch import Watcher
from tests.operations.runs.folders import LOGS, TITAN, diverge, log_to, tear


def test_each_save_is_judged_once_and_not_while_it_is_written(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0, time=lambda: 0)
    monkeypatch.setattr(sys.modules[Watcher.__module__], "time", clock)
    watcher = Watcher(tmp_path, Checking(seal=True), settle=60)

    def looks():
        return [(report.step, report.state.value) for _ in range(3) for report in watcher.look()]

    finish = tear(first := TITAN.save(tmp_path, 1))
    assert looks() == []
    finish()
    assert looks() == [(1, "good")]
    assert ckpttool.verify(first).checks[ckpttool.Check.SEAL].status is ckpttool.Status.OK
    diverge(TITAN.save(tmp_path, 2))
    finish = tear(TITAN.save(tmp_path, 3))
    assert looks() == [(2, "damaged")]
    clock.monotonic = lambda: 61
    assert looks() == [(3, "damaged")]
    finish()
    clock.monotonic = lambda: 200
    assert looks() == [(3, "good")]


@pytest.mark.parametrize(
    "options", [("--on-failure", "no-such-program"), ("--on-failure", "echo > x"), ("--poll", "0"), ("--metrics", ".")]
)
def test_bad_options_are_refused_at_the_start(options, tmp_path, run):
    done = run("watch", tmp_path, *options)
    assert (done.exit_code, options[0] in done.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_command_metrics_and_signal(stop, tmp_path):
    folder, saves = TITAN.run(tmp_path / 'it\'s "$HOME" & more', 1, 2)
    diverge(saves[2])
    hook = """sh -c 'printf "%s\\n" "$1" "$CKPTTOOL_PATH" "$CKPTTOOL_STEP" >> told; echo noise' hook"""
    command = ["watch", folder, "--json", "--poll", "50ms", "--on-failure", hook, "--metrics", "run.prom"]
    with subprocess.Popen([sys.executable, "-m", "ckpttool", *command], cwd=tmp_path, stdout=subprocess.PIPE) as watch:
        try:
            lines = [watch.stdout.readline() for _ in saves]
            TITAN.save(folder, 3)
            lines.append(watch.stdout.readline())
        finally:
            watch.send_signal(stop)
        assert (watch.wait(60), watch.stdout.read()) == (0, b"")
    assert [(line["step"], line["ok"]) for line in map(json.loads, lines)] == [(1, True), (2, False), (3, True)]
    assert (tmp_path / "told").read_text().splitlines() == [str(saves[2]), str(saves[2]), "2"]
    samples = [line for line in (tmp_path / "run.prom").read_text().splitlines() if not line.startswith("#")]
    metrics = {line.partition("{")[0]: float(line.rpartition(" ")[2]) for line in samples}
    assert (metrics["ckpttool_last_good_step"], metrics["ckpttool_failures_total"]) == (3, 1)
    assert "ckpttool_last_good_age_seconds" in metrics
    assert all('\\"$HOME\\"' in line for line in samples)


@pytest.mark.slow
def test_in_the_background(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CKPTTOOL_RANKS", "join")  # without the launcher's variables, joining would be an error
    _, saves = TITAN.run(tmp_path, 1, 2)
    diverge(saves[2])
    checks = [ckpttool.verify_in_background(path, seal=True) for path in (*saves.values(), tmp_path / "typo")]
    good, bad, missing = (check.result(120) for check in checks)
    assert (good.exit_code, bad.exit_code, missing.exit_code) == (0, 1, 2)
    assert good.report["verified"]["seal_written"]
    assert "value-nonfinite" in bad.reason
    assert "value-nonfinite" in caplog.text


@pytest.mark.parametrize("name", LOGS)
def test_a_growing_log_does_not_put_a_verdict_off(name, tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0, time=lambda: 0)
    monkeypatch.setattr(sys.modules[Watcher.__module__], "time", clock)
    watcher = Watcher(tmp_path, Checking(seal=True), settle=60)
    saves = [TITAN.save(tmp_path, step) for step in (1, 2)]
    tear(saves[1])

    def look():
        for save in saves:
            log_to(save / name)
        return [(report.step, report.state.value) for report in watcher.look()]

    assert look() + look() + look() == [(1, "good")]
    clock.monotonic = lambda: 61
    assert look() + look() + look() == [(2, "damaged")]
