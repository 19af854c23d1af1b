"""Make DeepSeek-V3 at full size, with its MTP layer, over sparse files.

    deepseek_v3.py OUT hf|megatron

`hf` is its 45,000 weights in bfloat16, and `megatron` a run with Adam's state at PP 16 x EP 64. The tensor data is
absent: use `--dry-run`.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from scale_index import write_sparsely

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT32
from ckpttool.core.arrays.lazy import zeros
from ckpttool.core.checkpoint import by_key
from ckpttool.core.state import ParameterState
from ckpttool.core.tensors import Kind, Tensor
from ckpttool.formats.plan import Request
from ckpttool.formats.registry import TARGETS
from ckpttool.mapping.architecture import Model
from ckpttool.mapping.blocks import LAYER, MTP_LAYER, blocks, measured
from ckpttool.mapping.catalog import builtin
from ckpttool.mapping.hf_config import given_architecture
from ckpttool.training.counters import Counters

LAYERS, DENSE_LAYERS, EXPERTS = 61, 3, 256
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
CONFIG = {"model_type": "deepseek_v3", "hidden_size": 7168, "num_attention_heads": 128, "num_hidden_layers": LAYERS}
CONFIG |= {"vocab_size": 129280, "max_position_embeddings": 163840, "rope_scaling": YARN}
ARCHITECTURE = given_architecture(CONFIG, builtin())
SIZES = {"rows": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_experts": EXPERTS, **ARCHITECTURE.sizes}
SIZES |= {"moe_intermediate_size": 2048, "shared_expert_intermediate_size": 2048}


def shapes() -> Iterator[tuple[str, Shape]]:
    sparse = ("latent_attention", "experts", "router_bias", "shared_expert", "norms")
    layers = {LAYER.format(layer=layer): sparse for layer in range(LAYERS)} | {MTP_LAYER.format(layer=0): sparse}
    layers |= {LAYER.format(layer=layer): ("latent_attention", "mlp", "norms") for layer in range(DENSE_LAYERS)}
    for prefix, names in {"": ("embedding", "head", "mtp"), **layers}.items():
        for template, lengths in (pair for name in names for pair in blocks()[name].tensors.items()):
            shape = tuple(measured(length, SIZES) or 0 for length in lengths)
            for expert in range(EXPERTS if "{expert}" in template else 1):
                yield template.replace("~", prefix).format(layer=0, expert=expert), shape


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("format", choices=("hf", "megatron"))
    args = parser.parse_args()
    weights = [Tensor("model", name, zeros(BFLOAT16, shape)) for name, shape in shapes()]
    model, request = Model(by_key(weights), {}, ARCHITECTURE), Request(to=args.format)
    if args.format == "megatron":
        trained = [replace(weight, kind=Kind.TRAINED) for weight in weights if weight.name.endswith("weight")]
        moments = (Tensor(role, w.name, zeros(FLOAT32, w.shape)) for role in ("exp_avg", "exp_avg_sq") for w in trained)
        state = ParameterState(1000, {"lr": 2e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1})
        model = Model(by_key(weights) | by_key([*trained, *moments]), {w.name: state for w in trained}, ARCHITECTURE)
        request = replace(request, dp=64, ep=64, pp_layout=(3, *[4] * 14, 2))
    for file in TARGETS[args.format].from_neutral(model, Counters(1000, global_batch=15360), request).files:
        write_sparsely(file, args.out / file.path)


if __name__ == "__main__":
    main()
