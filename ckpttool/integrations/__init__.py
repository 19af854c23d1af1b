"""Guards a run from inside its training loop. Only the modules that are named after a framework import it."""

from ckpttool.integrations.guard import CheckpointGuard

__all__ = ["CheckpointGuard"]
