"""Folds a LoRA adapter into its base model, for `--merge-lora`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ckpttool.core.arrays.dtypes import FLOAT32
from ckpttool.core.arrays.views import permute
from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.tensors import Role
from ckpttool.formats.base import Place
from ckpttool.formats.common import nf4
from ckpttool.formats.common.lora.extract import LoraSettings, lora_in
from ckpttool.formats.plan import Request
from ckpttool.mapping.classes.braces import expanded
from ckpttool.mapping.classes.rules import template_of
from ckpttool.mapping.classes.table import native_class_of
from ckpttool.transforms.base import Transform
from ckpttool.transforms.cast import master_of
from ckpttool.transforms.dequantise import Dequantise, unquantised
from ckpttool.transforms.lora_sums import merged
from ckpttool.transforms.weights_only import WeightsOnly


@dataclass(frozen=True)
class MergeLora(Transform):
    """Leaves each weight in the base's type. If it is to be cast or quantised it stays wide, and is rounded once."""

    base: Checkpoint
    base_path: str
    place: Place
    """Where the adapter lies, and with it its config."""
    request: Request

    loses = WeightsOnly.loses

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        base, notes = _from_4_bits(WeightsOnly()(self.base))
        dtype = FLOAT32 if self.request.quantise_like else self.request.dtype
        if dtype:
            base, checkpoint = Dequantise()(base), _from_masters(checkpoint, dtype.itemsize)
        whole = merged(base, lora_in(checkpoint, self.place, self.request), stays_wide=bool(dtype))
        if self.request.base is None:
            notes += [f"the base is {self.base_path}, which the adapter names"]
        return replace(whole, assumptions=(*whole.assumptions, *notes))

    def answered(self, request: Request) -> Request:
        own = LoraSettings.keys_by_field().values()
        settings = {key: value for key, value in request.settings.items() if key not in own}
        is_adapters = request.config is not None and "lora_alpha" in request.config
        return replace(request, settings=settings, config=None if is_adapters else request.config, has_new_values=True)


def _from_4_bits(base: Checkpoint) -> tuple[Checkpoint, list[str]]:
    """peft rounds the merge to 4 bits again, which loses much of the adapter. Here it stays as the run computed it."""
    if not nf4.has_4_bits(weights := base.role(Role.MODEL)):
        return base, []
    state = replace(base.state, model_config=unquantised(base.state.model_config))
    note = "the base's 4-bit weights are dequantised, and the merged model is not quantised"
    whole = nf4.decoded(weights)
    # A Conv1D is [in, out], and transformers quantises it as a Linear.
    kind = native_class_of(state.model_config or {}, whole)
    conv1d = expanded(kind.conv1d) if kind else ()
    for name in [name for name in whole if whole[name] is not weights[name] and template_of(name) in conv1d]:
        whole[name] = replace(whole[name], array=permute(whole[name].array, (1, 0)))
    return replace(base, tensors=by_key(whole.values()), state=state), [note]


def _from_masters(source: Checkpoint, itemsize: int) -> Checkpoint:
    """As in any export, a wider type than the stored one is taken from the masters."""
    weights = source.role(Role.MODEL).values()
    widest = (replace(w, array=master_of(w, source).array) if itemsize > w.dtype.itemsize else w for w in weights)
    return replace(source, tensors=by_key(widest))
