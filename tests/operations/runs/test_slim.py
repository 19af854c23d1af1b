"""`prune --slim` and `prune --part`."""

import json
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict

import ckpttool
from tests.corpus import FIXTURES, case, exported, snapshot, writable_copy
from tests.engine.distributed.test_parts import on_nodes
from tests.operations.repair.saves import largest
from tests.operations.runs.folders import DEEPSPEED, MEGATRON, NANOTRON, TITAN, TRAINER, each, tear
from tests.small_runs import SmallRun


def size(folder):
    return sum(map(len, snapshot(folder).values()))


def actions(report):
    return [save.action.value for save in report.saves]


@each(DEEPSPEED, MEGATRON, NANOTRON, TITAN, TRAINER)
def test_an_old_save_keeps_its_weights_and_no_more(framework, tmp_path):
    folder, saves = framework.run(tmp_path, 1, 2)
    before, weights, large = snapshot(folder), exported(saves[1], tmp_path, weights_only=True), size(saves[1])
    assert (actions(ckpttool.prune(folder, keep=1, slim=True)), snapshot(folder)) == (["slim", "keep"], before)
    report = ckpttool.prune(folder, keep=1, slim=True, yes=True)
    assert size(saves[1]) < large * 0.7 and 0 < report.bytes_freed < large
    assert exported(saves[1], tmp_path, weights_only=True) == weights
    after = ckpttool.verify(saves[1])
    assert after.ok and after.checks[ckpttool.Check.SEAL].status == "ok" and not after.resume[ckpttool.Part.OPTIMIZER]
    assert snapshot(saves[2]) == {
        path.partition("/")[2]: data for path, data in before.items() if path.startswith(saves[2].name + "/")
    }

    slim = snapshot(folder)
    assert (actions(ckpttool.prune(folder, keep=1, slim=True, yes=True)), snapshot(folder)) == (["leave", "keep"], slim)
    assert ckpttool.latest(folder).path == str(saves[2])


def test_a_slim_save_does_not_count_as_one_to_resume_from(tmp_path):
    folder, saves = DEEPSPEED.run(tmp_path, 1, 2)
    ckpttool.prune(folder, keep=1, slim=True, yes=True)
    tear(saves[2])
    assert not ckpttool.latest(folder, resumable=True).ok


def test_a_trainers_save_keeps_its_config_and_its_history(tmp_path, run):
    folder = writable_copy(FIXTURES / "trainers/trainer/run", tmp_path / "run")
    state = (folder / "checkpoint-2/trainer_state.json").read_bytes()
    result = run("prune", folder, "--keep", 2, "--slim", "--yes", "--json")
    assert [save["action"] for save in json.loads(result.stdout)["saves"]] == ["slim", "keep", "keep"]
    left = snapshot(folder / "checkpoint-2")
    assert {"config.json", "model.safetensors"} <= left.keys() and "optimizer.pt" not in left
    assert left["trainer_state.json"] == state
    assert not ckpttool.verify(folder / "checkpoint-2").findings


@pytest.mark.parametrize("name", ["step_{}.pt", "step_{}/state.pt"])
def test_a_save_of_one_file_keeps_its_name(name, tmp_path):
    for step in (1, 2):
        ckpttool.convert(case(DEEPSPEED.source).checkpoint, tmp_path / "run" / name.format(step), "torch", parity=1)
    weights = exported(old := tmp_path / "run" / name.format(1), tmp_path, weights_only=True)
    assert actions(ckpttool.prune(tmp_path / "run", keep=1, slim=True, yes=True)) == ["slim", "keep"]
    assert exported(old, tmp_path, weights_only=True) == weights
    report = ckpttool.verify(old)
    assert not report.findings and not report.resume[ckpttool.Part.OPTIMIZER]


def test_a_damaged_save_is_not_slimmed(tmp_path):
    folder, saves = DEEPSPEED.run(tmp_path, 1, 2)
    tear(saves[1])
    before = snapshot(folder)
    ckpttool.prune(folder, keep=1, slim=True, yes=True)
    assert snapshot(folder) == before


def test_a_save_goes_from_every_node(tmp_path, run):
    folder, _ = DEEPSPEED.run(tmp_path, 1, 2, 3)
    first, second = on_nodes(folder, tmp_path)
    assert run("prune", first, "--part", second, "--keep", 1, "--slim", "--yes").exit_code == 2
    assert run("prune", first, "--part", second, "--keep", 1, "--yes").exit_code == 0
    for node in first, second:
        assert sorted(path.name for path in node.iterdir() if path.is_dir()) == ["global_step3"]
    assert ckpttool.diff(first, case(DEEPSPEED.source).checkpoint, parts=second).equal


def test_nothing_goes_on_the_word_of_a_save_that_one_node_lacks(tmp_path):
    folder, _ = DEEPSPEED.run(tmp_path, 1, 2)
    first, second = on_nodes(folder, tmp_path)
    next((second / "global_step2").glob("*optim*")).unlink()
    before = snapshot(tmp_path)
    ckpttool.prune(first, parts=second, keep=1, yes=True)
    assert snapshot(tmp_path) == before


def slimmed(folder, save):
    """Calls `save` with a job and a path at two steps, and returns what became of the first."""
    run = SmallRun(folder)
    for step in (1, 2):
        save(run.train(1), folder / f"step_{step}")
    return ckpttool.prune(folder, keep=1, slim=True, yes=True).saves[0]


@pytest.mark.parametrize("name", ["{}.pt", "{}/state.pt"])
@pytest.mark.parametrize("in_list", [False, True])
def test_a_jobs_own_file_loses_only_its_optimizer(name, in_list, tmp_path):
    kept = []

    def save(run, path):
        weights, optimizer = deepcopy(run.model.state_dict()), run.optimizer.state_dict()
        kept.append({"model": weights, "ema": {key: own / 2 for key, own in weights.items()}, "args": {"width": 24}})
        (file := Path(name.format(path))).parent.mkdir(exist_ok=True)
        torch.save(kept[-1] | {"optimizer": [optimizer] if in_list else optimizer}, file)

    assert slimmed(tmp_path, save).action.value == "slim"
    torch.testing.assert_close(torch.load(name.format(tmp_path / "step_1")), kept[0], rtol=0, atol=0)


@pytest.mark.parametrize(("name", "write"), [("model.pt", torch.save), ("model.safetensors", save_file)])
def test_a_model_in_its_own_file_keeps_its_bytes(name, write, tmp_path):
    written = []

    def save(run, path):
        path.mkdir()
        write(run.model.state_dict(), path / name)
        torch.save(run.optimizer.state_dict(), path / "optimizer.pt")
        written.append((path / name).read_bytes())

    assert slimmed(tmp_path, save).action.value == "slim"
    left = snapshot(tmp_path / "step_1")
    assert left[name] == written[0] and "optimizer.pt" not in left


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("has_average", [False, True])
def test_dcp_keeps_the_jobs_keys_and_its_other_weights(has_average, tmp_path):
    def save(run, path):
        model, optimizer = get_state_dict(run.model, run.optimizer)
        dcp.save(
            {"app": {"model": model, "optim": optimizer} | ({"ema": model} if has_average else {})}, checkpoint_id=path
        )

    decision = slimmed(tmp_path, save)
    keys = dcp.FileSystemReader(tmp_path / "step_1").read_metadata().state_dict_metadata
    assert {key.split(".")[1] for key in keys} == ({"model", "optim", "ema"} if has_average else {"model"})
    assert ("it also holds app.ema" in decision.reason) == has_average


@pytest.mark.parametrize("has_copy", [True, False])
def test_a_trainers_save_under_zero_keeps_what_from_pretrained_loads(has_copy, tmp_path):
    for step in (3, 4):
        ckpttool.reshard(
            case("deepspeed/hf_trainer_zero3_dp2").checkpoint, tmp_path / f"checkpoint-{step}", zero_stage=2
        )
    (old := tmp_path / "checkpoint-3").joinpath("tokenizer_config.json").write_text("{}")
    for name in "ckpttool-seal.json", *["model.safetensors"] * (not has_copy):
        (old / name).unlink()
    assert actions(ckpttool.prune(tmp_path, keep=1, slim=True, yes=True)) == ["leave", "keep"]
    (tmp_path / "checkpoint-4/tokenizer_config.json").write_text("{}")
    assert actions(ckpttool.prune(tmp_path, keep=1, slim=True, yes=True)) == ["slim", "keep"]
    left = snapshot(old).keys()
    assert {"config.json", "tokenizer_config.json"} <= left and ("model.safetensors" in left) == has_copy


def test_an_adapter_beside_zeros_files_is_not_lost(tmp_path):
    for step in (3, 4):
        writable_copy(FIXTURES / "peft/lora-zero3-trainer-dp2/checkpoint", tmp_path / f"checkpoint-{step}")
    assert "adapter_model.safetensors would be lost" in ckpttool.prune(tmp_path, keep=1, slim=True).saves[0].reason


def test_an_optimizer_that_is_not_understood_goes_too(tmp_path):
    def save(run, path):
        state = run.optimizer.state_dict()
        state["state"] = {at: {"projection": torch.ones(3, 2)} for at in state["state"]}
        torch.save({"model": run.model.state_dict(), "optimizer": state}, f"{path}.pt")

    assert slimmed(tmp_path, save).action.value == "slim"
    assert list(torch.load(tmp_path / "step_1.pt")) == ["model"]


@pytest.mark.parametrize("source", ["trainers/trainer/run/checkpoint-2", "deepspeed/hf_trainer_zero3_dp2"])
def test_what_lies_beside_the_model_stays(source, tmp_path):
    for step in (1, 2):
        path = tmp_path / f"checkpoint-{step}"
        if source.startswith("deepspeed"):
            ckpttool.reshard(case(source).checkpoint, path, zero_stage=2)
            (path / "ckpttool-seal.json").unlink()
        else:
            writable_copy(FIXTURES / source, path)
        torch.save({"decay": 0.9, "shadow_params": [torch.randn(4, 4)]}, path / "ema.pt")
        torch.save({"labels": ["yes", "no"]}, path / "labels.pt")
        for folder in "head", "mean":
            (path / folder).mkdir()
            save_file({"linear.weight": torch.randn(4, 4)}, path / folder / "model.safetensors")
        (path / "head/config.json").write_text("{}")
    before = snapshot(old := tmp_path / "checkpoint-1")
    assert ckpttool.prune(tmp_path, keep=1, slim=True, yes=True).saves[0].reason == ""
    assert size(old) < sum(map(len, before.values()))
    for name in "ema.pt", "labels.pt", "head/config.json", "head/model.safetensors", "mean/model.safetensors":
        assert snapshot(old).get(name) == before[name]


def test_an_optimizer_alone_is_neither_slimmed_nor_averaged(tmp_path):
    decision = slimmed(tmp_path, lambda run, path: torch.save(run.optimizer.state_dict(), f"{path}.pt"))
    assert decision.reason == "it holds no weights"
    with pytest.raises(ckpttool.UsageError, match="holds no weights"):
        ckpttool.average(tmp_path, tmp_path / "mean.safetensors", "safetensors", last=2)


def test_an_average_of_slim_saves_records_their_steps(tmp_path):
    folder, saves = DEEPSPEED.run(tmp_path, 3)
    ckpttool.convert(saves[3], folder / "global_step1", "deepspeed", weights_only=True)  # it records step 0
    ckpttool.convert(saves[3], folder / "global_step2", "deepspeed", step=2)
    assert actions(ckpttool.prune(folder, 1, slim=True, yes=True)) == ["leave", "slim", "keep"]
    report = ckpttool.average(folder, tmp_path / "mean.pt", "torch", last=3)
    assert [save.step for save in report.averaged] == [1, 2, 3]


def plain_run(folder, name):
    """Saves at steps 1 and 2. A folder has a file each for the model and the optimizer, unless `name` has a file."""
    job = SmallRun(folder)
    for step in (1, 2):
        state = {"model": job.train(1).model.state_dict(), "optimizer": job.optimizer.state_dict()}
        path = folder / name.format(step)
        for file, value in {path: state}.items() if path.suffix else ((path / f"{k}.pt", v) for k, v in state.items()):
            file.parent.mkdir(exist_ok=True)
            torch.save(value, file)
    return folder, {step: folder / name.format(step).partition("/")[0] for step in (1, 2)}


@pytest.fixture(
    params=[DEEPSPEED, MEGATRON, NANOTRON, TITAN, TRAINER, "step_{}", "step_{}.pt", "step_{}/state.pt"],
    ids=lambda param: getattr(param, "source", param),
)
def any_run(request, tmp_path):
    kind = request.param
    return plain_run(tmp_path / "run", kind) if isinstance(kind, str) else kind.run(tmp_path, 1, 2)


def test_a_slim_save_has_parity_as_before(any_run):
    folder, saves = any_run
    ckpttool.verify(saves[1], seal=True, parity=2)
    assert actions(ckpttool.prune(folder, keep=1, slim=True, yes=True)) == ["slim", "keep"]
    before = snapshot(folder)
    assert any(name.endswith("-0-1.ckpttool-parity") for name in before)
    assert not [finding for finding in ckpttool.verify(saves[1]).findings if "parity" in finding.code.value]
    (largest(saves[1])[0] if saves[1].is_dir() else saves[1]).unlink()
    assert ckpttool.repair(saves[1], yes=True).repaired and snapshot(folder) == before


def test_a_slim_save_goes_when_the_run_is_pruned_without_slim(any_run):
    folder, saves = any_run
    ckpttool.prune(folder, keep=1, slim=True, yes=True)
    assert not any("parity" in name for name in snapshot(folder))
    assert ckpttool.prune(folder, keep=1, yes=True).saves[0].reason == "" and not saves[1].exists()


@each(DEEPSPEED, TITAN, TRAINER)
@pytest.mark.parametrize("name", ["eval.json", "tuned.safetensors"])
def test_but_not_with_what_someone_has_put_into_it(framework, name, tmp_path):
    folder, saves = framework.run(tmp_path, 1, 2, 3)
    ckpttool.prune(folder, keep=1, slim=True, yes=True)
    path = saves[2] / name
    path.write_text("{}") if name.endswith(".json") else save_file({"linear.weight": torch.ones(4, 4)}, path)
    assert actions(ckpttool.prune(folder, keep=1, yes=True)) == ["remove", "leave", "keep"]


def test_a_save_that_has_lost_its_optimizer_to_prune_goes_too(tmp_path):
    folder, _ = plain_run(tmp_path, "step_{}")
    ckpttool.prune(folder, keep=1, component="optimizer", yes=True)
    assert actions(ckpttool.prune(folder, keep=1)) == ["remove", "keep"]


@each(DEEPSPEED, MEGATRON, NANOTRON, TITAN, TRAINER)
def test_a_slim_save_records_the_step_that_it_did(framework, tmp_path):
    folder, saves = framework.run(tmp_path, 1, 2)
    step = ckpttool.verify(saves[1]).step
    ckpttool.prune(folder, keep=1, slim=True, yes=True)
    assert ckpttool.verify(saves[1]).step == step > 0


def test_notes_beside_a_save_of_one_file_stay(tmp_path):
    folder, saves = plain_run(tmp_path, "step_{}/state.pt")
    for save in saves.values():
        (save / "notes.txt").write_text("mine")
    assert actions(ckpttool.prune(folder, keep=1, slim=True, yes=True)) == ["slim", "keep"]
    assert (saves[1] / "notes.txt").read_text() == "mine"
