"""Run by a launcher, on each rank.

`as_rank.py batch JOBS.json` runs many commands in one group, to pay for starting it once.
`as_rank.py die ARGUMENTS` is ckpttool, except that rank 1 is killed after its first file while the others stay busy.
"""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from click.testing import CliRunner

from ckpttool import cli
from ckpttool.engine import write
from ckpttool.engine.distributed import nodes
from ckpttool.engine.distributed.launch import launch_of
from ckpttool.engine.distributed.team import CURRENT
from ckpttool.engine.walk import Walk


def batch(path):
    from ckpttool.engine.distributed.tree import TreeTeam

    CURRENT.set(team := TreeTeam(launch_of(os.environ)))
    nodes._PAUSES = ()  # a folder that is not shared would be waited for
    results, scanned, tasks = {}, [], Walk.tasks

    def noting(walk, source, contents):
        scanned.append(os.path.basename(source.path))
        return tasks(walk, source, contents)

    Walk.tasks = noting
    for name, job in json.loads(Path(path).read_text()).items():
        os.chdir(job["folders"][team.rank])
        scanned.clear()
        if job.get("child"):  # as a training job starts it: on one rank, while the others go on
            child = team.leads and subprocess.run(
                [sys.executable, "-m", "ckpttool", *job["arguments"]], text=True, capture_output=True
            )
            results[name] = {"exit": child.returncode, "stdout": child.stdout} if child else {}
        else:
            done = CliRunner().invoke(cli.cli, job["arguments"], catch_exceptions=False)
            results[name] = {"exit": done.exit_code, "stdout": done.stdout, "stderr": done.stderr}
            results[name]["scanned"] = list(scanned)
        team.failure, team._stopping = None, False
        team.exchange("the next job", None)
    Path(f"{path}.{team.rank}").write_text(json.dumps(results))
    team.leave()


def die():
    abreast = write._abreast

    def tasks(streams, width):
        yield from (task for _, task in next(iter(streams)))
        if (os.environ.get("RANK") or os.environ["SLURM_PROCID"]) == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        yield from itertools.repeat(lambda: time.sleep(0.01))

    write._abreast = lambda streams, width: tasks(s, width) if (s := list(streams)) else abreast(s, width)
    cli.main()


if __name__ == "__main__":
    batch(sys.argv[1]) if sys.argv.pop(1) == "batch" else die()
