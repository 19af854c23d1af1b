"""Many judged runs of the scripts in `reference/dcp`, in one process."""

import json
import re

from tests.judges import run_reference


def run_batch(framework, commands, scratch, script="dcp/batch.py"):
    """{label: (exit status, what the batch printed)}"""
    (scratch / "commands.json").write_text(json.dumps({k: list(map(str, v)) for k, v in commands.items()}))
    done = run_reference(framework, script, scratch / "commands.json")
    assert done.returncode == 0, done.stderr[-3000:]
    found = re.findall(r"(.*?)^(\S+): exit (-?\d+)$", done.stdout, re.DOTALL | re.MULTILINE)
    return {label: (int(status), f"{printed}\n{done.stderr[-3000:]}") for printed, label, status in found}


def assert_exit(results, label, expected=0):
    status, printed = results[label]
    assert status == expected, printed
