"""Accidents around a run folder, none of which may cost a save or start a job afresh."""

import json
import os
import shutil
import stat

import pytest
import torch
from safetensors.torch import save_file

import ckpttool
from tests import damage
from tests.corpus import FIXTURES, snapshot, writable_copy
from tests.discovery import layouts
from tests.discovery.layouts import cut, edit, real_run
from tests.operations.runs.folders import DEEPSPEED, MEGATRON, TITAN, TRAINER, each


def codes(report):
    return [finding.code.value for finding in report.findings]


@each(DEEPSPEED, MEGATRON, TITAN)
@pytest.mark.parametrize("older", [(), (2, 3)])
def test_the_newest_save_is_a_link_that_leads_nowhere(framework, older, tmp_path, run):
    folder = framework.run(tmp_path, *older)[0] if older else tmp_path
    (folder / framework.name.format(9)).symlink_to("../not-mounted/save")
    if framework.pointer:
        (folder / framework.pointer).write_text(framework.text.format(9))
    before = snapshot(folder)
    for options in ([], ["--set-pointer"]):
        done = run("latest", folder, *options)
        assert (done.exit_code, done.stdout, "not-mounted" in done.stderr) == (2, "", True)
    assert snapshot(folder) == before
    assert run("verify", folder).exit_code == 2


@pytest.mark.parametrize("name", ["optimizer.pt", "model.safetensors"])
def test_a_file_of_the_newest_save_is_such_a_link(name, tmp_path, run):
    folder = real_run("trainer", tmp_path)
    (folder / "checkpoint-6" / name).unlink()
    (folder / "checkpoint-6" / name).symlink_to("/not-mounted/blob")
    assert run("latest", folder).exit_code == 2


@pytest.mark.parametrize(
    "names",
    [
        ["checkpoint_100.msgpack", "checkpoint_200.msgpack"],
        ["100/state.msgpack"],
        ["step_5/weights.npz"],
        ["model.ckpt-300.index", "model.ckpt-300.data-00000-of-00001"],
        ["checkpoints/step_5/weights.npz"],
        ["snapshot/state.msgpack"],
    ],
)
def test_saves_that_are_not_understood_are_no_first_start(names, tmp_path, run):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"\x81\xa1w\xc5")
    assert run("latest", tmp_path).exit_code == 2


def test_logs_and_settings_are_a_first_start(tmp_path, run):
    for name in (
        "train.log",
        "config.yaml",
        "runs/events.out.tfevents.1",
        "slurm-123.out",
        "tokens.bin",
        "logs/81734/rank0.log",
        "cache/dataset.pt",
        "model/settings.json",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("a: 1")
    assert run("latest", tmp_path).exit_code == 1


def test_a_newer_save_that_is_not_understood_is_not_passed_over(tmp_path, run):
    folder, saves = TITAN.run(tmp_path, 3)
    (folder / "step-4").mkdir()
    (folder / "step-4/config.yaml").write_text("a: 1")  # it has only begun
    assert ckpttool.latest(folder).path == str(saves[3])
    (folder / "step-4/state.msgpack").write_bytes(b"\x81\xa1w\xc5")
    assert run("latest", folder).exit_code == 2


@pytest.mark.parametrize("best", ["old/place/checkpoint-2", "./checkpoint-2/", r"C:\runs\checkpoint-2"])
def test_prune_keeps_the_trainers_best_save(best, tmp_path):
    folder = real_run("trainer", tmp_path)
    state = folder / "checkpoint-6/trainer_state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"best_model_checkpoint": best}))
    assert "best_model_checkpoint" in ckpttool.prune(folder, 1, yes=True).saves[0].reason
    assert sorted(os.listdir(folder)) == ["checkpoint-2", "checkpoint-6"]


def test_prune_keeps_lightnings_best_save(tmp_path):
    def first_was_best(saved):
        (callback,) = saved["callbacks"].values()
        callback["best_model_path"] = "old/place/epoch=0-step=4.ckpt"

    folder = real_run("lightning-two-optimizers", tmp_path)
    edit(folder / "epoch=2-step=12.ckpt", first_was_best)
    assert "best_model_path" in ckpttool.prune(folder, 1, yes=True).saves[0].reason
    assert sorted(os.listdir(folder)) == ["epoch=0-step=4.ckpt", "epoch=2-step=12.ckpt", "last.ckpt"]


def zero_moments(optimizer):
    for state in optimizer["state"].values():
        state["exp_avg"].zero_()
        state["exp_avg_sq"].zero_()


@pytest.mark.parametrize(
    ("lose", "code"),
    [(zero_moments, "moments-all-zero"), (lambda optimizer: optimizer["state"].clear(), "optimizer-state-partial")],
    ids=["zero", "absent"],
)
def test_lost_moments_warn_and_do_not_displace_the_last_that_were_saved(lose, code, tmp_path):
    folder = real_run("trainer", tmp_path)
    edit(folder / "checkpoint-6/optimizer.pt", lose)
    assert codes(ckpttool.verify(folder)) == [code]
    ckpttool.prune(folder, 1, yes=True)
    assert sorted(os.listdir(folder)) == ["checkpoint-4", "checkpoint-6"]


@each(DEEPSPEED, MEGATRON)
def test_the_work_of_prune_grows_linearly(framework, tmp_path, monkeypatch):
    looks, real = [], os.stat

    def work(count):
        folder, _ = framework.run(tmp_path / str(count), *range(1, count + 1))
        looks.clear()
        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", lambda *args, **options: looks.append(1) or real(*args, **options))
            ckpttool.prune(folder, 1, keep_every=2, yes=True)
        return len(looks)

    few, more, most = work(4), work(8), work(12)
    assert most - more <= more - few


def test_a_final_model_does_not_stand_for_newer_steps(tmp_path, run):
    folder = real_run("trainer", tmp_path)
    for name in ("config.json", "model.safetensors"):
        shutil.copyfile(folder / "checkpoint-4" / name, folder / name)
    assert "final model, and not one of its saves" in run("verify", folder).stdout
    os.utime(folder / "model.safetensors", (1e9, 1e9))
    for command in (["verify", folder], ["convert", folder, tmp_path / "out", "--to", "hf"]):
        done = run(*command)
        assert (done.exit_code, f"name {folder}/checkpoint-6" in done.stderr) == (2, True)
    assert run("convert", folder / "model.safetensors", tmp_path / "out", "--to", "hf").exit_code == 0
    assert ckpttool.latest(folder).step == 6
    os.utime(folder / "model.safetensors")  # as after a copy, when only the recorded step tells
    shutil.copyfile(folder / "checkpoint-4/trainer_state.json", folder / "trainer_state.json")
    assert run("verify", folder).exit_code == 2


def test_force_names_the_saves_that_go(tmp_path, run):
    source, _ = DEEPSPEED.run(tmp_path / "a", 1)
    folder, saves = DEEPSPEED.run(tmp_path / "b", 4, 5)
    said = run("reshard", source, folder, "--dp", 3, "--force", "--dry-run").stdout
    assert all(f"Would delete {save}" in said and save.exists() for save in saves.values())
    assert ckpttool.reshard(source, folder, dp=3, force=True).replaces == tuple(map(str, saves.values()))
    assert ckpttool.reshard(source, tmp_path / "new", dp=3, force=True).replaces == ()


def test_an_empty_destination_keeps_its_mode(tmp_path):
    source, _ = DEEPSPEED.run(tmp_path, 1)
    (tmp_path / "out").mkdir()
    (tmp_path / "out").chmod(0o2770)
    ckpttool.reshard(source, tmp_path / "out", dp=3)
    assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == 0o2770


def sealed_long_ago(save):
    assert ckpttool.verify(save, seal=True).seal_written
    os.utime(save / "ckpttool-seal.json", (1e9, 1e9))


def test_a_good_save_over_a_sealed_one_is_not_damaged(tmp_path):
    run = real_run("trainer", tmp_path)
    stores = layouts.veomni(tmp_path / "a", 2), layouts.veomni(tmp_path / "b", 3)
    for index, (old, new) in enumerate([(run / "checkpoint-2", run / "checkpoint-6"), stores]):
        last = writable_copy(old, tmp_path / f"last{'-again' * index}")
        sealed_long_ago(last)
        shutil.copytree(new, last, dirs_exist_ok=True, copy_function=shutil.copyfile)
        assert codes(ckpttool.verify(last, resumable=True)) == ["seal-outdated"]
        ckpttool.reshard(last, tmp_path / f"out{index}", allow_loss="data")
        assert ckpttool.verify(last, seal=True).seal_written
        assert codes(ckpttool.verify(last)) == []


@pytest.mark.parametrize("offset", [3000, -1])
def test_damage_in_a_copy_whose_seal_came_first_is_still_damage(offset, tmp_path):
    model = writable_copy(FIXTURES / "hf/qwen3/checkpoint", tmp_path / "model")
    zero = writable_copy(FIXTURES / "deepspeed/zero3_bf16_dp3/checkpoint/global_step3", tmp_path / "zero")
    for save in (model, zero):
        sealed_long_ago(save)
        assert codes(ckpttool.verify(save)) == []
    damage.flip(model / "model.safetensors", offset)
    first, second, third = sorted(zero.glob("*optim_states.pt"))
    damage.swap(first, second)
    damage.swap(second, third)
    assert all("seal-file-changed" in codes(ckpttool.verify(save)) for save in (model, zero))


def test_the_edit_of_trainer_state_that_reshard_advises_is_no_damage(tmp_path):
    _, saves = TRAINER.run(tmp_path, 3)
    assert "change train_batch_size" in str(ckpttool.reshard(saves[3], tmp_path / "out", dp=3).assumptions)
    state = tmp_path / "out/trainer_state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"train_batch_size": 4}))
    assert codes(ckpttool.verify(tmp_path / "out", resumable=True)) == ["seal-config-edited"]


def test_a_failed_report_is_false(tmp_path):
    folder = real_run("trainer", tmp_path)
    good, bad = folder / "checkpoint-4", folder / "checkpoint-6"
    assert all(
        [ckpttool.verify_all(folder), ckpttool.latest(folder), ckpttool.diff(good, good), ckpttool.inspect(good)]
    )
    assert not ckpttool.diff(good, bad)
    cut(bad / "optimizer.pt")
    assert ckpttool.verify(good)
    assert not any(
        [ckpttool.verify(bad), ckpttool.verify_all(folder), ckpttool.verify_when_done(bad, 0), ckpttool.latest(bad)]
    )


@pytest.mark.parametrize("final", ["dcp/fsdp2-dp3", "deepspeed/hf_trainer_zero3_dp2"])
def test_nor_does_a_final_save_in_a_training_format(final, tmp_path, run):
    folder = writable_copy(FIXTURES / final / "checkpoint", tmp_path / "run")
    for path in folder.rglob("*"):
        os.utime(path, (1e9, 1e9))
    newer = writable_copy(FIXTURES / final / "checkpoint", folder / "checkpoint-9")
    for path in newer.rglob("*"):
        os.utime(path, (2e9, 2e9))
    assert run("verify", folder).exit_code == 2
    assert ckpttool.latest(folder).path == str(newer)


@pytest.mark.parametrize("name", ["3", "step3"])
def test_a_run_that_is_named_like_its_only_step(name, tmp_path):
    source = FIXTURES / "megatron/v021-llama-tp2-pp2/checkpoint"
    ckpttool.reshard(source, tmp_path / name, dp=2)
    assert ckpttool.inspect(tmp_path / name).not_understood == ()
    assert ckpttool.diff(source, tmp_path / name)


def test_weights_in_a_subfolder_are_checked_even_without_a_config(tmp_path):
    save = real_run("trainer", tmp_path) / "checkpoint-6"
    (save / "ema").mkdir()
    save_file({"linear.weight": torch.ones(4, 4)}, save / "ema/model.safetensors")
    assert not ckpttool.verify(save).findings
    save_file({"linear.weight": torch.full((4, 4), float("nan"))}, save / "ema/model.safetensors")
    assert ckpttool.latest(save.parent).step == 4
