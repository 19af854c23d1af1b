"""`--part`: one checkpoint in several folders."""

import json
import re
import shutil

import pytest

import ckpttool
from tests import damage
from tests.corpus import case, differing, exported, snapshot

ZERO = case("deepspeed/zero2_bf16_dp2")
_RANK = re.compile(r"(?:__|pp_rank_|tp-rank-|tp-)(\d+)")


def on_nodes(checkpoint, into, nodes=2):
    """Each rank's files on one node, and every other file on all."""
    folders = [into / f"node{node}" / "run" for node in range(nodes)]
    for path, data in snapshot(checkpoint).items():
        rank = _RANK.search(path.rpartition("/")[2])
        for folder in [folders[int(rank[1]) % nodes]] if rank else folders:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(data)
    return folders


@pytest.mark.parametrize(
    "name", ["dcp/fsdp2-dp3", "deepspeed/zero3_bf16_dp3", "megatron/v016-tied-tp2-dp2", "nanotron/v12-tp2-pp2"]
)
def test_the_parts_together_are_the_whole(name, tmp_path):
    first, second = on_nodes(case(name).checkpoint, tmp_path)
    assert not ckpttool.verify(first).ok
    report = ckpttool.verify(first, parts=second, seal=True)
    assert report.checks == ckpttool.verify(case(name).checkpoint).checks
    assert ckpttool.verify(second, parts=[first]).checks[ckpttool.Check.SEAL].status == "ok"
    assert differing(exported(first, tmp_path, parts=[second]), case(name).truth()) == []


def test_one_folder_alone_names_the_ranks_that_it_lacks(tmp_path, run):
    result = run("verify", on_nodes(case("dcp/fsdp2-dp3").checkpoint, tmp_path)[1])
    assert (result.exit_code, re.findall(r"rank (\d) of 3", result.stdout)) == (1, ["0", "2"])
    result = run("verify", on_nodes(ZERO.checkpoint, tmp_path / "zero")[0])
    assert (result.exit_code, "rank 1 of 2" in result.stdout) == (1, True)


def test_every_command_takes_parts(tmp_path, run):
    first, second = on_nodes(ZERO.checkpoint, tmp_path)
    assert run("inspect", first, "--part", second).exit_code == 0
    assert run("reshard", first, tmp_path / "out", "--part", second).exit_code == 0
    assert run("diff", first, tmp_path / "out", "--part", second).exit_code == 0
    assert run("diff", tmp_path / "out", first, "--part-b", second).exit_code == 0
    assert run("verify", first, "--part", second, "--part", second, "--part", ZERO.checkpoint).exit_code == 0


@pytest.mark.parametrize("name", ["latest", "global_step3/mp_rank_00_model_states.pt"])
@pytest.mark.parametrize("change", [lambda data: data[:-1], lambda data: data[:-1] + b"4"])
def test_copies_must_agree(name, change, tmp_path, run):
    first, second = on_nodes(ZERO.checkpoint, tmp_path)
    damage.rewrite(second / name, change((second / name).read_bytes()))
    (finding,) = json.loads(run("verify", first, "--part", second, "--json").stdout)["findings"]
    assert (finding["code"], finding["file"]) == ("parts-disagree", str(second / name))
    assert run("reshard", first, tmp_path / "out", "--part", second).exit_code == 1


def test_damage_is_named_in_its_own_part(tmp_path):
    root = ZERO.copy(tmp_path)
    spot = next(s for s in damage.spots(root, "exp_avg") if "rank_1" in s.path.name)
    damage.flip(spot.path, spot.offset)
    first, second = on_nodes(root, tmp_path)
    assert [f.file for f in ckpttool.verify(first, parts=second).findings] == [
        str(second / spot.path.relative_to(root))
    ]


def test_a_wrong_part_is_no_damage(tmp_path, run):
    first, second = on_nodes(ZERO.checkpoint, tmp_path)
    shutil.copytree(second, tmp_path / "before")
    refusals = {
        ("verify", first, "--part", tmp_path / "nowhere"): "no such file",
        ("verify", first, "--part", second / "latest"): "name each node's folder",
        ("verify", first, "--part", second / "global_step3"): "did you mean",
        ("reshard", first, second, "--force", "--part", second): "holds the source",
    }
    for arguments, cause in refusals.items():
        result = run(*arguments)
        assert (result.exit_code, cause in result.stderr) == (2, True)
    assert snapshot(second) == snapshot(tmp_path / "before")
