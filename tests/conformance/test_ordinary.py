"""Everyday saves and accidents, each with the result that a user has a right to expect."""

import sys
from pathlib import Path

from tests.judges import judge


def test_ordinary_saves_and_accidents(tmp_path):
    said = judge("torch", "field/ordinary.py", tmp_path, "--check", Path(sys.executable).with_name("ckpttool"))
    assert said.splitlines()[-1] == "32 of 32"
