"""Brings two checkpoints under the same names, and explains a difference that is only a wrong layout."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Set
from contextlib import suppress
from dataclasses import replace

from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.grouping import collected
from ckpttool.core.tensors import Kind, Role
from ckpttool.formats.common.neutral import without_masters
from ckpttool.formats.common.translation import neutral_model
from ckpttool.formats.plan import Request
from ckpttool.formats.registry import format_of, namer_of, variant_of
from ckpttool.mapping.architecture import EMBEDDING, HEAD, Model
from ckpttool.mapping.classes.forms import with_ties
from ckpttool.mapping.classes.table import native_class_of
from ckpttool.mapping.hf_config import config_of, family_of
from ckpttool.mapping.layout_mistakes import layout_mistakes
from ckpttool.mapping.lora import as_saved, bare, belongs_to_lora, has_lora
from ckpttool.mapping.translate import renamed
from ckpttool.operations.diff.state import NOT_COMPARED
from ckpttool.training.optimizers.registry import slot_roles


def under_shared_names(first: Checkpoint, second: Checkpoint, request: Request) -> tuple[Checkpoint, Checkpoint]:
    """Returns both under the neutral names, unless they are of one format and name their weights alike."""
    first, second = format_of(first).comparable(first, second), format_of(second).comparable(second, first)
    first = _as_exported(_without_rebuilt(first, second, request), second, request)
    second = _as_exported(_without_rebuilt(second, first, request), first, request)
    first, second = _as_adapter(first, second), _as_adapter(second, first)
    first, second = _with_tied(first, second), _with_tied(second, first)
    names = first.role(Role.MODEL).keys(), second.role(Role.MODEL).keys()
    across = _origin(first) != _origin(second)
    if names[0] != names[1] and (across or not _mostly_shared(*names) or _named_apart(names, request)):
        try:
            one, two = neutral_pair(first, second, request)
            first, second = _with_model(first, one, two), _with_model(second, two, one)
        except (UnsupportedError, UsageError):
            if across and not _mostly_shared(*names):
                raise
    if not across:
        return first, second
    return _like(first, second), _like(second, first)


def _leaving_out(own: Checkpoint, names: Collection[str], what: str) -> Checkpoint:
    tensors = {key: t for key, t in own.tensors.items() if t.role != Role.MODEL or t.name not in names}
    notes = [f"{NOT_COMPARED}{what} ({some_of(sorted(names), 2)})"] if names else []
    return replace(own, tensors=tensors, assumptions=(*own.assumptions, *notes))


def _without_rebuilt(own: Checkpoint, other: Checkpoint, request: Request) -> Checkpoint:
    """An export leaves out the masks and frequencies that the model computes by itself."""
    ours = own.role(Role.MODEL)
    if not ((surplus := ours.keys() - other.role(Role.MODEL).keys()) and (found := request.catalog.recognise(ours))):
        return own
    rebuilt = {name for name in surplus if found.naming.is_rebuilt(found.bare(name))}
    return _leaving_out(own, rebuilt, "buffers that the model computes")


def _as_exported(own: Checkpoint, other: Checkpoint, request: Request) -> Checkpoint:
    """Gives a side the other's config, if that is exactly what an export of it would have."""
    config = other.state.model_config
    if config and _origin(own) == _origin(other) and own.state.model_config not in (None, config):
        with suppress(UnsupportedError, UsageError):
            model = neutral_model(namer_of(own), own, replace(request, config=None))
            if model.architecture and config_of(model, family_of(model, request.catalog)) == config:
                return replace(own, state=replace(own.state, model_config=config))
    return own


def _with_tied(own: Checkpoint, other: Checkpoint) -> Checkpoint:
    """`save_pretrained` leaves tied weights out, and a job's state dict has them under every name."""
    ours, config = own.role(Role.MODEL), own.state.model_config or {}
    if not ((lacking := other.role(Role.MODEL).keys() - ours.keys()) and (kind := native_class_of(config, ours))):
        return own
    if _origin(own) == _origin(other) or not kind.is_named_by(config):
        return own
    tied = with_ties(Model(own.tensors, {}), kind, config).weights
    return replace(own, tensors={**own.tensors, **by_key(tied[name] for name in tied if name in lacking)})


def _as_adapter(own: Checkpoint, other: Checkpoint) -> Checkpoint:
    """Makes a LoRA run comparable with an adapter file, which leaves out the frozen base and the adapter's name."""
    ours, theirs = own.role(Role.MODEL), format_of(other).adapter_in(other)
    if not theirs or format_of(own).adapter_in(own) or not has_lora(ours):
        return own
    saved = {bare(name): name for name in theirs}
    names = {name: saved[short] for name in ours if (short := as_saved(bare(name))) in saved}
    if len(set(names.values())) < len(names):
        raise UsageError("the run holds several adapters; export one with convert --to peft, and compare that")
    base = {n for n, w in ours.items() if n not in names and w.kind is not Kind.TRAINED and not belongs_to_lora(n)}
    own = _leaving_out(own, base, "the frozen base")
    model = renamed(Model(own.tensors, own.state.parameters), names)
    return replace(own, tensors=model.tensors, state=replace(own.state, parameters=model.parameters))


def _named_apart(names: Iterable[Set[str]], request: Request) -> bool:
    """Says whether the sides follow different namings, as when experts are fused on one side only."""
    return len({found and found.naming.name for found in map(request.catalog.recognise, names)}) > 1


def _mostly_shared(first: Set[str], second: Set[str]) -> bool:
    return 2 * len(first & second) >= min(len(first), len(second))


def _origin(checkpoint: Checkpoint) -> str:
    return checkpoint.names_from or variant_of(checkpoint)


def neutral_pair(first: Checkpoint, second: Checkpoint, request: Request) -> tuple[Model, Model]:
    """Returns both models under the neutral names. A side that records no model borrows the other's settings."""
    models = [neutral_model(namer_of(side), side, request) for side in (first, second)]
    known = next((model for model in models if model.architecture), None)
    for index, side in enumerate((first, second)):
        if known and models[index].architecture is None:
            config = config_of(known, family_of(known, request.catalog)) | {"vocab_size": None}
            models[index] = neutral_model(namer_of(side), side, replace(request, config=config))
    if not _mostly_shared(models[0].weights.keys(), models[1].weights.keys()):
        remedy = "--config does not relate them" if request.config else "give the model's config with --config FILE"
        raise UsageError(f"the two name their tensors differently; {remedy}")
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
    if own.role(Role.MASTER) and slot_roles(other.tensors) and not other.role(Role.MASTER):
        own = replace(own, tensors=without_masters(Model(own.tensors, {})).tensors)
    if own.state.consumed_samples is not None:
        samples = format_of(own).counters_of(own).consumed_samples
        own = replace(own, state=replace(own.state, consumed_samples=samples))
    return own


def likely_causes(first: Checkpoint, second: Checkpoint, request: Request) -> tuple[str, ...]:
    with suppress(UnsupportedError, UsageError):
        causes = collected(layout_mistakes(*neutral_pair(first, second, request)))
        return tuple(f"{some_of(names, 2)}: equal after {cause}" for cause, names in causes.items())
    return ()
