"""Gives each leaf of a state dict its role. A tensor that has none goes under `extra/`, and is declared opaque."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckpttool.containers.pickle.inert import Inert
from ckpttool.containers.pickle.plain import plain
from ckpttool.containers.pickle.walk import holds_tensors, is_tensor_object, subclass_name, tensors_in
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.tiling import Tile
from ckpttool.core.checkpoint import Checkpoint, Opaque, by_key
from ckpttool.core.findings import some_of
from ckpttool.core.grouping import collected
from ckpttool.core.state import Part, Topology
from ckpttool.core.tensors import Role, Tensor, tensor_key
from ckpttool.formats.base import ReadOptions
from ckpttool.formats.common.opaque import Unknown, as_extras, quantised_moments
from ckpttool.formats.state_dict.flatten import KeyPath, Renamed, joined
from ckpttool.formats.state_dict.moments import Moments
from ckpttool.formats.state_dict.numbered import names_by_shape, stated_names
from ckpttool.formats.state_dict.optimizer import IN_MODULE_ORDER, Optimizer, find_optimizers
from ckpttool.formats.state_dict.remainder import is_dataloader, is_rng, is_scheduler, is_training_state, training_state
from ckpttool.formats.state_dict.ties import with_shared_storage_tied, with_stored_head_tied
from ckpttool.mapping.wrappers import unwrapped
from ckpttool.training.optimizers.state import group_remarks

_MODEL_CONTAINER = re.compile(r"model|module|state_dict|model_state(_dict)?|net|weights")
_COPY_OF_MODEL = re.compile(r"(^|_)(ema|swa|shadow|averaged?|teacher|ref|reference|target)(_|$)", re.IGNORECASE)
_PARAMETER = re.compile(r"(^|\.)weight$")
_BUFFER = re.compile(r"(^|\.)(running_(mean|var)|num_batches_tracked)$")
_METRIC = re.compile(r"loss|metric|score|best|accuracy|\bacc\b|ModelCheckpoint|EarlyStopping")
_NO_ROLE = "the state dict holds tensors that are neither the model's nor an optimizer's"


@dataclass(frozen=True)
class Meaning:
    checkpoint: Checkpoint
    """It has no format and no files yet."""
    keys: Mapping[KeyPath, str]
    """The key of the tensor at each path."""
    owners: Mapping[KeyPath, str]
    """The parameter that each leaf of an optimizer's state belongs to."""
    step_counters: Mapping[str, Array]


def interpret(
    leaves: Mapping[KeyPath, Any],
    options: ReadOptions,
    replicas: Mapping[KeyPath, tuple[Tile, ...]] | None = None,
    in_module_order: bool = False,
) -> Meaning:
    replicas = replicas or {}
    optimizers = find_optimizers(leaves)
    of_optimizers = {path for optimizer in optimizers for path in optimizer.paths}
    arrays = {path: v for path, v in leaves.items() if isinstance(v, Array) and path not in of_optimizers}
    # State under numbers says nothing about which is the model: any list of tensors has those names.
    optimized = {unwrapped(name) for optimizer in optimizers for name in optimizer.state if not name.isdecimal()}
    weight_paths = _weight_paths(arrays, optimized)
    weights = [Tensor(Role.MODEL, name, arrays[p], replicas=replicas.get(p, ())) for name, p in weight_paths.items()]
    owned = {weight.name: weight.array for weight in with_shared_storage_tied(weights) if not weight.alias_of}

    moments = Moments(leaves, replicas, {name: arrays[path] for name, path in weight_paths.items()})
    names = stated_names(optimizers, options.param_order)
    if in_module_order and (unnamed := [at for at, o in enumerate(optimizers) if o.numbers and not names[at]]):
        taken = {name for own in names for name in own.values()}
        shapes = {name: array.shape for name, array in owned.items() if name not in taken and not _BUFFER.search(name)}
        for at, own in zip(unnamed, names_by_shape([optimizers[at] for at in unnamed], leaves, shapes), strict=True):
            names[at] = own
        moments.assumptions += [IN_MODULE_ORDER] * any(names[at] for at in unnamed)
    for optimizer, own in zip(optimizers, names, strict=True):
        moments.add(optimizer, own)
    rank = {name: index for index, name in enumerate(() if in_module_order else moments.parameters)}
    weights = [replace(weight, kind=moments.kind_of(weight.name)) for weight in weights]
    weights.sort(key=lambda weight: rank.get(weight.name, len(rank)))
    tied = with_stored_head_tied(with_shared_storage_tied(weights), moments.stateful, moments.tensors, options.resolve)

    keys = {path: tensor_key(Role.MODEL, name) for name, path in weight_paths.items()} | moments.keys
    rest = {path: value for path, value in leaves.items() if path not in keys and path not in moments.understood}
    extras = {
        path: Tensor(Role.EXTRA, joined(path), value, replicas=replicas.get(path, ()))
        for path, value in rest.items()
        if isinstance(value, Array) and (path in moments.unknown or not is_training_state(path, value))
    }
    remainder = {path: value for path, value in rest.items() if path not in extras}
    containers = {path[:-1] for path in weight_paths.values()}
    inside = _inside_objects(remainder, moments.unknown, containers)
    nested, opaque = as_extras([*inside.values(), *_in_groups(moments.other)], [t.name for t in extras.values()])
    opaque += _declared(extras, moments.unknown)
    opaque += quantised_moments(moments.tensors.values()) if options.resolve else ()
    state = training_state({path: _outline(v) if path in inside else v for path, v in remainder.items()})
    state = replace(state, as_saved=training_state(remainder).loose) if inside else state
    remarks = _remarks(leaves, weight_paths, extras, optimizers)
    checkpoint = Checkpoint(
        "",
        by_key([*tied.weights, *moments.tensors.values(), *extras.values(), *nested]),
        replace(state, parameters=moments.parameters, other={**state.other, **moments.other}),
        Topology(),
        files=(),
        findings=(*tied.findings, *moments.faults(), *group_remarks(g for o in optimizers for g in o.groups.values())),
        assumptions=(*remarks, *dict.fromkeys(moments.assumptions), *filter(None, [tied.assumed])),
        unresolved=tied.assumed is not None,
        opaque=opaque,
    )
    keys |= {path: tensor.key for path, tensor in extras.items()}
    return Meaning(checkpoint, keys, moments.owners, moments.step_counters)


def _declared(extras: Mapping[KeyPath, Tensor], of_optimizers: Mapping[KeyPath, str]) -> tuple[Opaque, ...]:
    """Declares all extras but a recorded loss or score, which nothing resumes from and which may be infinite."""
    kept = (p for p, t in extras.items() if p in of_optimizers or t.array.size != 1 or not _METRIC.search(t.name))
    keys = collected((of_optimizers.get(path, _NO_ROLE), extras[path].key) for path in kept)
    return tuple(Opaque((*own,), why, None if why == _NO_ROLE else Part.OPTIMIZER, True) for why, own in keys.items())


def _inside_objects(
    leaves: Mapping[KeyPath, Any], of_optimizers: Mapping[KeyPath, str], models: Collection[KeyPath]
) -> dict[KeyPath, Unknown]:
    """Finds the leaves that hold tensors, as a tuple or a pickled module does, and an optimizer's own numbers."""
    found = {}
    for path, value in leaves.items():
        if path in of_optimizers:
            found[path] = Unknown(joined(path), value, of_optimizers[path], Part.OPTIMIZER, portable=True)
        elif isinstance(value, Array) or is_rng(path) or is_dataloader(path) or is_scheduler(path):
            continue
        elif holds_tensors(value):
            is_weight = isinstance(value, Inert) and (not models or (path[:-1] in models and is_tensor_object(value)))
            what = subclass_name(value) or (value.origin.name if isinstance(value, Inert) else type(value).__name__)
            reason = f"tensors lie inside a pickled {what}"
            found[path] = Unknown(joined(path), value, reason, Part.WEIGHTS if is_weight else None, portable=True)
    return found


def _in_groups(settings: Mapping[str, Any]) -> Iterator[Unknown]:
    for name, value in settings.items():
        if any(array.size > 1 for _, array in tensors_in(value)):
            yield Unknown(name, value, "the optimizer keeps tensors in its groups", Part.OPTIMIZER, portable=True)


def _outline(value: Any) -> Any:
    """Returns a value without its tensors, which are compared as extras."""
    return plain(value, lambda array: list(array.shape))


def _weight_paths(arrays: Mapping[KeyPath, Array], optimized: Collection[str]) -> dict[str, KeyPath]:
    """The model's container is the one with the optimizer's names; failing that, the one with a usual name."""
    votes = Counter(path[:i] for path in arrays for i in range(len(path)) if unwrapped(joined(path[i:])) in optimized)
    containers = Counter(path[:-1] for path, array in arrays.items() if not is_training_state(path, array))
    usual = [p[: i + 1] for p in containers for i, part in enumerate(p) if _MODEL_CONTAINER.fullmatch(str(part))]
    if not all(map(_is_copy, containers)):
        usual = [path for path in usual if not _is_copy(path)]
    dotted = {path[:-1] for path in arrays if "." in str(path[-1])} & containers.keys()
    if dotted and () not in dotted:
        del containers[()]  # a loss or a metric that lies beside a state dict
    if votes:
        container = max(votes, key=lambda path: (votes[path], not _is_copy(path), path in usual, len(path)))
    elif usual:
        container = min(usual, key=len)
    elif () in containers or len(containers) == 1:
        container = min(containers, key=len)
    else:  # several models side by side, as a generator and a discriminator: the containers are part of the names
        return {joined(path): path for path in arrays if path[:-1] in containers}
    if not container:
        return {joined(p): p for p, array in arrays.items() if len(p) == 1 and not is_training_state(p, array)}
    return {joined(path[len(container) :]): path for path in arrays if path[: len(container)] == container}


def _is_copy(container: KeyPath) -> bool:
    return any(_COPY_OF_MODEL.search(str(part)) for part in container)


def _remarks(
    paths: Iterable[KeyPath], weights: Mapping[str, KeyPath], extras: Iterable[KeyPath], optimizers: Sequence[Optimizer]
) -> Iterator[str]:
    # Only one state dict can be the model, and the choice decides what is judged and exported.
    others = dict.fromkeys(joined(path[:-1]) for path in extras if _PARAMETER.search(str(path[-1])) and path[:-1])
    if others and weights:
        own = joined(min(weights.values(), key=len)[:-1]) or "the top level"
        fate = "which an export of the weights leaves out"
        yield f"the model is under {own}; the weights under {some_of(others)} are extras, {fate}"
    if names := [joined(path) for path in paths if path and isinstance(path[-1], Renamed)]:
        yield f"entries of the state dict would have the same name, so the later ones are {some_of(names)}"
    if len(optimizers) > 1:
        places = some_of(joined(optimizer.container) for optimizer in optimizers)
        yield f"there are {len(optimizers)} optimizers ({places}); in another format they become groups of one"
