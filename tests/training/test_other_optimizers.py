"""Which optimizer a run has, and what a conversion does with it. The real frameworks judge the values."""

import json

import pytest
import torch

import ckpttool
from ckpttool.training.optimizers.builtin import ADAM
from tests import damage
from tests.corpus import FIXTURES, case, exported

CASES = sorted(folder.name for folder in (FIXTURES / "optimizers").iterdir())


@pytest.mark.parametrize("name", CASES)
def test_every_value_survives_other_world_sizes(name, tmp_path):
    source = case(f"optimizers/{name}").checkpoint
    report = ckpttool.verify(source)
    assert report.ok and bool(report.not_understood) == name.startswith(("soap", "shampoo"))
    for dp in (1, 3, 7):
        ckpttool.reshard(source, tmp_path / str(dp), dp=dp, allow_loss="optimizer" if name[:2] in ("ao", "bn") else ())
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
        ("opaque/zero2-ademamix", ["reshard", "--dp", 3]),
    ],
)
def test_an_optimizer_that_cannot_follow_is_given_up_only_by_name(source, words, tmp_path, run, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    command = [words[0], source, tmp_path / "out", *words[1:], "--json", "--allow-loss"]
    assert run(*command, "all").exit_code == 2
    assert json.loads(run(*command, "optimizer").stdout)["resume"]["optimizer"]["fate"] == "dropped"
    assert ckpttool.diff(source, tmp_path / "out", only="model").equal


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("plainsgd")])
def test_inspect_and_diff_see_each_tensor_of_the_optimizer(name, tmp_path):
    source = case(f"optimizers/{name}")
    state = [tensor for tensor in damage.read(source.checkpoint).tensors.values() if tensor.role != "model"]
    assert ckpttool.inspect(source.checkpoint).bytes_by_role.keys() == {"model", *(tensor.role for tensor in state)}
    ckpttool.convert(source.checkpoint, export := tmp_path / "run.safetensors", "safetensors")
    damage.save_instead(spot := damage.spots(export, state[-1].role)[0], lambda value: value + 1)
    assert [change.key for change in ckpttool.diff(source.checkpoint, export).tensors] == [spot.key]


def test_lion_beside_adam_lacks_nothing(tmp_path):
    model = {name: torch.ones(3, 4) for name in ("a.weight", "b.weight")}
    state = {"a.weight": {"exp_avg": torch.ones(3, 4)}, "b.weight": dict.fromkeys(ADAM.roles, torch.ones(3, 4))}

    def findings(**of_first):
        groups = [{"lr": 0.1, "betas": (0.9, 0.9), "params": [name]} for name in model]
        optimizer = {"state": state, "param_groups": [groups[0] | of_first, groups[1] | {"eps": 1e-8}]}
        torch.save({"model": model, "optimizer": optimizer, "step": 3}, tmp_path / "run.pt")
        return [finding.code.value for finding in ckpttool.verify(tmp_path / "run.pt").findings]

    assert (findings(), findings(eps=1e-8)) == ([], ["optimizer-state-partial"])


def test_an_unknown_optimizer_is_not_converted(tmp_path):
    with pytest.raises(ckpttool.UnsupportedError, match=r"not understood.*optimizer\.state\.embed\.weight"):
        ckpttool.convert(case("optimizers/soap-dcp").checkpoint, tmp_path / "out", "deepspeed")


def test_unknown_state_keeps_its_order_in_memory(tmp_path):
    ckpttool.reshard(source := case("optimizers/soap-zero0").checkpoint, tmp_path / "out", dp=1)
    files = (next(root.rglob("mp_rank_00_model_states.pt")) for root in (source, tmp_path / "out"))
    old, new = (torch.load(file, weights_only=False)["optimizer"]["state"][0]["Q_L"] for file in files)
    assert torch.equal(old, new) and new.stride() == old.stride() == (1, 11)
