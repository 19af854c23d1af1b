"""Checks that every layer has the experts that its router and the config count on."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from ckpttool.checks.config.described import TEXT, Described, absent_numbers, count, sense_of
from ckpttool.core.findings import Code, Finding
from ckpttool.mapping.tables import usual_names

_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_NUMBERED = re.compile(r"(.+)(\.experts\.(?:expert_)?)(\d{1,6})\.(.+)")


def expert_faults(model: Described) -> Iterator[Finding]:
    numbered: dict[tuple[str, str], dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    own = {name: tensor for name, tensor in model.tensors.items() if "experts." in name or "put_linear." in name}
    for name, tensor in own.items():
        if match := _NUMBERED.fullmatch(name):
            block, infix, number, rest = match.groups()
            numbered[block, infix][int(number)].add(rest)
        elif (match := usual_names.STACKED_EXPERTS.fullmatch(name)) and len(tensor.shape) >= 3:
            wanted, witness = _wanted(model, match[1])
            if tensor.shape[0] < wanted:
                message = f"{witness} {wanted} experts, and {tensor.shape[0]} are stored"
                yield Finding(Code.CONFIG_SHAPE_MISMATCH, message, None, (tensor.key,))
    for (block, infix), experts in numbered.items():
        wanted, witness = _wanted(model, block)
        if absent := [f"{block}{infix}{number}" for number in absent_numbers(experts, wanted)]:
            message = f"{witness} {wanted} experts, and {len(experts)} are stored; other ranks may have had the rest"
            yield model.missing(message, absent)
        fullest = max(experts.values(), key=len)
        lost = [f"{block}{infix}{n}.{rest}" for n, has in experts.items() if has < fullest for rest in fullest - has]
        if lost := sorted(name for name in lost if not usual_names.IN_SOME_LAYERS.search(name)):
            yield model.missing("an expert lacks what the others have", lost)


def _wanted(model: Described, block: str) -> tuple[int, str]:
    """Returns how many experts a block should have, and who says so. A router may have rows for shared or idle ones."""
    stated = count(model.text, *_EXPERTS) if sense_of(block) == TEXT else None
    router = next(filter(None, (model.tensors.get(f"{block}.{name}") for name in usual_names.ROUTERS)), None)
    rows = 0
    if router and len(router.shape) == 2 and router.shape[1] > 1:  # bitsandbytes packs a matrix into one column
        hidden = count(model.text, "hidden_size", "d_model")
        rows = router.shape[0] if router.shape[1] == hidden else min(router.shape)
        rows -= count(model.text, "zero_expert_num") or 0
        if stated and rows == stated + (count(model.text, "n_shared_experts") or 0):
            rows = stated
    return (stated, "the config has") if stated and stated >= rows else (rows, "the router has rows for")
