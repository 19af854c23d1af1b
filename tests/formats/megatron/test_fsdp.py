"""Megatron-FSDP: converted from, written, and damaged. `conformance/test_megatron_fsdp.py` has Megatron resume it."""

import re

import pytest

import ckpttool
from tests import damage
from tests.checks.test_faults import DAMAGES, Subject, assert_fails_naming
from tests.corpus import ROOT, case, differing, exported
from tests.damage import read
from tests.formats.megatron.files import frontier_case, megatron_case, stored_keys

FSDP = frontier_case("megatron-fsdp-dp1")
TO_FSDP = {"ckpt_format": "fsdp_dtensor"}
LAYER = "model.module.decoder.layers.0."


def test_it_reads_to_the_jobs_memory(tmp_path):
    got, expected = exported(FSDP.checkpoint, tmp_path), {}
    for key, (dtype, shape, data) in FSDP.truth().items():
        key, middle = key.replace("master/", "model/"), len(data) // 2
        halves = {f"{key}_w": data[:middle], f"{key}_v": data[middle:]} if "linear_fc1" in key else {}
        halved = {name: (dtype, type(shape)([shape[0] // 2, *shape[1:]]), own) for name, own in halves.items()}
        expected |= halved or {key: (dtype, shape, data)}
    assert expected
    assert differing(got, expected) == []


@pytest.mark.parametrize("to", ["megatron", "dcp", "deepspeed", "nanotron", "torchtitan", "hf"])
def test_every_target_gets_the_masters_and_the_moments(to, tmp_path):
    ckpttool.convert(FSDP.checkpoint, out := tmp_path / "out", to, allow_loss="data,scheduler")
    assert read(out).dialect != "fsdp_dtensor" and ckpttool.verify(out).ok
    for role in ("model",) if to == "hf" else ("model", "exp_avg", "exp_avg_sq"):
        assert ckpttool.diff(FSDP.checkpoint, out, only=role).equal


def test_a_reshard_keeps_the_format_and_the_keys(tmp_path):
    report = ckpttool.reshard(FSDP.checkpoint, tmp_path / "out", dp=4)
    assert (read(tmp_path / "out").dialect, report.topology.dp) == ("fsdp_dtensor", 4)
    assert stored_keys(tmp_path / "out") == stored_keys(FSDP.checkpoint)
    assert ckpttool.diff(FSDP.checkpoint, tmp_path / "out").equal
    assert ckpttool.reshard(FSDP.checkpoint, tmp_path / "wider", tp=2).launch["no_load_rng"]


@pytest.mark.parametrize(
    "name", ["v021-llama-tp2-pp2", "v021-moe-dp2-ep2", "v021-qwen2-moe-fp16", "v021-gpt2-tp2-nondistributed"]
)
@pytest.mark.parametrize("layers", [{}, {"transformer_impl": "transformer_engine", "moe_grouped_gemm": True}])
def test_torch_dist_comes_back_from_it(name, layers, tmp_path):
    source = megatron_case(name).checkpoint
    ckpttool.reshard(source, tmp_path / "fsdp", pp=1, settings=TO_FSDP | layers)
    assert ckpttool.verify(tmp_path / "fsdp").findings == ()
    ckpttool.reshard(
        tmp_path / "fsdp", tmp_path / "back", like=source, settings={"optimizer_format": "fully_reshardable"}
    )
    assert differing(exported(tmp_path / "back", tmp_path / "a"), exported(source, tmp_path / "b")) == []


def test_a_converted_model_suits_both_kinds_of_layers(tmp_path):
    source = case("hf/llama-sharded").checkpoint
    ckpttool.convert(source, out := tmp_path / "out", "megatron", dtype="bf16", settings=TO_FSDP)
    assert {f"{LAYER}input_layernorm.weight", f"{LAYER}self_attention.linear_qkv.layer_norm_weight"} <= stored_keys(out)
    ckpttool.convert(source, tmp_path / "plain", "hf", dtype="bf16")
    assert ckpttool.verify(out).findings == () and ckpttool.diff(tmp_path / "plain", out, only="model").equal


def test_like_chooses_the_format(tmp_path):
    ckpttool.convert(FSDP.checkpoint, tmp_path / "dcp", "dcp", allow_loss="all")
    ckpttool.convert(FSDP.checkpoint, tmp_path / "hf", "hf")
    options = {"like": FSDP.checkpoint, "config": tmp_path / "hf/config.json", "allow_loss": "all"}
    ckpttool.convert(tmp_path / "dcp", tmp_path / "out", "megatron", **options)
    asked = {key for key in stored_keys(FSDP.checkpoint) if not key.startswith("rng_state")}
    assert asked <= stored_keys(tmp_path / "out")
    assert ckpttool.diff(FSDP.checkpoint, tmp_path / "out", only="model").equal


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (FSDP, {"pp": 2}, "add --pp 1"),
        (FSDP, {"settings": {"optimizer_format": "dp_reshardable"}}, "does not apply to fsdp_dtensor"),
        (frontier_case("mamba-tp2"), {"settings": TO_FSDP}, "rank after rank"),
        (frontier_case("muon-dp2"), {"settings": TO_FSDP}, "Adam alone"),
    ],
)
def test_what_it_cannot_hold_is_refused(source, options, cause, tmp_path):
    with pytest.raises(ckpttool.CkpttoolError, match=cause):
        ckpttool.reshard(source.checkpoint, tmp_path / "out", **options)


def documented_matrix():
    rows = re.findall(r"^\| (.+) \| (?:yes|some) \|$", (ROOT / "docs/formats/megatron_fsdp.md").read_text(), re.M)
    assert rows
    return rows


@pytest.mark.parametrize("fault", documented_matrix())
def test_faults(fault, tmp_path):
    root = tmp_path / "out" if fault == "swapped rank files" else FSDP.copy(tmp_path)
    if not root.exists():
        ckpttool.reshard(FSDP.checkpoint, root, dp=2)
        next(root.rglob("ckpttool-seal.json")).unlink()
    subject = Subject(FSDP.name, ("__0_0.distcp", "__1_0.distcp"), ".metadata", (".metadata", "latest*"))
    assert_fails_naming(root, (OWN_DAMAGES.get(fault) or DAMAGES[fault])(root, subject))
    if fault != "NaN under a valid CRC":
        with pytest.raises(ckpttool.DamagedError):
            ckpttool.convert(root, tmp_path / "dist", "megatron")


def flip_index(root, subject):
    path = next(root.rglob(".metadata"))
    damage.flip(path, path.read_bytes().index(b"0_0.distcp"), bit=2)
    return []


def without_a_half(root, subject):
    def drop(metadata):
        for key in [key for key in metadata.state_dict_metadata if "layers.1.mlp.linear_fc1.weight_v" in key]:
            del metadata.state_dict_metadata[key]
        metadata.storage_data = {
            at: v for at, v in metadata.storage_data.items() if at.fqn in metadata.state_dict_metadata
        }

    damage.edit_dcp_index(next(root.glob("iter_*")), drop)
    return ["linear_fc1.weight_v"]


OWN_DAMAGES = {"flipped index": flip_index, "half of a SwiGLU matrix left out": without_a_half}
