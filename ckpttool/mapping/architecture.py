"""Describes a decoder-only language model in neutral terms: its settings, and its tensors under the neutral names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ckpttool.core.errors import UnsupportedError
from ckpttool.core.limits import EXPERTS, LAYERS
from ckpttool.core.state import ParameterState
from ckpttool.core.tensors import Role, Tensor

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
LAYERS_PREFIX, ATTENTION, ROUTER = "model.layers.", "self_attn.", ".mlp.gate.weight"

_FEATURES = {
    "qkv_bias": r".*\.[qkv]_proj\.bias",
    "o_bias": r".*\.o_proj\.bias",
    "mlp_bias": r".*\.(gate|up|down)_proj\.bias",
    "norm_bias": r".*norm\.bias",
    "qk_norm": r".*\.[qk]_norm\.weight",
    "positions": r"model\.embed_positions\.weight",
    "experts": r".*\.experts\..*",
    "shared_expert": r".*\.shared_expert\..*",
    "shared_gate": r".*\.shared_expert_gate\.weight",
}


@dataclass(frozen=True)
class Architecture:
    """The settings that tensors do not show. Widths, biases, norms and the tie of the head are read off the tensors."""

    heads: int
    kv_heads: int
    head_dim: int
    vocab: int | None = None
    """The real vocabulary, where it is known. The embedding may have padding rows beyond it."""
    max_positions: int | None = None
    norm_eps: float | None = None
    activation: str = "silu"
    """In transformers' words: `silu`, `gelu` (exact), `gelu_new` (tanh)."""
    rope_theta: float | None = None
    """None for a model without rotary positions."""
    rope_scaling: Mapping[str, Any] | None = None
    """In transformers' words, with `rope_type`."""
    no_rope_layers: tuple[int, ...] = ()
    sliding_window: int | None = None
    experts_per_token: int | None = None
    norm_topk: bool = False
    """The chosen experts' probabilities are scaled to sum to 1; the same as a softmax after the top-k."""
    token_ids: Mapping[str, Any] = field(default_factory=dict)
    """`bos_token_id`, `eos_token_id`, `pad_token_id`."""
    hf_config: Mapping[str, Any] | None = None
    """The `config.json` that all this came from, if it came from one."""


@dataclass(frozen=True)
class Model:
    """Weights and optimizer state. With an architecture the names are neutral; without, they are the source's own."""

    tensors: Mapping[str, Tensor]
    """By key; weights in module order."""
    parameters: Mapping[str, ParameterState]
    architecture: Architecture | None = None
    assumptions: tuple[str, ...] = ()
    config: Mapping[str, Any] | None = None
    """The Hugging Face config of a model that keeps its own names."""
    no_family: str | UnsupportedError | None = None
    """Why such a model is of no family: a clause, or the error with which the family of its type turned it down."""

    @property
    def weights(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self.tensors.values() if tensor.role == Role.MODEL}

    @property
    def has_optimizer_state(self) -> bool:
        return any(tensor.is_optimizer_state for tensor in self.tensors.values())


@dataclass(frozen=True)
class Dimensions:
    """The sizes that a model's tensors show. A width is None where the model has no such part."""

    layers: int
    hidden: int
    rows: int
    """Of the embedding, padding included."""
    intermediate: int | None
    experts: int
    expert_intermediate: int | None
    shared_intermediate: int | None
    dense_layers: tuple[int, ...]
    tied: bool
    features: frozenset[str]
    """Those of `_FEATURES`, and `ungated`, `dense_layers`, `norm_topk`, `sliding_window` and `no_rope`."""


def layers_at_interval(interval: int, layers: int) -> tuple[int, ...]:
    """Returns the last layer of each `interval`."""
    return tuple(range(max(interval, 0) - 1, LAYERS.check(layers, "the model's config"), interval))


def dimensions_of(model: Model) -> Dimensions:
    """Measures a model that has the neutral names."""
    weights, architecture = model.weights, model.architecture
    assert architecture is not None

    def numbers(pattern: str) -> list[int]:
        return sorted({int(match[1]) for name in weights if (match := re.fullmatch(pattern, name))})

    def width(part: str) -> int | None:
        return next((t.shape[0] for name, t in weights.items() if name.endswith(f".{part}.up_proj.weight")), None)

    dense, experts = numbers(r"model\.layers\.(\d+)\.mlp\.up_proj\.weight"), numbers(r".*\.experts\.(\d+)\..*")
    features = {feature for feature, pattern in _FEATURES.items() if any(map(re.compile(pattern).fullmatch, weights))}
    settings = {
        "ungated": not any(name.endswith(".gate_proj.weight") for name in weights),
        "dense_layers": dense and experts,
        "norm_topk": architecture.norm_topk and experts,
        "sliding_window": architecture.sliding_window,
        "no_rope": architecture.no_rope_layers,
    }
    rows, hidden = weights[EMBEDDING].shape
    layers = LAYERS.check(max(numbers(r"model\.layers\.(\d+)\..*"), default=-1) + 1, "the model")
    EXPERTS.check(max(layers, 1) * (max(experts, default=-1) + 1), "the model")
    return Dimensions(
        layers=layers,
        hidden=hidden,
        rows=rows,
        intermediate=width("mlp"),
        experts=max(experts, default=-1) + 1,
        expert_intermediate=width("experts.0"),
        shared_intermediate=width("shared_expert"),
        dense_layers=tuple(dense),
        tied=HEAD in weights and weights[HEAD].alias_of is not None,
        features=frozenset(features | {feature for feature, there in settings.items() if there}),
    )
