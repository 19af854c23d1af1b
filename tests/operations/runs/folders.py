"""Run folders made of copies of real saves, under each framework's own names."""

import os
from dataclasses import dataclass

import pytest

from tests import damage
from tests.corpus import case, writable_copy


@dataclass(frozen=True)
class Framework:
    source: str
    inner: str
    name: str
    pointer: str | None = None
    text: str = "{}"

    def save(self, run, step, name=None):
        return writable_copy(case(self.source).checkpoint / self.inner, run / (name or self.name.format(step)))

    def run(self, scratch, *steps):
        """The saves by step. File times run against the steps, and the pointer names the highest."""
        saves = {step: self.save(scratch / "run", step) for step in steps}
        for step, save in saves.items():
            for path in (save, *save.rglob("*")):
                os.utime(path, (1e9 - step, 1e9 - step))
        if self.pointer:
            (scratch / "run" / self.pointer).write_text(self.text.format(max(steps)))
        return scratch / "run", saves


DEEPSPEED = Framework("deepspeed/zero2_bf16_dp2", "global_step3", "global_step{}", "latest", "global_step{}")
MEGATRON = Framework(
    "megatron/v021-llama-single-torch-adam", "iter_0000003", "iter_{:07d}", "latest_checkpointed_iteration.txt"
)
NANOTRON = Framework("nanotron/v12-tp1", "", "{}", "latest.txt")
TITAN = Framework("dcp/torchtitan-0.4-dp2", "step-3", "step-{}")
ACCELERATE = Framework("dcp/accelerate-dp2", "", "checkpoint_{}")
TRAINER = Framework("deepspeed/hf_trainer_zero3_dp2", "", "checkpoint-{}")


def each(*frameworks):
    return pytest.mark.parametrize("framework", frameworks, ids=lambda framework: framework.source)


def tear(save):
    """Cut a file of optimizer state short. Returns a function that finishes it."""
    path = damage.spots(save, "exp_avg")[0].path
    whole = path.read_bytes()
    damage.rewrite(path, whole[: len(whole) // 2])
    return lambda: path.write_bytes(whole)


def diverge(save):
    """A whole save of a run that went NaN."""
    damage.save_instead(damage.spots(save, "exp_avg")[0], lambda value: value * float("nan"))


LOGS = ("train.log", "log.txt", "metrics.jsonl", "logs/metrics.csv", "tb/events.out.tfevents.1", "wandb/run-1.wandb")


def log_to(path):
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as log:
        log.write("1\n")
