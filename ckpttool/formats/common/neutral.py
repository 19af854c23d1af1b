"""Adapts the masters and the vocabulary of a model in the neutral form, through which all formats translate."""

from __future__ import annotations

from dataclasses import replace
from typing import Protocol

from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.dtypes import FLOAT32, DType
from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.tensors import Role, Tensor, tensor_key
from ckpttool.formats.common.narrowing import left_as_they_are
from ckpttool.formats.plan import Fate, Outcome, Request
from ckpttool.mapping.architecture import EMBEDDING, HEAD, Architecture, Model
from ckpttool.training.counters import Counters
from ckpttool.training.vocabulary import resized

NO_MODEL = "the source records no model"
STARTS_ANEW = Outcome(Fate.DROPPED, "without optimizer state, the job loads the weights alone and starts at step 0")


class Translator(Protocol):
    """This is the part of a `Format` that translates to the neutral form."""

    def model_of(self, source: Checkpoint, request: Request) -> Model: ...

    def counters_of(self, source: Checkpoint) -> Counters: ...


def require_family(model: Model, target: str) -> Architecture:
    if model.architecture is not None:
        return model.architecture
    if isinstance(why := model.no_family or NO_MODEL, UnsupportedError):
        raise why
    if why == NO_MODEL:
        raise UsageError(f"{target} needs to know the model ({why}); give its Hugging Face config with --config FILE")
    raise UsageError(
        f"{target} needs a model of a known family, and {why}. docs/families.md says how to add a family; "
        "--to hf, dcp, deepspeed and safetensors take any model under its own names"
    )


def with_masters(model: Model, dtype: DType | None = None) -> Model:
    """Gives a mixed-precision optimizer float32 masters and moments, and weights of `dtype` that they round to."""
    tensors = {key: _as(t, FLOAT32) if t.is_optimizer_state else t for key, t in model.tensors.items()}
    trained = {tensor.name for tensor in tensors.values() if tensor.is_optimizer_state} | model.parameters.keys()
    exact = left_as_they_are(model.weights, dtype).keys() - trained if dtype else ()
    for name, weight in model.weights.items():
        source = weight
        if name in trained and weight.alias_of is None:
            as_master = _as(Tensor(Role.MASTER, name, weight.array), FLOAT32)
            source = tensors.setdefault(as_master.key, as_master)
        if dtype and weight.is_parameter and weight.dtype is not dtype and name not in exact:
            tensors[weight.key] = replace(weight, array=cast(source.array, dtype))
        elif weight.recast and source is not weight:  # rounded in another way, which the new job's files could not tell
            tensors[weight.key] = replace(weight, array=cast(source.array, weight.dtype))
    return _retied(replace(model, tensors=tensors))


def without_masters(model: Model) -> Model:
    """Makes the masters the weights, for an optimizer that updates its weights directly."""
    masters = {tensor.name: tensor for tensor in model.tensors.values() if tensor.role == Role.MASTER}
    if not masters:
        return model
    kept = (tensor for tensor in model.tensors.values() if tensor.role != Role.MASTER)
    tensors = (_as(t, FLOAT32, masters.get(t.name)) if t.is_parameter else t for t in kept)
    return _retied(replace(model, tensors=by_key(tensors)))


def target_rows(model: Model, request: Request) -> int:
    """Counts the embedding's rows for a target that does not pad. Trained padding stays unless it may go."""
    assert model.architecture is not None
    stored, real = model.weights[EMBEDDING].shape[0], model.architecture.vocab
    asked_for = request.config is not None or request.allows_loss("vocab") or not model.has_optimizer_state
    return real if real and asked_for else stored


def with_rows(model: Model, rows: int, request: Request, remedy: str = "") -> Model:
    """Pads a neutral model's vocabulary with zeros, or cuts its padding. `remedy` says how to keep trained rows."""
    assert model.architecture is not None
    stored, real = model.weights[EMBEDDING].shape[0], model.architecture.vocab
    if rows < (real or 0):
        raise UsageError(f"the target has room for {rows} tokens, and the vocabulary has {real}")
    if rows < stored and (model.has_optimizer_state or not real) and not request.allows_loss("vocab"):
        message = f"the embedding would be cut from {stored} rows to {rows}, and padding rows are trained"
        raise UsageError(f"{message}; {remedy and f'{remedy}, or '}add --allow-loss vocab")

    tables = (tensor for tensor in model.tensors.values() if tensor.name in (EMBEDDING, HEAD))
    tensors = {**model.tensors, **{t.key: replace(t, array=resized(t.array, rows), true_rows=real) for t in tables}}
    padded = (f"the vocabulary is padded from {stored} rows to {rows} with zeros",) if rows > stored else ()
    return _retied(replace(model, tensors=tensors, assumptions=(*model.assumptions, *padded)))


def _as(tensor: Tensor, dtype: DType, values_of: Tensor | None = None) -> Tensor:
    array = (values_of or tensor).array
    array = cast(array, dtype) if array.dtype.is_float else array
    return tensor if array is tensor.array else replace(tensor, array=array)


def _retied(model: Model) -> Model:
    def owner(tensor: Tensor) -> Tensor:
        return model.tensors.get(tensor_key(tensor.role, tensor.alias_of or tensor.name), tensor)

    aliases = {key: replace(t, array=owner(t).array) for key, t in model.tensors.items() if t.alias_of}
    return replace(model, tensors={**model.tensors, **aliases})
