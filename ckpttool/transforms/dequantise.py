"""Multiplies FP8 and MXFP4 weights by their scales."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from math import prod

from ckpttool.core.arrays.formulas import Dequantised
from ckpttool.core.arrays.generated import repeated
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.common import mxfp4
from ckpttool.formats.common.fp8 import METHODS, OF_ACTIVATIONS, QUANTIZATION, Config, factors_of, method_of, scales_of
from ckpttool.formats.plan import Request
from ckpttool.transforms.base import Transform

_OF_WEIGHTS = re.compile(r"_scale_inv$|weight_(scale|zero_point|packed)")


@dataclass(frozen=True)
class Dequantise(Transform):
    """Puts float32 in place of each scaled weight, and drops the scales."""

    config: Config = None
    """That of `--config`, which stands in for the checkpoint's own."""
    follows_files: bool = False
    """The reader takes values in the order of the source's files, and not in that of a tensor."""

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        weights, config = checkpoint.role(Role.MODEL), self.config or checkpoint.state.model_config
        scales = {name: scale for name, scale in scales_of(weights).items() if scale}
        packed = {name: (blocks, own) for name, (blocks, own) in mxfp4.packed_in(weights).items() if own}
        if not (scales or packed):
            return checkpoint
        if (method := method_of(config)) not in (*METHODS, "mxfp4"):
            raise UnsupportedError(f"the model is quantised with {method}, which ckpttool does not undo")
        used = {scale.name for scale in scales.values()} | {t.name for pair in packed.values() for t in pair}
        kept = {name: w for name, w in weights.items() if name not in used and not OF_ACTIVATIONS.search(name)}
        for name, weight in kept.items():
            if _OF_WEIGHTS.search(name) or (weight.dtype.name in ("int8", "uint8") and weight.is_parameter):
                raise UnsupportedError(f"{weight.key} belongs to another quantisation than scaled FP8 or MXFP4")
        kept |= {
            name: replace(kept[name], array=_scaled(kept[name], s, config), replicas=()) for name, s in scales.items()
        }
        decoded = mxfp4.decoded_by_rows if self.follows_files else mxfp4.decoded
        kept |= {n: Tensor(Role.MODEL, n, decoded(b.array, s.array)) for n, (b, s) in packed.items()}
        others = (tensor for tensor in checkpoint.tensors.values() if tensor.role != Role.MODEL)
        state = replace(checkpoint.state, model_config=unquantised(config))
        return replace(checkpoint, tensors=by_key([*kept.values(), *others]), state=state)

    def answered(self, request: Request) -> Request:
        return replace(request, config=unquantised(request.config), has_new_values=True)


def revisited_bytes(checkpoint: Checkpoint) -> int:
    """Returns the size of the largest MXFP4 expert. It is stored transposed, so each band of it needs all its rows."""
    packed = mxfp4.packed_in(checkpoint.role(Role.MODEL)).values()
    return max((sum(prod(own.shape[1:]) for own in pair if own) for pair in packed), default=0)


def unquantised(config: Config) -> Config:
    return config and {key: value for key, value in config.items() if key != QUANTIZATION}


def _scaled(weight: Tensor, scale: Tensor, config: Config) -> Array:
    block, grid = factors_of(weight, scale, config)
    return Dequantised(weight.array, repeated(grid, block, weight.shape))
