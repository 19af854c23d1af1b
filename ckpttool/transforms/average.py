"""Replaces a checkpoint's weights by a weighted mean over several saves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckpttool.core.arrays.dtypes import FLOAT64
from ckpttool.core.arrays.formulas import Mean
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.tiling import concatenate
from ckpttool.core.arrays.views import narrow
from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.errors import UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.common.narrowing import left_as_they_are
from ckpttool.formats.plan import Request
from ckpttool.mapping.lora import has_lora
from ckpttool.transforms.base import Transform
from ckpttool.transforms.cast import checked_cast, master_of
from ckpttool.transforms.weights_only import WeightsOnly


@dataclass(frozen=True)
class Term:
    path: str
    checkpoint: Checkpoint
    """Under the same names as the others."""
    share: float


@dataclass(frozen=True)
class Average(Transform):
    """Sums in float64, from masters where there are any. The last term gives the settings and the integer buffers."""

    terms: Sequence[Term]
    request: Request

    loses = WeightsOnly.loses

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        last, dtype = WeightsOnly()(self.terms[-1].checkpoint), self.request.dtype
        if not (weights := last.role(Role.MODEL)):
            raise UsageError(f"{self.terms[-1].path} holds no weights; name the files of the model")
        for term in self.terms:
            if odd := weights.keys() ^ term.checkpoint.role(Role.MODEL).keys():
                raise UsageError(f"only one of {term.path} and {self.terms[-1].path} has {some_of(sorted(odd))}")
        exact = left_as_they_are(weights, dtype) if dtype else {}
        means: dict[str, Tensor] = {}
        for name, weight in sorted(weights.items(), key=lambda item: item[1].alias_of is not None):
            if weight.alias_of in means:
                means[name] = replace(weight, array=means[weight.alias_of].array, replicas=())
            elif weight.dtype.is_float:
                wanted = weight.dtype if dtype is None or name in exact else dtype
                means[name] = replace(weight, array=checked_cast(self._mean(weight), wanted, weight), replicas=())
        notes = [
            f"{some_of(whole, 2)}: integers, and taken from {self.terms[-1].path}"
            for whole in [weights.keys() - means.keys()]
            if whole
        ]
        notes += ["an adapter's two factors are averaged apart, which is not the mean of their products"] * has_lora(
            weights
        )
        tensors = by_key(means.get(name, weight) for name, weight in weights.items())
        return replace(last, tensors=tensors, assumptions=(*last.assumptions, *notes))

    def answered(self, request: Request) -> Request:
        return replace(request, has_new_values=True)

    def _mean(self, weight: Tensor) -> Array:
        if weight.dtype.itemsize == 1:
            raise UsageError(
                f"{weight.name} is {weight.dtype}; dequantise each source first, with convert --dtype bfloat16"
            )
        own = [master_of(term.checkpoint.tensors[weight.key], term.checkpoint) for term in self.terms]
        rows = min((tensor.true_rows for tensor in own if tensor.true_rows), default=None)
        arrays = [narrow(t.array, 0, 0, rows) if rows and rows < t.shape[0] else t.array for t in own]
        for term, array in zip(self.terms, arrays, strict=True):
            if array.shape != arrays[-1].shape:
                shapes = f"{list(array.shape)} in {term.path}, and {list(arrays[-1].shape)} in {self.terms[-1].path}"
                raise UsageError(f"{weight.name} has the shape {shapes}")
        mean = Mean(arrays, [term.share for term in self.terms])
        if mean.shape == weight.shape:
            return mean
        padding = narrow(own[-1].array, 0, mean.shape[0], weight.shape[0])  # which depends on the topology
        return concatenate([mean, checked_cast(padding, FLOAT64, weight)])
