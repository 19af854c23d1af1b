"""Another package adds a format through an entry point, and every command then knows it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.corpus import ROOT, case, differing, exported

SOURCE = case("deepspeed/zero2_bf16_dp2")


def installed(folder, entry):
    """Returns a function that runs ckpttool where a package has this entry point."""
    (info := folder / "site/toy-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[ckpttool.formats]\ntoy = {entry}\n")
    path = os.pathsep.join(map(str, (ROOT, info.parent, Path(__file__).parent)))

    def ckpttool(*words):
        command = [sys.executable, "-m", "ckpttool", *map(str, words), "--json"]
        done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
        return done.returncode, json.loads(done.stdout), done.stderr

    return ckpttool


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    ckpttool = installed(folder, "toy_format:Toy")
    code, report, _ = ckpttool("convert", SOURCE.checkpoint, folder / "step-3", "--to", "toy", "--allow-loss", "all")
    assert (code, report["format"]) == (0, "toy")
    return ckpttool, folder / "step-3"


def test_a_run_goes_through_it_bit_for_bit(toy, tmp_path):
    ckpttool, save = toy
    assert ckpttool("convert", save, tmp_path / "zero", "--to", "deepspeed", "--dp", "2", "--zero-stage", "2")[0] == 0
    assert differing(exported(tmp_path / "zero", tmp_path), SOURCE.truth()) == []


def test_latest_passes_over_a_damaged_save_of_it(toy, tmp_path):
    ckpttool, save = toy
    for step in (3, 4):
        shutil.copytree(save, tmp_path / f"step-{step}")
    (tmp_path / "step-4/0.raw").write_bytes(b"\xff" * (save / "0.raw").stat().st_size)
    code, report, _ = ckpttool("latest", tmp_path)
    assert (code, report["path"]) == (0, str(tmp_path / "step-3"))
    assert [save["state"] for save in report["passed_over"]] == ["damaged"]


def test_a_broken_package_is_named_and_stops_no_command(tmp_path):
    code, _, said = installed(tmp_path, "no_such_module:Toy")("verify", SOURCE.checkpoint)
    assert code == 0
    assert "the format toy" in said and "no_such_module" in said
