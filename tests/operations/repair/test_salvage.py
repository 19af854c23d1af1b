"""`convert --salvage` and `--base`. What is written must be the truth, and the rest must be listed."""

import json
import shutil

import pytest
import torch

import ckpttool
from tests import damage
from tests.corpus import FIXTURES, case, config_file, differing, exported, raw_tensors, snapshot, writable_copy
from tests.operations.repair.saves import FAULTS, cut, each, largest, scribble, sealed

ZERO = "deepspeed/zero2_bf16_dp2"
MODEL_FILE = "global_step3/mp_rank_00_model_states.pt"


def salvaged(root, scratch, **options):
    before, out = snapshot(root), scratch / "salvaged.safetensors"
    report = ckpttool.convert(root, out, "safetensors", salvage=True, force=True, **options)
    assert snapshot(root) == before
    return raw_tensors(out), report.salvage


def weights(tensors):
    return {key: tensor for key, tensor in tensors.items() if key.startswith("model/")}


@each(
    ZERO,
    "dcp/torchtitan-0.2-pp2-dp2",
    "dcp/hsdp-async-threads",
    "deepspeed/zero3_bf16_dp3_tied_frozen",
    "deepspeed/hf_trainer_zero3_dp2",
    "deepspeed/moe_ep2_dp4_zero2",
    "deepspeed/autotp_tp2_dp2_zero2",
    "megatron/v021-llama-tp2-pp2",
    "megatron/v021-legacy-tp2-pp2",
    "megatron/v016-tied-tp2-dp2",
    "nanotron/v12-tp2-dp2-zero1",
    "fsdp_ranks/hsdp-2x2-tied",
    "hf/llama-sharded",
)
@pytest.mark.parametrize("fault", FAULTS)
def test_each_tensor_is_the_truth_or_is_listed_as_lost(name, fault, tmp_path):
    truth, written = exported(case(name).checkpoint, tmp_path), 0
    home, before = sealed(name, tmp_path) if fault == "scribbled" else (case(name).copy(tmp_path), None)
    files = [path for path in largest(home) if path.suffix in (".pt", ".distcp", ".safetensors")]
    for path in dict.fromkeys([*files[:2], *[path for path in files if "model" in path.name][:1]]):
        before = path.read_bytes()
        FAULTS[fault](path)
        try:
            got, report = salvaged(home, tmp_path)
        except ckpttool.DamagedError as error:
            assert "no weight that can be shown to be whole" in str(error)
        else:
            lost = {own.name for own in report.lost}
            assert not [key for key in got if got[key] != truth.get(key)], path
            assert (weights(truth) if "optimizer" in lost else truth).keys() - got.keys() <= lost, path
            assert not lost & got.keys()
            written += 1
        path.write_bytes(before)
    assert written


@each(ZERO, "deepspeed/pipe_pp2_dp2_bf16", "megatron/v021-legacy-tp2-pp2", "nanotron/v12-tp2-dp2-zero1")
def test_weights_come_from_the_masters_when_a_model_file_is_cut(name, tmp_path):
    root = case(name).copy(tmp_path)
    cut(damage.spots(root, "model", "mlp")[0].path)
    got, report = salvaged(root, tmp_path)
    assert (differing(got, case(name).truth()), report.lost) == ([], ())
    assert report.from_masters


@each(
    ZERO,
    "deepspeed/hf_trainer_zero3_dp2",
    "megatron/v021-legacy-tp2-pp2",
    "nanotron/v12-tp2-pp2",
    "fsdp_ranks/fsdp2-dp3",
)
def test_weights_come_from_the_model_files_when_an_optimizer_file_is_lost(name, tmp_path):
    root = case(name).copy(tmp_path)
    damage.spots(root, "exp_avg")[-1].path.unlink()
    got, report = salvaged(root, tmp_path)
    assert differing(got, weights(case(name).truth())) == []
    assert "optimizer" in [own.name for own in report.lost]


@pytest.mark.parametrize("file", ["optimizer.pt", "scheduler.pt"])
def test_a_trainers_save_keeps_its_other_components(file, tmp_path):
    root = writable_copy(FIXTURES / "trainers/trainer/run/checkpoint-6", tmp_path / "checkpoint-6")
    truth = exported(root, tmp_path)
    damage.rewrite(root / file, b"")
    got, report = salvaged(root, tmp_path)
    assert got == (weights(truth) if file == "optimizer.pt" else truth)
    assert [own.name for own in report.lost] == [file]


def test_with_a_whole_optimizer_the_result_is_a_save_to_resume_from(tmp_path, run):
    root = case(ZERO).copy(tmp_path)
    cut(root / MODEL_FILE)
    assert run("convert", root, tmp_path / "out", "--to", "deepspeed", "--dp", 2).exit_code == 1
    result = run("convert", root, tmp_path / "out", "--to", "deepspeed", "--dp", 2, "--salvage")
    assert (result.exit_code, "Nothing is lost" in result.stdout) == (0, True)
    assert ckpttool.verify(tmp_path / "out", resumable=True).ok
    assert differing(exported(tmp_path / "out", tmp_path), case(ZERO).truth()) == []


@pytest.mark.parametrize("to", ["dcp", "deepspeed", "hf"])
def test_no_job_is_given_a_part_of_its_optimizer(to, tmp_path, run):
    root = case(ZERO).copy(tmp_path)
    scribble((spot := damage.spots(root, "exp_avg")[0]).path, spot.offset)
    config = ["--config", config_file(case(ZERO), tmp_path)] * (to == "hf")
    result = run("convert", root, tmp_path / "out", "--to", to, "--salvage", "--json", *config)
    assert (result.exit_code, json.loads(result.stdout)["resume"]["optimizer"]["fate"]) == (0, "dropped")
    assert exported(tmp_path / "out", tmp_path) == weights(case(ZERO).truth())


def test_a_model_folder_is_written_without_its_lost_weights_and_they_are_all_named(tmp_path, run):
    root = case("hf/llama-sharded").copy(tmp_path)
    names = raw_tensors(shard := largest(root)[0]).keys()
    shard.unlink()
    result = run("convert", root, tmp_path / "out", "--to", "hf", "--salvage")
    assert result.exit_code == 0 and all(name in result.stdout for name in names)
    assert "no seal or CRC vouches" in result.stdout
    kept = {key.removeprefix("model/") for key in case("hf/llama-sharded").truth()} - names
    assert raw_tensors(tmp_path / "out/model.safetensors").keys() == kept


@pytest.mark.parametrize("role", ["model", "master"])
def test_a_weight_and_a_master_that_disagree_under_valid_crcs_are_both_lost(role, tmp_path):
    root = case(ZERO).copy(tmp_path)
    damage.save_instead(spot := damage.spots(root, role)[0], lambda value: value + 1)
    name = spot.key.partition("/")[2]
    assert {own.name for own in salvaged(root, tmp_path)[1].lost} == {f"model/{name}", f"master/{name}"}


def test_nan_in_a_master_costs_the_weight_that_is_made_of_it(tmp_path):
    root = case("deepspeed/zero3_bf16_dp3").copy(tmp_path)
    damage.save_instead(spot := damage.spots(root, "master")[0], lambda value: value * float("nan"))
    assert {own.name for own in salvaged(root, tmp_path)[1].lost} == {spot.key, spot.key.replace("master/", "model/")}


@pytest.mark.parametrize("is_sealed", [False, True])
def test_a_file_of_an_earlier_step_gives_nothing(is_sealed, tmp_path):
    root = writable_copy(FIXTURES / "spoiled/global_step20", tmp_path / "global_step20")
    truth, stale = exported(root, tmp_path), damage.spots(root, "exp_avg")[-1].path
    ckpttool.verify(root, seal=is_sealed)
    shutil.copy(FIXTURES / "spoiled/global_step10" / stale.name, stale)
    got, _ = salvaged(root, tmp_path)
    assert got and all(got[key] == truth[key] for key in got)


def test_parity_is_used_and_the_source_stays_as_it_is(tmp_path):
    home, _ = sealed("deepspeed/zero3_bf16_dp3", tmp_path, parity=1)
    (path := largest(home)[0]).unlink()
    got, report = salvaged(home, tmp_path)
    assert (differing(got, case("deepspeed/zero3_bf16_dp3").truth()), report.repaired) == ([], (str(path),))


def test_a_sound_save_is_converted_as_ever(tmp_path):
    got, report = salvaged(case(ZERO).checkpoint, tmp_path)
    assert (differing(got, case(ZERO).truth()), report.lost, report.damage) == ([], (), ())


@pytest.fixture
def partial(tmp_path):
    """A save of the second layer alone, trained, and what the whole model should then be."""
    truth = ckpttool.open(case("hf/llama-sharded").checkpoint)
    whole = {key.removeprefix("model/"): truth[key].torch() for key in truth}
    trained = {f"module.{name}": value + 1 for name, value in whole.items() if "layers.1." in name}
    torch.save({"model": trained}, tmp_path / "partial.pt")
    return tmp_path / "partial.pt", whole | {name.removeprefix("module."): value for name, value in trained.items()}


@pytest.mark.parametrize("salvage", [[], ["--salvage"]])
def test_the_base_gives_the_frozen_weights_and_the_config(partial, salvage, tmp_path, run):
    from safetensors.torch import load_file

    (save, expected), base = partial, case("hf/llama-sharded").checkpoint
    result = run("convert", save, tmp_path / "out", "--to", "hf", "--base", base, *salvage)
    assert (result.exit_code, "taken from --base" in result.stdout) == (0, True), result.output
    got = load_file(tmp_path / "out/model.safetensors")
    assert got.keys() == expected.keys() and all(torch.equal(got[name], expected[name]) for name in got)
    assert ckpttool.verify(tmp_path / "out").ok


def test_the_base_never_stands_in_for_a_trained_weight_that_is_lost(tmp_path):
    root, base = case("hf/llama-sharded").copy(tmp_path), case("hf/llama-sharded").checkpoint
    largest(root)[0].unlink()
    got, report = salvaged(root, tmp_path, base=base)
    assert report.lost and not {own.name for own in report.lost} & got.keys()


@pytest.mark.parametrize(("base", "said"), [("hf/gpt2", "none of the save's weights"), ("hf/qwen3", "and the save as")])
def test_a_base_of_another_model_is_refused(partial, base, said, tmp_path, run):
    result = run("convert", partial[0], tmp_path / "out", "--to", "hf", "--base", case(base).checkpoint)
    assert (result.exit_code, said in result.stderr) == (2, True), result.output


@pytest.mark.parametrize("fault", ["cut", "scribbled"])
def test_one_file_gives_its_weights_when_the_optimizer_after_them_is_damaged(fault, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path := tmp_path / "save.pt")
    data = path.read_bytes()
    at = data.rindex(optimizer.state[model[0].weight]["exp_avg_sq"].numpy().tobytes()) + 100
    path.write_bytes(data[:at] if fault == "cut" else data[:at] + b"\xff" * 64 + data[at + 64 :])
    report = ckpttool.convert(path, tmp_path / "out.pt", "torch", plain=True, salvage=True)
    torch.testing.assert_close(torch.load(tmp_path / "out.pt"), model.state_dict(), rtol=0, atol=0)
    assert "tensors are lost" not in str(report)
