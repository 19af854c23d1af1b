"""The manual's batch script, word for word, with real resumes.

It runs under a stand-in for srun. With CKPTTOOL_TEST_SBATCH=1 it goes to the one-node Slurm on the PATH instead.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests import manual
from tests.corpus import case, snapshot
from tests.judges import ORACLES, REFERENCE
from tests.operations.runs.test_prepare import FLAT, WHOLE, ZERO, crashed

pytestmark = pytest.mark.slow

(SCRIPT,) = manual.blocks(manual.PAGES["docs/scale.md"], "bash")
HANG = 600


def write_program(path, text):
    path.write_text(f"#!/bin/bash\n{text}\n")
    path.chmod(0o755)


def submit(folder, script, tasks, **variables):
    """The job's exit status, and all that it printed."""
    (folder / "job.sh").write_text(script)
    path = [str(Path(sys.executable).parent), os.environ["PATH"]]
    if os.environ.get("CKPTTOOL_TEST_SBATCH"):
        sizes = ["--nodes=1", f"--ntasks={tasks}", f"--ntasks-per-node={tasks}", "--gpus-per-node=0"]
        command = ["sbatch", "--wait", "--quiet", "--output=job.log", "--open-mode=append", *sizes, "job.sh"]
    else:
        (folder / "bin").mkdir(exist_ok=True)
        stand_in = shlex.join([sys.executable, str(Path(__file__).with_name("srun.py"))])
        write_program(folder / "bin/srun", f'exec {stand_in} "$@"')
        path.insert(0, str(folder / "bin"))
        command, variables = ["bash", "job.sh"], variables | {"SLURM_JOB_ID": 7, "SLURM_NTASKS": tasks}
    environment = os.environ | {name: str(value) for name, value in variables.items()} | {"PATH": ":".join(path)}
    (log := folder / "job.log").write_text("")
    with log.open("a") as output:
        done = subprocess.run(command, cwd=folder, env=environment, stdout=output, stderr=output, timeout=HANG)
    return done.returncode, log.read_text()


def restart(folder, run, train, tasks, tp=1, pp=1):
    """`train` runs on the first task alone, since a judge starts its own ranks."""
    write_program(folder / "train.sh", f'[[ $SLURM_PROCID == 0 ]] || exit 0\necho "training with $*"\n{train}')
    return submit(folder, SCRIPT, tasks, RUN=run, WORK=folder / "work", TP=tp, PP=pp)


@pytest.mark.parametrize(
    ("name", "tasks", "layout", "said"),
    [
        (FLAT, 2, "--tp 1 --pp 1 --dp 2", "Resharded"),
        (WHOLE, 1, "--tp 1 --pp 1 --dp 1", "as it is"),
        (ZERO, 3, "--dp 3", "Resharded"),
    ],
)
def test_a_crashed_run_resumes_on_other_ranks(name, tasks, layout, said, tmp_path):
    before = snapshot(run := crashed(name, tmp_path))
    framework = name.partition("/")[0]
    launcher = ORACLES / ("megatron-0.21" if framework == "megatron" else framework)
    judge = shlex.join(map(str, [launcher, REFERENCE / framework / "resume.py", "--case", case(name).folder]))
    status, log = restart(tmp_path, run, f'exec {judge} "$4" {layout}', tasks)
    assert (status, log.count("Passed over"), log.count(said), "PASS" in log) == (0, 1, 1, True), log
    assert snapshot(run) == before


def test_a_first_start_a_second_restart_and_a_ruined_run(tmp_path):
    (tmp_path / "new").mkdir()
    status, log = restart(tmp_path, tmp_path / "new", "", 2)
    assert (status, f"training with --save {tmp_path}/new\n" in log) == (0, True), log

    run = crashed(ZERO, tmp_path)
    for said in ("Resharded", "Reused"):
        status, log = restart(tmp_path, run, "", 3)
        (given,) = (tmp_path / "work").iterdir()
        assert (status, log.count(said), f"--load {given}\n" in log) == (0, 1, True), log

    (run / "global_step3/mp_rank_00_model_states.pt").unlink()
    status, log = restart(tmp_path, run, "", 2)
    assert (status, log.count("none to resume from"), "training" in log) == (2, 1, False), log


@pytest.mark.parametrize(
    ("line", "status", "verdicts", "said"),
    [
        ("srun bash -c 'cd . && ckpttool verify $RUN'", 0, 1, ""),
        ("srun bash -c '[ $SLURM_PROCID = 1 ] || ckpttool verify $RUN'", 0, 1, "runs alone"),
        ("srun bash -c '[ $SLURM_PROCID = 0 ] || ckpttool verify $RUN'", 0, 1, "runs alone"),
        ("srun bash -c 'ckpttool verify $RUN --workers $((SLURM_PROCID + 1))'", 0, 2, "runs alone"),
        ("srun bash -c '[ $SLURM_PROCID = 1 ] || exec ckpttool verify $RUN'", 2, 0, "rank 1 of 2 did not join"),
    ],
)
def test_a_shell_under_srun_leaves_no_rank_waiting(line, status, verdicts, said, tmp_path):
    seconds = 1 if said else HANG
    ended, log = submit(tmp_path, f"#!/bin/bash\n{line}", 2, RUN=case(ZERO).checkpoint, CKPTTOOL_JOIN_SECONDS=seconds)
    assert (ended, log.count("No damage found"), said in log) == (status, verdicts, True), log
