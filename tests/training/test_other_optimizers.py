"""Which optimizer a run has, and what a conversion does with it. The real frameworks judge the values."""

import json

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import ckpttool
from tests import damage
from tests.corpus import FIXTURES, case, exported, raw_tensors

CASES = sorted(folder.name for folder in (FIXTURES / "optimizers").iterdir())


@pytest.mark.parametrize("name", CASES)
def test_every_tensor_is_understood_and_survives_other_world_sizes(name, tmp_path):
    source = case(f"optimizers/{name}").checkpoint
    report = ckpttool.verify(source)
    assert report.ok and not report.not_understood
    for dp in (1, 3, 7):
        ckpttool.reshard(source, tmp_path / str(dp), dp=dp)
        assert exported(tmp_path / str(dp), tmp_path) == exported(source, tmp_path)


def test_zero_holds_the_same_momentum_as_torch_after_the_same_steps():
    """Its ranks keep whole matrices, so an offset that is wrong would show. The two Muons differ a little."""
    with ckpttool.open(case("optimizers/muon-zero2").checkpoint) as zero:
        plain = ckpttool.open(case("optimizers/muon-dcp").checkpoint)
        keys = [key for key in plain if key.startswith("momentum_buffer/")]
        gaps = [(zero[key].torch() - plain[key].torch()).norm() / plain[key].torch().norm() for key in keys]
    assert len(gaps) == 3 and max(gaps) < 0.02


def test_a_conversion_says_how_the_jobs_muon_works(tmp_path):
    report = ckpttool.convert(case("optimizers/muon-dcp").checkpoint, tmp_path / "out", "deepspeed")
    assert any("always uses Nesterov" in text for text in report.assumptions)


def saved(path, group, fields, matrices=("a.weight",)):
    model = {name: torch.ones(3, 4) for name in matrices}
    state = {name: {field: torch.ones(3, 4) for field in fields} for name in model}
    torch.save({"model": model, "optimizer": {"state": state, "param_groups": [{**group, "params": [*model]}]}}, path)
    return path


@pytest.mark.parametrize(
    ("group", "fields"),
    [
        ({"lr": 0.1, "momentum": 0.9}, ["momentum_buffer"]),
        ({"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8}, ["exp_avg"]),
    ],
    ids=["neither SGD nor Muon shows", "Adam without its second moment is no Lion"],
)
def test_state_is_not_taken_for_that_of_an_optimizer_with_the_same_slots(group, fields, tmp_path):
    with pytest.raises(ckpttool.UnsupportedError, match=f"keeps {fields[0]}, and the job's keeps"):
        ckpttool.convert(saved(tmp_path / "run.pt", group, fields), tmp_path / "out", "deepspeed")


def test_deepspeed_is_not_given_momentum_for_a_matrix_that_its_muon_spares(tmp_path):
    source = saved(tmp_path / "run.pt", {"lr": 0.1, "ns_steps": 5}, ["momentum_buffer"], ["a.weight", "embed.weight"])
    with pytest.raises(ckpttool.UnsupportedError, match=r"differs in embed\.weight"):
        ckpttool.convert(source, tmp_path / "out", "deepspeed")


def test_a_job_on_another_optimizer_is_refused(tmp_path):
    like = case("optimizers/muon-zero2").checkpoint
    with pytest.raises((ckpttool.UnsupportedError, ckpttool.UsageError), match="weights-only"):
        ckpttool.convert(case("optimizers/sgd-dcp").checkpoint, tmp_path / "out", "deepspeed", like=like)


def test_sgd_is_not_written_for_a_job_on_muon(tmp_path):
    source = saved(tmp_path / "sgd.pt", {"lr": 0.1, "dampening": 0}, ["momentum_buffer"])
    ckpttool.convert(
        saved(tmp_path / "muon.pt", {"lr": 0.1, "ns_steps": 5}, ["momentum_buffer"]), tmp_path / "like", "dcp"
    )
    with pytest.raises(ckpttool.UnsupportedError, match="is SGD, and the job's is Muon"):
        ckpttool.convert(source, tmp_path / "out", "dcp", like=tmp_path / "like")


def test_nan_in_muons_momentum_under_zero_fails(tmp_path):
    root = case("optimizers/muon-zero2").copy(tmp_path)
    damage.save_instead(spot := damage.spots(root, "momentum_buffer")[-1], lambda value: value * float("nan"))
    assert [finding.tensors for finding in ckpttool.verify(root).findings] == [(spot.key,)]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (
            "optimizers/lion-dcp/checkpoint",
            ["convert", "--to", "deepspeed", "--like", "optimizers/sgd-zero2/checkpoint"],
        ),
        ("opaque/zero2-bnb-8bit", ["reshard", "--dp", 3]),
    ],
)
def test_an_optimizer_that_cannot_follow_is_given_up_only_by_name(source, words, tmp_path, run, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    command = [words[0], source, tmp_path / "out", *words[1:], "--json", "--allow-loss"]
    assert run(*command, "all").exit_code == 2
    assert json.loads(run(*command, "optimizer").stdout)["resume"]["optimizer"]["fate"] == "dropped"
    assert ckpttool.diff(source, tmp_path / "out", only="model").equal


@pytest.mark.parametrize("name", ["torchao-8bit.pt", "torchao-8bit-dcp"])
def test_quantised_moments_follow_as_their_values_with_consent(name, tmp_path):
    source, truth = FIXTURES / "opaque" / name, raw_tensors(FIXTURES / "opaque/torchao-truth.safetensors")
    report = ckpttool.convert(source, tmp_path / "out", "dcp", dp=3, allow_loss="optimizer")
    assert report.resume[ckpttool.Part.OPTIMIZER].note == "dequantised"
    dcp_to_torch_save(tmp_path / "out", tmp_path / "plain.pt")
    (optimizer,) = (
        own for own in torch.load(tmp_path / "plain.pt").values() if isinstance(own, dict) and "state" in own
    )
    assert optimizer["state"]["0.weight"]["exp_avg_sq"].numpy().tobytes() == truth["8bit/exp_avg_sq"][2]
