"""Runs a module of scenarios on gloo ranks. Each rank writes its results to `<rank>.json`."""

import json
import subprocess
import sys

from tests.corpus import ROOT


def results_of(module, scratch, *arguments):
    """Returns a function that gives each rank's result of a scenario, or of a part of one."""
    command = [sys.executable, "-m", f"tests.operations.load_into.{module}", scratch, *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    found = [json.loads(file.read_text()) for file in sorted(scratch.glob("[0-9].json"))]
    assert found
    return lambda name, part=None: [own[name] if part is None else own[name][part] for own in found]
