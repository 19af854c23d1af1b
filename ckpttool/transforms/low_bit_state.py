"""Settles whether quantised optimizer state keeps its codes, or follows a write as the values that they stand for."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError
from ckpttool.formats.base import Format
from ckpttool.formats.plan import Request
from ckpttool.training.optimizers.low_bit import BITSANDBYTES, Coder, as_adam, library_of
from ckpttool.training.optimizers.registry import slot_roles
from ckpttool.transforms.base import Transform


@dataclass(frozen=True)
class KeepCodes(Transform):
    coder: Coder

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint

    def answered(self, request: Request) -> Request:
        return replace(request, coder=self.coder)


@dataclass(frozen=True)
class PlainMoments(Transform):
    library: str
    has_consent: bool

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        checkpoint = as_adam(checkpoint) if self.library == BITSANDBYTES else checkpoint
        if not self.has_consent:
            raise UnsupportedError(
                f"the optimizer is the Adam of {self.library}, which this job does not have. --allow-loss optimizer "
                "writes its moments dequantised for a plain AdamW, and --weights-only leaves them out"
            )
        note = "the moments are written dequantised, so the job needs an optimizer that keeps plain ones"
        opaque = tuple(state for state in checkpoint.opaque if not state.is_decoded)
        return replace(checkpoint, opaque=opaque, assumptions=(*checkpoint.assumptions, note))


def low_bit_state(
    source: Checkpoint, target: Format, request: Request, is_reshard: bool, consent: bool
) -> list[Transform]:
    """The job has the source's optimizer wherever its framework can, unless `--like` shows another."""
    if (library := library_of(source)) is None:
        return []
    has_another = request.like and slot_roles(request.like.tensors) and library_of(request.like) != library
    if target.keeps_codes(library, request, is_reshard) and not has_another:
        return [KeepCodes(Coder(library, consent))]
    if is_reshard and library == BITSANDBYTES:
        raise UnsupportedError(
            "the optimizer is bitsandbytes', which this job does not have, and a reshard keeps the optimizer. "
            "Convert to another format with --allow-loss optimizer first, or take the weights with --weights-only"
        )
    return [PlainMoments(library, consent)]
