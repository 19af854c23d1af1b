"""Takes a model through a naming, in either direction. Masters and moments go through the views of their weight."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.checkpoint import by_key
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.grouping import grouped
from ckpttool.core.state import ParameterState
from ckpttool.core.tensors import Role, Tensor, tensor_key
from ckpttool.mapping.architecture import EMBEDDING, HEAD, Architecture, Model, dimensions_of
from ckpttool.mapping.blocks import in_words
from ckpttool.mapping.centring import recentred, shifted, with_centring
from ckpttool.mapping.completeness import require_complete
from ckpttool.mapping.mtp import MTP_KEY, is_of_mtp, mtp_after, mtp_apart
from ckpttool.mapping.naming import Fields, Naming, Rule, outline_of, outlines, pattern_of, rope_reordered

_ROTATED = re.compile(r".*\.self_attn\.[qk]_(proj|norm)\.\w+")


def renamed(model: Model, names: Mapping[str, str] | Callable[[str], str]) -> Model:
    """Renames tensors. One that a table of `names` lacks keeps its own name, and a collision is an error."""
    new = names if callable(names) else lambda name: names.get(name, name)

    def moved(tensor: Tensor) -> Tensor:
        name, owner = new(tensor.name), tensor.alias_of and new(tensor.alias_of)
        return (
            tensor if name == tensor.name and owner == tensor.alias_of else replace(tensor, name=name, alias_of=owner)
        )

    tensors = by_key(tensor if tensor.role == Role.EXTRA else moved(tensor) for tensor in model.tensors.values())
    return replace(model, tensors=tensors, parameters={new(n): p for n, p in model.parameters.items()})


def to_neutral(stored: Model, naming: Naming, architecture: Architecture, flags: Collection[str] = ()) -> Model:
    """Refuses, by name, a tensor that the table does not know, and a model with a part missing or out of shape.

    A model with no head gets one that is tied to its embedding. Tensors under `extra/` are passed on as they are.
    """
    if naming.zero_centred is not None:
        architecture = with_centring(architecture, naming.zero_centred)
    flags = {*flags, *architecture.blocks}
    stored = renamed(stored, mtp_apart(stored.weights)) if naming.mtp_after_layers else stored
    own = {t.name for t in stored.tensors.values() if t.role != Role.EXTRA}
    rebuilt = sorted(filter(naming.is_rebuilt, own))
    copies = sorted(name for template in naming.copies for name in filter(pattern_of(template).fullmatch, own))
    matches = {name: naming.match(name, flags) for name in own.difference(rebuilt, copies)}
    if unknown := sorted(name for name, match in matches.items() if match is None):
        raise UnsupportedError(f"no known model family has a place for {some_of(unknown)}")

    tensors, parameters, shifts = [], {}, {}
    for tensor in stored.tensors.values():
        if tensor.role == Role.EXTRA:
            tensors.append(tensor)
        elif match := matches.get(tensor.name):
            for name, array in _parts(tensor, *match, architecture, stored):
                array = _rope(name, array, architecture, to_interleaved=False) if naming.interleaved_rope else array
                tensors.append(Tensor(tensor.role, name, array, tensor.kind, recast=tensor.recast))
                if match[0].shift:
                    shifts[name] = -match[0].shift
                if tensor.name in stored.parameters:
                    parameters[name] = stored.parameters[tensor.name]
    neutral = by_key(tensors)
    _tie_head(neutral, [w for w in stored.weights.values() if w.alias_of], naming, flags)
    if HEAD in parameters and EMBEDDING not in parameters and neutral[tensor_key(Role.MODEL, HEAD)].alias_of:
        parameters[EMBEDDING] = parameters.pop(HEAD)
    left_out = (f"the model computes {some_of(rebuilt, 2)} by itself, so that is left out",) if rebuilt else ()
    shared = (f"MTP layers share the model's embedding and head, so {some_of(copies, 2)} are left out",) * bool(copies)
    model = Model(neutral, parameters, architecture, (*stored.assumptions, *left_out, *shared))
    require_complete(model)
    return shifted(model, shifts, widen=False)


def _parts(
    tensor: Tensor, rule: Rule, fields: Fields, architecture: Architecture, stored: Model
) -> list[tuple[str, Array]]:
    if tensor.dtype.itemsize == 1:
        raise UnsupportedError(f"{tensor.key} is {tensor.dtype}, which means nothing without its scales")
    weight = stored.weights.get(tensor.name)
    if weight is None or weight.array.shape != tensor.array.shape:
        raise UnsupportedError(f"{tensor.key} does not have the shape of a weight, so it cannot follow one")
    try:
        return list(rule.take_apart(tensor.array, fields, architecture))
    except (ValueError, LookupError, ZeroDivisionError) as error:
        heads = f"{architecture.heads} heads and {architecture.kv_heads} KV heads of size {architecture.head_dim}"
        raise UsageError(f"{tensor.key} has the shape {list(tensor.shape)}, which does not fit {heads}") from error


def _rope(name: str, array: Array, architecture: Architecture, to_interleaved: bool) -> Array:
    if not _ROTATED.fullmatch(name):
        return array
    if "partial_rope" in architecture.blocks:
        raise UnsupportedError(f"the rows of {name} cannot be reordered for RoPE on a part of each head")
    if architecture.head_dim % 2 or array.shape[0] % architecture.head_dim:
        raise UsageError(
            f"{name} has {array.shape[0]} rows, which are not rotary heads of size {architecture.head_dim}"
        )
    return rope_reordered(array, architecture.head_dim, to_interleaved)


def _tie_head(neutral: dict[str, Tensor], aliases: Sequence[Tensor], naming: Naming, flags: Collection[str]) -> None:
    """The embedding owns a tie. No other tie can be expressed."""
    for alias in aliases:
        ends = (naming.match(name, flags) for name in (alias.name, alias.alias_of or ""))
        if {match[0].parts[0] for match in ends if match} != {EMBEDDING, HEAD}:
            raise UnsupportedError(
                f"{alias.name} is tied to {alias.alias_of}; only a head can be tied, to the embedding"
            )
    embedding, head = (tensor_key(Role.MODEL, name) for name in (EMBEDDING, HEAD))
    if embedding in neutral and (aliases or head not in neutral):
        for key in [key for key, tensor in neutral.items() if tensor.name == HEAD and tensor.is_optimizer_state]:
            moved = replace(neutral.pop(key), name=EMBEDDING)
            neutral[moved.key] = moved
        neutral[head] = replace(neutral[embedding], name=HEAD, alias_of=EMBEDDING)


def from_neutral(model: Model, naming: Naming, flags: Collection[str] = (), with_tied_head: bool = True) -> Model:
    """Returns the model under a framework's names, in module order. Refuses a tensor that has no place there."""
    model = model if naming.zero_centred is None else recentred(model, naming.zero_centred)
    architecture, size = model.architecture, dimensions_of(model)
    assert architecture is not None
    flags = {*flags, *size.features, *architecture.blocks}
    weights = {name: w for name, w in model.weights.items() if with_tied_head or w.alias_of is None}
    targets = dict(_targets(weights, naming, flags, size.experts))
    if homeless := sorted(weights.keys() - {part for _, parts in targets.values() for part in parts}):
        remedy = f"; --set {MTP_KEY}=false leaves the MTP layers out" * all(map(is_of_mtp, homeless))
        raise UnsupportedError(f"the {naming.name} model has no place for {some_of(homeless)}{remedy}")
    if naming.only is not None and (beyond := size.features - set(naming.only)):
        raise UnsupportedError(f"the {naming.name} model cannot have {in_words(beyond)}")
    shifts = {part: rule.shift for rule, parts in targets.values() if rule.shift for part in parts}
    model = shifted(model, shifts, widen=True)
    stored_as = {parts[0]: name for name, (_, parts) in targets.items()}

    tensors: dict[str, Tensor] = {}
    parameters: dict[str, ParameterState] = {}
    ordered = sorted(targets, key=lambda name: naming.position(name, flags))
    for role in dict.fromkeys(tensor.role for tensor in model.tensors.values() if tensor.role != Role.EXTRA):
        for name in ordered:
            rule, part_names = targets[name]
            parts = [tensor for part in part_names if (tensor := model.tensors.get(tensor_key(role, part)))]
            states = [model.parameters.get(part) for part in part_names]
            if parts and (len(parts) < len(part_names) or states.count(states[0]) < len(states)):
                raise UnsupportedError(f"{some_of(part_names)} become one tensor, but were not trained alike")
            if parts:
                array, owner = _joined(rule, parts, naming, architecture), stored_as.get(parts[0].alias_of or "")
                tensors[tensor_key(role, name)] = replace(parts[0], name=name, array=array, alias_of=owner)
            if states[0] is not None:
                parameters[name] = states[0]
    for template, original in naming.copies.items():
        names = (template.format(layer=layer) for layer in range(len(size.mtp_blocks)))
        tensors |= by_key(replace(model.weights[original], name=name, alias_of=None) for name in names)
    stored = Model(tensors, parameters, architecture, model.assumptions)
    return renamed(stored, partial(mtp_after, size.layers)) if naming.mtp_after_layers else stored


def _targets(
    names: Collection[str], naming: Naming, flags: Collection[str], experts: int
) -> Iterator[tuple[str, tuple[Rule, list[str]]]]:
    """Yields each stored name, with its rule and its parts. The first rule whose parts are all there takes them."""
    free, by_outline = set(names), grouped(names, outline_of)
    for rule in naming.rules_for(flags):
        # Experts that are stacked are all found through the first.
        first = rule.parts[0].replace("{expert}", "0") if rule.stacks_experts else rule.parts[0]
        candidates = (name for outline in outlines(first) for name in by_outline.get(outline, ()))
        for match in filter(None, map(pattern_of(first).fullmatch, candidates)):
            parts = rule.part_names(match.groupdict(), experts)
            if free.issuperset(parts):
                free.difference_update(parts)
                yield rule.stored.format(**match.groupdict()), (rule, parts)


def _joined(rule: Rule, parts: list[Tensor], naming: Naming, architecture: Architecture) -> Array:
    if len({part.dtype for part in parts}) > 1:
        raise UnsupportedError(f"{some_of(part.key for part in parts)} become one tensor, but differ in dtype")
    arrays = [_rope(p.name, p.array, architecture, True) if naming.interleaved_rope else p.array for p in parts]
    return rule.put_together(arrays, architecture)
