"""Translates the names in a rank's state dict, as legacy files have them, to those of `torch_dist`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.views import split
from ckpttool.formats.megatron.layout.parameters import EMBEDDING, EXPERTS, HEAD, MTP_LAYER, hybrid_pattern, split_key
from ckpttool.formats.megatron.layout.settings import Settings
from ckpttool.formats.megatron.layout.slots import Experts, Order

_SEQUENTIAL = re.compile(r"(.*)mlp\.experts\.local_experts\.(\d+)\.(.+)")
_GROUPED = re.compile(r"(.*)mlp\.experts\.(linear_fc[12]\.(?:weight|bias|_extra_state))(\d*)")
_TRANSPOSED = re.compile(r"(.*)mlp\.experts\.weight([12])")
_FUSED = re.compile(r"(.+\.(?:mixer|self_attention)\.)(in_proj\.weight|conv1d[._](?:weight|bias))")
_LOCAL_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}


class Entry(NamedTuple):
    """One item of a state dict."""

    key: str
    name: str
    label: str
    """As `Slot.label`."""
    value: Any
    experts: Sequence[int] = ()
    """The rank's own experts that it belongs to, counted from 0."""
    transposed: bool = False


def layers_in(chunk: Mapping[str, Any]) -> int:
    parts = map(split_key, chunk)
    return max((layer + 1 for stack, layer, _ in parts if layer is not None and "mtp." not in stack), default=0)


def order_in(chunks: Sequence[Mapping[str, Any]]) -> Order:
    keys = [key for chunk in chunks for key in chunk]
    styles = {Experts.TRANSPOSED: _TRANSPOSED, Experts.GROUPED: _GROUPED}
    experts = next((style for style, key in styles.items() if any(map(key.fullmatch, keys))), Experts.SEQUENTIAL)
    fused = any(".linear_qkv.layer_norm_" in key for key in keys)
    return Order(fused, experts, convolution_module=any(".mixer.conv1d." in key for key in keys))


def entries(chunk: Mapping[str, Any], first_layer: int, local_experts: int, settings: Settings) -> Iterator[Entry]:
    """In module order. Each chunk numbers its layers from 0."""
    has_own_norm = any(".input_layernorm." in key for key in chunk) and any(".linear_qkv." in key for key in chunk)
    renames_norms = has_own_norm or settings.get("transformer_impl") == "local"
    # The layers of a hybrid stack keep the names of their norms, and so do those with latent attention.
    renames_norms = renames_norms and not (hybrid_pattern(settings) or settings.get("multi_latent_attention"))
    tied = not settings.get("untie_embeddings_and_output_weights", True)
    for key, value in chunk.items():
        name = _global_name(key, first_layer, renames_norms)
        if match := _SEQUENTIAL.fullmatch(name):
            name = match[1] + EXPERTS + match[3]
            yield Entry(key, name, name, value, [int(match[2])])
        elif match := _GROUPED.fullmatch(name):
            name = match[1] + EXPERTS + match[2]
            yield Entry(key, name, name, value, [int(match[3])] if match[3] else range(local_experts))
        elif match := _TRANSPOSED.fullmatch(name):
            name = f"{match[1]}{EXPERTS}linear_fc{match[2]}.weight"
            yield Entry(key, name, name, value, range(local_experts), transposed=True)
        elif pieces := _pieces(key, chunk):
            for (piece, _), rows in zip(pieces, split(value, [size for _, size in pieces]), strict=True):
                yield Entry(key, f"{name}.{piece}", f"{name}.{piece}", rows)
        else:
            yield Entry(key, name.replace(HEAD, EMBEDDING) if tied else name, name, value)


def _pieces(key: str, chunk: Mapping[str, Any]) -> list[tuple[str, int]]:
    """The names and rows of the pieces that `torch_dist` cuts a Mamba or delta-net parameter into, or none."""
    match = _FUSED.fullmatch(key)
    if not match:
        return []
    kernel = "conv1d.weight" if f"{match[1]}conv1d.weight" in chunk else "conv1d_weight"
    sought = ("out_proj.weight", "A_log", "in_proj.weight", kernel)
    arrays = [chunk[key], *(chunk.get(match[1] + leaf) for leaf in sought)]
    shapes = [array.shape for array in arrays if isinstance(array, Array) and array.shape]
    if len(shapes) < len(arrays):
        return []
    (rows, *_), (*_, inner), (heads, *_), (projected, *_), (convolved, *_) = shapes
    state = (convolved - inner) // 2
    if f"{match[1]}D" in chunk:
        convolution = [("x", inner), ("B", state), ("C", state)]
        projection = [("z", inner), *convolution, ("dt", heads)]
    else:
        convolution = [("query", state), ("key", state), ("value", inner)]
        projection = [*convolution, ("z", inner), ("beta", heads), ("alpha", heads)]
    pieces = projection if "in_proj" in match[2] else convolution
    # Other mixers have parameters of these names, with other rows.
    fits = state > 0 and (projected, rows) == tuple(sum(size for _, size in own) for own in (projection, pieces))
    return pieces if fits else []


def _global_name(key: str, first_layer: int, renames_norms: bool) -> str:
    stack, layer, leaf = split_key(key)
    if layer is None:
        return key
    inner = MTP_LAYER if leaf.startswith((MTP_LAYER, "mtp_model_layer.")) else ""
    leaf = leaf.partition(".")[2] if inner else leaf
    leaf = leaf.replace("mixer.conv1d_", "mixer.conv1d.")
    for module, fused in _LOCAL_NORMS.items():
        if renames_norms and leaf in (f"{module}weight", f"{module}bias"):
            leaf = leaf.replace(module, fused)
    return f"{stack}{layer if 'mtp.' in stack else first_layer + layer}.{inner}{leaf}"
