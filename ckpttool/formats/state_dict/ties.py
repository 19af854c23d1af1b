"""Recognises tied weights, which a state dict lists under each of their names."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from ckpttool.containers.torch.tensors import storage_identity
from ckpttool.core.findings import Code, Finding
from ckpttool.core.tensors import Kind, Tensor
from ckpttool.engine.fetch import same_bits, sample
from ckpttool.formats.common.shards import as_tiles
from ckpttool.mapping.ties import possible_tie
from ckpttool.training.optimizers.registry import moment_of

_CLEAR_MATCH = 0.9


@dataclass(frozen=True)
class Tied:
    weights: list[Tensor]
    findings: tuple[Finding, ...] = ()
    assumed: str | None = None


def with_shared_storage_tied(weights: Sequence[Tensor]) -> list[Tensor]:
    """`torch.save` stores tied weights once. The trained name owns them, or else the first."""
    owners: dict[object, Tensor] = {}
    for weight in sorted(weights, key=lambda weight: weight.kind is not Kind.TRAINED):
        owners.setdefault(storage_identity(weight.array), weight)
    return [w if (owner := owners[storage_identity(w.array)]) is w else _alias(w, owner) for w in weights]


def with_stored_head_tied(
    weights: Sequence[Tensor], optimized: Collection[str], moments: Mapping[str, Tensor], resolve: bool
) -> Tied:
    """DCP stores a tied head a second time. The sign of it is a head that the optimizer does not know."""
    by_name = {weight.name: weight for weight in weights}
    tie = possible_tie(by_name.keys())
    if tie is None or tie.alias in optimized or tie.owner not in optimized:
        return Tied(list(weights))
    owner, head = by_name[tie.owner], by_name[tie.alias]
    if head.alias_of or (owner.dtype, owner.shape) != (head.dtype, head.shape):
        return Tied(list(weights))
    moment = next((t for t in moments.values() if t.name == owner.name and moment_of(t.role) == 1), None)
    if resolve and not _trained_as_one(owner, head, moment):
        message = "the head has no optimizer state and differs from the embedding; that is right only if it is frozen"
        return Tied(list(weights), (Finding(Code.FORMAT_REMARK, message, None, (head.key,)),))
    copies = owner.replicas + as_tiles(head.array) + head.replicas
    by_name |= {owner.name: replace(owner, replicas=copies), head.name: _alias(head, owner)}
    return Tied(list(by_name.values()), assumed=None if resolve else f"{head.name} is tied to {owner.name}")


def _trained_as_one(embedding: Tensor, head: Tensor, moment: Tensor | None) -> bool:
    """A frozen copy of the embedding still equals it in the rows that had no gradient, so those prove nothing."""
    if (sample(embedding.array) == sample(head.array)).mean() < _CLEAR_MATCH:
        return False
    return moment is None or (sample(moment.array) != 0).mean() > 1 / 2 or same_bits(embedding.array, head.array)


def _alias(weight: Tensor, owner: Tensor) -> Tensor:
    return replace(weight, array=owner.array, kind=owner.kind, alias_of=owner.name, replicas=())
