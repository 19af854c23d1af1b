"""An optimizer is a table: another package adds one, and only `training/` knows the built-in ones."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.torch import save_file

import ckpttool
from ckpttool import Code, UnsupportedError, UsageError
from ckpttool.formats.nanotron.layout.architecture import FINAL_NORM
from ckpttool.training.optimizers import Optimizer, Slot, Words, register_optimizer, registry
from tests.corpus import FIXTURES
from tests.damage import read

TOY = Optimizer(
    "Toy",
    (Slot("velocity", moment=1), Slot("energy", moment=2, limit=100)),
    {"lr": 0.1, "friction": 0.5, "weight_decay": 0.0},
    {
        "torch": Words(),
        "deepspeed": Words(),
        "megatron": Words("toy", options={"friction": ("toy_friction",)}),
        "nanotron": Words("toy", options={"friction": ("toy_friction",)}),
    },
)
SLOTS = {"exp_avg": "velocity", "exp_avg_sq": "energy"}
TARGETS = {
    "dcp": ({"dp": 2}, {"dp": 3}),
    "deepspeed": ({"dp": 2, "zero_stage": 2}, {"dp": 3, "zero_stage": 3}),
    "megatron": ({"tp": 2}, {"tp": 1, "pp": 3}),
    "nanotron": ({"tp": 2}, {"tp": 1, "dp": 2, "zero_stage": 1}),
}


@pytest.fixture
def nothing_registered(monkeypatch):
    monkeypatch.setattr(registry, "_registered", [])
    registry._load_entry_points.cache_clear()
    yield
    registry._load_entry_points.cache_clear()


@pytest.fixture
def installed(nothing_registered, tmp_path, monkeypatch):
    """Installs a package whose entry point names `TOY`."""
    (info := tmp_path / "site/toy-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[ckpttool.optimizers]\ntoy = {__name__}:TOY\n")
    monkeypatch.syspath_prepend(info.parent)
    return info


@pytest.fixture(scope="module")
def adam_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("adam") / "run.safetensors"
    ckpttool.convert(FIXTURES / "nanotron/v12-tp2-pp2/checkpoint", path, to="safetensors", allow_loss="all")
    return path


def toy_run(adam_run, path, change=lambda tensors: None):
    """Writes a real run again, as if the toy had trained it with a friction of 0.25."""
    with safe_open(adam_run, "pt") as file:
        metadata, stored = file.metadata(), {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118

    def renamed(text):
        return re.sub(r"exp_avg(_sq)?", lambda match: SLOTS[match[0]], text)

    def with_friction(value):
        others = {key: value[key] for key in value.keys() - {"betas", "eps"}}
        return others | {"friction": 0.25} if "betas" in value else value

    notes = json.loads(renamed(metadata["ckpttool"]), object_hook=with_friction)
    tensors = {renamed(key): tensor for key, tensor in stored.items()}
    change(tensors)
    save_file(tensors, path, metadata | {"ckpttool": json.dumps(notes)})
    return path


def converted(source, destination, to):
    settings = {"global_batch_size": 12, "lr_decay_style": "constant"} if to == "megatron" else {}
    return ckpttool.convert(source, destination, to=to, allow_loss="all", settings=settings, **TARGETS[to][0])


def state_in(checkpoint):
    """Returns the sorted values of each slot, which no change of names or of layout alters, and the frictions."""
    with ckpttool.open(checkpoint) as opened:
        keys = {slot: [key for key in opened if key.startswith(f"{slot}/")] for slot in TOY.roles}
        values = {slot: np.sort(np.concatenate([opened[k].numpy().ravel() for k in own])) for slot, own in keys.items()}
    frictions = {state.settings.get("friction") for state in read(checkpoint).state.parameters.values()}
    return {slot: array.tobytes() for slot, array in values.items()}, frictions


@pytest.mark.parametrize("to", TARGETS)
def test_convert_reshard_and_verify_carry_an_added_optimizer(installed, adam_run, tmp_path, to):
    source = toy_run(adam_run, tmp_path / "toy.safetensors")
    report = converted(source, tmp_path / "converted", to)
    ckpttool.reshard(tmp_path / "converted", tmp_path / "resharded", allow_loss="all", **TARGETS[to][1])

    assert state_in(tmp_path / "resharded") == (state_in(source)[0], {0.25})
    assert not [finding for finding in ckpttool.verify(tmp_path / "resharded").findings if finding.failed]
    if to in ("megatron", "nanotron"):
        assert [value for key, value in report.launch.items() if key.endswith("toy_friction")] == [0.25]


@pytest.mark.parametrize(("value", "code"), [(-1.0, Code.VALUE_NEGATIVE_MOMENT), (1e3, Code.VALUE_EXTREME)])
def test_verify_holds_state_to_the_bounds_of_its_table(installed, adam_run, tmp_path, value, code):
    source = toy_run(adam_run, tmp_path / "toy.safetensors", lambda t: t[f"energy/{FINAL_NORM}"].fill_(value))
    assert code in {finding.code for finding in ckpttool.verify(source).findings}


def test_a_framework_that_lacks_the_optimizer_is_refused(nothing_registered, adam_run, tmp_path):
    register_optimizer(replace(TOY, frameworks={"torch": Words()}))
    with pytest.raises(UnsupportedError, match="the optimizer is Toy, which this target does not have"):
        converted(toy_run(adam_run, tmp_path / "toy.safetensors"), tmp_path / "converted", "deepspeed")


def test_an_entry_point_that_does_not_load_is_named(installed):
    (installed / "entry_points.txt").write_text("[ckpttool.optimizers]\ntoy = gone:TOY\n")
    with pytest.raises(UsageError, match="gone:TOY cannot be loaded"):
        registry.slot_named("velocity")


@pytest.mark.parametrize("change", [{"slots": ()}, {"slots": (Slot("master"),)}, {"hyperparameters": {"eps": 1}}])
def test_a_malformed_table_is_refused(nothing_registered, change):
    with pytest.raises(UsageError, match="Toy"):
        register_optimizer(replace(TOY, **change))


def test_only_training_names_the_state_of_adam():
    package = Path(ckpttool.__file__).parent
    modules = (path for path in package.rglob("*.py") if not path.is_relative_to(package / "training"))
    assert not [str(path) for path in modules if re.search(r"exp_avg|betas|beta[12]", path.read_text(), re.IGNORECASE)]
