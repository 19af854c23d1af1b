"""megatron-core 0.21. Options: `topology`, `model` and `storage`, as in `spec.py`, and further `flags`."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from unittest import mock

import course

course.use_reference("megatron")
# ruff: noqa: E402 (the environment and the shim in `run` come before Megatron)
import spec

spec.prepare_environment()
import run as _shimmed  # noqa: F401

# isort: split
import torch
import training_run
from megatron.training import global_vars


class _Run(training_run.TrainingRun):
    def _tokens(self, seed: int, rows: int) -> torch.Tensor:
        return course.batch(self.iteration)


class Pretraining:
    def __init__(self, own: course.Course) -> None:
        options = own.options
        parts = spec.Spec(
            spec.Topology(**options.get("topology", {"dp": own.ranks})),
            spec.Model(**options.get("model", {})),
            spec.Storage(**options.get("storage", {})),
        )
        flags = f"--train-iters {own.every * own.saves + 5} --lr 1e-3 --min-lr 1e-4 --lr-warmup-iters 5"
        flags += f" --no-check-for-nan-in-loss-and-grad {options.get('flags', '')}"
        with mock.patch.object(
            training_run, "command_line", return_value=training_run.command_line(parts) + flags.split()
        ):
            self.run = _Run(parts)
        self.optimizers = [part.optimizer for part in self.run.optimizers()]

    @property
    def step(self) -> int:
        return self.run.iteration

    @step.setter
    def step(self, step: int) -> None:
        self.run.iteration = step

    def train(self) -> None:
        step = self.step
        with suppress(AssertionError):  # the optimizer skipped a step that overflowed
            self.run.step()
        self.step = step + 1

    def save(self, run: Path) -> None:
        global_vars.get_args().save = global_vars.get_run_config().checkpoint.save = str(run)
        self.run.save()

    def load(self, run: Path) -> None:
        self.run.scheduler.num_steps = 0  # a load adds to it
        self.run.load(str(run), weights_only=False)


if __name__ == "__main__":
    course.main(lambda own: spec.launch(lambda: course.follow(own, Pretraining), own.ranks, limit_s=1500) == 0)
