"""`--like` within one format gives the job's keys, groups and order, with the source's values."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import ckpttool
from tests.corpus import case, differing, exported
from tests.damage import read
from tests.formats.deepspeed.files import edit, load, one, saved

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Job:
    """A training job, as far as its checkpoint's keys go."""

    def __init__(
        self, steps, lr, prefix="", names=("model", "optimizer", "scheduler", "step"), flat=False, ndims=(2, 1)
    ):
        torch.manual_seed(steps)
        self.prefix, self.names, self.steps = prefix, names, steps
        self.options = StateDictOptions(flatten_optimizer_state_dict=flat)
        self.model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
        groups = [
            {"params": [p for p in self.model.parameters() if p.ndim == n], "weight_decay": n / 10} for n in ndims
        ]
        self.optimizer = torch.optim.AdamW(groups, lr=lr, betas=(0.5 + lr, 0.9))
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2)
        for _ in range(steps):
            self.train()

    def train(self):
        self.model(torch.ones(3)).square().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()

    def state(self):
        weights = {self.prefix + name: weight for name, weight in self.model.state_dict().items()}
        optimizer = get_optimizer_state_dict(self.model, self.optimizer, options=self.options)
        return dict(zip(self.names, (weights, optimizer, self.scheduler.state_dict(), self.steps), strict=True))

    def save(self, folder, **more):
        dcp.save(self.state() | more, checkpoint_id=folder)
        return folder

    def resume(self, folder, **more):
        dcp.load(state := self.state() | more, checkpoint_id=folder)
        _, optimizer, scheduler, self.steps = (state[name] for name in self.names)
        set_optimizer_state_dict(self.model, self.optimizer, optimizer, options=self.options)
        self.scheduler.load_state_dict(scheduler)
        return state


def keys(folder):
    return dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.keys()


OTHER_NAMES = ("net", "optim", "lr_scheduler", "global_step")
JOBS = {
    "compiled": ({}, {"prefix": "_orig_mod."}),
    "no longer wrapped": ({"prefix": "module."}, {}),
    "other containers": ({}, {"names": OTHER_NAMES}),
    "flattened": ({}, {"flat": True, "prefix": "_orig_mod."}),
    "no longer flattened": ({"flat": True}, {"names": OTHER_NAMES}),
    "groups in another order": ({}, {"ndims": (1, 2), "prefix": "_orig_mod."}),
}


@pytest.mark.parametrize("command", [ckpttool.reshard, lambda *paths, **o: ckpttool.convert(*paths, "dcp", **o)])
@pytest.mark.parametrize("name", JOBS)
def test_the_job_loads_the_output_and_trains_on_as_the_source(name, command, tmp_path):
    source, target = Job(3, 0.25, **JOBS[name][0]), Job(1, 0.125, **JOBS[name][1])
    command(source.save(tmp_path / "source"), tmp_path / "out", like=target.save(tmp_path / "like"), dp=2)
    assert keys(tmp_path / "out") == keys(tmp_path / "like")
    target.resume(tmp_path / "out")
    for job in (source, target, source, target):
        job.train()
    assert target.steps == 3
    torch.testing.assert_close(target.model.state_dict(), source.model.state_dict(), rtol=0, atol=0)


def test_the_rest_of_the_state_follows_or_is_named(tmp_path):
    def rest(value, prefix=""):
        return {
            "rng": torch.full((4,), value, dtype=torch.uint8),
            "ema": {f"{prefix}0.bias": torch.full((4,), value / 2)},
        }

    source, target = Job(3, 0.25).save(tmp_path / "source", **rest(7)), Job(1, 0.125, prefix="_orig_mod.")
    like = target.save(tmp_path / "like", epoch=1, **rest(0, "_orig_mod."))
    report = ckpttool.reshard(source, tmp_path / "out", like=like)
    assert any("leaves epoch out" in assumption for assumption in report.assumptions)
    state = target.resume(tmp_path / "out", **rest(0, "_orig_mod."))
    assert (state["rng"].tolist(), state["ema"]["_orig_mod.0.bias"].tolist()) == ([7] * 4, [3.5] * 4)

    with pytest.raises(ckpttool.UsageError, match=r"no key for ema\.0\.bias"):
        ckpttool.reshard(source, tmp_path / "lossy", like=target.save(tmp_path / "bare"))
    report = ckpttool.reshard(source, tmp_path / "lossy", like=tmp_path / "bare", allow_loss="all")
    assert (report.resume["rng"].fate, keys(tmp_path / "lossy")) == ("dropped", keys(tmp_path / "bare"))


@pytest.mark.parametrize("name", ["fsdp2-dp3", "accelerate-dp2", "lightning-dp2", "torchtitan-0.4-dp2", "oddities"])
def test_a_run_like_itself_is_unchanged(name, tmp_path):
    source = case(f"dcp/{name}").checkpoint
    ckpttool.reshard(source, tmp_path / "out", like=source)
    assert ckpttool.diff(source, tmp_path / "out").equal


def test_another_model_is_refused_by_side(tmp_path):
    with pytest.raises(ckpttool.UsageError, match=r"only the source has 0\.bias.*only --like has lm_head"):
        ckpttool.reshard(
            Job(1, 0.25).save(tmp_path / "source"), tmp_path / "out", like=case("dcp/fsdp2-dp3").checkpoint
        )


def test_deepspeed_takes_the_jobs_stage_and_order(tmp_path):
    source = saved("zero2_bf16_dp2")
    like = source.copy(tmp_path)
    ckpttool.reshard(source.checkpoint, tmp_path / "stage3", zero_stage=3)
    ckpttool.reshard(source.checkpoint, tmp_path / "out", like=tmp_path / "stage3")
    assert read(tmp_path / "out").topology.zero_stage == 3

    # A job that has its groups the other way round.
    edit(like, "mp_rank*", lambda file: file["param_shapes"].reverse())

    def reverse(file):
        wrapper = file["optimizer_state_dict"]
        for value in (*wrapper.values(), wrapper["base_optimizer_state"]["param_groups"]):
            if isinstance(value, list):
                value.reverse()

    edit(like, "*optim_states.pt", reverse)
    ckpttool.reshard(source.checkpoint, tmp_path / "turned", like=like, dp=3)
    theirs, ours, old = (
        load(one(root, "mp_rank*"))["param_shapes"] for root in (like, tmp_path / "turned", source.checkpoint)
    )
    assert list(map(list, ours)) == list(map(list, theirs)) != list(map(list, old))
    assert differing(exported(tmp_path / "turned", tmp_path), source.truth()) == []
    assert read(tmp_path / "turned").state.parameters == read(source.checkpoint).state.parameters


@pytest.mark.parametrize(
    ("source", "to", "options", "told"),
    [
        ("dcp/fsdp2-dp3", None, {"like": "hf/qwen3"}, "--like must be a DCP"),
        ("deepspeed/zero2_bf16_dp2", None, {"like": "hf/qwen3"}, "--like must be a DeepSpeed"),
        ("deepspeed/zero2_bf16_dp2", None, {"like": "deepspeed/zero0_bf16_tied_frozen"}, "only the source trains"),
        ("nanotron/v12-tp1", None, {"like": "hf/qwen3"}, "--like must be a nanotron"),
        ("nanotron/v12-tp1", None, {"config": "hf/qwen3"}, "--config does not apply"),
        ("nanotron/v12-tp1", "torch", {"config": "hf/qwen3"}, "--config does not apply"),
        ("hf/qwen3", "hf", {"like": "hf/qwen3"}, "--like does not apply"),
        ("hf/qwen3", "safetensors", {"like": "hf/qwen3"}, "--like does not apply"),
        ("hf/qwen3", "fsdp", {}, "use --to dcp"),
    ],
)
def test_an_option_that_cannot_be_obeyed_is_refused(source, to, options, told, tmp_path):
    options = {key: case(value).checkpoint if isinstance(value, str) else value for key, value in options.items()}
    paths = case(source).checkpoint, tmp_path / "out"
    with pytest.raises(ckpttool.UsageError, match=told):
        ckpttool.convert(*paths, to, **options) if to else ckpttool.reshard(*paths, **options)


def test_a_setting_that_this_stage_has_no_use_for_is_named(tmp_path):
    report = ckpttool.reshard(
        case("deepspeed/zero2_bf16_dp2").checkpoint, tmp_path / "out", settings={"sub_group_size": 100}
    )
    assert "--set sub_group_size was not needed: it applies only to a job with stage 3" in report.assumptions
