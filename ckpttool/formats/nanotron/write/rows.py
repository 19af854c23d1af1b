"""The two changes to a model's rows that a reshard can need. Masters and moments follow their weight."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.tiling import concatenate
from ckpttool.core.arrays.views import split
from ckpttool.formats.nanotron.layout.architecture import EMBEDDING, HEAD, Architecture
from ckpttool.mapping.naming import rope_reordered
from ckpttool.training.vocabulary import resized

Arrays = Mapping[str, Mapping[str, Array]]


def with_vocabulary(arrays: Arrays, rows: int) -> Arrays:
    return _changed(arrays, lambda name: name in (EMBEDDING, HEAD), lambda table: resized(table, rows))


def with_other_rope_order(arrays: Arrays, model: Architecture, interleave: bool) -> Arrays:
    def reordered(qkv: Array) -> Array:
        turned, values = split(qkv, [n * model.head_size for n in (model.heads + model.kv_heads, model.kv_heads)])
        return concatenate([rope_reordered(turned, model.head_size, interleave), values])

    return _changed(arrays, lambda name: ".attn.qkv_proj." in name, reordered)


def _changed(arrays: Arrays, applies: Callable[[str], bool], change: Callable[[Array], Array]) -> Arrays:
    return {
        name: {role: change(array) for role, array in roles.items()} if applies(name) else roles
        for name, roles in arrays.items()
    }
