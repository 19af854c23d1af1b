"""nanotron's Llama and Qwen2: their parameters in order, how TP cuts each, and which stage gets it.

None of this is in a checkpoint, and the optimizer is loaded by position, so it has to be exactly nanotron's.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct

from ckpttool.containers.typed import typed
from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.limits import LAYERS
from ckpttool.formats.nanotron.layout.slices import Sharding, split_evenly
from ckpttool.formats.nanotron.schema import Size

EMBEDDING = "model.token_position_embeddings.pp_block.token_embedding.weight"
FINAL_NORM = "model.final_layer_norm.pp_block.weight"
HEAD = "model.lm_head.pp_block.weight"


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: Shape
    axis: int | None = None
    """The axis that TP cuts, if any."""
    fused: tuple[int, ...] = ()


@dataclass(frozen=True)
class Arrangement:
    """A model on a TP x PP grid."""

    weights: Mapping[str, Sharding | None]
    """None for a parameter that TP does not cut: it has one file, which names no stage."""
    held: Mapping[tuple[int, int], tuple[str, ...]]
    """By (stage, TP rank): the parameters in the optimizer's order. A tied one can be on two stages."""


class Experts(Struct, frozen=True):
    """`moe_config` is decoded into this."""

    count: Size = msgspec.field(name="num_experts")
    intermediate: Size = msgspec.field(name="moe_intermediate_size")
    shared_intermediate: Size | None = msgspec.field(name="shared_expert_intermediate_size")
    layers: tuple[int, ...] = (-1,)

    def are_in(self, layer: int) -> bool:
        return self.layers == (-1,) or layer in self.layers


class Architecture(Struct, frozen=True):
    """`model_config.json` is decoded into this."""

    qwen2: bool
    layers: Size = msgspec.field(name="num_hidden_layers")
    hidden: Size = msgspec.field(name="hidden_size")
    heads: Size = msgspec.field(name="num_attention_heads")
    kv_heads: Size = msgspec.field(name="num_key_value_heads")
    intermediate: Size = msgspec.field(name="intermediate_size")
    vocab: Size = msgspec.field(name="vocab_size")
    tied: bool
    qkv_bias: bool
    experts: Experts | None = msgspec.field(name="moe_config")

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {parameter.name: parameter for _, block in self._blocks() for parameter in block}

    @property
    def tp_divides(self) -> dict[str, int]:
        """The vocabulary is not among these: nanotron pads it."""
        sizes = {"attention heads": self.heads, "KV heads": self.kv_heads}
        if not self.experts or not all(map(self.experts.are_in, range(self.layers))):
            sizes["intermediate features"] = self.intermediate
        if self.experts and self.experts.layers and self.experts.shared_intermediate:
            sizes["shared expert features"] = self.experts.shared_intermediate
        return sizes

    def stages(self, pp: int) -> list[list[Parameter]]:
        """Stages that the blocks do not reach stay empty."""
        blocks = list(self._blocks())
        total, spent, stage = sum(cost for cost, _ in blocks), 0, 0
        stages: list[list[Parameter]] = [[] for _ in range(pp)]
        for cost, block in blocks:
            # A tied head on the embedding's own stage is that same parameter.
            stages[stage] += [p for p in block if p.name != EMBEDDING or p not in stages[stage]]
            spent += cost
            # The block that crosses the line stays behind. The rounding of this product is nanotron's too.
            stage += spent > total * ((stage + 1) / pp)
        return stages

    def arranged(self, tp: int, pp: int) -> Arrangement:
        weights: dict[str, Sharding | None] = {}
        held = {}
        for stage, parameters in enumerate(self.stages(pp)):
            for p in parameters:
                slices = () if p.axis is None else [split_evenly(p.shape, p.axis, p.fused, tp, r) for r in range(tp)]
                weights.setdefault(p.name, Sharding(stage, tuple(slices)) if slices else None)
            held.update({(stage, rank): tuple(p.name for p in parameters) for rank in range(tp)})
        return Arrangement(weights, held)

    def _blocks(self) -> Iterator[tuple[int, list[Parameter]]]:
        """Each pipeline block with its cost, which takes no account of GQA, experts or tying."""
        table = (self.vocab, self.hidden)
        layer_cost = (4 * self.heads * self.head_size + 3 * self.intermediate) * self.hidden
        yield 0, [Parameter(EMBEDDING, table, 0)]
        for index in range(self.layers):
            yield layer_cost, self._layer(index)
        yield 0, [Parameter(FINAL_NORM, (self.hidden,))]
        yield self.vocab * self.hidden, [Parameter(EMBEDDING if self.tied else HEAD, table, 0)]

    def _layer(self, index: int) -> list[Parameter]:
        at, hidden = f"model.decoder.{index}.pp_block", self.hidden
        qkv = tuple(heads * self.head_size for heads in (self.heads, self.kv_heads, self.kv_heads))
        attention = [
            Parameter(f"{at}.attn.qkv_proj.weight", (sum(qkv), hidden), 0, qkv),
            *([Parameter(f"{at}.attn.qkv_proj.bias", (sum(qkv),), 0, qkv)] if self.qkv_bias else []),
            Parameter(f"{at}.attn.o_proj.weight", (hidden, qkv[0]), 1),
        ]
        before, after = (Parameter(f"{at}.{n}_layernorm.weight", (hidden,)) for n in ("input", "post_attention"))
        if self.experts and self.experts.are_in(index):
            mlp = self._mixture(f"{at}.mlp", self.experts)
        else:
            mlp = self._dense(f"{at}.mlp", self.intermediate)
        return [before, after, *attention, *mlp] if self.qwen2 else [before, *attention, after, *mlp]

    def _dense(self, at: str, width: int) -> list[Parameter]:
        return [
            Parameter(f"{at}.gate_up_proj.weight", (2 * width, self.hidden), 0, (width, width)),
            Parameter(f"{at}.down_proj.weight", (self.hidden, width), 1),
        ]

    def _mixture(self, at: str, experts: Experts) -> list[Parameter]:
        shared = []
        if experts.shared_intermediate:
            shared = self._dense(f"{at}.shared_expert", experts.shared_intermediate)
            shared.append(Parameter(f"{at}.shared_expert_gate.weight", (1, self.hidden)))
        return [
            Parameter(f"{at}.router.weight", (experts.count, self.hidden)),
            *shared,
            Parameter(f"{at}.experts.merged_gate_up_proj", (experts.count, self.hidden, 2 * experts.intermediate)),
            Parameter(f"{at}.experts.merged_down_proj", (experts.count, experts.intermediate, self.hidden)),
        ]


def architecture_of(config: Mapping[str, Any]) -> Architecture | None:
    """None for any other class of model. Raises `ValueError` if a size is absent or is no size."""
    qwen2 = bool(config.get("is_qwen2_config"))
    # Neither class has a `head_dim`, so one that does is a fork's.
    if not (qwen2 or config.get("is_llama_config")) or config.get("head_dim"):
        return None
    moe = (qwen2 and config.get("moe_config")) or None
    if isinstance(moe, dict):
        shared = "shared_expert_intermediate_size"
        moe = {**moe, shared: moe.get(shared) or 0 if moe.get("enable_shared_expert") else None}
    implied = {
        "qwen2": qwen2,
        "num_key_value_heads": config.get("num_key_value_heads") or config.get("num_attention_heads"),
        "tied": bool(config.get("tie_word_embeddings")),
        "qkv_bias": qwen2 and bool(config.get("attention_bias")),  # Llama stores the flag and ignores it
        "moe_config": moe,
    }
    model = typed({**config, **implied}, Architecture, ValueError)
    LAYERS.check(model.layers, "num_hidden_layers")
    return model
