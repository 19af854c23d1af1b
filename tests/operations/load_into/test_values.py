"""Values that are no tensors. What the real `dcp.load` restores is right."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import os
import pathlib
import pickle
import random
import types
import uuid

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckpttool
from tests import damage

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:TypedStorage", "ignore:Detected"
)
Point = collections.namedtuple("Point", "x y")
CALLS = []


class Phase(enum.Enum):
    WARM = "warm"
    DECAY = "decay"


class Flags(enum.IntFlag):
    A = 1
    B = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    width: int


@dataclasses.dataclass(slots=True)
class Slotted:
    width: int


@dataclasses.dataclass
class Config:
    @dataclasses.dataclass
    class Inner:
        rate: float

    inner: Inner
    phase: Phase
    more: object = None


class History(list):
    pass


class Options(dict):
    pass


class Watchful:
    def __init__(self, count):
        CALLS.append("init")
        self.count, self.itself = count, self

    def __setattr__(self, name, value):
        CALLS.append("setattr")
        super().__setattr__(name, value)


class Restored:
    def __init__(self):
        self.count = 1

    def __setstate__(self, state):
        CALLS.append("setstate")


class Calling:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def note(*_):
    CALLS.append("function")


def used(generator):
    generator.standard_normal(3)
    return generator


def both(tmp_path, saved, current):
    """What `load_into` and `dcp.load` leave under the key."""
    dcp.save({"w": torch.ones(2), "value": saved}, checkpoint_id=tmp_path)
    ours, theirs = ({"w": torch.zeros(2), "value": current} for _ in range(2))
    ckpttool.load_into(ours, tmp_path)
    dcp.load(theirs, checkpoint_id=tmp_path)
    return ours["value"], theirs["value"]


LIBRARY = [
    argparse.Namespace(lr=0.1, out=pathlib.Path("/a/b"), dtype=torch.bfloat16, kind=int, text=str),
    types.SimpleNamespace(a=[1]),
    pathlib.PurePosixPath("a/b"),
    datetime.datetime(2026, 1, 2, 3, 4, 5, 6, datetime.timezone(datetime.timedelta(hours=2), "east")),
    (datetime.date(2026, 1, 2), datetime.time(3, 4)),
    (decimal.Decimal("1.50"), uuid.UUID(int=7), range(1, 9, 2), slice(1, None), torch.__version__),
    (collections.defaultdict(list, a=[1]), collections.defaultdict(int), collections.defaultdict(set)),
    (np.dtype("f2"), np.float32, np.str_("ab"), np.str_(""), np.array(["a", "bc"]), np.array([1j]), np.zeros((0, 2))),
    np.asfortranarray(np.arange(6).reshape(2, 3)),
    np.array([[1, "a"], [None, (2,)]], object, order="F"),
]


@pytest.mark.parametrize("value", LIBRARY, ids=lambda value: type(value).__name__)
def test_values_of_the_libraries_come_back_whatever_the_job_holds(tmp_path, value):
    ours, theirs = both(tmp_path, value, None)
    assert (type(ours), repr(ours)) == (type(theirs), repr(theirs))


@pytest.mark.parametrize("bits", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
def test_numpys_generators_go_on_where_they_were(tmp_path, bits):
    saved = tuple(used(kind(getattr(np.random, bits)(1))) for kind in (np.random.Generator, np.random.RandomState))
    ours, theirs = both(tmp_path, saved, None)
    assert [own.standard_normal(3).tolist() for own in ours] == [own.standard_normal(3).tolist() for own in theirs]
    assert ours[0].spawn(1)[0].random() == theirs[0].spawn(1)[0].random()


def test_the_generators_of_python_and_torch_go_on_too(tmp_path):
    saved = random.Random(1), torch.Generator().manual_seed(1)
    saved[0].gauss(), torch.rand(3, generator=saved[1])
    ours, theirs = both(tmp_path, saved, None)
    assert ours[0].gauss() == theirs[0].gauss()
    assert torch.equal(torch.rand(3, generator=ours[1]), torch.rand(3, generator=theirs[1]))


@pytest.mark.parametrize(
    ("saved", "current"),
    [
        (Phase.DECAY, Phase.WARM),
        (Flags.A | Flags.B, Flags.A),
        (Point(1, (2,)), Point(0, 0)),
        (Frozen(3), Frozen(0)),
        (Slotted(3), Slotted(0)),
        (Config(Config.Inner(0.1), Phase.DECAY, pathlib.Path("a")), Config(Config.Inner(0), Phase.WARM)),
        (Slotted((torch.nn.GELU, note)), Slotted([note, torch.nn.GELU])),
        ((History([1, 2]), Options(a=Frozen(1))), (History(), Options(b=Frozen(0)))),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_class_of_the_jobs_own_value_is_made(tmp_path, saved, current):
    ours, theirs = both(tmp_path, saved, current)
    assert pickle.dumps(ours) == pickle.dumps(theirs)
    with pytest.raises(ckpttool.UnsupportedError, match=r"value holds a pickled .*the job's state has none"):
        both(tmp_path, saved, None)


def test_no_method_of_such_a_class_runs(tmp_path):
    dcp.save({"w": torch.ones(2), "value": Watchful(3)}, checkpoint_id=tmp_path)
    state = {"w": torch.zeros(2), "value": Watchful(0)}
    CALLS.clear()
    ckpttool.load_into(state, tmp_path)
    assert (state["value"].count, state["value"].itself, CALLS) == (3, state["value"], [])


@pytest.mark.parametrize(
    ("saved", "current"),
    [
        (Restored(), Restored()),
        (Calling(Watchful, (1,)), Watchful(0)),
        (Calling(note, ()), note),
        (Calling(os.getcwd, ()), None),
        (functools.partial(note, 1), functools.partial(note)),
        ((collections.defaultdict(note),), note),
    ],
    ids=["setstate", "constructor", "own function", "other function", "partial", "factory"],
)
def test_what_needs_a_call_is_refused_before_a_tensor_changes(tmp_path, saved, current):
    dcp.save({"w": torch.ones(2), "value": saved}, checkpoint_id=tmp_path)
    CALLS.clear()
    with pytest.raises(ckpttool.UnsupportedError, match=r"^value "):
        ckpttool.load_into(state := {"w": torch.zeros(2), "value": current}, tmp_path)
    assert not CALLS
    assert not state["w"].any()


def test_a_part_of_a_storage_inside_a_value_is_checked_too(tmp_path):
    order = torch.arange(1000, 2000)
    torch.save({"model": {"w": torch.ones(2)}, "pair": (order[:10], 3)}, path := tmp_path / "state.pt")
    damage.flip(path, path.read_bytes().index(order.numpy().tobytes()))
    with pytest.raises(ckpttool.DamagedError, match="CRC-32"):
        ckpttool.load_into(state := {"model": {"w": torch.zeros(2)}, "pair": None}, path)
    assert state["pair"] is None


def test_a_checkpoint_may_have_no_tensor_if_the_job_has_none(tmp_path):
    dcp.save({"step": 3, "dataloader": {"at": 5}}, checkpoint_id=tmp_path)
    ckpttool.load_into(state := {"step": 0, "dataloader": {"at": 0}}, tmp_path)
    assert state == {"step": 3, "dataloader": {"at": 5}}
