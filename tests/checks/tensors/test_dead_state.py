"""State that training has not reached gives a warning, unless a healthy job would have it too."""

import pytest
import torch

import ckpttool
from tests.checks.sharded import Job, codes


def found(state, tmp_path):
    torch.save(state, tmp_path / "job.pt")
    return list(codes(tmp_path / "job.pt"))


def with_updates(state, updates):
    for moments in state["optimizer"]["state"].values():
        moments["step"] = torch.tensor(float(updates))
    return state


@pytest.mark.parametrize(("step", "updates", "warns"), [(3, 3, True), (9, 0, True), (0, 1, False)])
def test_moments_that_are_all_zero(step, updates, warns, tmp_path):
    state = with_updates(Job().train(1).state(), updates) | {"step": step}
    for moments in state["optimizer"]["state"].values():
        moments["exp_avg"].zero_()
        moments["exp_avg_sq"].zero_()
    assert found(state, tmp_path) == ["moments-all-zero"] * warns
    state["optimizer"]["state"]["embed.weight"] |= {"exp_avg": torch.rand(16, 8), "exp_avg_sq": torch.rand(16, 8)}
    assert found(state, tmp_path) == []


@pytest.mark.parametrize(
    ("others", "updates", "warns"),
    [
        ({"step": 5000}, 3, True),
        ({"step": 5000}, 4000, True),
        ({"step": 5000}, 4980, False),
        ({"step": 14}, 2, False),
        ({"step": 100}, 800, False),
        ({"step": 5000, "pytorch-lightning_version": "2.6"}, 2500, False),
        ({"step": 5000, "pytorch-lightning_version": "2.6"}, 30, True),
    ],
)
def test_an_optimizer_far_behind_the_trainer(others, updates, warns, tmp_path):
    assert found(with_updates(Job().train(1).state(), updates) | others, tmp_path) == ["step-unexpected"] * warns


@pytest.mark.parametrize(("step", "second", "warns"), [(6, 0.0, True), (6, 0.1, False), (0, 0.0, False)])
def test_an_adapter_that_never_moved(step, second, warns, tmp_path):
    model = {f"{module}.lora_A.weight": torch.rand(2, 4) for module in "qv"}
    model |= {"q.lora_B.weight": torch.zeros(4, 2), "v.lora_B.weight": torch.full((4, 2), second)}
    assert found({"model": model, "step": step}, tmp_path) == ["adapter-untrained"] * warns


def test_a_failed_resume_line_says_what_is_missing(tmp_path):
    torch.save(Job().state(optimizer=False), tmp_path / "job.pt")
    report = ckpttool.verify(tmp_path / "job.pt", resumable=True)
    assert report.checks[ckpttool.Check.RESUME].note == "missing: optimizer, scheduler"


@pytest.mark.parametrize(("momentum", "warns"), [(0.0, False), (0.9, True)])
def test_a_momentum_that_is_turned_off_stays_zero(momentum, warns, tmp_path):
    """The state is that of pytorch-optimizer's SM3."""
    slots = {"momentum_buffer": torch.zeros(4), "accumulator_0": torch.ones(4)}
    group = {"lr": 0.1, "momentum": momentum, "beta": 0.0, "eps": 1e-30, "foreach": None, "step": 6, "params": [0]}
    state = {"model": {"bias": torch.ones(4)}, "optimizer": {"state": {0: slots}, "param_groups": [group]}, "step": 6}
    assert found(state, tmp_path) == ["moments-all-zero"] * warns


def test_state_of_the_optimizer_itself_is_not_that_of_a_lost_weight(tmp_path):
    """The first is that of pytorch-optimizer's EmoNavi."""
    state = Job().train(2).state()
    state["optimizer"]["state"]["ema"] = {"short": 2.4, "medium": 2.5, "long": 2.5}
    assert found(state, tmp_path) == []
    state["optimizer"]["state"]["gone.weight"] = state["optimizer"]["state"]["embed.weight"]
    assert found(state, tmp_path) == ["format-remark"]
