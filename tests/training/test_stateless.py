"""SGD without momentum keeps nothing but its groups. An optimizer that has lost its state must not pass for it."""

from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import ckpttool
from tests.corpus import case
from tests.discovery.layouts import edit
from tests.formats.deepspeed.files import edit as edit_ranks
from tests.training.test_torch_jobs import Job

WITH_MOMENTUM = partial(torch.optim.SGD, momentum=0.9)
ORDER = ["0.weight", "1.weight", "0.bias", "1.bias"]


def named(path, optimizer, change=lambda state: None):
    (job := Job(optimizer)).train()
    model, state = get_state_dict(job.model, job.optimizer)
    change(state["state"])
    torch.save({"model": model, "optimizer": state, "step": 4}, path)
    return path


def test_groups_without_shapes_are_named_by_the_user_and_never_guessed(tmp_path):
    expected = Job(torch.optim.SGD).save(source := tmp_path / "run.pt")
    with pytest.raises(ckpttool.UsageError, match="--param-order"):
        ckpttool.convert(source, tmp_path / "out", "dcp")
    ckpttool.convert(source, tmp_path / "out", "dcp", param_order=ORDER)
    ckpttool.convert(source, tmp_path / "zero", "deepspeed", param_order=ORDER)
    assert Job(torch.optim.SGD).resume(lambda state: dcp.load(state, checkpoint_id=tmp_path / "out")) == expected
    assert Job(torch.optim.SGD).resume(lambda state: ckpttool.load_into(state, tmp_path / "zero")) == expected


def test_one_group_of_all_parameters_needs_no_names(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 4}, tmp_path / "run.pt")
    ckpttool.convert(tmp_path / "run.pt", tmp_path / "out", "deepspeed")
    saved = torch.load(next(tmp_path.glob("out/*/*model_states.pt")))
    assert {name for group in saved["param_shapes"] for name in group} == dict(model.named_parameters()).keys()


def test_momentum_in_one_group_only_is_no_fault(tmp_path):
    def optimizer(groups, lr):
        return torch.optim.SGD([groups[0] | {"momentum": 0.9}, groups[1]], lr=lr)

    source = named(tmp_path / "run.pt", optimizer)
    assert not ckpttool.verify(source).findings
    ckpttool.convert(source, tmp_path / "out", "deepspeed")
    assert not ckpttool.verify(tmp_path / "out").findings
    with ckpttool.open(tmp_path / "out") as saved:
        assert {key for key in saved if "bias" in key} == {f"{r}/{n}" for r in ("model", "master") for n in ORDER[2:]}


def test_a_cast_keeps_the_masters(tmp_path):
    source = case("optimizers/plainsgd-dcp").checkpoint
    ckpttool.convert(source, tmp_path / "zero", "deepspeed", dtype="bfloat16")
    ckpttool.convert(tmp_path / "zero", tmp_path / "back", "dcp")
    assert ckpttool.diff(source, tmp_path / "back", only="model").equal


def test_only_like_can_show_that_a_listed_parameter_is_frozen(tmp_path):
    source = named(tmp_path / "run.pt", torch.optim.SGD)
    edit(
        part := named(tmp_path / "part.pt", torch.optim.SGD),
        lambda s: s["optimizer"]["param_groups"][1]["params"].pop(),
    )
    like = ckpttool.convert(part, tmp_path / "like", "deepspeed").destination
    report = ckpttool.convert(source, tmp_path / "out", "deepspeed", like=like)
    assert any("1.bias are taken to be frozen" in text for text in report.assumptions)


@pytest.mark.parametrize("to", ["dcp", "deepspeed", "trainer"])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, WITH_MOMENTUM, torch.optim.Adagrad])
def test_an_optimizer_that_has_lost_its_state_is_reported_and_refused(optimizer, to, tmp_path):
    source = named(tmp_path / "run.pt", optimizer, dict.clear)
    assert [finding.code.value for finding in ckpttool.verify(source).findings] == ["optimizer-state-partial"]
    with pytest.raises(ckpttool.UsageError, match=r"no moments|needs optimizer state"):
        ckpttool.convert(source, tmp_path / "out", to)


@pytest.mark.parametrize("to", ["dcp", "trainer"])
@pytest.mark.parametrize("name", ["sgd", "amsgrad"])
def test_masters_do_not_hide_lost_state(name, to, tmp_path):
    root = case(f"optimizers/{name}-zero2").copy(tmp_path)
    edit_ranks(
        root, "*optim_states.pt", lambda own: own["optimizer_state_dict"]["base_optimizer_state"]["state"].clear()
    )
    assert [finding.code.value for finding in ckpttool.verify(root).findings] == ["optimizer-state-partial"]
    with pytest.raises(ckpttool.UsageError, match="no moments"):
        ckpttool.convert(root, tmp_path / "out", to)


@pytest.mark.parametrize(
    ("optimizer", "key"),
    [(torch.optim.NAdam, "mu_product"), (partial(torch.optim.RMSprop, momentum=0.5), "momentum_buffer")],
)
def test_a_lost_part_of_the_state_is_reported_and_refused(optimizer, key, tmp_path):
    source = named(tmp_path / "run.pt", optimizer, lambda state: [own.pop(key) for own in state.values()])
    assert [finding.code.value for finding in ckpttool.verify(source).findings] == ["optimizer-state-partial"]
    with pytest.raises(ckpttool.UnsupportedError, match="lacks a part"):
        ckpttool.convert(source, tmp_path / "out", "dcp")


@pytest.mark.parametrize(
    "kinds", [("dcp", "zero2"), ("zero2", "dcp"), ("zero2", "zero2"), ("dcp", "dcp")], ids="-".join
)
@pytest.mark.parametrize("pair", ["plainsgd sgd", "sgd plainsgd", "plainsgd lion", "lion plainsgd", "nadam amsgrad"])
def test_a_job_on_another_optimizer_is_refused(pair, kinds, tmp_path):
    source, like = (
        case(f"optimizers/{name}-{kind}").checkpoint for name, kind in zip(pair.split(), kinds, strict=True)
    )
    with pytest.raises(ckpttool.UnsupportedError, match="the job's"):
        ckpttool.convert(source, tmp_path / "out", kinds[1].replace("zero2", "deepspeed"), like=like)


def plain_save(path, group, state):
    optimizer = {"state": state, "param_groups": [{"lr": 0.1, **group, "params": ["a.weight"]}]}
    torch.save({"model": {"a.weight": torch.ones(3, 4)}, "optimizer": optimizer, "step": 4}, path)
    return path


def test_an_optimizer_that_only_borrows_a_setting_has_lost_nothing(tmp_path):
    """As pytorch-optimizer's ASGD and schedule-free SGD save themselves."""
    assert not ckpttool.verify(plain_save(tmp_path / "a.pt", {"dampening": 1.0}, {})).findings
    state = {"a.weight": {"z": torch.ones(3, 4)}}
    assert not ckpttool.verify(plain_save(tmp_path / "b.pt", {"weight_lr_power": 2.0}, state)).findings


def test_a_step_in_the_group_does_not_hide_the_optimizer(tmp_path):
    source = plain_save(tmp_path / "run.pt", {"dampening": 0, "momentum": 0, "step": 4}, {})
    assert ckpttool.convert(source, tmp_path / "out", "dcp").resume["optimizer"].fate == "kept"


def test_the_listed_base_of_an_adapter_is_frozen(tmp_path):
    shapes = {"base_layer": (4, 4), "lora_A.default": (2, 4), "lora_B.default": (4, 2)}
    model = {f"base_model.model.q.{part}.weight": torch.rand(shape) for part, shape in shapes.items()}
    optimizer = torch.optim.SGD(model.values()).state_dict()
    torch.save({"model": model, "optimizer": optimizer, "step": 4}, source := tmp_path / "run.pt")
    ckpttool.convert(source, tmp_path / "adapter", "peft", settings={"lora_alpha": 4})
    with ckpttool.open(tmp_path / "adapter") as adapter:
        assert ["lora_" in key for key in adapter] == [True, True]
    ckpttool.convert(source, tmp_path / "zero", "deepspeed")
    saved = torch.load(next(tmp_path.glob("zero/*/*model_states.pt")))
    assert [list(group) for group in saved["param_shapes"]] == [list(model)[1:]]
