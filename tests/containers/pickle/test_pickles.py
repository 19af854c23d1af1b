"""The inert reader and the writer, judged by Python's own pickle."""

import argparse
import collections
import datetime
import fractions
import os
import pickle
import random
import signal

import numpy as np
import pytest

from ckpttool.containers.pickle.inert import Inert, named
from ckpttool.containers.pickle.plain import plain
from ckpttool.containers.pickle.read import unpickle
from ckpttool.containers.pickle.write import pickled
from ckpttool.core.errors import DamagedError, UnsupportedError

VALUES = {
    "scalars": [
        None,
        True,
        0,
        255,
        65536,
        -1,
        -(2**31),
        2**70,
        -(2**2100),
        1.5,
        "naïve 🙂",
        "x" * 300,
        b"",
        b"\x00\xff",
    ],
    "containers": [(), (1,), (1, 2, 3, 4), {3}, frozenset("ab"), bytearray(b"ab"), {(1, 2): [{}]}, list(range(3000))],
    "objects": [argparse.Namespace(a=[1]), fractions.Fraction(1, 3), datetime.date(2020, 1, 2), signal.SIGTERM],
    "subclasses": [collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1]), collections.deque([1, 2])],
    "names": [set, collections.OrderedDict, os.path.join, np.dtype("<f4")],
    "many": [str(number) for number in range(1000)] * 2,
}


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_what_is_read_can_be_written_back(protocol):
    assert pickle.loads(pickled(unpickle(pickle.dumps(VALUES, protocol), "p"))) == VALUES


def test_numpy_arrays_shared_objects_and_cycles_survive():
    loop = [np.arange(5, dtype=np.uint32)]
    loop += [loop, loop[0]]
    again = pickle.loads(pickled(unpickle(pickle.dumps(loop, 2), "p")))
    assert again[1] is again
    assert again[2] is again[0]
    assert again[0].tolist() == [0, 1, 2, 3, 4]
    assert plain(unpickle(pickle.dumps(loop, 2), "p"))[1] == "(itself)"


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_call_is_recorded_and_not_made(protocol, tmp_path):
    call = MakesAFolder(tmp_path / "made")
    found = unpickle(pickle.dumps([call, np.array([call], dtype=object)], protocol), "p")
    assert isinstance(found[0], Inert)
    assert (found[0].origin.name, found[0].args) == ("mkdir", (call.path,))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("program", [b"(V%s\nios\nmkdir\n.", b"(cos\nmkdir\nV%s\no."], ids=["INST", "OBJ"])
def test_old_opcodes_make_no_call_either(program, tmp_path):
    assert unpickle(program % os.fsencode(tmp_path / "made"), "p").origin is named("os", "mkdir")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x80\x02Nr\xff\xff\xff\x7f.", "impossible memo index"),
        (b"Np4000000000\n.", "impossible memo index"),
        (b"\x80\x04\x8e" + (1 << 60).to_bytes(8, "little") + b".", "ends early"),
        (b"\x80\x04\x95" + (1 << 60).to_bytes(8, "little") + b"N.", "ends early"),
        (b"\x80\x02\x82\x01.", "invalid opcode"),
        (b"\x80\x02ca\nb\nN}X\x04\x00\x00\x00nameNs\x86b.", "not a valid pickle"),
        (b"\x80\x02ccollections\nOrderedDict\n}X\x05\x00\x00\x00buildNsb.", "tried to change a function"),
        (b"", "ends early"),
    ],
)
def test_impossible_streams_are_refused(data, cause):
    with pytest.raises(DamagedError, match=cause):
        unpickle(data, "p")


def test_a_flipped_bit_gives_a_value_or_a_clear_error():
    rng, data = random.Random(0), pickle.dumps({key: value[:20] for key, value in VALUES.items()}, 4)
    refused = 0
    for _ in range(1500):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        try:
            unpickle(bytes(damaged), "p")
        except DamagedError:
            refused += 1
        except UnsupportedError as error:  # a longer integer that happens to end where an opcode starts
            assert "bytes in an integer" in str(error)
    assert 0 < refused < 1500


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_large_memo_keeps_all_that_is_fetched(protocol):
    # 148 is the byte of MEMOIZE, and 106 that of LONG_BINGET.
    rows = [{"name": f"row {n}", "shape": (n, 148), "at": [n * 106]} for n in range(8000)]
    value = [*rows, *rows[::7], *(row["shape"] for row in rows[::11]), rows[-1]["at"]]
    found = unpickle(pickle.dumps(value, protocol), "x")
    assert found == value
    assert found[8001] is found[7] and found[-1] is found[7999]["at"]


def test_a_large_memo_may_not_be_numbered_in_two_ways():
    with pytest.raises(DamagedError, match="protocols are mixed"):
        unpickle(b"\x80\x04Nq\x05" + b"\x94" * 20_000 + b".", "x")
