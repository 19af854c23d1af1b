"""Installed outside the checkout, with no torch, the command does its whole job. And the demo runs."""

import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

import ckpttool
from tests import damage, manual
from tests.corpus import ROOT, case, differing, raw_tensors

pytestmark = pytest.mark.slow


def call(*command, expected=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == expected, f"{command}\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}"
    return done.stdout


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """A virtual environment, and a git repository of the package as it stands in the work tree."""
    scratch = tmp_path_factory.mktemp("installed")
    call(sys.executable, "-m", "venv", scratch / "venv")
    shutil.copytree(ROOT / "ckpttool", scratch / "repo/ckpttool")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, scratch / "repo")
    git = ["git", "-C", scratch / "repo", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Package"]):
        call(*git, *arguments)
    return scratch


def check_types(python, scratch):
    """A user's mypy, which sees only the installed package, must flag the marked lines and no other."""
    script = [
        "import ckpttool",
        f"from ckpttool import {', '.join(ckpttool.__all__)}",
        "fine: bool = ckpttool.verify('run', quick=True).ok and ckpttool.verify_all('run', quick=True).ok",
        "step: str = ckpttool.inspect('run').step  # wrong",
        "ckpttool.reshard('run', 'out', dp='2')  # wrong",
        "ckpttool.watch('run', sael=True)  # wrong",
        "ckpttool.verfy  # wrong",
    ]
    (scratch / "user.py").write_text("\n".join(script))
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "user.py"]
    said = call(*mypy, expected=1, cwd=scratch, env={k: v for k, v in os.environ.items() if k != "PYTHONPATH"})
    flagged = {int(number) for number in re.findall(r"^user.py:(\d+): error", said, re.MULTILINE)}
    assert flagged == {number for number, line in enumerate(script, 1) if line.endswith("# wrong")}, said


def follow_the_guides(tool, scratch):
    """Their Python needs a framework, so `conformance/test_guard.py` runs that."""

    def run(*arguments):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run([tool, *arguments], cwd=folder, env={}, text=True, check=False, **streams)
        return SimpleNamespace(exit_code=done.returncode, output=done.stdout)

    assert len(manual.GUIDES) == 6
    for page in manual.GUIDES:
        manual.make_examples(folder := scratch / page)
        manual.follow(manual.PAGES[page], run)
        for script in manual.blocks(manual.PAGES[page], "bash"):
            assert (
                manual.launch(script, folder, tool.parent)
                == "crashed/global_step7\ntrain.py --save crashed --load crashed\n"
            )


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_does_the_main_job(origin, environment, tmp_path):
    python, tool = environment / "venv/bin/python", environment / "venv/bin/ckpttool"
    requirement = f"git+file://{environment / 'repo'}"
    if origin == "wheel":
        call(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", environment / "repo")
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    call(python, "-m", "pip", "uninstall", "--yes", "ckpttool")
    call(python, "-m", "pip", "install", requirement)
    call(python, "-c", "import torch", expected=1, cwd=tmp_path)
    assert len(list(environment.glob("venv/lib/*/site-packages/ckpttool/py.typed"))) == 1
    if origin == "wheel":
        check_types(python, tmp_path)
        follow_the_guides(tool, tmp_path)

    zero = case("deepspeed/zero2_bf16_dp2")
    for command in (
        ["reshard", zero.checkpoint, "dp3", "--dp", 3],
        ["convert", "dp3", "x.h5", "--to", "hdf5"],
        ["convert", "x.h5", "x.safetensors", "--to", "safetensors"],
        ["reshard", case("dcp/zstd-dp2").checkpoint, "tp2", "--dp", 2, "--tp", 2],
        ["convert", case("megatron/v021-llama-tp2-pp2").checkpoint, "hf", "--to", "hf"],
        [
            "convert",
            case("nanotron/v12-tp2-pp2").checkpoint,
            "megatron",
            "--to",
            "megatron",
            "--allow-loss",
            "scheduler",
        ],
        *(["verify", name] for name in ("dp3", "tp2", "hf", "megatron")),
    ):
        call(tool, *command, cwd=tmp_path)
    assert differing(raw_tensors(tmp_path / "x.safetensors"), zero.truth()) == []
    spot = damage.spots(tmp_path / "tp2", "model")[0]
    damage.flip(spot.path, spot.offset)
    assert spot.key in call(tool, "verify", "tp2", expected=1, cwd=tmp_path)


def test_the_demo_tells_its_story():
    printed = call(ROOT / "scripts/demo")
    for line in ("dcp.load raised nothing", "does not match its CRC-32 (model/lm_head.weight)", "Equal: 84 tensors"):
        assert line in printed
    assert printed.count("No damage found.") == 4
