"""No pickle runs code, and `inspect` says what it would have run. The code here only makes a folder, as a marker."""

import argparse
import copyreg
import io
import json
import os
import pickle
import pickletools
import sys
from contextlib import suppress

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint

import ckpttool
from ckpttool.containers.pickle.inert import named
from ckpttool.containers.pickle.read import unpickle
from ckpttool.containers.pickle.write import pickled
from ckpttool.core.errors import DamagedError
from tests.corpus import case, each, healthy_cases
from tests.hostile.files import edit_pickle, opcodes_of, replace_item, with_value

MKDIR = f"{os.mkdir.__module__}.mkdir"


class Call:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


class Marks:
    """Makes its marker through each hook that an unpickler calls."""

    def __new__(cls, path=None, *, keyword=None):
        if path or keyword:
            os.mkdir(path or keyword)
        return super().__new__(cls)

    def __setstate__(self, path):
        os.mkdir(path)

    append = add = __setstate__

    def __setitem__(self, path, _):
        os.mkdir(path)


@pytest.fixture
def marker(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "marking", argparse.Namespace(Marks=Marks))
    return tmp_path / "marker"


MARKS = b"cmarking\nMarks\n"
PROGRAMS = {
    "REDUCE": b"cos\nmkdir\n(V%s\ntR",
    "STACK_GLOBAL": b"Vos\nVmkdir\n\x93V%s\n\x85R",
    "INST": b"(V%s\nios\nmkdir\n",
    "OBJ": b"(cos\nmkdir\nV%s\no",
    "NEWOBJ": MARKS + b"V%s\n\x85\x81",
    "NEWOBJ_EX": MARKS + b")}Vkeyword\nV%s\ns\x92",
    "BUILD": MARKS + b")\x81V%s\nb",
    "APPEND": MARKS + b")\x81V%s\na",
    "APPENDS": MARKS + b")\x81(V%s\ne",
    "SETITEM": MARKS + b")\x81V%s\nNs",
    "SETITEMS": MARKS + b")\x81(V%s\nNu",
    "ADDITEMS": MARKS + b")\x81(V%s\n\x90",
    "EXT1": b"\x82\xf0V%s\n\x85R",
    "EXT2": b"\x83\xf0\x00V%s\n\x85R",
    "EXT4": b"\x84\xf0\x00\x00\x00V%s\n\x85R",
    "getattr": b"cbuiltins\ngetattr\ncbuiltins\n__import__\nVos\n\x85RVmkdir\n\x86RV%s\n\x85R",
    "a dotted name": b"Vpathlib\nVos.mkdir\n\x93V%s\n\x85R",
    "a method replaced": b"ccollections\nOrderedDict\n)R}Vappend\ncos\nmkdir\nsbV%s\na",
    "a tensor's rebuilder": b"ctorch._tensor\n_rebuild_from_type_v2\n(cos\nmkdir\nctorch\nTensor\nV%s\n\x85}tR",
}


@pytest.fixture
def extension():
    copyreg.add_extension("os", "mkdir", 0xF0)
    yield
    copyreg.remove_extension("os", "mkdir", 0xF0)


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_opcode_runs_code(name, marker, extension, run, tmp_path):
    program = PROGRAMS[name] % os.fsencode(marker)
    with suppress(Exception):  # some fail after their effect
        pickle.loads(b"\x80\x04" + program + b".")
    marker.rmdir()  # Python's own unpickler does make it
    path = with_value(tmp_path / "x.pt", b"\x80\x04" + program)
    for command in (["verify"], ["diff", path], ["convert", tmp_path / "out.pt", "--to", "torch"]):
        run(command[0], path, *command[1:])
    done = run("inspect", path)
    assert not marker.exists()
    assert ("invalid opcode" in done.stderr) if name.startswith("EXT") else ("unknown" in done.stdout)


def test_the_programs_use_every_opcode_that_can_name_or_call_something():
    used = {op.name for program in PROGRAMS.values() for op, _, _ in pickletools.genops(program % b"x" + b".")}
    anything = {op.name for op in pickletools.opcodes if op.stack_after[-1:] == [pickletools.anyobject]}
    harmless = {"DUP", "GET", "BINGET", "LONG_BINGET", "MEMOIZE", "PERSID", "BINPERSID"}
    assert anything - harmless <= used


def saved(value, **options):
    torch.save(value, out := io.BytesIO(), **options)
    return out.getvalue()


def with_attribute(call):
    tensor = torch.ones(1)
    tensor.note = call
    return tensor


HIDING_PLACES = {
    "bytes": pickle.dumps,
    "bytes of protocol 0": lambda call: pickle.dumps(call, 0),
    "bytes in bytes": lambda call: pickle.dumps([pickle.dumps(call)]),
    "a torch file in bytes": saved,
    "pickle.loads": lambda call: Call(pickle.loads, pickle.dumps(call)),
    "a storage": lambda call: Call(torch.storage._load_from_bytes, saved(call, _use_new_zipfile_serialization=False)),
    "an object array": lambda call: np.array([call], dtype=object),
    "a tensor's attribute": with_attribute,
    "a dict key": lambda call: {call: 1},
}


@pytest.mark.parametrize("place", HIDING_PLACES)
@pytest.mark.parametrize("zipped", [True, False])
def test_a_nested_call_is_listed_and_not_made(place, zipped, marker, tmp_path):
    state = {"weight": torch.ones(2), "extra": HIDING_PLACES[place](Call(os.mkdir, str(marker)))}
    torch.save(state, tmp_path / "x.pt", _use_new_zipfile_serialization=zipped)
    report = ckpttool.inspect(tmp_path / "x.pt", stats=True)
    assert ckpttool.verify(tmp_path / "x.pt").ok
    ckpttool.convert(tmp_path / "x.pt", tmp_path / "dcp", to="dcp")
    assert MKDIR in [name.name for name in report.pickled if not name.standard]
    assert not marker.exists()


def test_a_pickle_in_a_tensor_stays_data(marker, tmp_path):
    """Transformer Engine keeps its `_extra_state` so."""
    data = torch.frombuffer(bytearray(pickle.dumps(Call(os.mkdir, str(marker)))), dtype=torch.uint8)
    torch.save({"linear.weight": torch.ones(2), "linear._extra_state": data}, tmp_path / "x.pt")
    ckpttool.convert(tmp_path / "x.pt", tmp_path / "dcp", to="dcp")
    assert ckpttool.verify(tmp_path / "dcp").ok
    assert ckpttool.diff(tmp_path / "x.pt", tmp_path / "dcp").equal
    assert not marker.exists()


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("dcp/fsdp2-dp3", ".metadata"),
        ("dcp/accelerate-dp2", "random_states_1.pkl"),
        ("deepspeed/zero2_bf16_dp2", "*rank_1*optim_states.pt"),
        ("deepspeed/hf_trainer_zero3_dp2", "training_args.bin"),
        ("deepspeed/hf_trainer_zero3_dp2", "rng_state_1.pth"),
        ("megatron/v021-legacy-tp2-pp2", "mp_rank_01_001/model_optim_rng.pt"),
        ("nanotron/v12-tp1", "optimizer_pp*"),
        ("fsdp_ranks/fsdp2-dp3", "extra_state*rank_2.pt"),
    ],
)
def test_inspect_names_a_call_and_its_file(name, pattern, marker, run, tmp_path):
    root = case(name).copy(tmp_path)
    path, call = next(root.rglob(pattern)), named("os", "mkdir")(str(marker))
    edit_pickle(path, lambda value: getattr(value, "state", value).update(note=call))
    (line,) = [line for line in run("inspect", root).stdout.splitlines() if line.startswith("  unknown")]
    assert "os.mkdir" in line and path.name in line
    first, second, *_ = json.loads(run("inspect", root, "--json").stdout)["pickled"]
    assert first == {"name": "os.mkdir", "standard": False, "files": [str(path)]}
    assert second["standard"]
    run("verify", root)
    assert not marker.exists()


def test_inspect_opens_the_objects_that_megatron_loads_lazily(marker, tmp_path):
    root = case("megatron/v021-llama-tp2-pp2").copy(tmp_path)
    step = root / "iter_0000003"
    keys = unpickle((step / ".metadata").read_bytes(), "index").fields["state_dict_metadata"]
    replace_item(step, [key for key in keys if key.startswith("rng_state")][-1], saved([Call(os.mkdir, str(marker))]))
    assert ckpttool.inspect(root).pickled[0].name == MKDIR
    assert not marker.exists()


def test_inspect_says_when_it_cannot_read_a_pickle(tmp_path):
    root = case("deepspeed/hf_trainer_zero3_dp2").copy(tmp_path)
    (root / "training_args.bin").write_bytes(b"\x80\x02\x82\x01.")
    assert ckpttool.inspect(root).pickled[0].name == "(unreadable)"


def test_an_unknown_record_is_written_back_and_is_still_listed(marker, tmp_path):
    root = case("deepspeed/zero2_bf16_dp2").copy(tmp_path)
    call = named("os", "mkdir")(str(marker))
    edit_pickle(next(root.rglob("*model_states.pt")), lambda value: value.update(note=call))
    ckpttool.reshard(root, tmp_path / "out", dp=3)
    assert not marker.exists()
    assert ckpttool.inspect(tmp_path / "out").pickled[0].name == "os.mkdir"
    torch.load(next((tmp_path / "out").rglob("*model_states.pt")), weights_only=False)
    assert marker.exists()


@pytest.mark.slow
@each(healthy_cases())
def test_what_the_frameworks_write_is_standard(case):
    assert [name.name for name in ckpttool.inspect(case.checkpoint).pickled if not name.standard] == []


def test_a_call_of_a_calls_result_is_written_back():
    data = b"\x80\x04cbuiltins\ngetattr\ncfractions\nFraction\nK\x01K\x03\x86RVas_integer_ratio\n\x86R)R."
    assert pickle.loads(pickled(unpickle(data, "p"))) == (1, 3)


def test_a_name_cannot_become_opcodes_when_it_is_written_back():
    name = opcodes_of("x\n0cos\nmkdir")
    with pytest.raises(DamagedError, match="line break"):
        unpickle(b"\x80\x04Vm\n" + name + b"\x93.", "p")


def test_a_frame_that_ends_inside_an_opcode_hides_nothing():
    """Given such a frame, Python's unpickler drops the frame's last bytes, and reads other opcodes than a scan does."""
    data = b"\x80\x04\x95" + (2).to_bytes(8, "little") + b"J\x00\x00\x00\x00."
    assert unpickle(data, "p") == 0


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_released_memo_entries_are_never_fetched(protocol):
    """With the byte of MEMOIZE in many arguments, and references that reach back over many frames."""
    things = [[str(n), n, 0x94949494 + n, "\x94" * (n % 3), (n, 0x94), n / 7] for n in range(30_000)]
    value = [things, things[::7], [thing[0] for thing in things[::11]]]
    found = unpickle(pickle.dumps(value, protocol), "p")
    assert found == value
    assert found[1][-1] is found[0][::7][-1]
    assert pickle.loads(pickled(found)) == value
