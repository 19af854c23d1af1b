"""Describes a language model in neutral terms: its settings, and its tensors under the neutral names."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.limits import EXPERTS, LAYERS
from ckpttool.core.state import ParameterState
from ckpttool.core.tensors import Role, Tensor
from ckpttool.mapping.blocks import ZERO_CENTRED, block_shown_by, blocks, template_of

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
LAYERS_PREFIX, ATTENTION, ROUTER = "model.layers.", "self_attn.", ".mlp.gate.weight"

_YARN = {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 0.0, "truncate": True}
_LAYER = re.compile(r"(model|mtp)\.layers\.(\d+)\.(?:mlp\.experts\.(\d+)\.)?")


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
    full_layers: tuple[int, ...] = ()
    """Those that ignore the sliding window."""
    blocks: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The settings of each further block that the model's config or arguments call for."""

    @property
    def settings(self) -> dict[str, Any]:
        """Returns those of all blocks."""
        return {key: value for own in self.blocks.values() for key, value in own.items()}

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Returns the numbers that the shapes of blocks are made of. A list counts with its length."""
        numbers = {key: len(v) if isinstance(v, list | tuple) else v for key, v in self.settings.items()}
        heads = {"heads": self.heads, "kv_heads": self.kv_heads, "head_dim": self.head_dim}
        return {key: number for key, number in numbers.items() if type(number) is int} | heads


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

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self.tensors.values() if tensor.role == Role.MODEL}

    @property
    def has_optimizer_state(self) -> bool:
        """Tells whether the optimizer can go on: it has tensors, or its groups are all that it keeps."""
        has_tensors = any(tensor.is_optimizer_state for tensor in self.tensors.values())
        return has_tensors or self.is_stateless

    @property
    def is_stateless(self) -> bool:
        return {state.keeps_nothing for state in self.parameters.values()} == {True}

    @cached_property
    def _dimensions(self) -> Dimensions:
        return _measure(self)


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
    """The blocks that it has beside a Llama's."""
    layer_blocks: Sequence[frozenset[str]] = ()
    mtp_blocks: Sequence[frozenset[str]] = ()
    """For each layer, the blocks that its tensors show, such as `attention` and `experts`."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """By the names in the table of blocks. The settings give some, and the tensors the rest."""

    @property
    def bases(self) -> set[str | None]:
        """Returns the blocks of its layers, and None, with which a block goes that needs no other."""
        return {None, *(name for own in self.layer_blocks for name in own)}


def layers_at_interval(interval: int, layers: int) -> tuple[int, ...]:
    """Returns the last layer of each `interval`."""
    return tuple(range(max(interval, 0) - 1, LAYERS.check(layers, "the model's config"), interval))


def whole_scaling(scaling: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns a RoPE scaling with the values that transformers gives the keys of YaRN that are left out."""
    own = {key: value for key, value in (scaling or {}).items() if value is not None and key != "type"}
    return {**_YARN, **own} if own.get("rope_type") == "yarn" else own


def dimensions_of(model: Model) -> Dimensions:
    """Measures a model that has the neutral names."""
    return model._dimensions


def _measure(model: Model) -> Dimensions:
    weights, architecture = model.weights, model.architecture
    assert architecture is not None
    shapes: dict[str, Shape] = {}
    shown: dict[str, dict[int, set[str]]] = {"model": {}, "mtp": {}}
    experts = 0
    seen: set[tuple[str, ...]] = set()
    for name, weight in weights.items():
        if (found := _LAYER.match(name)) and found[3]:
            experts = max(experts, int(found[3]) + 1)
            if (alike := (found[1], found[2], name[found.end() :])) in seen:
                continue  # an expert shows no more than the first of its layer
            seen.add(alike)
        shapes.setdefault(template := template_of(name), weight.shape)
        if found:
            shown[found[1]].setdefault(int(found[2]), set()).add(block_shown_by(template) or "")
    layers, mtp = (
        [
            frozenset(own.get(layer, ())) - {"", "mtp"}
            for layer in range(LAYERS.check(max(own, default=-1) + 1, "the model"))
        ]
        for own in shown.values()
    )
    EXPERTS.check(max(len(layers), 1) * experts, "the model")

    sizes = architecture.sizes | {"num_experts": experts, "mtp_layers": len(mtp)}
    for block in blocks().values():
        for template, lengths in block.tensors.items():
            for length, found_length in zip(lengths, shapes.get(template, ()), strict=False):
                sizes.setdefault(str(length), found_length)
    dense = tuple(layer for layer, own in enumerate(layers) if "mlp" in own)
    features = {name for name in map(block_shown_by, shapes) if name and not blocks()[name].usual}
    implied = {
        "mtp": mtp,
        "ungated": not any(template.endswith(".gate_proj.weight") for template in shapes),
        "dense_layers": dense and experts,
        "norm_topk": architecture.norm_topk,
        "sliding_window": architecture.sliding_window,
        "mixed_windows": architecture.sliding_window and architecture.full_layers,
        "no_rope": architecture.no_rope_layers,
        **{name: name != ZERO_CENTRED for name in architecture.blocks if not blocks()[name].tensors},
    }
    features |= {name for name, there in implied.items() if there and blocks()[name].base in (None, *features)}
    rows, hidden = weights[EMBEDDING].shape
    return Dimensions(
        layers=len(layers),
        hidden=hidden,
        rows=rows,
        intermediate=sizes.get("intermediate_size"),
        experts=experts,
        expert_intermediate=sizes.get("moe_intermediate_size"),
        shared_intermediate=sizes.get("shared_expert_intermediate_size"),
        dense_layers=dense,
        tied=HEAD in weights and weights[HEAD].alias_of is not None,
        features=frozenset(features),
        layer_blocks=layers,
        mtp_blocks=mtp,
        sizes=sizes,
    )
