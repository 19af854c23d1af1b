"""Checks that tensors have the config's sizes. One tensor-parallel shard, saved as the whole, does not."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ckpttool.checks.config.described import Described, count
from ckpttool.core.findings import Code, Finding
from ckpttool.core.tensors import Tensor
from ckpttool.mapping.classes.expectations import other_shape
from ckpttool.mapping.tables import usual_names


def class_shape_faults(model: Described) -> Iterator[Finding]:
    if model.expected and model.expected.has_shapes and not model.has_own_code:
        model.checked.add("widths")
        for tensor, shape in model.expected.misshapen():
            yield from _misfit(model, tensor, shape) if tensor.is_stored else ()


def hidden_size_faults(model: Described) -> Iterator[Finding]:
    hidden = count(model.text, "hidden_size", "n_embd", "d_model")
    for tensors in model.text_stack[1].values() if hidden and model.text_stack else ():
        for module, axes in usual_names.SHAPES.items():
            if tensor := tensors.get(f"{module}.weight"):
                yield from _misfit(model, tensor, [hidden if axis == "hidden" else None for axis in axes])


def vocabulary_faults(model: Described) -> Iterator[Finding]:
    rows = count(model.text, "vocab_size")
    embeddings = [tensor for name, tensor in model.outside.items() if usual_names.ANY_EMBEDDING.fullmatch(name)]
    if rows and len(embeddings) == 1:
        model.checked.add("vocabulary")
        # Some architectures add rows for images or sounds, or pad.
        if embeddings[0].is_stored and embeddings[0].shape[:1] < (rows,):
            yield from _misfit(model, embeddings[0], (rows, None))


def _misfit(model: Described, tensor: Tensor, sizes: Sequence[int | None]) -> Iterator[Finding]:
    if wanted := other_shape(tensor, sizes):
        message = f"a tensor has the shape {list(tensor.shape)}, where the config calls for {list(wanted)}"
        yield Finding(
            Code.CONFIG_REMARK if model.has_own_code else Code.CONFIG_SHAPE_MISMATCH, message, None, (tensor.key,)
        )
