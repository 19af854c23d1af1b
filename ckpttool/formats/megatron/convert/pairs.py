"""Joins and splits the layers of a hybrid model in which mixers and MLPs alternate, as in Bridge's Qwen3.5."""

from __future__ import annotations

import re
from collections.abc import Collection

from ckpttool.formats.megatron.layout.parameters import MTP_LAYER

_LAYER = re.compile(r"^decoder\.layers\.(\d+)\.")
_INNER = re.compile(r"(?:mtp_model|transformer)_layer\.(?:layers\.\d+\.)?")
_OF_MLP = re.compile(r"\.(mlp|pre_mlp_layernorm)\.")


def are_pairs(names: Collection[str]) -> bool:
    """Says whether each even layer is attention or a delta net alone, and each odd one an MLP."""
    layers = {(int(found[1]), bool(_OF_MLP.search(name))) for name in names if (found := _LAYER.match(name))}
    alternate = layers and all(layer % 2 == is_mlp for layer, is_mlp in layers) and len(layers) % 2 == 0
    return bool(alternate) and not any(".mixer." in name for name in names)


def in_whole_layer(name: str) -> str:
    return _INNER.sub(MTP_LAYER, _LAYER.sub(lambda found: f"decoder.layers.{int(found[1]) // 2}.", name))


def in_pair(name: str) -> str:
    half = int(bool(_OF_MLP.search(name)))
    name = _LAYER.sub(lambda found: f"decoder.layers.{2 * int(found[1]) + half}.", name)
    return _INNER.sub(f"mtp_model_layer.layers.{half}.", name).replace(
        "decoder.final_layernorm.", "decoder.final_norm."
    )
