"""A stand-in for `srun` on one node, for machines without Slurm. It does what srun's manual page says of these:

each task is the command itself, with the step's variables and its own pid in `SLURM_TASK_PID`; the tasks' output is
passed on; the exit status is the highest of theirs, or `SLURM_EXIT_ERROR` (1 by default) if srun itself fails.
"""

import argparse
import os
import signal
import sys


def start(command, rank, tasks):
    step = {"STEP_ID": os.getpid(), "STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": 1, "STEP_NODELIST": "localhost"}
    if (pid := os.fork()) == 0:
        for name, value in (step | {"PROCID": rank, "LOCALID": rank, "TASK_PID": os.getpid()}).items():
            os.environ[f"SLURM_{name}"] = str(value)
        os.execvp(command[0], command)
    return pid


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--ntasks", type=int, default=(allocated := int(os.environ["SLURM_NTASKS"])))
    parser.add_argument("--kill-on-bad-exit", action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not 0 < options.ntasks <= allocated:
        return int(os.environ.get("SLURM_EXIT_ERROR", 1))
    running, highest = {start(options.command, rank, options.ntasks) for rank in range(options.ntasks)}, 0
    while running:
        pid, status = os.wait()
        running.remove(pid)
        code = os.waitstatus_to_exitcode(status)
        highest = max(highest, code if code >= 0 else 128 - code)
        for other in running if code and options.kill_on_bad_exit else ():
            os.kill(other, signal.SIGKILL)
    return highest


if __name__ == "__main__":
    sys.exit(main())
