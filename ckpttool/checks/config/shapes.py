"""Checks that tensors have the config's sizes. One tensor-parallel shard, saved as the whole, does not."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ckpttool.checks.config.described import Config, Described, count, of_first_expert
from ckpttool.core.findings import Code, Finding
from ckpttool.core.tensors import Tensor
from ckpttool.mapping.architecture import EMBEDDING
from ckpttool.mapping.tables import traits, usual_names

Expected = tuple[int | None, ...]
"""A shape, with None where any size will do."""


def shape_faults(model: Described) -> Iterator[Finding]:
    yield from _vocabulary_faults(model)
    hidden = count(model.text, "hidden_size", "n_embd", "d_model")
    if not hidden or not model.text_stack:
        return
    shapes, sizes = usual_names.SHAPES, _sizes(model.text, hidden)
    if model.model_type in traits.LLAMA_LIKE and not model.has_own_code:
        shapes = {**shapes, **traits.LLAMA_SHAPES}
        model.checked.add("widths")
    elif model.model_type in traits.OTHER_WIDTHS:
        return
    expected = {f"{module}.weight": tuple(map(sizes.get, shape)) for module, shape in shapes.items()}
    for tensors in model.text_stack[1].values():
        for rest, tensor in tensors.items():
            if shape := expected.get(of_first_expert(rest)):
                yield from _misfit(tensor, shape, certain=not model.has_own_code)


def _vocabulary_faults(model: Described) -> Iterator[Finding]:
    rows = count(model.text, "vocab_size")
    if not rows:
        return
    own = model.outside
    embeddings = [tensor for name, tensor in own.items() if usual_names.ANY_EMBEDDING.fullmatch(name)]
    heads = [tensor for name, tensor in own.items() if usual_names.HEAD.fullmatch(name)]
    is_llama_like = model.model_type in traits.LLAMA_LIKE
    is_tied = model.text.get("tie_word_embeddings", True)
    has_embedding = any(re.search(r"emb|wte", name) and "rotary" not in name for name in own)
    if is_llama_like and model.text_stack and not has_embedding and not (heads and is_tied):
        name = model.beside_layers(EMBEDDING)
        yield model.missing("the embedding is not stored", [name])
    is_exact = is_llama_like and not model.has_own_code
    if len(embeddings) == 1:
        model.checked.add("vocabulary")
        # Some architectures add rows for images or sounds, or pad.
        for tensor in (*embeddings, *(heads if is_llama_like else ())):
            if tensor.is_stored and (is_exact or tensor.shape[:1] < (rows,)):
                yield from _misfit(tensor, (rows, None), certain=not model.has_own_code)


def _sizes(config: Config, hidden: int) -> dict[str, int | None]:
    """Returns the config's sizes. One that it leaves to its class's default is None, and is not judged."""
    heads, width = count(config, "num_attention_heads"), count(config, "intermediate_size")
    implied = heads and config.get("model_type") not in traits.OWN_HEAD_SIZE and hidden // heads
    head, kv_heads = count(config, "head_dim") or implied, count(config, "num_key_value_heads")
    queries, keys = (n * head if n and head else None for n in (heads, kv_heads))
    expert = count(config, "moe_intermediate_size")
    return {"hidden": hidden, "queries": queries, "keys": keys, "mlp": width, "expert": expert}


def _misfit(tensor: Tensor, expected: Expected, certain: bool) -> Iterator[Finding]:
    """Reports a wrong shape. It passes over integers and bitsandbytes' single columns, which hold packed weights."""
    is_packed = not tensor.dtype.is_float or tensor.shape[1:] == (1,)
    if is_packed or not tensor.array.size or len(tensor.shape) != len(expected):
        return
    wanted = [size or found for size, found in zip(expected, tensor.shape, strict=True)]
    if wanted != list(tensor.shape):
        message = f"a tensor has the shape {list(tensor.shape)}, where the config calls for {wanted}"
        yield Finding(Code.CONFIG_SHAPE_MISMATCH if certain else Code.CONFIG_REMARK, message, None, (tensor.key,))
