"""The frameworks are installed again when their list changes, and only then."""

import os
import shutil
import subprocess
from pathlib import Path

# It stands in for `python3 -m venv DIR`, and its `python` notes what pip is asked for.
PYTHON = """#!/bin/sh
mkdir -p "$3/bin" "$3/lib/python3/site-packages" "$3/../site/megatron-muon"
printf '#!/bin/sh\\necho "$@" >>asked\\n' >"$3/bin/python"
chmod +x "$3/bin/python"
"""


def test_a_package_that_is_added_reaches_an_existing_folder(tmp_path):
    for name in "setup", "sitecustomize.py":
        shutil.copy(Path(__file__).parents[1] / "reference" / name, tmp_path)
    (tmp_path / "python3").write_text(PYTHON)
    (tmp_path / "python3").chmod(0o755)
    setup, environment = tmp_path / "setup", os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}

    def installed():
        (tmp_path / "asked").write_text("")
        subprocess.run([setup, "oracles"], cwd=tmp_path, env=environment, check=True)
        return (tmp_path / "asked").read_text()

    assert "deepspeed" in installed() and not installed()
    setup.write_text(setup.read_text().replace(" einops ", " einops added "))
    assert " added " in installed() and not installed()
