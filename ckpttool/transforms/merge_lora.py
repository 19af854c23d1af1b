"""Folds a LoRA adapter into its base model, for `--merge-lora`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ckpttool.core.arrays.dtypes import FLOAT32
from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.base import Place
from ckpttool.formats.common.lora.extract import LoraSettings, lora_in
from ckpttool.formats.plan import Request
from ckpttool.transforms.base import Transform
from ckpttool.transforms.cast import checked_cast, master_of
from ckpttool.transforms.dequantise import Dequantise
from ckpttool.transforms.lora_sums import merged
from ckpttool.transforms.weights_only import WeightsOnly


@dataclass(frozen=True)
class MergeLora(Transform):
    """Leaves each weight in the base's type. If it is to be cast or quantised it stays wide, and is rounded once."""

    base: Checkpoint
    place: Place
    """Where the adapter lies, and with it its config."""
    request: Request

    loses = WeightsOnly.loses

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        base, dtype = WeightsOnly()(self.base), FLOAT32 if self.request.quantise_like else self.request.dtype
        if dtype:
            base, checkpoint = Dequantise()(base), _from_masters(checkpoint, dtype.itemsize)
        whole = merged(base, lora_in(checkpoint, self.place, self.request))
        rounded = (_in_type_of(base.tensors[key], weight) for key, weight in whole.tensors.items())
        return whole if dtype else replace(whole, tensors=by_key(rounded))

    def answered(self, request: Request) -> Request:
        own = LoraSettings.keys_by_field().values()
        settings = {key: value for key, value in request.settings.items() if key not in own}
        is_adapters = request.config is not None and "lora_alpha" in request.config
        return replace(request, settings=settings, config=None if is_adapters else request.config, has_new_values=True)


def _from_masters(source: Checkpoint, itemsize: int) -> Checkpoint:
    """As in any export, a wider type than the stored one is taken from the masters."""
    weights = source.role(Role.MODEL).values()
    widest = (replace(w, array=master_of(w, source).array) if itemsize > w.dtype.itemsize else w for w in weights)
    return replace(source, tensors=by_key(widest))


def _in_type_of(before: Tensor, weight: Tensor) -> Tensor:
    if weight.dtype is before.dtype:
        return weight
    return replace(weight, array=checked_cast(weight.array, before.dtype, weight))
