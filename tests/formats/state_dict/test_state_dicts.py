"""State dicts as users build them: a second model, NumPy's numbers, and keys that print alike."""

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckpttool
from ckpttool import Code

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def job(number=lambda value: value):
    """Two groups, a scheduler and one step, with each counter and rate passed through `number`."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4))
    optimizer = torch.optim.AdamW([{"params": [named]} for named in model.named_parameters()], lr=number(0.125))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    scheduler.step()
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict() | {"last_epoch": number(1)},
        "step": number(7),
    }


def saved(state, path, container="torch"):
    if container == "dcp":
        dcp.save(state, checkpoint_id=path)
    else:
        torch.save(state, path)
    return path


@pytest.mark.parametrize("container", ["torch", "dcp"])
@pytest.mark.parametrize("name", ["0.weight", "0.bias", "shadow_params"])
def test_nan_in_a_second_model_fails(container, name, tmp_path, run):
    state = job()
    state["ema"] = {key: value.clone() for key, value in state["model"].items()} | {"shadow_params": [torch.ones(2)]}
    state["ema"] |= {"attn.mask": torch.full((2,), -torch.inf), "best_loss": torch.tensor(torch.inf)}
    assert ckpttool.verify(saved(state, tmp_path / "good", container)).findings == ()

    state["ema"][name][0].fill_(torch.nan)
    (finding,) = ckpttool.verify(saved(state, tmp_path / "nan", container)).findings
    assert finding.code is Code.VALUE_NONFINITE
    assert finding.tensors[0].startswith(f"extra/ema.{name}")
    assert run("verify", tmp_path / "nan").exit_code == 1


@pytest.mark.parametrize("container", ["torch", "dcp"])
@pytest.mark.parametrize("step", [np.int64(7), np.int32(7), np.uint16(7), np.float64(7), np.array(7, ">i8")], ids=repr)
def test_a_step_may_be_a_numpy_number(container, step, tmp_path):
    report = ckpttool.verify(saved(job() | {"step": step}, tmp_path / "save", container), resumable=True)
    assert (report.step, type(report.step), report.findings) == (7, int, ())


@pytest.mark.parametrize("step", [np.array([7, 8]), np.str_("7"), np.array(7, object), np.float64(7.5)], ids=repr)
def test_other_numpy_values_are_no_step(step, tmp_path):
    assert ckpttool.inspect(saved(job() | {"step": step}, tmp_path / "save")).step is None


def test_numpy_rates_and_counters_convert_as_pythons_do(tmp_path):
    sources = [saved(job(), tmp_path / "python.pt"), saved(job(lambda n: np.array(n)[()]), tmp_path / "numpy.pt")]
    assert ckpttool.diff(*sources).equal
    for source in sources:
        ckpttool.convert(source, source.with_suffix(""), "dcp")
    assert ckpttool.diff(tmp_path / "python", tmp_path / "numpy").equal


@pytest.mark.parametrize(
    "nest",
    [
        lambda a, b, c: {"table": {1: a, "1": b, "1#2": c}},
        lambda a, b, c: {"model": {"1": {"weight": a}, 1: {"weight": b}, "1.weight": c}},
        lambda a, b, c: {None: a, "None": b, "other": c},
        lambda a, b, c: {"model": {"w": a}, "optimizer": {"state": {0: {"exp_avg": b}, "0": {"exp_avg": c}}}},
    ],
)
def test_keys_that_print_alike_lose_no_tensor(nest, tmp_path):
    source = saved(nest(*(torch.full((2,), value) for value in (1.0, 2.0, 3.0))), tmp_path / "save.pt")
    report = ckpttool.convert(source, tmp_path / "out.pt", "torch")
    assert sorted(tensor[0].item() for tensor in torch.load(tmp_path / "out.pt").values()) == [1, 2, 3]
    assert any("#2" in assumption for assumption in report.assumptions)


@pytest.mark.parametrize("changed", [1, "1"])
def test_diff_sees_a_change_under_either_key(changed, tmp_path):
    first = saved(job() | {"counts": {1: 5, "1": 6}}, tmp_path / "a.pt")
    second = saved(job() | {"counts": {1: 5, "1": 6} | {changed: 0}}, tmp_path / "b.pt")
    assert [change.b for change in ckpttool.diff(first, second).state] == [0]


def test_a_list_of_averaged_weights_is_not_taken_for_the_model(tmp_path):
    """The optimizer's state is under 0 and 1, and so are the list's tensors."""
    state = job()
    source = saved(state | {"ema": {"shadow_params": [w + 1 for w in state["model"].values()]}}, tmp_path / "save.pt")
    ckpttool.convert(source, tmp_path / "out.pt", "torch", weights_only=True)
    torch.testing.assert_close(torch.load(tmp_path / "out.pt"), {f"model/{k}": w for k, w in state["model"].items()})
