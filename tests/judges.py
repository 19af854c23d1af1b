"""Run the scripts in `reference/` under the real frameworks, which `scripts/test` installs."""

import os
import subprocess
import sysconfig
from pathlib import Path

from tests.corpus import ROOT

ORACLES = Path(os.environ.get("CKPTTOOL_ORACLES", ROOT / ".oracles"))
REFERENCE = ROOT / "tests" / "reference"
OUR_PATHS = os.pathsep.join([str(ROOT), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")])
"""Where a judge that calls ckpttool from inside its job finds it."""


def run_reference(framework, script, *args):
    """`framework` is a launcher that `reference/setup` writes, such as `deepspeed` or `megatron-0.21`."""
    launcher = ORACLES / framework
    assert launcher.exists(), f"{launcher} is missing; run scripts/test, or set CKPTTOOL_ORACLES"
    command = [launcher, REFERENCE / script, *args]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=1500, check=False)


def judge(framework, script, *args):
    """Fail the test unless the script exits 0. Returns what it printed."""
    done = run_reference(framework, script, *args)
    assert done.returncode == 0, f"{script} {' '.join(map(str, args))}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout
