"""Muon, and the newer layers: saves of the real Megatron, held against the truth from its memory."""

import numpy as np
import pytest

import ckpttool
from ckpttool.formats.common.dcp_store.read import Store
from ckpttool.storage.files import folder_at
from tests.corpus import differing, exported
from tests.damage import read
from tests.formats.megatron.files import (
    chunk_grid,
    edit,
    frontier_case,
    megatron_case,
    rewrite_common,
    rewrite_store,
    step_of,
    stored_keys,
    truth_of,
)

MUON = ["muon-dp2", "muon-distributed-dp2", "dist-muon-moe-dp2"]
HYBRID = ["mamba-tp2", "mamba-legacy-tp2", "gdn-head-dim-6"]
FLAT = {"optimizer_format": "dp_reshardable"}


def changed(source, folder, pattern, value):
    """A copy in which one element of the first tensor whose key holds `pattern` is `value`, under valid checksums."""

    def change(content):
        content[next(key for key in content if pattern in key)].flat[1] = value

    run = source.copy(folder)
    rewrite_store(run, change)
    return run


@pytest.mark.parametrize("name", [*MUON, *HYBRID, "mla-moe-muon-ep2", "lion-dp2", "adamuon-distributed-dp2"])
def test_a_save_reads_to_its_truth(name, tmp_path):
    source = frontier_case(name)
    report = ckpttool.verify(source.checkpoint, resumable=True)
    assert (report.findings, report.assumptions) == ((), ())
    assert differing(exported(source.checkpoint, tmp_path), truth_of(source)) == []


@pytest.mark.parametrize("name", MUON)
@pytest.mark.parametrize(("stored", "role"), [("momentum_buffer", "momentum_buffer"), ("fp32_param", "master")])
def test_nan_in_muons_state_fails(name, stored, role, tmp_path):
    run = changed(frontier_case(name), tmp_path, f"{stored}.decoder.layers.self_attention.linear_proj", np.nan)
    found = {(finding.code.value, finding.tensors) for finding in ckpttool.verify(run).findings}
    assert ("value-nonfinite", (f"{role}/decoder.layers.0.self_attention.linear_proj.weight",)) in found


@pytest.mark.parametrize("name", MUON)
def test_diff_compares_muons_state(name, tmp_path):
    run = changed(frontier_case(name), tmp_path, "momentum_buffer.decoder.layers.self_attention.linear_proj", 7)
    changes = ckpttool.diff(frontier_case(name).checkpoint, run).tensors
    assert [change.key for change in changes] == ["momentum_buffer/decoder.layers.0.self_attention.linear_proj.weight"]


@pytest.mark.parametrize("name", MUON)
def test_each_parameter_has_its_own_optimizers_settings(name):
    with ckpttool.open(frontier_case(name).checkpoint) as opened:
        parameters = opened.state.parameters
    assert parameters["decoder.layers.0.self_attention.linear_qkv.weight"].optimizer == "Muon"
    assert parameters["output_layer.weight"].settings["betas"] == (0.9, 0.95)


@pytest.mark.parametrize("name", MUON)
@pytest.mark.parametrize("to", ["megatron", "dcp", "deepspeed"])
def test_muons_state_follows_a_write(name, to, tmp_path):
    report = ckpttool.convert(frontier_case(name).checkpoint, tmp_path / "out", to=to, dp=4)
    assert ckpttool.verify(tmp_path / "out").ok
    assert ckpttool.diff(frontier_case(name).checkpoint, tmp_path / "out", only="momentum_buffer").equal
    assert any("the source's Muon splits QKV" in text for text in report.assumptions) is (to != "megatron")


def test_a_target_without_muon_is_refused(tmp_path):
    with pytest.raises(ckpttool.UnsupportedError, match="AdamW beside Muon, which this target does not have"):
        ckpttool.convert(frontier_case("muon-dp2").checkpoint, tmp_path / "out", to="nanotron")


def test_an_export_does_not_turn_muon_into_another_optimizer(tmp_path):
    ckpttool.convert(frontier_case("muon-dp2").checkpoint, tmp_path / "run.safetensors", to="safetensors")
    ckpttool.convert(tmp_path / "run.safetensors", tmp_path / "out", to="dcp")
    with ckpttool.open(tmp_path / "out") as opened:
        parameters = opened.state.parameters
    assert parameters["model.layers.0.self_attn.q_proj.weight"].optimizer == "Muon"
    assert parameters["lm_head.weight"].optimizer != "Muon"


@pytest.mark.parametrize("name", HYBRID)
@pytest.mark.parametrize(
    "options", [{"tp": 1, "dp": 3}, {"tp": 2, "pp": 2, "settings": FLAT}, {"tp": 1, "settings": FLAT}], ids=str
)
def test_a_hybrid_model_keeps_all_its_state_in_a_reshard(name, options, tmp_path):
    source = frontier_case(name)
    ckpttool.reshard(source.checkpoint, tmp_path / "out", **options)
    assert ckpttool.verify(tmp_path / "out", resumable=True).findings == ()
    assert differing(exported(tmp_path / "out", tmp_path), truth_of(source)) == []


def test_the_pieces_of_a_parameter_are_chunked_as_megatron_chunks_them(tmp_path):
    native = frontier_case("mamba-tp2").checkpoint
    ckpttool.reshard(native, tmp_path / "single", tp=1)
    ckpttool.reshard(tmp_path / "single", tmp_path / "back", tp=2, settings=FLAT | {"checkpoint_version": 3.1})
    assert chunk_grid(tmp_path / "back") == chunk_grid(native)


def test_the_stages_of_a_hybrid_model_go_into_its_pattern(tmp_path):
    source = frontier_case("gdn-head-dim-6")
    launch = ckpttool.reshard(source.checkpoint, tmp_path / "out", pp_layout=[1, 3], settings=FLAT).launch
    assert launch["hybrid_layer_pattern"] == "G|-*-" and "decoder_first_pipeline_num_layers" not in launch
    assert differing(exported(tmp_path / "out", tmp_path), truth_of(source)) == []
    assert ckpttool.reshard(tmp_path / "out", tmp_path / "back", pp=1).launch["hybrid_layer_pattern"] == "G-*-"


def test_mambas_groups_must_divide_by_tp(tmp_path):
    ckpttool.reshard(frontier_case("mamba-tp2").checkpoint, run := tmp_path / "run")
    rewrite_common(run, group_query_attention=False)
    with pytest.raises(ckpttool.UsageError, match="2 mamba_num_groups do not divide by TP 4"):
        ckpttool.reshard(run, tmp_path / "out", tp=4)


def test_mambas_convolution_is_found_where_older_releases_keep_it(tmp_path):
    source, run = frontier_case("mamba-tp2"), tmp_path / "run"
    ckpttool.reshard(source.checkpoint, whole := tmp_path / "whole")
    edit(step_of(whole) / "common.pt", lambda common: common["args"].state.pop("hybrid_layer_pattern"))
    rewrite_common(whole, hybrid_override_pattern="M-")
    assert "convolution after in_proj" in ckpttool.reshard(whole, run, settings=FLAT).assumptions[0]
    rewrite_common(run, hybrid_layer_pattern="M-")
    assert differing(exported(run, tmp_path), truth_of(source)) == []


def test_a_legacy_hybrid_model_gets_the_extra_state_of_its_output_layer(tmp_path):
    ckpttool.reshard(frontier_case("mamba-legacy-tp2").checkpoint, tmp_path / "out")
    assert "output_layer._extra_state/shard_0_1" in stored_keys(tmp_path / "out")


def test_flat_buffers_are_not_written_on_a_guess_of_how_tp_divides_a_weight(tmp_path):
    run = megatron_case("v021-llama-single-torch-adam").copy(tmp_path)

    def as_latent(content):
        for old, new in (("self_attention.linear_qkv.layer_norm_", "input_layernorm."), ("_qkv.", "_kv_down_proj.")):
            content.update({key.replace(old, new): content.pop(key) for key in list(content)})

    rewrite_store(run, as_latent)
    with pytest.raises(ckpttool.UnsupportedError, match=r"linear_kv_down_proj.*use fully_reshardable"):
        ckpttool.reshard(run, tmp_path / "out", tp=2, settings=FLAT)


FSDP = frontier_case("megatron-fsdp-dp1")


def test_megatron_fsdp_is_read_whole():
    report = ckpttool.verify(FSDP.checkpoint, resumable=True)
    assert (report.findings, report.dialect, report.step) == ((), "fsdp_dtensor", 3) and all(report.resume.values())
    checkpoint, store = read(FSDP.checkpoint), Store(folder_at(str(step_of(FSDP.checkpoint))))
    assert len(checkpoint.tensors) == sum(not key.startswith("rng_state") for key in store.arrays)
    assert checkpoint.state.parameters["decoder.final_layernorm.weight"].settings["weight_decay"] == 0
    assert checkpoint.state.parameters["decoder.layers.1.mlp.linear_fc1.weight_v"].settings["weight_decay"] == 0.1
