"""Drops all but the weights, for `--weights-only` and for a target that holds no training state."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.findings import some_of
from ckpttool.core.state import Part, TrainingState
from ckpttool.core.tensors import Role
from ckpttool.transforms.base import Transform


class WeightsOnly(Transform):
    loses = frozenset(Part) - {Part.WEIGHTS}

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        for unread in (state for state in checkpoint.opaque if state.part is Part.WEIGHTS):
            raise UnsupportedError(
                f"some weights are not understood, and would be missing: {unread.reason} ({some_of(unread.keys, 2)}). "
                "A one-file export without --weights-only has their tensors as they are stored"
            )
        tensors = {key: tensor for key, tensor in checkpoint.tensors.items() if tensor.role == Role.MODEL}
        state = TrainingState(step=checkpoint.state.step, model_config=checkpoint.state.model_config)
        return replace(checkpoint, tensors=tensors, state=state, opaque=())
