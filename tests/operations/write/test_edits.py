"""Edits of the training state and of the vocabulary, in every format. Real jobs resume them in `conformance/`."""

import json

import numpy as np
import pytest
import torch

import ckpttool
from ckpttool.training.revision import Revision
from tests.corpus import FIXTURES, case, exported
from tests.small_runs import SmallRun

MEGATRON, ZERO = "megatron/v021-llama-tp2-pp2", "deepspeed/zero2_bf16_dp2"
RUNS = [
    (MEGATRON, "megatron"),
    ("megatron/v016-tied-tp2-dp2", "megatron"),
    (MEGATRON, "dcp"),
    (MEGATRON, "deepspeed"),
    (ZERO, "deepspeed"),
    ("deepspeed/zero3_bf16_dp3", "deepspeed"),
    ("deepspeed/zero2_bf16_dp2_fusedadam", "deepspeed"),
    ("deepspeed/autotp_tp2_dp2_zero2", "deepspeed"),
    ("deepspeed/hf_trainer_zero3_dp2", "deepspeed"),
    ("nanotron/v12-tp2-pp2", "nanotron"),
    ("nanotron/v12-tp2-pp2", "megatron"),
    ("dcp/torchtitan-0.2-pp2-dp2", "torchtitan"),
]


def written(name, to, out, **edits):
    report = ckpttool.convert(case(name).checkpoint, out, to, allow_loss="scheduler", **edits)
    assert [f for f in ckpttool.verify(out).findings if f.failed or f.code is ckpttool.Code.STEP_UNEXPECTED] == []
    return report, ckpttool.open(out)


@pytest.mark.parametrize(("name", "to"), RUNS)
def test_the_rate_and_the_step_change_and_no_tensor_does(name, to, tmp_path):
    report, edited = written(name, to, tmp_path / "edited", lr=1e-4, step=1000)
    (rate, step), before = report.edits, written(name, to, tmp_path / "plain")[1].state
    assert (step.before, edited.step, edited.state.updates) == (before.step, 1000, before.updates + 1000 - before.step)
    for key, own in edited.state.parameters.items():
        assert own.settings["lr"] == pytest.approx(before.parameters[key].settings["lr"] * 1e-4 / rate.before)
    assert ckpttool.diff(tmp_path / "plain", tmp_path / "edited", tensors="*").equal
    assert to in ("dcp", "torchtitan") or ckpttool.inspect(tmp_path / "edited").topology == (
        ckpttool.inspect(tmp_path / "plain").topology
    )


@pytest.mark.parametrize(("name", "to"), RUNS)
def test_new_tokens_leave_the_old_ones_as_they_were(name, to, tmp_path):
    (report, resized), plain = written(name, to, tmp_path / "a", resize_vocab=200), written(name, to, tmp_path / "b")[1]
    real, grown = report.edits[0].before, [key for key in plain if resized[key].shape != plain[key].shape]
    assert resized.keys() == plain.keys() and len(grown) >= 3
    for key in grown:
        values, old = resized[key].numpy(), plain[key].numpy()[:real]
        assert values[:real].tobytes() == old.tobytes() and len(values) >= 200
        expected = 0 * old[0] if key.startswith("exp_avg") else old.astype(float).mean(0)
        np.testing.assert_allclose(values[real:200].astype(float), [expected] * (200 - real), atol=2e-3)


def test_skipped_samples_do_not_change_the_batch_that_the_counters_imply(tmp_path):
    ckpttool.convert(case(MEGATRON).checkpoint, tmp_path / "dcp", "dcp")
    config = tmp_path / "hf"
    ckpttool.convert(case(MEGATRON).checkpoint, config, "hf")
    report = ckpttool.convert(tmp_path / "dcp", tmp_path / "out", "deepspeed", config=config, skip_samples=300)
    assert (
        ckpttool.open(tmp_path / "out").state.consumed_samples,
        report.launch["train_micro_batch_size_per_gpu"] * report.launch["gradient_accumulation_steps"],
    ) == (336, 12)


def test_the_seal_keeps_every_edit_through_a_new_seal_and_a_reshard(tmp_path, run):
    ckpttool.convert(case(ZERO).checkpoint, tmp_path / "a", "deepspeed", step=50)
    ckpttool.verify(tmp_path / "a", seal=True, hash="sha256")
    printed = run("convert", tmp_path / "a", tmp_path / "b", "--to", "deepspeed", "--consumed-samples", 0).stdout
    assert "Edited: consumed samples from 36 to 0\n" in printed
    ckpttool.reshard(tmp_path / "b", tmp_path / "c", dp=3)
    seal = json.loads((tmp_path / "c/global_step50/ckpttool-seal.json").read_text())
    edits = [(edit["what"], edit["before"], edit["after"]) for edit in seal["edits"]]
    assert (seal["version"], edits) == (1, [("step", 3, 50), ("consumed samples", 36, 0)])
    assert "edited: step from 3 to 50, consumed samples from 36 to 0" in run("verify", tmp_path / "c").stdout


def test_a_setting_that_is_named_like_a_counter_stays():
    state = {"step": 5000, "schedule": {"last_epoch": 4990}, "args": {"steps": 90000, "stride": {"step": 2}}}
    expected = {**state, "step": 6000, "schedule": {"last_epoch": 5990}}
    assert Revision(steps=1000, old_step=5000)(state) == expected


@pytest.mark.parametrize("edits", [{"tower": "text"}, {"exclude": "*vision*"}])
def test_masters_and_moments_follow_a_tower(edits, tmp_path):
    model = FIXTURES / "families/gemma3-vl/model"
    ckpttool.convert(model, tmp_path / "start", "dcp")
    weights = {name: w.float().requires_grad_() for name, w in ckpttool.open(tmp_path / "start").state_dict().items()}
    del weights["lm_head.weight"]
    optimizer = torch.optim.AdamW(weights.items())
    sum(weight.square().sum() for weight in weights.values()).backward()
    optimizer.step()
    torch.save({"model": weights, "optimizer": optimizer.state_dict(), "step": 1}, tmp_path / "run.pt")
    config = {"config": model} if "tower" in edits else {}
    ckpttool.convert(tmp_path / "run.pt", tmp_path / "out", "dcp", **config, **edits)
    whole, part = exported(tmp_path / "run.pt", tmp_path), exported(tmp_path / "out", tmp_path)
    name = "model.{}layers.0.mlp.up_proj.weight".format
    for role in "model", "exp_avg", "exp_avg_sq":
        assert part[f"{role}/{name('' if config else 'language_model.')}"] == whole[f"{role}/{name('language_model.')}"]
    assert not any("vision" in key for key in part)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("zero --to hf --lr 0.1", "no job resumes from an export"),
        ("zero --to deepspeed --weights-only --step 1", "no job resumes"),
        ("llama --to dcp --lr 0.1", "has no optimizer"),
        ("run --to dcp --lr 0.1 --set lr=0.2", "both give the peak"),
        ("nanotron --to megatron --lr 0.1 --like run", "contradicts --like"),
        ("checkpointer --to torchtitan --lr 0.1", "set it in the job instead"),
        ("zero --to deepspeed --lr nan", "above zero"),
        ("zero --to deepspeed --step -1", "at least 0"),
        ("dcp --to dcp --step 9", "works from its last rate"),
        ("zero --to deepspeed --skip-samples -99", "would leave -63"),
        ("zero --to deepspeed --skip-samples 1 --consumed-samples 1", "give one"),
        ("titan --to torchtitan --skip-samples 8", "a state of its own"),
        ("finetune --to trainer --skip-samples 8", "use --step"),
        ("trainer --to deepspeed --skip-samples 8", "only --step moves it"),
        ("llama --to hf --resize-vocab 20", "--allow-loss vocab"),
        ("llama --to hf --resize-vocab 2 --allow-loss vocab", "would cut the config's eos_token_id, 2"),
        ("llama --to hf --exclude lm_head.*", "the head is not stored"),
        ("llama --to hf --rename layers.1=layers.5", "does not fit its config"),
        ("llama --to hf --resize-vocab 0", "at least 1"),
        ("lora --to peft --resize-vocab 99", "--merge-lora"),
        ("pipeline --to safetensors --component unet --resize-vocab 99", "no token embedding"),
        ("llama --to hf --tower vision", "it has no towers"),
        ("zero --to dcp --tower text", "--config FILE"),
        (f"{FIXTURES}/families/gemma3-vl/model --to hf --tower audio", "its towers are text, vision"),
    ],
)
def test_what_cannot_be_done_is_refused(words, said, examples, run):
    source, *options = words.split()
    result = run("convert", source, "out", *options)
    assert (result.exit_code, said in result.stderr, (examples / "out").exists()) == (2, True, False), result.output


@pytest.mark.parametrize("count", ["step", "skip_samples", "consumed_samples", "resize_vocab"])
def test_a_count_from_python_must_be_whole(count, tmp_path):
    with pytest.raises(ckpttool.UsageError, match=r"must be an int, and is 100\.5"):
        ckpttool.convert(case(ZERO).checkpoint, tmp_path / "out", "deepspeed", **{count: 100.5})


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=20),
        lambda optimizer: torch.optim.lr_scheduler.CyclicLR(optimizer, 0.0001, 0.01, 6),
    ],
)
def test_the_peak_of_a_cycle_is_its_highest_rate(schedule, tmp_path):
    job = SmallRun(tmp_path / "run")
    job.scheduler = schedule(job.optimizer)
    (edit,) = ckpttool.convert(job.saves(1).path, tmp_path / "out", "dcp", lr=0.005).edits
    rates = [own.settings["lr"] for own in ckpttool.open(tmp_path / "out").state.parameters.values()]
    assert (edit.before, max(rates)) == (0.01, pytest.approx(job.optimizer.param_groups[0]["lr"] / 2))
