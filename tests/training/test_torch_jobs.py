"""Runs of torch's own optimizers and schedulers, converted and then trained on by torch."""

import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import lr_scheduler as schedulers

import ckpttool


def falling(optimizer):
    return schedulers.LambdaLR(optimizer, lambda step: 1 / (1 + step))


class Job:
    def __init__(self, optimizer=torch.optim.AdamW, scheduler=falling, **settings):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
        matrices, vectors = ([p for p in self.model.parameters() if p.ndim == n] for n in (2, 1))
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0, "lr": 0.02}]
        self.optimizer = optimizer(groups, lr=0.01, **settings)
        self.scheduler = scheduler(self.optimizer)

    def train(self):
        for _ in range(4):
            self.model(torch.ones(3)).square().sum().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step(*[1.0] * isinstance(self.scheduler, schedulers.ReduceLROnPlateau))
        return [parameter.tolist() for parameter in self.model.parameters()]

    def save(self, path):
        """Saves after four steps, and returns the weights after four more."""
        self.train()
        parts = {name: own.state_dict() for name, own in vars(self).items()}
        torch.save({**parts, "step": 4}, path)
        return self.train()

    def resume(self, load):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        state = {"model": model, "optimizer": optimizer, "scheduler": self.scheduler.state_dict()}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch remarks that there is no process group
            load(state)
        set_state_dict(self.model, self.optimizer, model_state_dict=model, optim_state_dict=optimizer)
        self.scheduler.load_state_dict(state["scheduler"])
        return self.train()


def cyclic(optimizer):
    return schedulers.CyclicLR(optimizer, 0.001, 0.02, 3)


@pytest.mark.parametrize("job", [{"optimizer": torch.optim.Adam}, {"maximize": True}, {"scheduler": cyclic}])
def test_a_group_keeps_the_entries_that_the_job_loads_from_it(job, tmp_path):
    expected = Job(**job).save(tmp_path / "run.pt")
    ckpttool.convert(tmp_path / "run.pt", tmp_path / "zero", "deepspeed")
    ckpttool.convert(tmp_path / "run.pt", tmp_path / "dcp", "dcp")
    assert Job(**job).resume(lambda state: dcp.load(state, checkpoint_id=tmp_path / "dcp")) == expected
    assert Job(**job).resume(lambda state: ckpttool.load_into(state, tmp_path / "zero")) == expected


SCHEDULERS = {
    "a lambda for each group": lambda o: schedulers.LambdaLR(o, [lambda step: 0.5**step, lambda step: 1 / (1 + step)]),
    "cycles": lambda o: schedulers.CyclicLR(o, [0.001, 0.002], [0.02, 0.03], 3),
    "one cycle": lambda o: schedulers.OneCycleLR(o, [0.02, 0.03], total_steps=12),
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 3, 2),
    "plateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=4),
    "in turn": lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o, 0.1), falling(o)], [6]),
    "milestones": lambda o: schedulers.MultiStepLR(o, [2, 6, 6]),
    "milestones in turn": lambda o: schedulers.SequentialLR(o, [falling(o), schedulers.MultiStepLR(o, [1, 4])], [2]),
    "chained": lambda o: schedulers.ChainedScheduler([schedulers.ConstantLR(o), schedulers.ExponentialLR(o, 0.9)]),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_scheduler_goes_on_after_a_conversion_without_like(scheduler, tmp_path):
    expected = Job(scheduler=scheduler).save(tmp_path / "run.pt")
    ckpttool.convert(tmp_path / "run.pt", tmp_path / "zero", "deepspeed")
    ckpttool.convert(tmp_path / "run.pt", tmp_path / "dcp", "dcp")
    assert Job(scheduler=scheduler).resume(lambda state: dcp.load(state, checkpoint_id=tmp_path / "dcp")) == expected
    assert Job(scheduler=scheduler).resume(lambda state: ckpttool.load_into(state, tmp_path / "zero")) == expected

    def as_deepspeed_does(state):
        ckpttool.load_into(state, tmp_path / "dcp")
        state["scheduler"] = torch.load(next(tmp_path.glob("zero/*/*model_states.pt")))["lr_scheduler"]

    assert Job(scheduler=scheduler).resume(as_deepspeed_does) == expected


@pytest.mark.parametrize("scheduler", SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_deepspeed_job_that_began_from_a_conversion_is_converted_at_its_own_position(scheduler, tmp_path):
    """DeepSpeed saves whatever the job's scheduler gives it, which is all that this has loaded."""
    Job(scheduler=scheduler).save(tmp_path / "run.pt")
    ckpttool.convert(tmp_path / "run.pt", tmp_path / "zero", "deepspeed")
    saved, job = torch.load(file := next(tmp_path.glob("zero/*/*model_states.pt"))), Job(scheduler=scheduler)
    job.scheduler.load_state_dict(saved["lr_scheduler"])
    job.train()
    torch.save(saved | {"lr_scheduler": job.scheduler.state_dict()}, file)
    (file.parent / "ckpttool-seal.json").unlink()
    ckpttool.convert(tmp_path / "zero", tmp_path / "dcp", "dcp")
    (resumed := Job(scheduler=scheduler)).resume(lambda state: dcp.load(state, checkpoint_id=tmp_path / "dcp"))
    counted = resumed.scheduler if hasattr(resumed.scheduler, "last_epoch") else resumed.scheduler._schedulers[0]
    assert counted.last_epoch == 12


def test_a_step_is_not_moved_under_an_inner_scheduler_that_works_from_its_last_rate(tmp_path):
    Job(scheduler=SCHEDULERS["chained"]).save(tmp_path / "run.pt")
    ckpttool.convert(tmp_path / "run.pt", tmp_path / "zero", "deepspeed")
    with pytest.raises(ckpttool.UnsupportedError, match="works from its last rate"):
        ckpttool.convert(tmp_path / "zero", tmp_path / "dcp", "dcp", step=9)


def test_a_trainer_is_not_advised_an_option_that_it_refuses(tmp_path):
    Job(torch.optim.Adadelta).save(tmp_path / "run.pt")
    with pytest.raises(ckpttool.UnsupportedError, match="keeps acc_delta") as refusal:
        ckpttool.convert(tmp_path / "run.pt", tmp_path / "out", "trainer")
    assert "like" not in str(refusal.value)


def with_two_optimizers(first):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4))
    optimizers = [first([model[0].weight], lr=0.01), torch.optim.AdamW([model[0].bias], lr=0.04)]
    return model, optimizers, list(map(falling, optimizers))


def state_of(model, optimizers, listed):
    model, optimizer = get_state_dict(model, optimizers)
    return {"model": model, "optimizer": optimizer, "schedulers": [own.state_dict() for own in listed]}


@pytest.mark.parametrize("first", [torch.optim.AdamW, torch.optim.Muon])
def test_each_of_two_optimizers_keeps_its_own_schedule(first, tmp_path):
    model, optimizers, listed = with_two_optimizers(first)
    model(torch.ones(3)).sum().backward()
    for own in (*optimizers, *listed):
        own.step()
    model.zero_grad()
    torch.save(saved := state_of(model, optimizers, listed), tmp_path / "run.pt")
    ckpttool.load_into(state := state_of(*with_two_optimizers(first)), tmp_path / "run.pt")
    assert state["schedulers"] == saved["schedulers"]
    assert state["optimizer"]["param_groups"] == saved["optimizer"]["param_groups"]
    torch.testing.assert_close(state["optimizer"]["state"], saved["optimizer"]["state"], rtol=0, atol=0)


@pytest.mark.parametrize(("optimizer", "key"), [("RMSprop", "alpha"), ("Adadelta", "rho"), ("Adagrad", "lr_decay")])
def test_the_settings_of_another_optimizer_are_the_sources(optimizer, key, tmp_path):
    expected = Job(getattr(torch.optim, optimizer), **{key: 0.5}).save(tmp_path / "run.pt")
    job = Job(getattr(torch.optim, optimizer))
    assert job.resume(lambda state: ckpttool.load_into(state, tmp_path / "run.pt")) == expected


def test_a_listed_parameter_without_state_is_frozen_unless_the_zero_job_trains_it(tmp_path):
    Job().save(tmp_path / "all.pt")
    like = ckpttool.convert(tmp_path / "all.pt", tmp_path / "like", "deepspeed").destination
    (job := Job()).model[0].requires_grad_(False)
    job.train()
    torch.save(state_of(job.model, job.optimizer, ()), tmp_path / "run.pt")
    for name, options, layers in (("frozen", {}, {"1"}), ("unused", {"like": like}, {"0", "1"})):
        report = ckpttool.convert(tmp_path / "run.pt", tmp_path / name, "deepspeed", **options)
        assert any("had no update" in text for text in report.assumptions)
        saved = torch.load(next(tmp_path.glob(f"{name}/*/*model_states.pt")))
        assert {key[0] for group in saved["param_shapes"] for key in group} == layers


def test_what_a_scheduler_saves_again_does_not_make_it_a_lambda(tmp_path):
    job = Job(scheduler=SCHEDULERS["plateau"])
    job.scheduler.load_state_dict({"lr_lambdas": [None, None]})  # as from our DeepSpeed files
    expected = job.save(tmp_path / "run.pt")
    ckpttool.convert(tmp_path / "run.pt", tmp_path / "zero", "deepspeed")
    resumed = Job(scheduler=SCHEDULERS["plateau"]).resume(lambda state: ckpttool.load_into(state, tmp_path / "zero"))
    assert resumed == expected


@pytest.mark.parametrize(("step", "skipped"), [(4, 0), (7, 3), (400, 0)])
def test_skipped_steps_are_no_fault_under_deepspeed_but_lost_state_is(step, skipped, tmp_path):
    Job().save(tmp_path / "run.pt")
    torch.save(torch.load(tmp_path / "run.pt") | {"step": step}, tmp_path / "run.pt")
    ckpttool.convert(tmp_path / "run.pt", tmp_path / "zero", "deepspeed")
    assert torch.load(next(tmp_path.glob("zero/*/*model_states.pt")))["skipped_steps"] == skipped
    assert bool(ckpttool.verify(tmp_path / "zero").findings) == (step == 400)


def test_the_universal_layout_has_a_step_that_torch_can_count_on(tmp_path):
    """DeepSpeed puts it into the optimizer as it is, and torch's AdamW stops at a plain number."""
    Job().save(tmp_path / "run.pt")
    ckpttool.convert(tmp_path / "run.pt", tmp_path / "zero", "deepspeed", settings={"universal": True})
    assert [torch.load(file).tolist() for file in tmp_path.rglob("step.pt")] == [4.0] * 4


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("gradient", [0.0, 1.0])
def test_a_parameter_may_lag_if_it_never_had_a_gradient(gradient, tmp_path):
    """ZeRO updates it with zeros. Under FSDP it then keeps that state, and its count stands still."""
    job = Job()
    for parameter in job.model.parameters():
        parameter.grad = torch.full_like(parameter, gradient)
    job.optimizer.step()
    job.optimizer.zero_grad()
    job.model[0].requires_grad_(False)
    job.train()
    dcp.save(state_of(job.model, job.optimizer, ()), checkpoint_id=tmp_path / "dcp")
    assert [f.code.value for f in ckpttool.verify(tmp_path / "dcp").findings] == ["step-unexpected"] * bool(gradient)
    if gradient:
        with pytest.raises(ckpttool.UnsupportedError, match="different numbers of updates"):
            ckpttool.convert(tmp_path / "dcp", tmp_path / "zero", "deepspeed")
    else:
        ckpttool.convert(tmp_path / "dcp", tmp_path / "zero", "deepspeed")
        assert [own.step for own in ckpttool.open(tmp_path / "zero").state.parameters.values()] == [5] * 4


class Boosted(torch.optim.AdamW):
    """It has Adam's state, and a setting of its own in each group."""

    def __init__(self, groups, boosts=(1.0, 1.0), **settings):
        super().__init__([group | {"boost": boost} for group, boost in zip(groups, boosts, strict=True)], **settings)


@pytest.mark.parametrize("has_like", [False, True])
def test_each_group_keeps_the_settings_that_no_table_knows(has_like, tmp_path):
    Job(Boosted, boosts=(2.0, 3.0)).save(tmp_path / "job.pt")
    job = Job(Boosted)
    state = dict(zip(("model", "optimizer"), get_state_dict(job.model, job.optimizer), strict=True))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is no process group
        dcp.save(state, checkpoint_id=(like := tmp_path / "like"))
        report = ckpttool.convert(tmp_path / "job.pt", tmp_path / "out", "dcp", like=like if has_like else None)
        dcp.load(state, checkpoint_id=tmp_path / "out")
    assert [group["boost"] for group in state["optimizer"]["param_groups"]] == [2.0, 3.0]
    assert any("may be another than AdamW" in note for note in report.assumptions) != has_like


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_a_parameter_without_elements_has_its_state_after_zero(stage, tmp_path):
    model = torch.nn.Linear(3, 4)
    model.none = torch.nn.Parameter(torch.empty(0, 3))
    weights, optimizer = get_state_dict(model, torch.optim.AdamW(model.parameters()))
    torch.save({"model": weights, "optimizer": optimizer, "step": 1}, tmp_path / "job.pt")
    ckpttool.convert(tmp_path / "job.pt", tmp_path / "zero", "deepspeed", zero_stage=stage, dp=2)
    ckpttool.convert(tmp_path / "zero", tmp_path / "out", "dcp")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.load({"model": weights, "optimizer": optimizer}, checkpoint_id=tmp_path / "out")
    assert optimizer["param_groups"][0]["params"] == ["weight", "bias", "none"]
