"""A short, seeded run of each fuzzer in `scripts/`."""

import os
import subprocess
import sys

import pytest

from tests.corpus import ROOT

pytestmark = pytest.mark.slow


def fuzz(script, *options, cwd):
    environment = os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, ROOT / "scripts" / script, *options]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=cwd, env=environment)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


@pytest.mark.parametrize("parser", ["pickle", "zip", "safetensors", "slices", "manifest"])
def test_a_parser_survives_atheris(parser, tmp_path):
    pytest.importorskip("atheris")
    assert "Done 1500 runs" in fuzz("fuzz_parsers.py", parser, "-runs=1500", "-seed=1", cwd=tmp_path)


def test_the_commands_survive_changed_metadata(tmp_path):
    assert "12 checkpoints, 0 kinds" in fuzz("fuzz_checkpoints.py", "--trials=12", cwd=tmp_path)
