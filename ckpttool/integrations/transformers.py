"""Guards the saves of Hugging Face's Trainer."""

from __future__ import annotations

import logging
from typing import Any

from transformers import TrainerCallback

from ckpttool.core.errors import UsageError
from ckpttool.integrations import guard


class CheckpointGuard(TrainerCallback):  # type: ignore[misc]
    """Takes the keywords of `ckpttool.integrations.CheckpointGuard`. `keep` switches `save_total_limit` off."""

    def __init__(self, **options: Any) -> None:
        self._options = {"logger": logging.getLogger("transformers.trainer"), **options}
        self.guard = guard.CheckpointGuard("", **self._options)

    def resume_path(self, output_dir: str | None = None) -> str | None:
        """Returns the value for `resume_from_checkpoint`. By default it looks in the Trainer's `output_dir`."""
        if not (output_dir or self.guard.run):
            raise UsageError("give resume_path the output_dir, or give this callback to the Trainer as that is made")
        return (self.guard if output_dir is None else guard.CheckpointGuard(output_dir, **self._options)).resume_path()

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.guard = guard.CheckpointGuard(args.output_dir, **{"resumable": not args.save_only_model, **self._options})

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.guard.run != args.output_dir:  # it was added to a Trainer that was already made
            self.on_init_end(args, state, control)
        if self.guard.keep:
            args.save_total_limit = None

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.guard.saved(f"{args.output_dir}/checkpoint-{state.global_step}")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= self.guard.should_stop()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.guard.wait()
