"""Turns a model from the form of its files into that of its memory, and back.

Masters and moments go through the views of their weight. A name that already belongs to the wanted form stays, as
those of transformers 4 do, whose memory is partly as the files are.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, takewhile

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.views import permute
from ckpttool.core.checkpoint import by_key
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.state import ParameterState
from ckpttool.core.tensors import Role, Tensor, tensor_key
from ckpttool.engine.fetch import same_bits
from ckpttool.mapping.architecture import Model
from ckpttool.mapping.classes.expectations import missing_prefix
from ckpttool.mapping.classes.rules import Config, Fusion, filled, pattern_of, renamed_by, setting, template_of
from ckpttool.mapping.classes.table import ModelClass, class_name, is_bare, one_of_each
from ckpttool.mapping.translate import renamed

Group = tuple[Sequence[str], Sequence[str], Fusion | None]
"""Tensors that are turned together: their old names, their new names, and the fusion if they have one."""


def in_memory_form(model: Model, kind: ModelClass, config: Config) -> Model:
    """Takes what `from_pretrained` takes: also the names of older releases, and those without the outermost module."""
    prefix = missing_prefix(kind, model.weights)
    model = under_todays_names(model, kind, prefix)
    model = _turned(_reformed(model, kind, config, to_saved=False), kind, config)
    if class_name(config) not in ("", kind.name):  # the same model with another head, or with none
        return renamed(model, lambda name: name.removeprefix(prefix)) if is_bare(config) else model
    if unknown := [name for name in model.weights if not kind.has(name, saved=False)]:
        note = f"{kind.name} is not known to have {some_of(unknown)}, which the job may have to pass over"
        model = replace(model, assumptions=(*model.assumptions, note))
    return with_ties(model, kind, config)


def with_ties(model: Model, kind: ModelClass, config: Config) -> Model:
    """Adds each tied tensor that the files leave out. They may hold any one of those that are tied together."""
    weights = model.weights
    for _ in range(2):  # the first pass may only find the owner
        for alias, owner in kind.tied(config):
            for new, old in (*_pairs(owner, alias, weights), *_pairs(alias, owner, weights)):
                if new not in weights:
                    weights[new] = replace(weights[old], name=new, alias_of=weights[old].alias_of or old, replicas=())
    absent = sorted(set(kind.unsaved).difference(map(template_of, weights))) if kind.unsaved else []
    notes = [f"{kind.name} does not save {some_of(absent)}, so the job must keep its own"] if absent else []
    tensors = {**model.tensors, **by_key(weights.values())}
    return replace(model, tensors=tensors, assumptions=tuple(dict.fromkeys((*model.assumptions, *notes))))


def under_todays_names(model: Model, kind: ModelClass, prefix: str = "") -> Model:
    """A tensor keeps its name if another has the new one."""
    weights = model.weights
    older = {template_of(name) for name in one_of_each(weights) if kind.as_today(name, prefix) != name}
    names = {name: kind.as_today(name, prefix) for name in weights if older and template_of(name) in older}
    return renamed(model, {old: new for old, new in names.items() if new not in weights}) if names else model


def in_saved_form(model: Model, kind: ModelClass, config: Config, keeps_ties: bool = False) -> Model:
    """A tied tensor is left out only if it equals the one that it is tied to."""
    weights, tensors, notes = model.weights, dict(model.tensors), []
    ties = () if keeps_ties else kind.tied(config, surely=True)
    for alias, owner in (pair for tie in ties for pair in _pairs(*tie, weights)):
        if alias in weights and _are_equal(weights[alias], weights[owner]):
            tensors.pop(weights[alias].key, None)
        elif alias in weights:
            notes.append(f"the config ties {alias} to {owner}, but they differ, so both are kept")
    return _reformed(replace(model, tensors=tensors, assumptions=(*model.assumptions, *notes)), kind, config, True)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.array is second.array or (first.shape == second.shape and same_bits(first.array, second.array))


def _pairs(first: str, second: str, names: Iterable[str]) -> list[tuple[str, str]]:
    """Returns the names that fit the second template, each after the first with the same numbers."""
    matches = filter(None, map(pattern_of(second).fullmatch, names))
    return [(filled(first, match.groups()), match[0]) for match in matches]


def stored_transposed(shapes: Mapping[str, Shape], kind: ModelClass, config: Config) -> set[str]:
    """Names the stacked experts that are transposed. Where both axes have the hidden size, the others decide."""
    axes, hidden = dict(kind.loads_either_way), setting(config, "text_config.hidden_size", config.get("hidden_size"))
    stacked = ((name, shape, axes.get(template_of(name))) for name, shape in shapes.items() if len(shape) == 3)
    could_be = {name: shape[axis] for name, shape, axis in stacked if axis and shape[3 - axis] == hidden}
    return set(could_be) if any(length != hidden for length in could_be.values()) else set()


def _turned(model: Model, kind: ModelClass, config: Config) -> Model:
    names = stored_transposed({name: weight.shape for name, weight in model.weights.items()}, kind, config)

    def turned(tensor: Tensor) -> Tensor:
        is_transposed = tensor.name in names and tensor.shape == model.weights[tensor.name].shape
        return replace(tensor, array=permute(tensor.array, (0, 2, 1)), replicas=()) if is_transposed else tensor

    return replace(model, tensors={key: turned(tensor) for key, tensor in model.tensors.items()})


def _reformed(model: Model, kind: ModelClass, config: Config, to_saved: bool) -> Model:
    if kind.refusal:
        raise UnsupportedError(f"{kind.name} cannot be converted between its files and its memory: {kind.refusal}")
    if not (kind.renames or kind.fusions):
        return model
    sides = {(kind.has(name, not to_saved), kind.has(name, to_saved)) for name in one_of_each(model.weights)}
    if (False, True) in sides and (True, False) not in sides:
        return model
    own = [tensor for tensor in model.tensors.values() if tensor.role != Role.EXTRA]
    groups = list(groups_of(dict.fromkeys(tensor.name for tensor in own), kind, to_saved))
    new_name = {old[0]: new[0] for old, new, fusion in groups if fusion is None}
    tensors, parameters = [t for t in model.tensors.values() if t.role == Role.EXTRA], dict[str, ParameterState]()
    for role in dict.fromkeys(tensor.role for tensor in own):
        for old, new, fusion in groups:
            found = [tensor for name in old if (tensor := model.tensors.get(tensor_key(role, name)))]
            if found and fusion:
                made = _fused(found, old, new, fusion, model, config, to_saved)
            else:
                made = [replace(t, name=new[0], alias_of=new_name.get(t.alias_of or "")) for t in found]
            tensors += made
            parameters |= {t.name: model.parameters[old[0]] for t in made if old[0] in model.parameters}
    return replace(model, tensors=by_key(tensors), parameters=parameters)


def groups_of(names: Mapping[str, None], kind: ModelClass, to_saved: bool) -> Iterator[Group]:
    taken: set[str] = set()
    for name in (name for name in names if name not in taken):
        if group := next(_fusions_with(name, names, kind, to_saved), None):
            taken.update(group[0])
            yield group
            continue
        is_old, is_new = kind.has(name, not to_saved), kind.has(name, to_saved)
        new = name if is_new and not is_old else renamed_by(kind.renames, name, to_saved)
        if is_old and not kind.has(new, to_saved):
            side = "files" if to_saved else "memory"
            raise UnsupportedError(f"it is not known where {kind.name} keeps {name} in its {side}")
        yield [name], [new], None


def _fusions_with(name: str, names: Mapping[str, None], kind: ModelClass, to_saved: bool) -> Iterator[Group]:
    """For a whole, the new names are templates, as only its shape tells how many experts it has."""
    for fusion in kind.fusions:
        if fusion.is_saved_whole != to_saved:
            if match := pattern_of(fusion.whole).fullmatch(name):
                yield [name], [part.replace("#", "{}").format(*match.groups()) for part in fusion.parts], fusion
        elif match := next(filter(None, (pattern_of(part).fullmatch(name) for part in fusion.parts)), None):
            rows = ([filled(part, match.groups(), expert) for part in fusion.parts] for expert in count())
            present = takewhile(lambda row: any(part in names for part in row), rows)
            parts = [part for row in (present if fusion.stacks_experts else [next(rows)]) for part in row]
            if lacking := [part for part in parts if part not in names] or ["an expert"] * (name not in parts):
                raise UnsupportedError(f"{name} is fused with others, and the model lacks {some_of(lacking)}")
            yield parts, [filled(fusion.whole, match.groups())], fusion


def _fused(
    found: list[Tensor],
    old: Sequence[str],
    new: Sequence[str],
    fusion: Fusion,
    model: Model,
    config: Config,
    to_saved: bool,
) -> list[Tensor]:
    first = replace(found[0], replicas=(), alias_of=None)
    for tensor in found:
        weight = model.tensors.get(tensor_key(Role.MODEL, tensor.name))
        if weight is None or weight.shape != tensor.shape:
            raise UnsupportedError(f"{tensor.key} does not have the shape of a weight, so it cannot follow one")
        if tensor.dtype.itemsize == 1:
            raise UnsupportedError(f"{tensor.key} is {tensor.dtype}, which means nothing without its scales")
    states = [model.parameters.get(name) for name in old]
    if len(found) < len(old) or len({t.dtype for t in found}) > 1 or any(state != states[0] for state in states):
        raise UnsupportedError(f"{some_of(old)} become one tensor, but were not trained alike")
    try:
        if fusion.is_saved_whole == to_saved:
            return [replace(first, name=new[0], array=fusion.put_together([t.array for t in found], config))]
        arrays = enumerate(fusion.take_apart(first.array, config))
        return [replace(first, name=filled(new[i % len(new)], (), i // len(new)), array=array) for i, array in arrays]
    except (ValueError, IndexError) as error:
        raise UsageError(f"{first.key} has the shape {list(first.shape)}, which does not fit the config") from error
