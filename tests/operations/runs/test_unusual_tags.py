"""Exit 1 from `latest` tells a script to start afresh, so a save that it passes over unseen must give exit 2."""

import shutil

import pytest

from tests.corpus import case


@pytest.mark.parametrize("tag", ["epoch1/step3", ".best"])
@pytest.mark.parametrize("with_older", [False, True])
def test_the_pointer_names_a_nested_or_hidden_save(tag, with_older, tmp_path, run):
    root = case("deepspeed/zero2_bf16_dp2").copy(tmp_path)
    shutil.copytree(root / "global_step3", root / tag)
    if not with_older:
        shutil.rmtree(root / "global_step3")
    (root / "latest").write_text(tag)
    assert run("verify", root).exit_code == 0
    result = run("latest", root, "--set-pointer")
    assert (result.exit_code, f"names {tag}" in result.stderr) == (2, True)
    assert (root / "latest").read_text() == tag
