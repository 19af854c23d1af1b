"""Healthy files that come close to a guard are read, and written back as they were."""

import pickle

import pytest
import torch

import ckpttool
from ckpttool.containers.pickle.inert import instance
from ckpttool.containers.pickle.plain import plain
from ckpttool.containers.pickle.read import unpickle
from ckpttool.containers.pickle.write import pickled

RANKS = tuple(range(16_384))


def specs(ranks, field):
    """As in one rank's file of Llama 3 405B, whose 1,137 DTensors refer to one mesh."""
    mesh = instance("torch.distributed.device_mesh", "DeviceMesh", {field: ranks})
    return [instance("torch.distributed.tensor._dtensor_spec", "DTensorSpec", {"mesh": mesh}) for _ in range(1137)]


@pytest.mark.parametrize("field", ["_flatten_rank_map", "_flatten_mesh_list"])
def test_every_dtensor_refers_to_a_mesh_of_all_ranks(field):
    read = unpickle(pickled(specs(RANKS, field)), "rank0")
    again = unpickle(pickled(read), "rank0")
    assert again[-1].fields["mesh"].fields[field] == RANKS
    assert plain(read) == plain(again) != plain(unpickle(pickled(specs(RANKS[::-1], field)), "rank0"))
    assert len(repr(read)) + len(repr(plain(read))) < 1 << 20


def test_a_mesh_excuses_nothing_but_integers():
    with pytest.raises(ckpttool.UnsupportedError, match="repeated by reference"):
        unpickle(pickled(specs(([0] * 100,) * 100, "_flatten_rank_map")), "rank0")


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_group_of_ranks_as_a_key(protocol):
    groups = {RANKS: "world", ("dp", RANKS[::8]): "dp", "all": {RANKS[:100]}}
    read = unpickle(pickle.dumps(groups, protocol), "groups")
    assert read == pickle.loads(pickled(read)) == groups


def test_a_long_key_beside_the_weights(tmp_path, run):
    torch.save({"model": {"weight": torch.ones(2)}, "groups": {RANKS[:128]: "dp"}}, tmp_path / "x.pt")
    assert run("verify", tmp_path / "x.pt").exit_code == 0
