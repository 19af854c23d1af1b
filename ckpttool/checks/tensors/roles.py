"""Decides what each floating-point tensor is to the run, and so what NaN and infinity in it mean.

The evidence, strongest first: the optimizer holds it; a reader says what it is; it mirrors one of the model's tensors;
it lies among weights; its name. The pattern of its values is weighed in `values`, and only if some are not finite.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from enum import Enum, auto

from ckpttool.containers.torch.tensors import TorchTensor
from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.state import Part
from ckpttool.core.tensors import Kind, Role, Tensor
from ckpttool.mapping.wrappers import unwrapped

_A_RECORD = re.compile(
    r"loss|metric|stats|statistic|histor|best|(\b|_)(logs?|eval|val|preds?)(\b|_)|predict|replay|reward"
)
_FLAT_BUFFER = 1024


class Standing(Enum):
    TRAINED = auto()
    """A trained parameter, a copy of one, or optimizer state. All its values must be finite."""
    WEIGHT = auto()
    """Frozen, or named as weights are. The same holds, unless its values are plainly a mask's."""
    IN_MODEL = auto()
    """Part of a model, and nothing says that it is untrained: `A_log`, `sinks` and `cls_token`, but also a mask."""
    UNKNOWN = auto()
    """Not understood, and shaped as something that is trained. NaN in it fails, and infinity may be where it starts."""
    UNTRAINED = auto()
    """Part of the model, and not among the optimizer's parameters."""
    BYSTANDER = auto()
    """A known buffer, or something beside the model, such as a metric. Infinity is a usual start for those."""


def standings(checkpoint: Checkpoint) -> dict[str, Standing]:
    """Returns the standing of each tensor whose bits are floating-point numbers, by its key."""
    model, extras = checkpoint.role(Role.MODEL), checkpoint.role(Role.EXTRA)
    in_doubt = any(state.part in (Part.OPTIMIZER, None) for state in checkpoint.opaque)
    held = checkpoint.state.parameters.keys()
    lists_all_trained = bool(held) and held <= model.keys() and not in_doubt
    of_model = {name: _in_model(tensor, lists_all_trained) for name, tensor in model.items()}

    found = {key: Standing.TRAINED for key, tensor in checkpoint.tensors.items() if tensor.is_optimizer_state}
    found |= {model[name].key: standing for name, standing in of_model.items()}
    found |= _beside_model(extras, model, of_model) if extras else {}
    for state in checkpoint.opaque:
        for tensor in filter(None, map(checkpoint.tensors.get, state.keys)):
            if state.part is Part.OPTIMIZER:
                # One number may be a bound or a best loss, which start at infinity.
                found[tensor.key] = Standing.TRAINED if tensor.array.size > 1 else Standing.IN_MODEL
            elif state.part is Part.WEIGHTS and found[tensor.key] in (Standing.UNKNOWN, Standing.BYSTANDER):
                found[tensor.key] = Standing.IN_MODEL
    return {key: standing for key, standing in found.items() if _holds_numbers(key, checkpoint.tensors)}


def _holds_numbers(key: str, tensors: Mapping[str, Tensor]) -> bool:
    """Tells floats from the 4-bit codes that bitsandbytes packs into a floating-point type for FSDP."""
    dtype, is_packed = tensors[key].dtype, f"{key}.absmax" in tensors
    return (dtype.is_float or dtype.name.startswith("complex")) and not is_packed


def _in_model(tensor: Tensor, lists_all_trained: bool) -> Standing:
    if tensor.kind is Kind.TRAINED:
        return Standing.TRAINED
    if tensor.kind is Kind.BUFFER:
        return Standing.BYSTANDER
    if tensor.is_parameter:
        return Standing.WEIGHT
    return Standing.UNTRAINED if lists_all_trained else Standing.IN_MODEL


def _beside_model(
    extras: Mapping[str, Tensor], model: Mapping[str, Tensor], of_model: Mapping[str, Standing]
) -> dict[str, Standing]:
    """Classes the extras: an average or a teacher like the model, and a critic like a model without an optimizer."""
    originals = {unwrapped(name): name for name in model}
    matrices = {t.shape for name, t in model.items() if len(t.shape) > 1 and of_model[name] is not Standing.BYSTANDER}
    shapes = {tensor.shape for name, tensor in model.items() if of_model[name] is not Standing.BYSTANDER}
    found, others = {}, []
    for name, tensor in extras.items():
        namesakes = (originals[tail] for tail in _tails(unwrapped(name)) if tail in originals)
        if original := next((n for n in namesakes if model[n].shape == tensor.shape), None):
            found[tensor.key] = of_model[original]
        else:
            others.append(tensor)
    named = {t.name for t in others if "." in t.name and t.shape and replace(t, role=Role.MODEL).is_parameter}
    weights = named | {tensor.name for tensor in others if tensor.shape in matrices or "shadow_params." in tensor.name}
    modules = {name[:at] for name in weights for at, letter in enumerate(name) if letter == "."}
    for tensor in others:
        among_weights = tensor.name in weights or (tensor.array.size > 1 and tensor.name.rpartition(".")[0] in modules)
        unnamed = Standing.IN_MODEL if among_weights else _by_looks(tensor, shapes)
        found[tensor.key] = Standing.WEIGHT if tensor.name in named else unnamed
    return found


def _by_looks(tensor: Tensor, parameter_shapes: Set[Shape]) -> Standing:
    """Takes a matrix, a flat buffer or a parameter's twin for trained, unless it is named as a record of the run."""
    if isinstance(tensor.array, TorchTensor) and tensor.array.is_parameter:
        return Standing.IN_MODEL
    is_matrix, size = sum(length > 1 for length in tensor.shape) > 1, tensor.array.size
    looks_trained = is_matrix or size >= _FLAT_BUFFER or (size > 1 and tensor.shape in parameter_shapes)
    return Standing.UNKNOWN if looks_trained and not _A_RECORD.search(tensor.name) else Standing.BYSTANDER


def _tails(name: str) -> Iterator[str]:
    """Yields the name without its first part, without its first two, and so on."""
    return (name[at + 1 :] for at, letter in enumerate(name) if letter in "./")
