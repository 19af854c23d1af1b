"""Recognises two models that differ only by a usual mistake of a converter, such as a missing RoPE reorder."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ckpttool.core.arrays.lazy import Array
from ckpttool.engine.fetch import same_bits
from ckpttool.mapping.architecture import Model
from ckpttool.mapping.naming import Rule, rope_reordered

_QKV = tuple(f"layer.self_attn.{part}_proj.weight" for part in "qkv")
_STACKED, _GROUPED = Rule("qkv", _QKV, "rows"), Rule("qkv", _QKV, "grouped")


def layout_mistakes(first: Model, second: Model) -> Iterator[tuple[str, str]]:
    """Yields a correction and a weight, for each weight that the correction makes equal in the two neutral models."""
    a, b = ({name: weight.array for name, weight in model.weights.items()} for model in (first, second))
    architecture = first.architecture or second.architecture
    for name in (name for name in a if name in b and re.search(r"\.([qk]|gate)_proj\.weight$", name)):
        if a[name].shape != b[name].shape or same_bits(a[name], b[name]):
            continue
        if ".gate_proj." in name:
            up = name.replace(".gate_proj.", ".up_proj.")
            if up in a and up in b and same_bits(a[name], b[up]) and same_bits(a[up], b[name]):
                yield "swapping gate and up", name
        elif architecture:
            if any(same_bits(rope_reordered(a[name], architecture.head_dim, way), b[name]) for way in (True, False)):
                yield "a RoPE reorder (interleaved against half-split rows)", name
            elif ".k_proj." in name:
                trio: list[list[Array]] = [[side[name.replace(".k_", f".{p}_")] for p in "qkv"] for side in (a, b)]
                for one, two in (trio, trio[::-1]):
                    if same_bits(_STACKED.put_together(one, architecture), _GROUPED.put_together(two, architecture)):
                        yield "regrouping QKV (stacked against grouped by KV head)", name.replace(".k_", ".{q,k,v}_")
                        break
