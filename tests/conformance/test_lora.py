"""peft loads each extracted adapter, and transformers each merged model."""

import pytest

import ckpttool
from tests.conformance.batches import assert_exit, run_batch
from tests.corpus import case, each, healthy_cases
from tests.discovery.layouts import edit
from tests.judges import judge
from tests.transforms.test_lora import CONFIG, WEIGHTS, as_dcp, truth

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

CASES = healthy_cases("peft")
CHECK_LORA = "../field/check_lora.py"


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    scratch, commands = tmp_path_factory.mktemp("lora"), {}
    for source in CASES:
        adapter, model = scratch / source.name / "adapter", scratch / source.name / "model"
        ckpttool.convert(source.checkpoint, adapter, "peft")
        ckpttool.convert(adapter, model, "hf", dtype="fp32", merge_lora=True, base=source.folder / "base")
        commands[f"{source.name}:adapter"] = [CHECK_LORA, adapter, "--case", source.folder]
        commands[f"{source.name}:model"] = ["check_hf.py", model, "--case", source.folder]

    gpt2, patterns = case("peft/lora-adapter-gpt2"), case("peft/lora-adapter-patterns")
    from_dcp = {
        "given-config": (patterns, {"config": patterns.checkpoint / CONFIG}),
        "made-config": (gpt2, {"settings": {"lora_alpha": 6}}),
        "control": (gpt2, {"settings": {"lora_alpha": 5}}),
    }
    for label, (source, options) in from_dcp.items():
        run = as_dcp(truth(source, "model"), scratch / f"{label}.dcp")
        ckpttool.convert(run, scratch / label, "peft", **options)
        commands[label] = [CHECK_LORA, scratch / label, "--case", source.folder]
    plain = case("peft/lora-adapter")
    judge("torch", "field/shard_lora.py", scratch / "ranks", "--case", plain.folder, "--dp", 3)
    ckpttool.convert(scratch / "ranks", scratch / "per-rank", "peft", config=plain.checkpoint / CONFIG)
    commands["per-rank"] = [CHECK_LORA, scratch / "per-rank", "--case", plain.folder]
    wrapped = plain.copy(scratch) / WEIGHTS
    edit(wrapped, lambda weights: weights.update({f"_orig_mod.{name}": weights.pop(name) for name in list(weights)}))
    commands["wrapped"] = [CHECK_LORA, wrapped.parent, "--case", plain.folder]
    return run_batch("torch", commands, scratch)


@each(CASES)
@pytest.mark.parametrize("output", ["adapter", "model"])
def test_the_output_is_the_trained_model(case, output, judged):
    assert_exit(judged, f"{case.name}:{output}")


@pytest.mark.parametrize("label", ["given-config", "made-config", "per-rank"])
def test_an_adapter_from_dcp_or_per_rank_files(label, judged):
    assert_exit(judged, label)


@pytest.mark.parametrize("label", ["control", "wrapped"], ids=["a wrong alpha", "wrapped names"])
def test_what_peft_loads_without_an_error_would_be_noticed(label, judged):
    assert_exit(judged, label, 1)
    assert "off by" in judged[label][1]
