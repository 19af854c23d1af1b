"""Every file of a save is opened once, or is named in the report."""

import json
import pickle
import random
from base64 import b64decode
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors import safe_open

import ckpttool
from ckpttool import Part
from ckpttool.containers import text
from ckpttool.containers.torch import read as torch_read
from ckpttool.discovery.locate import locate
from ckpttool.discovery.saves import documents
from ckpttool.discovery.saves.save import read_save
from ckpttool.engine.fetch import fetch
from ckpttool.formats.base import ReadOptions
from ckpttool.formats.common.json_state import from_json, to_json
from tests import damage
from tests.corpus import FIXTURES, case, writable_copy
from tests.discovery import layouts
from tests.discovery.layouts import LLAMA, cut, edit, save_dcp, write

NAN = float("nan")


def found(save):
    return [(f.code.value, f.file.removeprefix(f"{save}/")) for f in ckpttool.verify(save).findings]


@pytest.fixture
def megatron(tmp_path):
    save = writable_copy(layouts.MEGATRON, tmp_path / "iter_0000003")
    save_dcp({"amax": torch.ones(40, 40)}, save / "modelopt_state")
    write(save / "modelopt_state/common.pt", {"scales": torch.ones(40, 40)})
    return save


@pytest.mark.parametrize("name", ["modelopt_state/common.pt", "modelopt_state/__0_0.distcp"])
def test_a_container_that_a_reader_only_carries_along_is_checked(name, megatron, tmp_path):
    report = ckpttool.verify(megatron)
    assert (report.findings, name in report.not_understood) == ((), True)
    damage.flip(megatron / name, (megatron / name).read_bytes().index(torch.ones(8).numpy().tobytes()) + 64)
    assert found(megatron) == [("checksum-mismatch", name)]
    with pytest.raises(ckpttool.DamagedError, match="CRC"):
        ckpttool.reshard(megatron, tmp_path / "out", dp=2)
    cut(megatron / name)
    assert ("file-short", name) in found(megatron)


def test_a_carried_file_has_no_nan_and_is_of_a_known_kind(megatron):
    edit(megatron / "modelopt_state/common.pt", lambda saved: saved["scales"].fill_(NAN))
    (megatron / "modelopt_state/blob").write_bytes(b"\x01\x02")
    assert found(megatron) == [
        ("value-nonfinite", "modelopt_state/common.pt"),
        ("file-unchecked", "modelopt_state/blob"),
    ]
    assert ckpttool.verify(megatron).unchecked == ("modelopt_state/blob",)


def test_nemos_context_is_checked(tmp_path):
    writable_copy(layouts.MEGATRON, tmp_path / "weights")
    (tmp_path / "context").mkdir()
    (tmp_path / "context/io.pkl").write_bytes(pickle.dumps({"steps": list(range(40))}))
    assert found(tmp_path) == []
    cut(tmp_path / "context/io.pkl")
    assert [file for _, file in found(tmp_path)] == ["context/io.pkl"]


@pytest.mark.slow
def test_no_format_has_its_own_files_taken_for_unknown_ones():
    for path in sorted(FIXTURES.glob("*/*/checkpoint")):
        for component in read_save(locate(path), ReadOptions(resolve=False)).components:
            carried = [file.path for own in component.carried if not own.dialect for file in own.files]
            assert (carried, list(component.unchecked)) == ([], [])


def test_skipped_folders_are_named(tmp_path, run):
    save = case("hf/qwen3").copy(tmp_path)
    write(save / ".git/lfs/object.pt", {})
    write(save / "logs/wandb/run.json", {})
    assert ckpttool.verify(save).skipped == (".git", "logs/wandb")
    assert "Skipped, as they hold no state: .git, logs/wandb" in run("verify", save).stdout


@pytest.mark.parametrize("store", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_numpys_files_are_containers(store, order, tmp_path):
    save, values = case("hf/qwen3").copy(tmp_path), np.random.default_rng(0).random((30, 20)).copy(order)
    store(save / "ema", values)
    (file,) = save.glob("ema.*")
    report = ckpttool.verify(save)
    assert (report.findings, report.unchecked, report.not_understood[0]) == ((), (), file.name)
    (tensor,) = read_save(locate(save), ReadOptions()).main.checkpoint.role("extra").values()
    assert np.array_equal(fetch(tensor.array), values)
    if file.suffix == ".npz":
        damage.flip(file, 2000)
        assert not ckpttool.verify(save)
    cut(file)
    assert found(save) == [("file-short", file.name)]
    values[3, 4] = NAN
    store(save / "ema", values)
    assert found(save) == [("value-nonfinite", file.name)]


def test_numpys_objects_are_never_unpickled(tmp_path):
    save = case("hf/qwen3").copy(tmp_path)
    np.save(save / "things", np.array([{}], object))
    assert found(save) == [("file-unchecked", "things.npy")]


@pytest.mark.parametrize(
    ("content", "code"),
    [
        ({"slow": torch.full((5, 7), NAN)}, "value-nonfinite"),
        ({"flat": torch.full((5000,), NAN)}, "value-nonfinite"),
        ({"log_alpha": torch.nn.Parameter(torch.tensor(NAN))}, "value-nonfinite"),
        ({"losses": torch.full((5000,), NAN)}, "value-nonfinite-unclassed"),
        ({"last": torch.full((3,), NAN)}, "value-nonfinite-unclassed"),
    ],
)
def test_nan_fails_in_what_is_not_understood_and_may_be_trained(content, code, tmp_path):
    save = case("hf/qwen3").copy(tmp_path)
    write(save / "hook.pt", content)
    assert found(save) == [(code, "hook.pt")]


def test_no_file_is_parsed_twice(monkeypatch):
    parsed = Counter()

    def counting(module, name, path_of):
        inner = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: parsed.update([path_of(*args)]) or inner(*args))

    counting(torch_read, "unpickle", lambda data, path, *_: path)
    for module in (text, documents):
        counting(module, "read_any_json", lambda file: file.path)
    ckpttool.verify(LLAMA, previous=())
    of_the_save = {path: count for path, count in parsed.items() if path.startswith(str(LLAMA))}
    assert of_the_save == {str(file): 1 for file in LLAMA.iterdir() if file.suffix != ".safetensors"}


@pytest.mark.parametrize("to", ["torch", "safetensors", "hdf5"])
def test_an_export_of_a_trainers_save_has_its_scheduler_and_generators(to, tmp_path):
    report = ckpttool.convert(LLAMA, tmp_path / "first", to)
    assert {part.value for part, outcome in report.resume.items() if outcome.fate != "kept"} == {"data"}
    assert ckpttool.verify(tmp_path / "first", resumable=True).resume[Part.RNG]
    changes = ckpttool.diff(LLAMA, tmp_path / "first")
    assert changes and not {"scheduler", "rng"} & set(changes.not_compared)
    earlier = ckpttool.diff(LLAMA.with_name("checkpoint-4"), tmp_path / "first", only="state")
    assert "scheduler.last_epoch" in [change.path for change in earlier.state]

    ckpttool.convert(tmp_path / "first", tmp_path / "second", "safetensors")
    with safe_open(tmp_path / "second", "pt") as file:
        notes = json.loads(file.metadata()["ckpttool"])
    assert notes["scheduler"] == torch.load(LLAMA / "scheduler.pt")
    saved = torch.load(LLAMA / "rng_state.pth", weights_only=False)
    assert b64decode(notes["rng"]["rng.cpu"]["$array"][2]) == saved["cpu"].numpy().tobytes()
    assert b64decode(notes["rng"]["rng.numpy"]["$tuple"][1]["$array"][2]) == saved["numpy"][1].tobytes()
    random.Random().setstate(state := from_json(notes["rng"]["rng.python"]))
    assert state == saved["python"]


def test_a_scheduler_with_a_pickled_object_is_reported_as_dropped(tmp_path):
    save = writable_copy(LLAMA, tmp_path / "checkpoint-6")
    edit(save / "scheduler.pt", lambda saved: saved.update(curve=torch.nn.ReLU()))
    outcome = ckpttool.convert(save, tmp_path / "out", "torch").resume[Part.SCHEDULER]
    assert (outcome.fate, "pickled object" in outcome.note) == ("dropped", True)


def test_state_keeps_its_types_as_json():
    state = {"milestones": {3: 1, (1, 2): b"\x00"}, "$tuple": [(), None, float("inf")]}
    assert from_json(json.loads(json.dumps(to_json(state)))) == state
