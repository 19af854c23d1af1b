"""NeMo 2 and Megatron Bridge folders, rearranged from a Megatron case, convert with the settings in their YAML."""

import json
import re
import shutil

import pytest
import yaml

import ckpttool
from tests.corpus import differing, exported, raw_tensors
from tests.formats.megatron.files import load, megatron_case, rewrite_store, save, step_of

SOURCE = megatron_case("v016-tied-tp2-dp2")
_SAME_WORDS = (
    "num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels seq_length normalization "
    "position_embedding_type rotary_base add_bias_linear add_qkv_bias qk_layernorm vocab_size"
)


def model_section(args, **more):
    return {name: args[name] for name in _SAME_WORDS.split()} | {
        "layernorm_epsilon": args.get("layernorm_epsilon") or args["norm_epsilon"],
        "gated_linear_unit": True,
        "activation_func": {"_call_": False, "_target_": "torch.nn.functional.silu"},
        "share_embeddings_and_output_weights": True,
        "rope_scaling": False,
        **more,
    }


def rearranged(layout, tmp_path, **more):
    def weights_alone(content):
        prefix = "module." if layout == "nemo" else ""
        kept = {prefix + key: value for key, value in content.items() if key.startswith(("decoder", "embedding"))}
        content.clear()
        content.update(kept)

    run = SOURCE.copy(tmp_path)
    step = step_of(run)
    model = model_section(load(step / "common.pt")["args"].fields, **more)
    rewrite_store(run, weights_alone)
    if layout == "bridge":
        save(step / "common.pt", {"checkpoint_version": 3.0, "iteration": 3})
        (step / "run_config.yaml").write_text(yaml.safe_dump({"model": model}))
        return run
    save(step / "common.pt", {"global_step": 3, "optimizer_states": []})
    return as_nemo(step, model, tmp_path)


def as_nemo(step, model, tmp_path):
    (tmp_path / "nemo/context").mkdir(parents=True)
    (tmp_path / "nemo/context/model.yaml").write_text(yaml.safe_dump({"config": model}))
    shutil.move(step, tmp_path / "nemo/weights")
    return tmp_path / "nemo"


def as_hf(source, out):
    ckpttool.convert(source, out, "hf")
    return json.loads((out / "config.json").read_text()), raw_tensors(out / "model.safetensors")


@pytest.mark.parametrize(("layout", "inner"), [("nemo", ""), ("nemo", "weights"), ("bridge", "")])
def test_converts_as_the_original_does(layout, inner, tmp_path):
    source = rearranged(layout, tmp_path) / inner
    assert ckpttool.verify(source).findings == ()
    (config, weights), expected = as_hf(source, tmp_path / "got"), as_hf(SOURCE.checkpoint, tmp_path / "expected")
    free = {"max_position_embeddings": None}
    assert config | free == expected[0] | free and differing(weights, expected[1]) == []


@pytest.mark.parametrize("layout", ["nemo", "bridge"])
def test_the_rope_scaling_of_llama_3_1_is_carried(layout, tmp_path):
    scaling = {"scale_factor": 32, "low_freq_factor": 1, "high_freq_factor": 2, "old_context_len": 4096}
    config, _ = as_hf(rearranged(layout, tmp_path, **scaling), tmp_path / "out")
    assert config["rope_scaling"] == {
        "rope_type": "llama3",
        "factor": 32,
        "low_freq_factor": 1,
        "high_freq_factor": 2,
        "original_max_position_embeddings": 4096,
    }


def test_nemos_optimizer_state_converts(tmp_path):
    source = megatron_case("v012-llama-tp2-dp2-flattened")
    ckpttool.reshard(source.checkpoint, run := tmp_path / "run", settings={"optimizer_format": "fully_reshardable"})
    step = step_of(run)

    def prefixed(content):
        renamed = {re.sub(r"\b(?=(decoder|embedding)\.)", "module.", key, count=1): v for key, v in content.items()}
        content.clear()
        content.update({key: value for key, value in renamed.items() if not key.startswith(("rng", "rerun"))})

    rewrite_store(run, prefixed)
    common = load(step / "common.pt")
    save(step / "common.pt", {"global_step": 3, "optimizer": [common["optimizer"]]})
    nemo = as_nemo(step, model_section(common["args"].fields), tmp_path)
    assert ckpttool.verify(nemo).findings == ()
    for name, checkpoint in (("got", nemo), ("expected", source.checkpoint)):
        ckpttool.convert(checkpoint, tmp_path / name, "dcp", allow_loss="all")
    got = exported(tmp_path / "got", tmp_path)
    assert any(key.startswith("exp_avg/") for key in got)
    assert differing(got, exported(tmp_path / "expected", tmp_path)) == []
