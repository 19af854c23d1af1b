"""A save loses a file, is repaired from its parity, and the real framework resumes it with our files in the folder."""

import pytest

import ckpttool
from tests import damage
from tests.corpus import case
from tests.judges import judge

JOBS = {
    "dcp/fsdp2-dp3": ("torch", "dcp", "--dp 2"),
    "deepspeed/zero2_bf16_dp2": ("deepspeed", "deepspeed", ""),
    "megatron/v016-tied-tp2-dp2": ("megatron-0.16", "megatron", ""),
    "nanotron/v12-tp1": ("nanotron-0.4", "nanotron", ""),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_repaired_save_resumes(name, tmp_path, run):
    (launcher, folder, options), root = JOBS[name], case(name).copy(tmp_path)
    assert run("verify", root, "--seal", "--parity", 1).exit_code == 0
    damage.spots(root, "exp_avg")[-1].path.unlink()
    assert not ckpttool.verify(root)
    assert run("repair", root, "--yes").exit_code == 0
    assert list(root.rglob("*.ckpttool-parity"))
    judge(launcher, f"{folder}/resume.py", root, "--case", case(name).folder, *options.split())


def test_deepspeed_resumes_what_is_salvaged_from_a_cut_model_file(tmp_path, run):
    found = case("deepspeed/zero2_bf16_dp2")
    path = damage.spots(root := found.copy(tmp_path), "model")[0].path
    damage.rewrite(path, path.read_bytes()[:-9000])
    assert ckpttool.convert(root, tmp_path / "out", "deepspeed", dp=2, salvage=True).salvage.from_masters
    judge("deepspeed", "deepspeed/resume.py", tmp_path / "out", "--case", found.folder)
