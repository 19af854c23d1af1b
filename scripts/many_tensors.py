"""Time `verify`, and `convert` to DCP, of 150,000 small tensors: `many_tensors.py [REPEAT]`, in a folder for its input.

The input is a Qwen3-MoE of 98 layers with 512 experts each. Its class stacks the experts, so that DCP gets few tensors.
Under a `model_type` of its own the same model keeps every name, and DCP gets a record for each.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from timing import OURS, best, heading, row

LAYERS, EXPERTS, HIDDEN, INNER, VOCABULARY = 98, 512, 32, 16, 256
CONFIG = {"num_hidden_layers": LAYERS, "num_experts": EXPERTS, "hidden_size": HIDDEN, "moe_intermediate_size": INNER}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": HIDDEN // 4, "vocab_size": VOCABULARY}
CONFIG |= {"tie_word_embeddings": False}
Shapes = dict[str, tuple[int, ...]]


def shards() -> Iterator[Shapes]:
    yield {"model.norm": (HIDDEN,)} | dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, HIDDEN))
    expert = {"gate_proj": (INNER, HIDDEN), "up_proj": (INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}
    layer: Shapes = {f"self_attn.{part}_proj": (HIDDEN, HIDDEN) for part in "qkvo"}
    layer |= {f"self_attn.{part}_norm": (HIDDEN // 4,) for part in "qk"}
    layer |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,), "mlp.gate": (EXPERTS, HIDDEN)}
    layer |= {f"mlp.experts.{number}.{name}": shape for number in range(EXPERTS) for name, shape in expert.items()}
    for number in range(LAYERS):
        yield {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}


def generated(model_type: str) -> str:
    if not (folder := Path(f"many-{model_type}")).joinpath("config.json").exists():
        folder.mkdir(exist_ok=True)
        noise, weight_map = np.random.default_rng(0), dict[str, str]()
        for number, shapes in enumerate(shards(), 1):
            weights = {f"{name}.weight": noise.normal(0, 0.02, shape).astype("f2") for name, shape in shapes.items()}
            save_file(weights, folder / (file := f"model-{number:05}-of-{LAYERS + 1:05}.safetensors"), {"format": "pt"})
            weight_map |= dict.fromkeys(weights, file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        (folder / "config.json").write_text(json.dumps({"model_type": model_type, **CONFIG}))
    return folder.name


def tensors(repeat: int) -> Iterator[str]:
    yield heading("Work, on 150,000 tensors", "Time", "Peak", "Target")
    for work, model_type, command, target in (
        ("`verify`", "qwen3_moe", "verify {}", "3 s"),
        ("`convert` to DCP, which stacks the experts", "qwen3_moe", "convert {} out --to dcp", "15 s"),
        ("`convert` to DCP, each under its own name", "custom", "convert {} out --to dcp", "15 s"),
    ):
        folder = generated(model_type)
        (found,) = best([f"{OURS} {command.format(folder)}"], folder, repeat)
        yield row(work, found.time, found.peak, target)


if __name__ == "__main__":
    for line in tensors(int(sys.argv[1]) if sys.argv[1:] else 3):
        print(line, flush=True)
