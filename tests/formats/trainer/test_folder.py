"""Moves between the Trainer's back ends, on saves that the real Trainer wrote."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpttool
from ckpttool.containers.seal import SEAL
from tests.corpus import FIXTURES, case, config_file, exported, writable_copy
from tests.formats.deepspeed.files import edit

RUNS = FIXTURES / "trainers"
PLAIN, LORA, TIED = (RUNS / name / "run/checkpoint-6" for name in ("trainer", "trainer-lora", "trainer-tied-qwen3"))
ZERO = case("deepspeed/hf_trainer_zero3_dp2").checkpoint
AROUND = {"trainer_state.json", "scheduler.pt", "rng_state_0.pth", "rng_state_1.pth", "training_args.bin"}


def loaded(path):
    return torch.load(path, weights_only=True)


def progress(folder):
    return json.loads((folder / "trainer_state.json").read_text())


@pytest.mark.parametrize("source", [PLAIN, LORA, TIED], ids=["plain", "lora", "tied"])
@pytest.mark.parametrize("through", ["dcp", "deepspeed"])
def test_there_and_back_gives_the_trainers_own_files(source, through, tmp_path):
    there, back = tmp_path / "there", tmp_path / "back"
    ckpttool.convert(source, there, through, dp=2)
    assert set(os.listdir(there)) >= AROUND
    assert ckpttool.verify(there, resumable=True).findings == ()
    ckpttool.convert(there, back, "trainer")

    (weights,) = (path.name for path in source.glob("*.safetensors"))
    torch.testing.assert_close(load_file(back / weights), load_file(source / weights), rtol=0, atol=0)
    got, expected = loaded(back / "optimizer.pt"), loaded(source / "optimizer.pt")
    torch.testing.assert_close(got["state"], expected["state"], rtol=0, atol=0)
    for ours, theirs in zip(got["param_groups"], expected["param_groups"], strict=True):
        assert {key: ours[key] for key in theirs} == theirs
    assert loaded(back / "scheduler.pt") == loaded(source / "scheduler.pt")
    assert progress(back) | {"train_batch_size": 0} == progress(source) | {"train_batch_size": 0}


def test_an_adapter_whose_shapes_do_not_confirm_the_order_is_refused(tmp_path):
    source = writable_copy(LORA, tmp_path / "source")
    factors = load_file(source / "adapter_model.safetensors")
    swap = {"q_proj": "v_proj", "v_proj": "q_proj"}
    swapped = {".".join(swap.get(part, part) for part in name.split(".")): value for name, value in factors.items()}
    save_file(swapped, source / "adapter_model.safetensors")
    with pytest.raises(ckpttool.UsageError, match="--param-order FILE names it"):
        ckpttool.convert(source, tmp_path / "out", "dcp")


def with_json(source, name, tmp_path, **changes):
    copy = writable_copy(source, tmp_path / "source")
    (copy / name).write_text(json.dumps(json.loads((copy / name).read_text()) | changes))
    return copy


def first_moments(folder):
    with ckpttool.open(folder) as tensors:
        return {key.removeprefix("exp_avg/") for key in tensors if key.startswith("exp_avg/")}


def test_a_model_needs_no_family_for_its_order(tmp_path):
    assert first_moments(with_json(PLAIN, "config.json", tmp_path, model_type="gemma")) == first_moments(PLAIN)


@pytest.mark.parametrize(
    ("source", "name", "changes"),
    [
        (PLAIN, "config.json", {"model_type": "unheard_of"}),
        (PLAIN, "config.json", {"auto_map": {"AutoModel": "own.Model"}}),
        (LORA, "adapter_config.json", {"base_model_name_or_path": "facebook/xglm-564M"}),
    ],
    ids=["unknown", "own code", "k before q"],
)
def test_familiar_names_and_fitting_shapes_do_not_prove_an_order(source, name, changes, tmp_path):
    with pytest.raises(ckpttool.UsageError, match="--param-order FILE names it"):
        ckpttool.convert(with_json(source, name, tmp_path, **changes), tmp_path / "out", "dcp")


@pytest.mark.parametrize(("frozen", "is_certain"), [(0, True), (2, False)], ids=["the embedding", "k, or else v"])
def test_frozen_parameters_are_found_where_shapes_leave_no_choice(frozen, is_certain, tmp_path):
    source = writable_copy(PLAIN, tmp_path / "source")
    saved = loaded(source / "optimizer.pt")
    del saved["state"][frozen], saved["param_groups"][0]["params"][frozen]
    torch.save(saved, source / "optimizer.pt")
    numbers = set(map(str, saved["state"]))
    assert first_moments(source) == (first_moments(PLAIN) - {"model.embed_tokens.weight"} if is_certain else numbers)


@pytest.mark.parametrize("to", ["trainer", "megatron"])
def test_experts_that_were_saved_apart_meet_their_fused_moments(to, tmp_path):
    run, named, exports = case("dcp/fsdp2-qwen3-moe-dp3"), tmp_path / "named", tmp_path / "hf"
    options = {"config": config_file(run, tmp_path), "allow_loss": "all"}
    ckpttool.convert(run.checkpoint, named, "trainer", **options)
    ckpttool.convert(named, exports, "hf")
    source = with_json(named, "config.json", tmp_path, transformers_version="5.0.0")
    (source / SEAL).unlink()  # the Trainer, whose save this is to become, writes none
    (apart,) = exports.glob("*.safetensors")
    assert "model.layers.0.mlp.experts.0.up_proj.weight" in load_file(apart.replace(source / "model.safetensors"))
    saved = loaded(source / "optimizer.pt")
    for group in saved["param_groups"]:
        del group["param_names"]
    torch.save(saved, source / "optimizer.pt")

    found = [str(ckpttool.verify(folder).findings).replace(str(folder), "") for folder in (source, named)]
    assert found[0] == found[1]
    for folder in (named, source):
        settings = {"global_batch_size": 6} if to == "megatron" else {}
        ckpttool.convert(folder, tmp_path / f"from-{folder.name}", to, allow_loss="all", settings=settings)
    assert exported(tmp_path / "from-source", tmp_path) == exported(tmp_path / "from-named", tmp_path)


def test_the_printed_batch_keeps_the_data_position(tmp_path):
    report = ckpttool.convert(PLAIN, tmp_path / "out", "deepspeed", dp=4)
    per_device, accumulation = (
        report.launch[key] for key in ("per_device_train_batch_size", "gradient_accumulation_steps")
    )
    assert (report.resume["data"].fate, per_device * accumulation * 4) == ("kept", 8)
    assert progress(tmp_path / "out")["train_batch_size"] == per_device


def test_a_global_batch_that_changes_is_not_called_kept(tmp_path):
    out, gaps = tmp_path / "out", "of 5 it repeats 18 samples, and at a global batch of 10 it skips 12 samples"
    for report in (
        ckpttool.convert(PLAIN, out, "dcp", dp=5, dry_run=True),
        ckpttool.reshard(PLAIN, out, dp=5, dry_run=True),
    ):
        assert report.resume["data"].fate == "remapped"
        assert gaps in report.resume["data"].note
    asked = ckpttool.convert(PLAIN, out, "deepspeed", settings={"train_batch_size": 11}, dry_run=True)
    assert "skips 18 samples" in asked.resume["data"].note
    assert ckpttool.reshard(ZERO, out, dp=5, dry_run=True).resume["data"].note.startswith("not kept")


def test_masters_become_the_weights_and_return(tmp_path):
    ckpttool.convert(ZERO, tmp_path / "one", "trainer")
    assert {weight.dtype for weight in load_file(tmp_path / "one/model.safetensors").values()} == {torch.float32}
    assert ckpttool.convert(tmp_path / "one", tmp_path / "back", "deepspeed", dp=2).launch["bf16"] is True
    (tmp_path / "a").mkdir(), (tmp_path / "b").mkdir()
    assert exported(tmp_path / "back", tmp_path / "a") == exported(ZERO, tmp_path / "b")


@pytest.mark.parametrize(
    ("to", "settings"), [("trainer", {}), ("dcp", {"trainer": True}), ("deepspeed", {"trainer": True})]
)
def test_another_frameworks_run_becomes_a_trainers(to, settings, tmp_path):
    source, out = next((FIXTURES / "nanotron").glob("*/checkpoint")), tmp_path / "out"
    ckpttool.convert(source, out, to, settings=settings)
    assert {"scheduler.pt", "config.json"} <= set(os.listdir(out))
    assert "TrainerControl" in progress(out)["stateful_callbacks"]
    assert not any(finding.failed for finding in ckpttool.verify(out).findings)


def test_the_plain_format_can_still_be_had(tmp_path):
    ckpttool.convert(PLAIN, tmp_path / "out", "dcp", settings={"trainer": False})
    assert ".metadata" in os.listdir(tmp_path / "out")


def test_weights_alone_are_no_trainers_folder(tmp_path):
    with pytest.raises(ckpttool.UsageError, match="--to hf or --to peft"):
        ckpttool.convert(PLAIN, tmp_path / "out", "trainer", weights_only=True)


def test_a_head_that_the_table_of_classes_lacks_needs_no_param_order(tmp_path):
    source = writable_copy(PLAIN, tmp_path / "source")
    weights, config = load_file(source / "model.safetensors"), json.loads((source / "config.json").read_text())
    weights["score.weight"] = weights.pop("lm_head.weight")
    save_file(weights, source / "model.safetensors")
    (source / "config.json").write_text(json.dumps(config | {"architectures": ["LlamaForSequenceClassification"]}))
    got, expected = (ckpttool.convert(own, tmp_path / f"{own.name}-dcp", "dcp") for own in (source, PLAIN))
    got, expected = (exported(report.destination, tmp_path) for report in (got, expected))
    assert {key.replace("score", "lm_head"): value for key, value in got.items()} == expected


@pytest.mark.parametrize(("allowed", "rows"), [((), 80), ("vocab", 67)])
def test_the_config_has_the_rows_that_are_left_of_a_padded_vocabulary(allowed, rows, tmp_path):
    ckpttool.convert(case("megatron/v016-tied-tp2-dp2").checkpoint, tmp_path / "out", "trainer", allow_loss=allowed)
    assert len(load_file(tmp_path / "out/model.safetensors")["model.embed_tokens.weight"]) == rows
    assert json.loads((tmp_path / "out/config.json").read_text())["vocab_size"] == rows


def test_samples_that_deepspeed_counted_at_an_earlier_batch_do_not_move_the_trainer(tmp_path):
    source = writable_copy(ZERO, tmp_path / "source")
    edit(source, "*model_states.pt", lambda file: file.update(global_samples=24))
    assert ckpttool.convert(source, tmp_path / "out", "trainer").resume["data"].fate == "kept"


def test_the_peak_is_that_of_deepspeeds_scheduler_and_not_one_that_its_groups_once_loaded(tmp_path):
    source = writable_copy(ZERO, tmp_path / "source")
    (source / "scheduler.pt").unlink()
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.5}}
    edit(source, "*_states.pt", lambda file: file["ds_config"].update(scheduler=scheduler))
    edit(source, "*model_states.pt", lambda file: file.update(lr_scheduler={"last_batch_iteration": 2}))
    ckpttool.convert(source, tmp_path / "out", "trainer")
    assert loaded(tmp_path / "out/scheduler.pt")["base_lrs"] == [0.5, 0.5]


def test_the_loss_scale_goes_to_deepspeed_and_back(tmp_path):
    source = writable_copy(PLAIN, tmp_path / "source")
    torch.save(torch.amp.GradScaler("cpu", 256.0).state_dict(), source / "scaler.pt")
    ckpttool.convert(source, tmp_path / "zero", "deepspeed", dtype="fp16")
    ckpttool.convert(tmp_path / "zero", tmp_path / "back", "trainer")
    assert loaded(tmp_path / "back/scaler.pt")["scale"] == 256.0
