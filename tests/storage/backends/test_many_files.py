import subprocess
import sys

import pytest

from tests.corpus import case, differing, exported

pytestmark = pytest.mark.slow


def with_few_descriptors(*arguments):
    command = ["bash", "-c", 'ulimit -n 256; exec "$@"', "-", sys.executable, "-m", "ckpttool", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_thousands_of_rank_files_are_written_and_read_with_256_descriptors(tmp_path):
    source, wide, back = case("deepspeed/zero2_bf16_dp2"), tmp_path / "wide", tmp_path / "back"
    with_few_descriptors("reshard", source.checkpoint, wide, "--dp", 2048, "--workers", 8, "--allow-loss", "data")
    assert len(list(wide.rglob("*_optim_states.pt"))) == 2048
    with_few_descriptors("verify", wide, "--workers", 8)
    with_few_descriptors("reshard", wide, back, "--dp", 2, "--allow-loss", "data")
    assert differing(exported(back, tmp_path), source.truth()) == []
