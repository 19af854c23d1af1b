"""Takes a model through an adapter, in either direction. Masters and moments go through the views of their weight."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial, reduce
from itertools import cycle, islice
from math import prod
from typing import Any

import numpy as np

from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.dtypes import FLOAT32
from ckpttool.core.arrays.lazy import constant, zeros
from ckpttool.core.checkpoint import by_key
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.limits import EXPERTS
from ckpttool.core.state import ParameterState
from ckpttool.core.tensors import Kind, Role, Tensor, tensor_key
from ckpttool.engine.fetch import same_bits
from ckpttool.mapping.architecture import Model
from ckpttool.mapping.hf_config import FIXED_IN_ALL
from ckpttool.mapping.torchtitan.rule import Rule
from ckpttool.mapping.torchtitan.table import Adapter, Side, adapters_for
from ckpttool.mapping.translate import renamed
from ckpttool.mapping.wrappers import unwrapped

Config = Mapping[str, Any]
_LAYER = re.compile(r"^(mtp_)?layers\.(\d{1,6})\.")


def adapter_of(names: Collection[str], config: Config) -> Adapter | None:
    """Returns the release that knows the most of these names, if they are torchtitan's for this model."""

    def known(adapter: Adapter, side: Side = "titan") -> int:
        return sum(adapter.knows(name, side) for name in names)

    best = max(adapters_for(config), key=known, default=None)
    return best if best and known(best) > max(len(names) / 2, known(best, "hf")) else None


def to_hf(stored: Model, adapter: Adapter, config: Config) -> Model:
    """Returns the model as its Hugging Face files hold it, with a tied head as an alias."""
    entry, model = adapter.entry, renamed(stored, unwrapped)
    _require_fixed(adapter, config)
    found = {(bool(match[1]), int(match[2])) for name in model.weights if (match := _LAYER.match(name))}
    layers = sum(not is_mtp for is_mtp, _ in found)
    if layers and layers != (said := _size(config, "num_hidden_layers")):
        raise UsageError(f"the config has {said} layers, and the checkpoint has {layers}")
    model = renamed(model, partial(_LAYER.sub, lambda at: f"layers.{int(at[2]) + layers * bool(at[1])}."))
    biases = [name for name in model.weights if adapter.is_balance(name)]
    if any(not same_bits((bias := model.weights[name]).array, zeros(bias.dtype, bias.shape)) for name in biases):
        model = _noted(model, f"transformers has no place for {some_of(biases, 2)}, so the routing changes")
    model = _through(_without(model, biases), adapter, config, "titan")
    weights, added = model.weights, list[Tensor]()
    for layer in range(layers, len(found)):
        added += (Tensor(Role.MODEL, name, weights[of].array) for name, of in _copies(adapter, layer) if of in weights)
    for name, (like, value) in entry.unused.items():
        if (other := weights.get(adapter.hf_name(like))) and adapter.hf_name(name) not in weights:
            filled = cast(constant(np.full(other.shape, value, np.float32)), other.dtype)
            added.append(Tensor(Role.MODEL, adapter.hf_name(name), filled))
    if lacking := [prefix.rstrip(".") for prefix, key in entry.lacks.items() if _setting(config, key)]:
        model = _noted(model, f"torchtitan's {entry.model} has no {some_of(lacking)}, though the config calls for that")
    model = replace(model, tensors=by_key([*model.tensors.values(), *added]))
    if entry.mtp is None:
        return model
    after = re.compile(rf"^{re.escape(entry.text)}layers\.(\d+)\.")
    return renamed(model, partial(after.sub, partial(_apart, entry.mtp, layers)))


def to_titan(saved: Model, adapter: Adapter, config: Config) -> Model:
    """This is the inverse of `to_hf`. A head that the files leave out is tied, if the config says so."""
    entry = adapter.entry
    _require_fixed(adapter, config)
    model, layers = saved, _size(config, "num_hidden_layers") if "mtp" in entry.blocks or entry.mtp else None
    if entry.mtp and layers:
        apart = re.compile(rf"^{re.escape(entry.mtp)}(\d{{1,6}})\.")
        model = renamed(model, partial(apart.sub, lambda at: f"{entry.text}layers.{layers + int(at[1])}."))
    weights = model.weights
    numbers = {int(number) for name in weights if entry.copies for number in re.findall(r"layers\.(\d{1,6})\.", name)}
    copies = {name: of for layer in numbers for name, of in _copies(adapter, layer) if name in weights}
    for name, of in copies.items():
        copy, original = weights[name].array, weights.get(of, weights[name]).array
        if copy is not original and not same_bits(copy, original):
            raise UnsupportedError(f"{name} differs from {of}, and torchtitan has one tensor for both")
    if lacked := [name for name in weights if name.startswith(tuple(entry.lacks))]:
        model = _noted(model, f"torchtitan's {entry.model} has no place for {some_of(lacked, 2)}, so that is left out")
    rebuilt = (name for name in weights if name.endswith("rotary_emb.inv_freq"))
    model = _without(model, {*copies, *lacked, *rebuilt, *map(adapter.hf_name, entry.unused)})
    model = _with_balance(_through(_with_head(model, adapter, config), adapter, config, "hf"), adapter)
    return renamed(model, partial(_LAYER.sub, partial(_apart, "mtp_layers.", layers))) if layers else model


def _apart(prefix: str, layers: int, match: re.Match[str]) -> str:
    """Renames a layer that comes after the model's own, as one for multi-token prediction."""
    number = int(match.groups()[-1]) - layers
    return f"{prefix}{number}." if number >= 0 else match[0]


def _through(model: Model, adapter: Adapter, config: Config, side: Side) -> Model:
    """Refuses, by name, a tensor that no rule knows, and one whose fellow parts are missing or do not fit."""
    size, weights = cache(partial(_size, config)), model.weights
    roles = dict.fromkeys(tensor.role for tensor in model.tensors.values() if tensor.role != Role.EXTRA)
    tensors, stored_as = [tensor for tensor in model.tensors.values() if tensor.role == Role.EXTRA], {}
    parameters: dict[str, ParameterState] = {}
    for (rule, layer), experts in _uses(model, adapter, side).items():
        names = _names(getattr(rule, side), layer, experts)
        if missing := [name for name in names if name not in weights]:
            raise UnsupportedError(f"the model lacks {some_of(missing)}")
        states = [model.parameters.get(name) for name in names]
        for role in roles:
            if not (parts := [tensor for name in names if (tensor := model.tensors.get(tensor_key(role, name)))]):
                continue
            if len(parts) < len(names) or states.count(states[0]) < len(names) or len({p.dtype for p in parts}) > 1:
                raise UnsupportedError(f"{some_of(names)} become one tensor, but differ in dtype or in their training")
            if parts[0].dtype.itemsize == 1 or any(part.shape != weights[part.name].shape for part in parts):
                raise UnsupportedError(f"{parts[0].key} is quantised, or does not have the shape of its weight")
            try:
                arrays = (rule.to_hf if side == "titan" else rule.to_titan)([part.array for part in parts], size)
            except (ValueError, IndexError) as error:
                shapes = some_of(list(part.shape) for part in parts)
                raise UsageError(f"{some_of(names, 2)} of shape {shapes} does not fit the model's config") from error
            targets = rule.hf if side == "titan" else rule.titan
            for name, array in zip(_names(targets, layer, len(arrays) // len(targets)), arrays, strict=True):
                tensors.append(Tensor(role, name, array, parts[0].kind, (), parts[0].alias_of, recast=parts[0].recast))
                stored_as[names[0]] = name
                parameters |= {name: states[0]} if states[0] else {}
    retied = (replace(t, alias_of=stored_as[t.alias_of]) if t.alias_of else t for t in tensors)
    return Model(by_key(retied), parameters, None, model.assumptions)


def _uses(model: Model, adapter: Adapter, side: Side) -> dict[tuple[Rule, str], int]:
    """Returns each rule with each layer that it applies to, and the number of experts that are stored apart."""
    uses: dict[tuple[Rule, str], int] = {}
    weights, unknown = model.weights, []
    for name in dict.fromkeys(tensor.name for tensor in model.tensors.values() if tensor.role != Role.EXTRA):
        for rule, match in adapter.matches(side, name):
            fields = match.groupdict()
            if side == "titan" or not rule.beside or rule.beside.format(**fields) in weights:
                key, count = (rule, fields.get("layer", "")), int(fields.get("expert", 0)) + 1
                uses[key] = max(uses.get(key, 1), EXPERTS.check(count, "the model"))
                break
        else:
            unknown.append(name)
    if unknown:
        title = f"{adapter.entry.model} of torchtitan {adapter.version}"
        raise UnsupportedError(f"the {title} has no place for {some_of(sorted(unknown))}")
    return uses


def _names(templates: Iterable[str], layer: str, experts: int) -> list[str]:
    return [template.format(layer=layer, expert=expert) for expert in range(experts) for template in templates]


def _setting(config: Config, path: str) -> Any:
    """A multimodal model's config has the language model's settings in `text_config`."""

    def inner(section: Any, key: str) -> Any:
        return section.get(key) if isinstance(section, Mapping) else None

    found = (reduce(inner, path.split("."), root) for root in (config.get("text_config"), config))
    return next((value for value in found if value is not None), None)


def _size(config: Config, product: str) -> int:
    factors = {key: int(key) if key.isdecimal() else _setting(config, key) for key in product.split(" * ")}
    for key in (key for key, value in factors.items() if type(value) is not int or value < 1):
        raise UsageError(f"the model's config must give {key} as a positive whole number")
    return prod(factors.values())


def _require_fixed(adapter: Adapter, config: Config) -> None:
    for key, value in {**FIXED_IN_ALL, **adapter.entry.fixed}.items():
        own = _setting(config, key)
        is_pattern = isinstance(own, list) and isinstance(value, list)
        if own not in (None, list(islice(cycle(value), len(own))) if is_pattern else value):
            title = f"{adapter.entry.model} of torchtitan {adapter.version}"
            raise UnsupportedError(f"the {title} cannot express {key} = {own}")


def _copies(adapter: Adapter, layer: int) -> Iterator[tuple[str, str]]:
    for name, of in adapter.entry.copies.items():
        yield adapter.hf_name(name).format(layer=layer), adapter.hf_name(of)


def _with_head(model: Model, adapter: Adapter, config: Config) -> Model:
    weights, head = model.weights, adapter.entry.head
    embedding = weights.get(adapter.hf_name("^embed_tokens.weight")) or weights.get("embed.weight")
    if head in weights or embedding is None:
        return model
    if not (config.get("tie_word_embeddings") or _setting(config, "tie_word_embeddings")):
        raise UnsupportedError(f"the model lacks {head}, and its config does not tie that to the embedding")
    tied = replace(embedding, name=head, alias_of=embedding.name)
    return replace(model, tensors={**model.tensors, tied.key: tied})


def _with_balance(model: Model, adapter: Adapter) -> Model:
    """Gives each router the bias with which torchtitan balances the experts' load. It starts at zero."""
    if adapter.entry.balance is None:
        return model
    bias, router = adapter.entry.balance
    routers = ((name.removesuffix(router), w.shape) for name, w in model.weights.items() if name.endswith(router))
    added = (Tensor(Role.MODEL, at + bias, zeros(FLOAT32, shape[:1]), Kind.BUFFER) for at, shape in routers)
    return replace(model, tensors=by_key([*model.tensors.values(), *added]))


def _without(model: Model, names: Collection[str]) -> Model:
    tensors = {key: tensor for key, tensor in model.tensors.items() if tensor.name not in names}
    return replace(model, tensors=tensors, parameters={n: p for n, p in model.parameters.items() if n not in names})


def _noted(model: Model, assumption: str) -> Model:
    return replace(model, assumptions=(*model.assumptions, assumption))
