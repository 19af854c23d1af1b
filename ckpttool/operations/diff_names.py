"""Bring two checkpoints under the same names, and explain a difference that is only a wrong layout."""

from __future__ import annotations

import re
from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import replace

from ckpttool.engine.fetch import same_bits
from ckpttool.families.architecture import EMBEDDING, HEAD, Model
from ckpttool.families.hf_config import config_of, family_of
from ckpttool.families.naming import Rule, rope_reordered
from ckpttool.formats.neutral import without_masters
from ckpttool.formats.plan import Request
from ckpttool.formats.registry import ADAPTERS, translator_of, variant_of
from ckpttool.operations.translating import model_of
from ckpttool.shards.arrays import Array
from ckpttool.shards.checkpoint import Checkpoint
from ckpttool.shards.errors import UnsupportedError, UsageError
from ckpttool.shards.findings import some_of
from ckpttool.shards.tensors import Role

_QKV = tuple(f"layer.self_attn.{part}_proj.weight" for part in "qkv")
_STACKED, _GROUPED = (Rule("qkv", _QKV, join) for join in ("rows", "grouped"))


def under_shared_names(first: Checkpoint, second: Checkpoint, request: Request) -> tuple[Checkpoint, Checkpoint]:
    """As they are within one format, if they name their weights alike. Otherwise through the neutral names."""
    names = first.role(Role.MODEL).keys(), second.role(Role.MODEL).keys()
    across = _origin(first) != _origin(second)
    if names[0] != names[1] and (across or not _mostly_shared(*names)):
        try:
            one, two = neutral_pair(first, second, request)
            first, second = _with_model(first, one, two), _with_model(second, two, one)
        except (UnsupportedError, UsageError):
            if across and not _mostly_shared(*names):
                raise
    if not across:
        return first, second
    return _like(first, second), _like(second, first)


def _mostly_shared(first: Set[str], second: Set[str]) -> bool:
    return 2 * len(first & second) >= min(len(first), len(second))


def _origin(checkpoint: Checkpoint) -> str:
    return checkpoint.names_from or variant_of(checkpoint)


def neutral_pair(first: Checkpoint, second: Checkpoint, request: Request) -> tuple[Model, Model]:
    """A side that records no model borrows the other's settings."""
    models = [model_of(side, request) for side in (first, second)]
    known = next((model for model in models if model.architecture), None)
    for index, side in enumerate((first, second)):
        if known and models[index].architecture is None:
            config = config_of(known, family_of(known, request.catalog)) | {"vocab_size": None}
            models[index] = model_of(side, replace(request, config=config))
    if not _mostly_shared(models[0].weights.keys(), models[1].weights.keys()):
        raise UsageError("the two name their tensors differently; give the model's config with --config FILE")
    return models[0], models[1]


def _with_model(checkpoint: Checkpoint, model: Model, other: Model) -> Checkpoint:
    rows, theirs = (side.architecture.vocab if side.architecture else None for side in (model, other))
    if rows and theirs and theirs < rows == other.weights[EMBEDDING].shape[0]:
        rows = theirs  # this side took the other's padding for vocabulary
    tensors = {k: replace(t, true_rows=rows) if t.name in (EMBEDDING, HEAD) else t for k, t in model.tensors.items()}
    return replace(checkpoint, tensors=tensors, state=replace(checkpoint.state, parameters=model.parameters))


def _like(own: Checkpoint, other: Checkpoint) -> Checkpoint:
    """Against a framework that trains its float32 weights directly, the masters are the weights.

    Samples are counted as the neutral form counts them.
    """
    if own.role(Role.MASTER) and other.role(Role.EXP_AVG) and not other.role(Role.MASTER):
        own = replace(own, tensors=without_masters(Model(own.tensors, {})).tensors)
    if own.state.consumed_samples is not None and not ADAPTERS[own.format].is_export:
        samples = translator_of(ADAPTERS[own.format]).counters_of(own).consumed_samples
        own = replace(own, state=replace(own.state, consumed_samples=samples))
    return own


def likely_causes(first: Checkpoint, second: Checkpoint, request: Request) -> tuple[str, ...]:
    causes: dict[str, list[str]] = {}
    with suppress(UnsupportedError, UsageError):
        for cause, name in _causes(*neutral_pair(first, second, request)):
            causes.setdefault(cause, []).append(name)
    return tuple(f"{some_of(names, 2)}: equal after {cause}" for cause, names in causes.items())


def _causes(first: Model, second: Model) -> Iterator[tuple[str, str]]:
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
