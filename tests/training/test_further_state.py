"""Other packages' optimizers keep numbers in tensors, entries at None and plain steps, and load nothing else."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckpttool

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def state(step):
    """Has the traits of optimi's AdamW, of StableAdamW and of Prodigy."""
    torch.manual_seed(step)
    own = {"exp_avg": torch.zeros(3, 4), "exp_avg_sq": torch.rand(3, 4), "kahan_comp": None}
    group = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.0, "kahan_sum": True, "max_lr": None}
    group |= {"step": torch.tensor(step, dtype=torch.int32), "d_numerator": torch.rand(1), "params": ["a.weight"]}
    optimizer = {"state": {"a.weight": own}, "param_groups": [group]}
    return {"model": {"a.weight": torch.rand(3, 4)}, "optimizer": optimizer, "step": step}


def saved(path, content):
    dcp.save(content, checkpoint_id=path)
    return path


def assert_loads(path, expected):
    dcp.load(job := state(1), checkpoint_id=path)
    assert repr(job) == repr(expected)


@pytest.mark.parametrize("through", ["deepspeed", "safetensors", "torch"])
@pytest.mark.parametrize("has_like", [False, True])
def test_the_same_optimizer_loads_what_it_saved(through, has_like, tmp_path):
    ckpttool.convert(saved(tmp_path / "run", state(3)), between := tmp_path / f"between.{through}", through)
    like = saved(tmp_path / "like", state(1)) if has_like else None
    ckpttool.convert(between, tmp_path / "out", "dcp", like=like)
    assert_loads(tmp_path / "out", state(3))


def test_a_step_stays_a_number_for_a_job_that_keeps_it_so(tmp_path):
    source, like = state(3), state(1)
    for content in source, like:
        content["optimizer"]["state"]["a.weight"]["step"] = content["step"]
    torch.save(source, tmp_path / "run.pt")
    ckpttool.convert(tmp_path / "run.pt", tmp_path / "out", "dcp", like=saved(tmp_path / "like", like))
    dcp.load(like, checkpoint_id=tmp_path / "out")
    assert repr(like) == repr(source)


@pytest.mark.parametrize("not_yet", [(), ("step", "d_numerator")])
def test_deepspeed_gets_the_sums_of_the_source_and_not_those_of_like(not_yet, tmp_path):
    early = state(1)
    early["optimizer"]["state"]["a.weight"]["step"] = 1
    for key in not_yet:
        del early["optimizer"]["param_groups"][0][key]
    ckpttool.convert(saved(tmp_path / "early", early), tmp_path / "like", "deepspeed")
    ckpttool.convert(saved(tmp_path / "run", state(3)), tmp_path / "out", "deepspeed", like=tmp_path / "like")
    ckpttool.convert(tmp_path / "out", tmp_path / "back", "dcp")
    assert_loads(tmp_path / "back", state(3))


@pytest.mark.parametrize("to", ["dcp", "deepspeed"])
@pytest.mark.parametrize("entry", ["label", "max_lr"])
def test_groups_are_joined_though_they_differ_in_an_entry_that_the_job_lacks(entry, to, tmp_path):
    def run(*groups):
        torch.manual_seed(0)
        weights = {name: torch.rand(3, 4) for name in ("a.weight", "b.weight")}
        own = {n: {"step": torch.tensor(3.0), "exp_avg": w + 1, "exp_avg_sq": w + 2} for n, w in weights.items()}
        usual = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1, "lr_scale": 1.0}
        return {"model": weights, "optimizer": {"state": own, "param_groups": [usual | g for g in groups]}, "step": 3}

    torch.save(run({"params": ["a.weight"], entry: 1}, {"params": ["b.weight"], entry: 2}), tmp_path / "run.pt")
    torch.save(job := run({"params": ["a.weight", "b.weight"]}), tmp_path / "job.pt")
    ckpttool.convert(tmp_path / "job.pt", tmp_path / "like", to)
    ckpttool.convert(tmp_path / "run.pt", tmp_path / "out", to, like=tmp_path / "like")
    report = ckpttool.diff(tmp_path / "out", tmp_path / "like")
    assert not report.tensors and all(change.path.startswith("scheduler.") for change in report.state)
    ckpttool.load_into(job, tmp_path / "run.pt")


@pytest.mark.parametrize("fields", [{"s": torch.zeros(12)}, {"eps_sq": torch.tensor(1e-16)}])
def test_a_job_with_state_that_is_not_understood_is_refused(fields, tmp_path):
    like = state(1)
    like["model"]["b.bias"] = torch.zeros(4)
    like["optimizer"]["state"]["b.bias"] = {"exp_avg": torch.zeros(4), "exp_avg_sq": torch.zeros(4)}
    like["optimizer"]["param_groups"][0]["params"].append("b.bias")
    torch.save(like, tmp_path / "run.pt")
    like["optimizer"]["state"]["a.weight"] |= fields
    with pytest.raises(ckpttool.UnsupportedError, match=r"cannot fill extra/optimizer\.state\.a\.weight"):
        ckpttool.convert(tmp_path / "run.pt", tmp_path / "out", "dcp", like=saved(tmp_path / "like", like))
