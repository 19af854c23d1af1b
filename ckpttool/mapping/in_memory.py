"""Gives the model in a Trainer's save the names that it had in memory."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.core.checkpoint import by_key
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.tensors import Role
from ckpttool.mapping.architecture import Model
from ckpttool.mapping.classes.forms import in_memory_form, with_ties
from ckpttool.mapping.classes.order import is_from_version_4
from ckpttool.mapping.classes.rules import Config
from ckpttool.mapping.classes.table import native_class_of, one_of_each
from ckpttool.mapping.lora import as_in_memory, as_saved, has_lora
from ckpttool.mapping.ties import tied_head
from ckpttool.mapping.translate import renamed


def as_trained(model: Model, config: Config) -> Model:
    """Undoes what transformers 5 changes in the weights as it saves. The optimizer's state has its names already."""
    weights = model.weights
    kind = None if is_from_version_4(config) or has_lora(weights) else native_class_of(config, weights)
    if kind is None or not kind.fits(weights):
        return model
    changed = [name for name in one_of_each(weights) if not kind.has(name, False) and kind.knows(kind.as_today(name))]
    if not changed or model.parameters.keys() & changed:  # the job held them as they are stored
        return model
    held = in_memory_form(Model(by_key(weights.values()), {}), kind, config)
    others = {key: tensor for key, tensor in model.tensors.items() if tensor.role != Role.MODEL}
    return replace(model, tensors={**held.tensors, **others}, assumptions=(*model.assumptions, *held.assumptions))


def in_memory(model: Model, config: Config, adapter_config: Config) -> Model:
    """Returns the model of a Trainer's save, of any back end, under the names of its state dict."""
    weights = model.weights
    if not has_lora(weights):
        return _with_tied_weights(model, config)
    if len(set(map(as_saved, weights))) < len(weights):
        raise UnsupportedError("the model has several adapters, and a Trainer's folder is written for one")
    held = {as_saved(name): name for name in model.parameters if name not in weights}
    copied = adapter_config.get("modules_to_save") or ()
    return renamed(model, {name: held.get(name) or as_in_memory(name, copied) for name in weights})


def _with_tied_weights(model: Model, config: Config) -> Model:
    """`save_pretrained` leaves tied weights out, and DeepSpeed and FSDP want every key of the state dict."""
    if (kind := native_class_of(config, model.weights)) and kind.is_named_by(config) and config.get("architectures"):
        return with_ties(model, kind, config)
    tie = tied_head({"tie_word_embeddings": True, **config}, model.weights)
    if not (config.get("architectures") and tie):
        return model
    head = replace(model.weights[tie.owner], name=tie.alias, alias_of=tie.owner, replicas=())
    return replace(model, tensors={**model.tensors, head.key: head})
