"""Every language-model case exports to a folder that transformers loads, and that gives the case's logits."""

import json

import pytest

import ckpttool
from tests.conformance.batches import assert_exit, run_batch
from tests.corpus import DAMAGED, case, config_file, each, healthy_cases, raw_tensors

# transformers has no class for these, so the export is refused by name.
REFUSED = {
    "megatron/v021-moe-dp2-ep2": "the shared expert has no gate",
    "megatron/v021-te-order-tp2-dp2-buckets": "q and k norms, q, k and v biases",
    "fsdp_ranks/fsdp2-dp3": "token_counts",
    "deepspeed/moe_ep2_dp4_zero2": "deepspeed",
    "deepspeed/zero3_bf16_dp3_tied_frozen": "token_average",
}
LANGUAGE_MODELS = [c for c in healthy_cases() if "probe/logits" in raw_tensors(c.folder / "truth.safetensors")]
EXPORTED = [found for found in LANGUAGE_MODELS if found.name not in REFUSED]


def export(source, out, scratch, **options):
    if source.name.startswith(("dcp/", "deepspeed/")):
        options["config"] = config_file(source, scratch)
    return ckpttool.convert(source.checkpoint, out, "hf", **options)


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    scratch, commands = tmp_path_factory.mktemp("hf"), {}
    for source in [*EXPORTED, case(DAMAGED)]:
        out = scratch / source.name
        rescue = {"allow_loss": "optimizer"} if source.name == DAMAGED else {}
        export(source, out, scratch, settings={"max_shard_size": "20KB"}, **rescue)
        is_float32 = json.loads((out / "config.json").read_text())["dtype"] == "float32"
        commands[source.name] = ["check_hf.py", out, "--case", source.folder, "--atol", 1e-4 if is_float32 else 0.1]

    # A control: without the RoPE reorder, the logits must be off.
    titan = case("dcp/torchtitan-0.2-pp2-dp2")
    table = (ckpttool.__path__[0] + "/mapping/tables/families.yaml", scratch / "no-reorder.yaml")
    with open(table[0]) as builtin:
        table[1].write_text(builtin.read().replace("interleaved_rope: true", "interleaved_rope: false"))
    export(titan, scratch / "control", scratch, family=table[1])
    commands["control"] = ["check_hf.py", scratch / "control", "--case", titan.folder, "--atol", 0.1]
    return run_batch("torch", commands, scratch)


@each([*EXPORTED, case(DAMAGED)])
def test_transformers_gives_the_logits(case, judged):
    assert_exit(judged, case.name)


def test_a_skipped_rope_reorder_would_be_noticed(judged):
    assert_exit(judged, "control", 1)
    assert "logits off by" in judged["control"][1]


@pytest.mark.parametrize("name", REFUSED)
def test_what_transformers_cannot_express_is_refused_by_name(name, tmp_path):
    with pytest.raises(ckpttool.UnsupportedError, match=REFUSED[name]):
        export(case(name), tmp_path / "out", tmp_path)
    assert not (tmp_path / "out").exists()
