"""Saves of several components: each is found, checked, compared, carried, and can be picked."""

import json
import os
import shutil

import pytest
import torch

import ckpttool
from ckpttool import Part
from tests import damage
from tests.corpus import FIXTURES, case, differing, exported, raw_tensors, snapshot, writable_copy
from tests.discovery import layouts
from tests.discovery.layouts import LAYOUTS, cut, edit, real_run, write

each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)


def codes(report):
    return [finding.code.value for finding in report.findings]


def failed_files(report):
    return {finding.file for finding in report.findings if finding.failed}


@each_layout
def test_each_component_has_its_line(layout, tmp_path, run):
    save, (names, _) = layout(tmp_path, 3), LAYOUTS[layout]
    report = ckpttool.verify(tmp_path)
    assert (codes(report), report.path, report.step) == ([], str(save), 3)
    assert [c.name for c in report.components] == [c.name for c in ckpttool.inspect(save).components] == names
    assert {c.status for c in report.components} == {"ok"}
    assert report.resume[Part.OPTIMIZER]
    for command in ("verify", "inspect"):
        assert all(f"\n  {name} " in run(command, save).stdout for name in names)


@each_layout
def test_damage_in_any_component_stops_latest_and_prune(layout, tmp_path):
    older, newer = layout(tmp_path, 2), layout(tmp_path, 3)
    assert ckpttool.latest(tmp_path).path == str(newer)
    for name in LAYOUTS[layout][1]:
        whole = (newer / name).read_bytes()
        cut(newer / name)
        assert failed_files(ckpttool.verify(newer)) == {str(newer / name)}
        assert ckpttool.latest(tmp_path).path == str(older)
        assert not ckpttool.prune(tmp_path, 1).bytes_freed
        with pytest.raises(ckpttool.DamagedError):
            ckpttool.reshard(newer, tmp_path / "out", dp=2, allow_loss="data", dry_run=True)
        (newer / name).write_bytes(whole)
    ckpttool.prune(tmp_path, 1, yes=True)
    assert (older.exists(), newer.exists()) == (False, True)


@each_layout
def test_reshard_carries_every_component(layout, tmp_path):
    save = layout(tmp_path / "run", 3)
    ckpttool.reshard(tmp_path / "run", tmp_path / "out", dp=2, allow_loss="data")
    report = ckpttool.verify(tmp_path / "out")
    assert (codes(report), report.path) == ([], str(tmp_path / "out" / save.name))
    assert [component.name for component in report.components] == LAYOUTS[layout][0]
    assert report.checks[ckpttool.Check.SEAL].status == "ok"
    changes = ckpttool.diff(save, tmp_path / "out")
    assert changes.compared == len(ckpttool.open(save))
    assert (changes.tensors, changes.state) == ((), ())
    pointers = {name: text for name, text in snapshot(tmp_path / "run").items() if "/" not in name}
    assert pointers.items() <= snapshot(tmp_path / "out").items()
    for component in report.components:
        if component.format in ("fsdp", "deepspeed"):
            assert ckpttool.inspect(tmp_path / "out", component=component.name).topology.dp == 2


def test_a_save_that_stopped_between_two_components_is_not_good(tmp_path):
    older, newer = layouts.verl(tmp_path, 2), layouts.verl(tmp_path, 3)
    shutil.rmtree(newer / "critic")
    assert failed_files(ckpttool.verify(newer)) == {str(newer / "critic")}
    assert ckpttool.latest(tmp_path, set_pointer=True).path == str(older)
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "2"


def test_what_one_earlier_save_was_given_by_hand_is_not_missed_nor_deleted(tmp_path):
    saves = [layouts.nemo_rl(tmp_path, step) for step in (1, 2, 3)]
    write(saves[1] / "ema.pt", layouts.job(2)[0])
    assert codes(ckpttool.verify(saves[2])) == []
    ckpttool.prune(tmp_path, 1, yes=True)
    assert [save.exists() for save in saves] == [False, True, True]


def test_skyrls_pointer_is_set(tmp_path):
    layouts.skyrl(tmp_path, 2)
    cut(layouts.skyrl(tmp_path, 3) / "data.pt")
    assert ckpttool.latest(tmp_path, set_pointer=True).step == 2
    assert sorted(os.listdir(tmp_path))[-1:] == ["latest_ckpt_global_step.txt"]
    assert (tmp_path / "latest_ckpt_global_step.txt").read_text() == "2"


def test_a_component_is_picked_on_every_command(tmp_path, run):
    save = layouts.verl(tmp_path / "run", 3)
    damage.save_instead(damage.spots(save / "critic", "model")[0], lambda value: value * float("nan"))
    assert [
        run("verify", save, *pick).exit_code for pick in ([], ["--component", "actor"], ["--component", "critic/"])
    ] == [1, 0, 1]
    assert run("latest", save.parent, "--component", "actor").stdout == f"{save}\n"
    assert run("diff", save, layouts.FSDP_RANKS, "--component", "actor", "--only", "model").exit_code == 0
    assert run("diff", save, layouts.FSDP_RANKS, "--component", "critic", "--only", "model").exit_code == 1
    assert exported(save, tmp_path, component="actor") == exported(layouts.FSDP_RANKS, tmp_path)
    ckpttool.reshard(save, tmp_path / "out", dp=2, component="actor")
    assert {"actor", "critic"} & set(os.listdir(tmp_path / "out")) == {"actor"}
    unknown = run("inspect", save, "--component", "reward")
    assert (unknown.exit_code, "it has actor, critic, data.pt" in unknown.stderr) == (2, True)


def test_a_second_model_is_never_dropped_in_silence(tmp_path):
    save = layouts.verl(tmp_path, 3)
    with pytest.raises(ckpttool.UsageError, match=r"no place for critic.*--component"):
        ckpttool.convert(save, tmp_path / "out", "dcp", allow_loss="data")
    export = ckpttool.convert(save, tmp_path / "weights", "safetensors", weights_only=True)
    assert "the model is actor; left out: critic" in export.assumptions
    assert "extra/critic.exp_avg.lm_head.weight" in exported(save, tmp_path)
    with pytest.raises(ckpttool.UsageError, match=r"several models \(unet, vqvae\)"):
        ckpttool.convert(
            FIXTURES / "trainers/diffusers-pipeline/run", tmp_path / "out", "safetensors", weights_only=True
        )


def test_each_model_with_a_run_of_its_own(tmp_path, run):
    root = layouts.openrlhf(tmp_path, 2, 3)
    assert [c.name for c in ckpttool.verify(root).components] == ["_actor", "_critic"]
    assert ckpttool.latest(root).step == 3
    cut(root / "_critic/global_step3/mp_rank_00_model_states.pt")
    assert not ckpttool.verify(root)
    assert [ckpttool.latest(root, component=name).step for name in ("_actor", "_critic")] == [3, 2]
    report = ckpttool.latest(root, set_pointer=True)
    assert (report.path, report.step) == (str(root), 2)
    assert {(root / role / "latest").read_text() for role in ("_actor", "_critic")} == {"global_step2"}
    assert run("prune", root, "--keep", 1).exit_code == 2


def test_accelerates_optimizers_find_their_models(tmp_path):
    run = real_run("accelerate-two-models", tmp_path)
    save, truth = (
        run / "checkpoints/checkpoint_1",
        raw_tensors(FIXTURES / "trainers/accelerate-two-models/truth.safetensors"),
    )
    damage.swap(save / "optimizer.bin", save / "optimizer_1.bin")  # as if they had been prepared in the other order
    got = exported(run, tmp_path, component="model_1")
    assert sorted(got.values()) == sorted(truth.values())
    assert codes(ckpttool.verify(run, resumable=True)) == []
    edit(save / "optimizer.bin", lambda saved: saved["state"][3]["exp_avg"].fill_(float("nan")))
    assert [bool(ckpttool.verify(save, component=name)) for name in ("model", "model_1")] == [True, False]


def test_a_pipeline_needs_all_that_its_index_lists(tmp_path):
    save = real_run("diffusers-pipeline", tmp_path) / "step-100"
    truth = raw_tensors(FIXTURES / "trainers/diffusers-pipeline/truth.safetensors")
    assert differing(exported(save, tmp_path, component="unet"), truth) == []
    (save / "vqvae/diffusion_pytorch_model.safetensors").unlink()
    shutil.rmtree(save / "scheduler")
    assert failed_files(ckpttool.verify(save)) == {str(save / "vqvae"), str(save / "scheduler")}


def test_lightnings_files_are_the_saves_of_a_run(tmp_path):
    run = real_run("lightning-two-optimizers", tmp_path)
    truth = raw_tensors(FIXTURES / "trainers/lightning-two-optimizers/truth.safetensors")
    assert truth.items() <= exported(run, tmp_path).items()
    cut(run / "epoch=2-step=12.ckpt")
    assert ckpttool.latest(run, resumable=True).step == 8


def test_accelerates_second_sharded_model_is_a_component(tmp_path):
    save = case("dcp/accelerate-dp2").copy(tmp_path)
    for name in ("pytorch_model_fsdp", "optimizer"):
        writable_copy(save / f"{name}_0", save / f"{name}_1")
    assert [c.name for c in ckpttool.verify(save).components] == ["model", "pytorch_model_fsdp_1", "optimizer_1"]
    ckpttool.reshard(save, tmp_path / "out", dp=3)
    assert ckpttool.inspect(tmp_path / "out/optimizer_1").topology.ranks == 3
    assert ckpttool.diff(save, tmp_path / "out")


def test_state_of_one_rank_is_never_given_to_another(tmp_path):
    save = layouts.veomni(tmp_path, 3)
    with pytest.raises(ckpttool.UsageError, match="data position would be lost: each rank has its own"):
        ckpttool.reshard(save, tmp_path / "out", dp=4)
    ckpttool.reshard(save, tmp_path / "out", dp=4, allow_loss="data")
    assert snapshot(tmp_path / "out/extra_state") == snapshot(save / "extra_state")
    shared = ckpttool.reshard(layouts.olmo_core(tmp_path / "olmo", 3), tmp_path / "olmo-out", dp=4)
    assert shared.resume[Part.DATA].fate == "copied"
    for rank in range(2):
        write(save / f"sharded_optimizer_rank{rank}.pt", layouts.job(rank + 1)[1])
    assert ckpttool.verify(save)
    with pytest.raises(ckpttool.UnsupportedError, match="each rank has tensors of its own"):
        ckpttool.reshard(save, tmp_path / "again", dp=4, allow_loss="all")


def test_ranks_files_must_be_complete_and_of_one_step(tmp_path):
    older, save = layouts.olmo_core(tmp_path, 2), layouts.olmo_core(tmp_path, 3)
    shutil.copy(older / "train/rank1.pt", save / "train")
    assert "ranks-disagree" in codes(ckpttool.verify(save, previous=()))
    (older / ".metadata.json").unlink()
    assert codes(ckpttool.verify(older)) == ["save-incomplete"]


@pytest.mark.parametrize("name", ["dcp/fsdp2-dp3", "hf/qwen3", "deepspeed/hf_trainer_zero3_dp2"])
def test_an_unknown_container_is_checked_named_compared_and_carried(name, tmp_path):
    save = case(name).copy(tmp_path)
    write(save / "hooks/ema.pth", {"shadow": [torch.ones(4, 4)], "decay": 0.9})
    report = ckpttool.verify(save)
    assert (codes(report), report.not_understood) == ([], ("hooks/ema.pth", "extra/hooks/ema.pth.shadow.0"))
    other = writable_copy(save, tmp_path / "other")
    edit(other / "hooks/ema.pth", lambda saved: saved["shadow"][0].fill_(float("nan")))
    assert [change.key for change in ckpttool.diff(save, other).tensors] == ["extra/hooks/ema.pth.shadow.0"]
    assert {finding.file for finding in ckpttool.verify(other).findings} == {str(other / "hooks/ema.pth")}
    if name != "hf/qwen3":
        assert "hooks/ema.pth: not understood" in str(ckpttool.reshard(save, tmp_path / "out", dp=3).assumptions)
        assert (tmp_path / "out/hooks/ema.pth").read_bytes() == (save / "hooks/ema.pth").read_bytes()


def test_a_file_that_cannot_be_checked_warns_and_nothing_is_deleted_on_its_word(tmp_path):
    saves = [layouts.nemo_rl(tmp_path, step) for step in (2, 3)]
    for save in saves:
        (save / "replay.msgpack").write_bytes(b"\x81" + save.name.encode())
        (save / "log.txt").write_text("carries no state")
    report = ckpttool.verify(saves[1], seal=True)
    assert (codes(report), report.unchecked) == (["file-unchecked"], ("replay.msgpack",))
    assert "cannot be checked" in ckpttool.prune(tmp_path, 1, yes=True).saves[0].reason
    assert saves[0].exists()
    assert "extra/replay.msgpack" in [change.key for change in ckpttool.diff(*saves).tensors]
    damage.flip(saves[1] / "replay.msgpack", 2)
    assert failed_files(ckpttool.verify(saves[1])) == {str(saves[1] / "replay.msgpack")}


SENTENCEPIECE = b"".join(b"\x0a\x03\x0a\x01" + bytes([letter]) for letter in b"abcdef") + b"\x12\x02\x18\x01"


@pytest.mark.parametrize(
    ("name", "whole", "broken"),
    [
        ("tokenizer.json", b'{"model": {}}', b'{"model": {'),
        ("generation_config.json", b"{}", bytes(196)),
        ("tokenizer.model", SENTENCEPIECE, SENTENCEPIECE[:15]),
        ("tokenizer.model", SENTENCEPIECE, SENTENCEPIECE[:17]),
        ("merges.txt", "a b\n\u0120 t\n".encode(), b"a b\n" + bytes(9)),
        ("chat_template.jinja", b"{{ messages }}", bytes(14)),
    ],
)
def test_a_broken_tokenizer_or_config_is_not_passed_nor_exported(name, whole, broken, tmp_path):
    save = case("deepspeed/hf_trainer_zero3_dp2").copy(tmp_path)
    (save / name).write_bytes(whole)
    assert codes(ckpttool.verify(save)) == []
    (save / name).write_bytes(broken)
    assert failed_files(ckpttool.verify(save)) == {str(save / name)}
    with pytest.raises(ckpttool.DamagedError, match=name):
        ckpttool.convert(save, tmp_path / "out", "hf")


def test_someones_broken_notes_only_warn(tmp_path):
    save = case("hf/qwen3").copy(tmp_path)
    (save / "eval_results.json").write_text(json.dumps({"a": 1}) + "\n" + json.dumps({"a": 2}))
    assert codes(ckpttool.verify(save)) == ["format-remark"]


def test_a_published_model_with_copies_for_other_runtimes(tmp_path):
    save = case("hf/qwen3").copy(tmp_path)
    shutil.copy(FIXTURES / "hf/gpt2/checkpoint/model.safetensors", save / "consolidated.safetensors")
    (save / "openvino").mkdir()
    (save / "openvino/openvino_model.bin").write_bytes(bytes(range(256)))
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 16060617592\n"
    (save / "consolidated.00.pth").write_text(pointer)
    report = ckpttool.verify(save)
    assert (report.ok, report.unchecked) == (True, ("consolidated.00.pth", "openvino/openvino_model.bin"))
    written = ckpttool.convert(save, tmp_path / "out", "dcp")
    assert "the model is the folder's own, without consolidated.safetensors" in written.assumptions
    ckpttool.convert(save, tmp_path / "again", "hf")
    assert ckpttool.diff(save, tmp_path / "again")


def test_a_save_that_stopped_after_its_first_file(tmp_path):
    run = real_run("accelerate-two-models", tmp_path) / "checkpoints"
    for file in (run / "checkpoint_1").iterdir():
        if file.name != "model.safetensors":
            file.unlink()
    assert set(codes(ckpttool.verify(run / "checkpoint_1"))) == {"component-missing"}
    assert ckpttool.latest(run).path == str(run / "checkpoint_0")


def test_an_optimizer_without_its_model(tmp_path):
    save = real_run("accelerate-two-models", tmp_path) / "checkpoints/checkpoint_0"
    (save / "model_1.safetensors").unlink()
    assert [finding.file for finding in ckpttool.verify(save).findings] == [str(save / "optimizer_1.bin")]
    (save / "model.safetensors").unlink()
    assert "component-missing" in codes(ckpttool.verify(save))


def test_components_that_have_the_step_in_their_names(tmp_path):
    for step in (2, 3):
        for name, state in zip(("model", "optim", "sched"), layouts.job(step), strict=True):
            write(tmp_path / f"step_{step}/{name}_step_{step}.pt", state)
    assert codes(ckpttool.verify(tmp_path, resumable=True)) == []
    ckpttool.prune(tmp_path, 1, yes=True)
    assert os.listdir(tmp_path) == ["step_3"]
