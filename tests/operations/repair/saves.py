"""Damage for the tests of repair and salvage."""

from pathlib import Path

import pytest

import ckpttool
from tests import damage
from tests.corpus import case, snapshot

FRAMEWORKS = ("dcp/fsdp2-dp2-tp2", "deepspeed/zero2_bf16_dp2", "megatron/v021-llama-tp2-pp2", "nanotron/v12-tp2-pp2")
OTHERS = ("deepspeed/hf_trainer_zero3_dp2", "megatron/v021-legacy-tp2-pp2", "fsdp_ranks/fsdp2-dp3", "hf/llama-sharded")


def each(*names):
    return pytest.mark.parametrize("name", names)


def sealed(name, scratch, **options):
    """The folder of a sealed copy's step, and its files."""
    home = Path(ckpttool.verify(case(name).copy(scratch), seal=True, **options).seal_written).parent
    return home, snapshot(home)


def largest(home):
    """The save's own files."""
    files = (path for path in home.rglob("*") if path.is_file() and "ckpttool" not in path.name)
    return sorted(files, key=lambda path: (-path.stat().st_size, path))


def cut(path):
    data = path.read_bytes()
    damage.rewrite(path, data[: len(data) * 2 // 3])


def scribble(path, offset=None, length=4):
    """Changes every byte of a range, so that no single flipped bit explains it."""
    data = bytearray(path.read_bytes())
    at = len(data) // 2 if offset is None else offset
    data[at : at + length] = bytes(byte ^ 0x15 for byte in data[at : at + length])
    damage.rewrite(path, data)


FAULTS = {"lost": Path.unlink, "cut": cut, "scribbled": scribble}
