"""Saves and guards the checkpoints of a Lightning run."""

from __future__ import annotations

import logging
from dataclasses import fields
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint

from ckpttool.core.errors import UsageError
from ckpttool.integrations import guard
from ckpttool.operations.results import PathLike


class CheckpointGuard(ModelCheckpoint):  # type: ignore[misc]
    """Stands in for `ModelCheckpoint`. It takes that one's keywords, and those of the guard for plain loops."""

    def __init__(self, dirpath: PathLike, **options: Any) -> None:
        own = {field.name: options.pop(field.name) for field in fields(guard.CheckpointGuard) if field.name in options}
        self.guard = guard.CheckpointGuard(dirpath, **{"logger": logging.getLogger("lightning.pytorch"), **own})
        if self.guard.keep and options.get("save_top_k", -1) != -1:
            raise UsageError("save_top_k deletes saves unchecked; leave it out, as keep spares the best one too")
        # A save that is made again after a restart takes the place of the torn one.
        super().__init__(dirpath, **{"save_top_k": -1, "enable_version_counter": False, **options})

    def resume_path(self) -> str | None:
        """Returns the value for `ckpt_path`."""
        return self.guard.resume_path()

    def _save_checkpoint(self, trainer: Any, filepath: str) -> None:
        super()._save_checkpoint(trainer, filepath)
        self.guard.saved(filepath)

    def on_train_batch_start(self, trainer: Any, *arguments: Any) -> None:
        trainer.should_stop |= self.guard.should_stop()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        super().on_train_end(trainer, module)
        self.guard.wait()
