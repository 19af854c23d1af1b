"""The ranks' connections, with a thread for each rank, on loopback."""

import math
import os
import pickle
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from ckpttool import Code, DamagedError, Finding, StorageError, UsageError
from ckpttool.engine.distributed import network, nodes, wire
from ckpttool.engine.distributed.launch import Launch
from ckpttool.engine.distributed.rendezvous import AbsentError
from ckpttool.engine.distributed.tree import TreeTeam
from ckpttool.engine.kernels import Deviation
from ckpttool.storage.commit.journal import Job
from ckpttool.storage.commit.staging import attached, staged
from ckpttool.storage.files import UnreachableError, entry_at
from tests.engine.distributed.test_ranks import free_port


def on_ranks(size, work, present=None, **settings):
    """What `work` returns or raises on each rank."""
    launch = Launch(0, size, 0, "127.0.0.1", int(free_port()), **settings)

    def as_rank(rank):
        try:
            result = work(team := TreeTeam(replace(launch, rank=rank)))
            team.leave()
        except (StorageError, UsageError) as error:
            return error
        return result

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(as_rank, present or range(size)))


def descriptors():
    return len(os.listdir("/dev/fd"))


@pytest.mark.parametrize("size", [3, 12, 48])
def test_a_rank_s_descriptors_do_not_grow_with_the_team(size, tmp_path):
    (tmp_path / "file").write_bytes(bytes(range(size)))
    file, before = entry_at(str(tmp_path / "file")), descriptors()

    def work(team):
        read = b"".join(team.read_from(rank, file, rank, rank + 1) for rank in range(size))
        assert (read, team.exchange("ranks", team.rank)) == (bytes(range(size)), list(range(size)))
        return team.told("count", descriptors), len(team._links.children)

    counts, children = zip(*on_ranks(size, work), strict=True)
    # A listener for each rank, both ends of each edge of the tree, the file, and a last answer that is being closed.
    assert counts[0] - before <= size + 2 * (size - 1) + 3
    assert max(children) <= 4


def test_the_loss_of_a_leaf_reaches_every_rank():
    def work(team):
        team.exchange("all are here", None)
        if team.rank == 11:
            team._links.parent.shutdown(socket.SHUT_RDWR)
        while True:
            team.exchange("more", None)

    assert {type(error) for error in on_ranks(12, work)} == {UnreachableError}


def test_unless_all_ranks_come_none_joins():
    errors = on_ranks(4, lambda team: "joined", present=[0, 1, 3], patience=1)
    assert {type(error) for error in errors} == {AbsentError}
    assert "rank 2 of 4" in str(errors[0])


def test_files_are_lent_to_the_team_alone(tmp_path):
    (tmp_path / "file").write_bytes(b"bytes")

    def work(team):
        other = team._links.addresses[1 - team.rank]
        with network.call(other, "another team's token", ("list", str(tmp_path))) as link, pytest.raises(OSError):
            wire.receive(link)
        with pytest.raises(StorageError, match="on the node of rank"):
            team.list_from(1 - team.rank, str(tmp_path / "nowhere"))
        return team.list_from(1 - team.rank, str(tmp_path))

    assert on_ranks(2, work) == [{"file": entry_at(str(tmp_path / "file"))}] * 2


def test_values_arrive_as_they_were_sent():
    finding = Finding(Code.FILE_MISSING, "is\nmissing", "caf\udce9", ("a",), (0, 1 << 70))
    value = [finding, {("a", 1): {b"\xff"}}, Counter(a=2), Deviation(np.int64(1), math.inf, np.float32(0.5)), None]
    arrived = wire.decoded(wire.encoded(value))
    assert (arrived, list(map(type, arrived))) == (value, list(map(type, value)))
    assert wire.decoded(wire.encoded(DamagedError(finding))).findings == (finding,)


@pytest.mark.parametrize("data", [pickle.dumps([1]), b'{"Path":"a"}', b'{"File":[["what",1]]}', b"{}", b"[" * 10**5])
def test_only_plain_data_of_known_types_is_taken(data):
    with pytest.raises(ValueError):
        wire.decoded(data)


@pytest.mark.parametrize("nocto", [False, True])
def test_a_cached_no_such_file_does_not_fail_the_check_for_a_shared_folder(nocto, tmp_path, monkeypatch):
    """The stand-in does as nfs(5) says: it denies a name until its folder is opened, or else for 60 seconds."""
    destination, job, slept, opened = str(tmp_path / "out"), Job("job", ["file"]), [], threading.Event()
    real_stat, real_open = os.stat, os.open

    def stat(path, **more):
        is_stale = sum(slept) < 60 and (nocto or not opened.is_set())
        if is_stale and str(path).startswith(f"{tmp_path}/.out"):
            raise FileNotFoundError(2, "No such file or directory")
        return real_stat(path, **more)

    def opening(path, *arguments, **more):
        if path == str(tmp_path):
            opened.set()
        return real_open(path, *arguments, **more)

    with pytest.raises(InterruptedError), staged(destination, job=job) as staging, monkeypatch.context() as client:
        client.setattr(os, "stat", stat)
        client.setattr(os, "open", opening)
        client.setattr(nodes.time, "sleep", slept.append)
        with pytest.raises(UsageError, match="not every rank sees"):
            attached(destination, job, staging.claim)
        with nodes.once_visible(destination, partial(attached, destination, job, staging.claim)):
            assert (sum(slept) >= 60) == nocto
        with pytest.raises(UsageError, match="not every rank sees"):
            nodes.wait_for(str(tmp_path / "on another node"))
        raise InterruptedError  # there is nothing to commit
