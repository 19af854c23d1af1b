"""Lets quantised moments follow a write as the values that they stand for, for `--allow-loss optimizer`."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.transforms.base import Transform


class PlainMoments(Transform):
    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        note = "the moments are written dequantised, so the job needs an optimizer that keeps plain ones"
        opaque = tuple(state for state in checkpoint.opaque if not state.is_decoded)
        return replace(checkpoint, opaque=opaque, assumptions=(*checkpoint.assumptions, note))
