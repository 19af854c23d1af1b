"""Run several commands of the scripts in this folder, paying for the imports once.

    batch.py COMMANDS.json      {"label": ["resume.py", "checkpoint", "--case", ...], ...}

Prints `label: exit status` after each command's own output. Exit 0 if all of them ran, whatever their status.
"""

from __future__ import annotations

import json
import multiprocessing
import runpy
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


def run(command: list[str]) -> None:
    sys.argv = [str(HERE / command[0]), *command[1:]]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    runpy.run_path(sys.argv[0], run_name="__main__")


def main() -> None:
    commands = json.loads(Path(sys.argv[1]).read_text())
    scripts = {command[0] for command in commands.values()}
    if "titan.py" in scripts:
        import titan

        titan.import_torchtitan()
    else:
        import llama_job  # noqa: F401
    if any(script.endswith("check_lora.py") for script in scripts):
        import peft  # noqa: F401
    for label, command in commands.items():
        process = multiprocessing.get_context("fork").Process(target=run, args=(command,))
        process.start()
        process.join()
        print(f"\n{label}: exit {process.exitcode}", flush=True)


if __name__ == "__main__":
    main()
