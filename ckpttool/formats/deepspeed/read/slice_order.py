"""The order of a flat group where `param_shapes` was not saved, as it long was not for MoE models.

Each partition's slice mapping names its parameters, in the order before round robin. For a group of experts those
releases map only the first `1 / ep` of it, and the rest has to follow from the module's order.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ckpttool.core.arrays.lazy import Array
from ckpttool.formats.common.interleaving import Order
from ckpttool.formats.deepspeed.layout.experts import local_name, parse_expert
from ckpttool.formats.deepspeed.layout.job import Experts, Wrapper
from ckpttool.formats.deepspeed.layout.partitions import round_robin
from ckpttool.formats.deepspeed.read.zero import Shards


def order_from_slices(
    shards: Shards, weights: Mapping[str, Array], experts: Experts | None, permuted: bool
) -> Order | None:
    """None if the mappings are absent, or do not account for every element."""
    order: Order = []
    unplaced: dict[int, dict[str, Array]] = {}
    for by_rank, count, master in zip(shards.partitions, shards.counts, shards.joined_masters(experts), strict=True):
        listed = list(dict.fromkeys(name for part in by_rank for name in part.listed or ()))
        if not listed or not all(name in weights for name in listed):
            return None
        if (ep := len(by_rank) // count) > 1:
            if ep not in unplaced:
                own = (name for name in weights if parse_expert(name) and local_name(experts, name, ep, 0))
                unplaced[ep] = {name: weights[name] for name in own}
            listed = _continued(listed, unplaced[ep], master.size)
        if not 0 <= master.size - sum(weights[name].size for name in listed) < 2 * count:
            return None
        order.append(round_robin(listed, count) if permuted and shards.wrapper is not Wrapper.BF16 else listed)
    # With experts left over, some are frozen, and only values can tell which.
    return None if any(unplaced.values()) else order


def _continued(listed: Sequence[str], unplaced: dict[str, Array], length: int) -> list[str]:
    """Take the next experts' parameters until the group is full: all of them, or only matrices or only vectors."""
    kinds = {len(unplaced[name].shape) > 1 for name in listed if name in unplaced}
    taken = []
    for name, weight in list(unplaced.items()):
        if (len(weight.shape) > 1) in kinds:
            if weight.size > length:
                break
            length -= unplaced.pop(name).size
            taken.append(name)
    return taken if taken[: len(listed)] == list(listed) else []
