"""Defines what a transform provides."""

from __future__ import annotations

from abc import ABC, abstractmethod

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.state import Part
from ckpttool.formats.plan import Request


class Transform(ABC):
    loses: frozenset[Part] = frozenset()
    """The parts of a resume that it drops. The user asked for that, so they need no `--allow-loss`."""
    edits_parts: frozenset[Part] = frozenset()
    """Those that it changes at the user's word, and that therefore are not called kept."""

    @abstractmethod
    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        """Returns views of the checkpoint's arrays. What the user should know is added to its assumptions."""

    def answered(self, request: Request) -> Request:
        """Returns the request that is left for the writer, without the options that this transform has used."""
        return request
