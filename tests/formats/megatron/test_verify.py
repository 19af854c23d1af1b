"""Megatron's own rules: each one fails on the damage that it is there for."""

import shutil

import numpy as np
import pytest

import ckpttool
from ckpttool.core.arrays.lazy import constant
from ckpttool.engine.fetch import fetch
from tests.formats.megatron.files import edit, failures, megatron_case, rewrite_store, set_arguments, step_of

STORE, OLD_STORE, LEGACY = "v021-llama-tp2-pp2", "v016-tied-tp2-dp2", "v021-legacy-tp2-pp2"
MODEL, STATE = "model_optim_rng.pt", "distrib_optim.pt"
RANK_1 = "optimizer.distributed.dp_group_idx_1."


def copy_of(name, tmp_path):
    return step_of(megatron_case(name).copy(tmp_path))


def verified(step):
    return failures(ckpttool.verify(step.parent))


def swap(first, second):
    content = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "file", "code"),
    [
        (STORE, "metadata.json", "save-incomplete"),
        (STORE, ".metadata", "save-incomplete"),
        (STORE, "__2_0.distcp", "file-missing"),
        (STORE, "train_state.pt", "file-missing"),
        (OLD_STORE, "common.pt", "file-missing"),
        (LEGACY, f"mp_rank_00_000/{MODEL}", "file-missing"),
        (LEGACY, f"mp_rank_01_001/{STATE}", "file-missing"),
    ],
)
def test_a_missing_file(tmp_path, name, file, code):
    step = copy_of(name, tmp_path)
    (step / file).unlink()
    assert verified(step) == {(code, file)}


def test_a_missing_last_stage(tmp_path):
    step = copy_of(LEGACY, tmp_path)
    for folder in step.glob("mp_rank_*_001"):
        shutil.rmtree(folder)
    assert verified(step) == {("file-missing", f"mp_rank_0{tp}_001/{MODEL}") for tp in (0, 1)}


def test_a_save_that_crashed_before_its_first_file(tmp_path):
    step = copy_of(STORE, tmp_path)
    (step.parent / "iter_0000004").mkdir()
    assert [f.code.value for f in ckpttool.verify(step.parent / "iter_0000004").findings] == ["save-incomplete"]


def test_model_files_in_each_others_folders(tmp_path):
    step = copy_of(LEGACY, tmp_path)
    for name in (MODEL, STATE):
        swap(step / "mp_rank_00_001" / name, step / "mp_rank_01_001" / name)
    assert verified(step) == {("layout-mismatch", f"mp_rank_0{tp}_001/{MODEL}") for tp in (0, 1)}


@pytest.mark.parametrize(
    ("other", "code"), [("mp_rank_01_000", "master-mismatch"), ("mp_rank_00_001", "layout-mismatch")]
)
def test_optimizer_files_in_each_others_folders(tmp_path, other, code):
    step = copy_of(LEGACY, tmp_path)
    swap(step / "mp_rank_00_000" / STATE, step / other / STATE)
    report = ckpttool.verify(step)
    assert {f.code.value for f in report.findings} == {code}
    assert f"mp_rank_00_000/{STATE}" in " ".join(map(str, report.findings))


@pytest.mark.parametrize(
    "change",
    [
        lambda saved: saved.update(iteration=2),
        lambda saved: saved["opt_param_scheduler"].update(num_steps=24),
        lambda saved: [group.update(step=2) for group in saved["optimizer"]["optimizer"]["param_groups"]],
        lambda saved: saved["optimizer"]["optimizer"]["param_groups"][0].update(eps=1e-6),
        lambda saved: set_arguments(saved, consumed_train_samples=24),
    ],
    ids=["iteration", "scheduler", "Adam's step", "hyperparameter", "samples"],
)
def test_a_legacy_rank_that_disagrees(tmp_path, change):
    step = copy_of(LEGACY, tmp_path)
    edit(step / "mp_rank_01_000" / MODEL, change)
    assert verified(step) == {("ranks-disagree", f"mp_rank_01_000/{MODEL}")}


def test_a_rank_with_another_loss_scale(tmp_path):
    step = copy_of(LEGACY, tmp_path)
    for path in step.glob(f"*/{MODEL}"):
        scaler = {"scale": constant(np.float32([4 if "01_001" in str(path) else 8]))}
        edit(path, lambda saved, scaler=scaler: saved["optimizer"].update(grad_scaler=scaler))
    assert verified(step) == {("ranks-disagree", f"mp_rank_01_001/{MODEL}")}


def test_a_stored_rank_at_another_step(tmp_path):
    step = copy_of(STORE, tmp_path)

    def rewind(content):
        for group in content[f"{RANK_1}optimizer/shard_0_1"][0]["param_groups"]:
            group["step"] = 2

    rewrite_store(step.parent, rewind)
    assert {code for code, _ in verified(step)} == {"ranks-disagree"}


def test_a_train_state_from_another_step(tmp_path):
    step = copy_of(STORE, tmp_path)
    edit(step / "train_state.pt", lambda state: state.update(step=constant(np.array(2))))
    assert verified(step) == {("ranks-disagree", "train_state.pt")}


def test_the_second_pointer_names_a_step_that_is_gone(tmp_path):
    step = copy_of(STORE, tmp_path)
    edit(step.parent / "latest_train_state.pt", lambda state: state.update(step=constant(np.array(9))))
    assert {code for code, _ in verified(step)} == {"pointer-broken"}


def test_a_changed_replica_of_a_norm(tmp_path):
    step, key = copy_of(LEGACY, tmp_path), "decoder.final_layernorm.weight"
    edit(
        step / "mp_rank_01_001" / MODEL,
        lambda saved: saved["model"].update({key: constant(-fetch(saved["model"][key]))}),
    )
    assert {(f.code.value, f.tensors) for f in ckpttool.verify(step).findings} == {
        ("replica-mismatch", (f"model/{key}",))
    }


def test_a_changed_moment_of_the_tied_embedding_on_the_last_stage(tmp_path):
    step = copy_of("v021-tied-pp2-vpp2", tmp_path)
    key = f"{RANK_1}gbuf_idx_1.dtype_param_torch:bfloat16.bucket_idx_0.exp_avg"
    rewrite_store(step.parent, lambda content: content[key].fill(0))
    findings = ckpttool.verify(step).findings
    assert {(f.code.value, f.tensors) for f in findings} == {
        ("replica-mismatch", ("exp_avg/embedding.word_embeddings.weight",))
    }


@pytest.mark.parametrize(
    ("name", "key", "code"),
    [
        (STORE, "rng_state/shard_1.0.0_2.2.1", "tensor-missing"),
        (STORE, "decoder.layers.mlp.linear_fc1._extra_state/shard_2_4", "tensor-missing"),
        (STORE, f"{RANK_1}gbuf_idx_0.dtype_param_torch:bfloat16.bucket_idx_0.param", "layout-mismatch"),
        (STORE, f"{RANK_1}optimizer/shard_0_1", "tensor-missing"),
        (STORE, f"{RANK_1}gbuf_idx_0.dtype_param_torch:bfloat16.bucket_idx_0.exp_avg", "coverage-gap"),
        ("v021-gpt2-tp2-nondistributed", "optimizer.state.exp_avg.decoder.final_layernorm.bias", "tensor-missing"),
        ("v021-gpt2-tp2-nondistributed", "optimizer.state.fp32_param.decoder.final_layernorm.bias", "tensor-missing"),
        ("v021-gpt2-tp2-nondistributed", "decoder.final_layernorm.bias", "tensor-missing"),
    ],
)
def test_a_key_that_the_index_lacks(tmp_path, name, key, code):
    step = copy_of(name, tmp_path)
    rewrite_store(step.parent, lambda content: content.pop(key))
    assert {found for found, _ in verified(step)} == {code}


def test_a_renamed_step_folder_is_only_a_warning(tmp_path):
    step = copy_of(STORE, tmp_path)
    report = ckpttool.verify(step.rename(step.with_name("iter_0000005")))
    assert report.ok and [f.code.value for f in report.findings] == ["step-unexpected"]
