"""Checks that a neutral model has every part of every layer, in the shape that its settings call for."""

from __future__ import annotations

from collections.abc import Iterator

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.mapping.architecture import EMBEDDING, HEAD, Architecture, Dimensions, Model, dimensions_of


def require_complete(model: Model) -> None:
    weights, architecture = model.weights, model.architecture
    assert architecture is not None
    if EMBEDDING not in weights or len(weights[EMBEDDING].shape) != 2:
        raise UnsupportedError(f"the model lacks {EMBEDDING}, so it is no language model of a known family")
    size = dimensions_of(model)
    expected = dict(_expected(architecture, size))
    if missing := [name for name in expected if name not in weights]:
        raise UnsupportedError(f"the model lacks {some_of(missing)}")
    if surplus := sorted(weights.keys() - expected.keys() - {"model.embed_positions.weight"}):
        raise UnsupportedError(f"no known model family has a place for {some_of(surplus)}")
    for name, shape in expected.items():
        if weights[name].shape != shape:
            found = list(weights[name].shape)
            raise UsageError(f"{name} has the shape {found}, and the model's settings call for {list(shape)}")
    if architecture.vocab and architecture.vocab > size.rows:
        raise UsageError(f"the vocabulary is said to be {architecture.vocab}, and the embedding has {size.rows} rows")


def _expected(architecture: Architecture, size: Dimensions) -> Iterator[tuple[str, Shape]]:
    features, hidden = size.features, size.hidden

    def module(name: str, shape: Shape, bias: str = "") -> Iterator[tuple[str, Shape]]:
        yield f"{name}.weight", shape
        if bias in features:
            yield f"{name}.bias", shape[:1]

    def mlp(name: str, width: int | None) -> Iterator[tuple[str, Shape]]:
        for part in ("up_proj",) if "ungated" in features else ("gate_proj", "up_proj"):
            yield from module(f"{name}.{part}", (width or 0, hidden), "mlp_bias")
        yield from module(f"{name}.down_proj", (hidden, width or 0), "mlp_bias")

    yield from dict.fromkeys((EMBEDDING, HEAD), (size.rows, hidden)).items()
    yield from module("model.norm", (hidden,), "norm_bias")
    queries, keys = (heads * architecture.head_dim for heads in (architecture.heads, architecture.kv_heads))
    for index in range(max(size.layers, 1)):
        layer = f"model.layers.{index}"
        for norm in ("input_layernorm", "post_attention_layernorm"):
            yield from module(f"{layer}.{norm}", (hidden,), "norm_bias")
        for part, rows in (("q", queries), ("k", keys), ("v", keys)):
            yield from module(f"{layer}.self_attn.{part}_proj", (rows, hidden), "qkv_bias")
        yield from module(f"{layer}.self_attn.o_proj", (hidden, queries), "o_bias")
        for part in "qk" if "qk_norm" in features else "":
            yield from module(f"{layer}.self_attn.{part}_norm", (architecture.head_dim,), "norm_bias")
        if index in size.dense_layers or not size.experts:
            yield from mlp(f"{layer}.mlp", size.intermediate)
            continue
        yield from module(f"{layer}.mlp.gate", (size.experts, hidden))
        for expert in range(size.experts):
            yield from mlp(f"{layer}.mlp.experts.{expert}", size.expert_intermediate)
        if "shared_expert" in features:
            yield from mlp(f"{layer}.mlp.shared_expert", size.shared_intermediate)
        if "shared_gate" in features:
            yield from module(f"{layer}.mlp.shared_expert_gate", (1, hidden))
