"""Gives the order of `model.parameters()`, which a model's files do not keep and a numbered optimizer needs."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate, groupby

from ckpttool.core.grouping import collected, grouped
from ckpttool.mapping.classes.braces import expanded
from ckpttool.mapping.classes.rules import Config, template_of
from ckpttool.mapping.classes.table import ModelClass, class_name, classes_with, native_class_of, one_of_each
from ckpttool.mapping.lora import PREFIX
from ckpttool.mapping.tables import usual_names

_OF_PEFT = ("base_layer", "lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector")
_IN_ADAPTER = re.compile(rf"\.({'|'.join(_OF_PEFT)})\b.*")
_LEAVES = ("weight", "bias")
_FEW = 0.1
_MOST_IN_HEAD = 3


def is_from_version_4(config: Config) -> bool:
    return str(config.get("transformers_version") or "4.").startswith("4.")


def module_orders(names: Collection[str], config: Config) -> Iterator[list[str]]:
    """Yields the parameters among `names` in each order that the model may have.

    `config` is the model's or an adapter's, which may be for any model.
    """
    if config.get("peft_type") == "LORA":
        yield from _of_adapter(names, str(config.get("base_model_name_or_path")))
    elif kind := native_class_of(config, names):
        # A config that was written by hand may not say which version the job had.
        versions = (4, 5) if "transformers_version" not in config else (4,) if is_from_version_4(config) else (5,)
        for version in versions:
            if order := in_module_order(names, kind, version):
                yield order
            elif class_name(config) not in ("", kind.name):
                yield from _with_another_head(names, kind, version)


def _with_another_head(names: Collection[str], kind: ModelClass, version: int) -> Iterator[list[str]]:
    """The class gives the order of the parts that it has. Each other module may lie anywhere between those."""
    held = {_as_in(kind, name): name for name in names}
    parts = {_part_of(kind, template) for template in kind.templates}
    known = [name for name in held if _part_of(kind, template_of(name)) in parts]
    others = grouped(sorted(held.keys() - known), lambda name: name.removesuffix(".weight").removesuffix(".bias"))
    if len(others) > _MOST_IN_HEAD or not (order := in_module_order(known, kind, version)):
        return
    orders = [[list(own) for _, own in groupby(order, lambda name: _part_of(kind, name))]]
    for module in others.values():  # sorted, a bias is before its weight
        orders = [[*own[:at], module[::-1], *own[at:]] for own in orders for at in range(len(own) + 1)]
    yield from ([held[name] for module in own for name in module] for own in orders)


def _as_in(kind: ModelClass, name: str) -> str:
    """A bare model lacks the module that holds it under a head."""
    inner = name.removeprefix(f"{kind.prefix}.")
    return inner if template_of(inner) in kind.templates and template_of(name) not in kind.templates else name


def _part_of(kind: ModelClass, name: str) -> str:
    """Returns the outermost module, such as `encoder` or `classifier`, without the one that holds all but the head."""
    return name.removeprefix(f"{kind.prefix}.").partition(".")[0]


def certain_order(names: Collection[str], config: Config) -> list[str]:
    """Returns the parameters among `names` in the order that they have in every release, or else nothing.

    A tied weight is one parameter, so it must be there under its owner's name alone.
    """
    kind = native_class_of(config, names)
    if kind is None or not kind.is_named_by(config):
        return []
    if not {alias for alias, _ in kind.tied(config)}.isdisjoint(map(template_of, names)):
        return []
    orders = [order for version in (4, 5) if (order := in_module_order(names, kind, version))]
    return orders[0] if orders and orders[0] == orders[-1] else []


def is_out_of_order(names: Sequence[str], config: Config) -> bool:
    """Tells whether no release has the parameters that the model's class knows in this order."""
    if (kind := native_class_of(config, names)) is None:
        return False
    known = [name for name in names if template_of(name) in kind.templates]
    orders = [order for version in (4, 5) if (order := in_module_order(known, kind, version))]
    return bool(orders) and all(order != list(filter(set(order).__contains__, known)) for order in orders)


def layer_norms(names: Collection[str], config: Config) -> set[str]:
    kind = native_class_of(config, names)
    templates = set(expanded(kind.layer_norms if kind else ""))
    return {name for name in names if kind and template_of(_as_in(kind, name)) in templates}


def _of_adapter(names: Collection[str], base: str) -> list[list[str]]:
    """An adapter does not record its model's type. The usual orders hold, unless `base` names a type with another."""
    few = one_of_each(sorted(names))
    words = {word for name in few for word in template_of(_in_base(name)).split(".")}
    found = collected((tuple(in_module_order(few, kind, 5)), kind) for kind in classes_with(words))
    found.pop((), None)
    total, spelt = sum(map(len, found.values())), re.sub(r"[\W_]", "", base.lower())
    usual = [order for order, kinds in found.items() if len(kinds) > _FEW * total]
    rare = (kind for order, kinds in found.items() if order not in usual for kind in kinds)
    if any(kind.model_type.replace("_", "") in spelt for kind in rare):
        return []
    return [in_module_order(names, found[order][0], 5) for order in usual]


def in_module_order(names: Iterable[str], kind: ModelClass, version: int) -> list[str]:
    """Leaves buffers out. Returns nothing if a name is unknown, since its place would be a guess."""
    if not kind.is_ordered or (version == 4 and kind.in_version_4 is None):
        return []
    templates = expanded((version == 4 and kind.in_version_4) or kind.tensors)
    ranks = {module: rank for rank, module in enumerate(dict.fromkeys(m for own in templates for m in _modules(own)))}
    buffers, places = set(expanded(kind.buffers)), {}
    for name in names:
        own = _in_base(name)
        if (template := template_of(own)) in buffers or (template not in ranks and usual_names.COMPUTED.search(name)):
            continue
        module, _, leaf = template.rpartition(".")
        if template not in ranks and not (leaf == "bias" and f"{module}.weight" in ranks):
            return []
        steps = zip(own.split("."), _modules(template), strict=True)
        places[name] = [int(word) if word.isdecimal() else ranks.get(step, len(ranks)) for word, step in steps]
        places[name] += [words.index(w) for w in name.split(".") for words in (_OF_PEFT, _LEAVES) if w in words]
    return sorted(places, key=places.__getitem__)


def _in_base(name: str) -> str:
    """Returns the module that an adapter's tensor lies in, or else the tensor's own name in the base model."""
    return _IN_ADAPTER.sub("", name.removeprefix(PREFIX))


def _modules(name: str) -> Iterator[str]:
    return accumulate(name.split("."), "{}.{}".format)
