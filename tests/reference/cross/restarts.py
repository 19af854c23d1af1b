"""Restarts of real jobs: through a `CheckpointGuard` after a kill inside a save, and from an edited checkpoint.

    restarts.py OUT PYTHON PATHS FRAMEWORK...

PYTHON runs ckpttool, which is imported from PATHS. Each job leaves `OUT/FRAMEWORK/NAME.json`.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import sys
from pathlib import Path

import recipe
import torch.distributed as dist
from dying import die_while_writing
from safetensors.torch import save_file

STEPS, EVERY, KILLED_AT, KEEP = 6, 2, 4, 2
EDITS = {"lr": 0.004, "step": 11, "resize_vocab": 80}
SKIPPED_SAMPLES = 36


class Framework:
    """How the jobs of `run_<name>.py` are launched and saved. They save into `checkpoint` in their folder."""

    topology = {"dp": 2}  # noqa: RUF012
    counts_samples, saves = True, "checkpoint"

    def __init__(self, name: str) -> None:
        self.name, self.module = name, importlib.import_module(f"run_{name}")

    def job(self, folder: Path, resume: Path | str | None = None) -> recipe.Job:
        return recipe.Job(str(folder), self.topology, resume and str(resume))

    def launch(self, work, folder: Path, resume: Path | None = None) -> bool:
        harness = importlib.import_module("harness")
        try:
            harness.launch(2, work)
        except SystemExit as failure:
            print(failure, file=sys.stderr)
            return False
        return True

    def adjust(self) -> None:
        """Gives the job's own settings what the edits print that it needs."""
        recipe.VOCAB = recipe.MODEL["vocab_size"] = EDITS["resize_vocab"]

    def lower_rates(self) -> None:
        recipe.LR, recipe.MIN_LR = EDITS["lr"], EDITS["lr"] / 10


class Dcp(Framework):
    counts_samples = False

    def start(self, folder, resume, guard=None):
        return self.module.Fsdp(self.job(folder, resume))

    def save(self, side, run):
        side.save(run)


class Deepspeed(Dcp):
    counts_samples = True

    def launch(self, work, folder, resume=None):
        return self.module.ds_launch.launch(work, 2)

    def start(self, folder, resume, guard=None):
        return self.module.DeepSpeed(self.job(folder, resume))

    def adjust(self):
        super().adjust()
        self.lower_rates()


class Megatron(Framework):
    topology = {"tp": 2}  # noqa: RUF012

    def launch(self, work, folder, resume=None):
        return self.module.spec.launch(work, 2) == 0

    def start(self, folder, resume, guard=None):
        """It is given the run's folder, and follows the pointer files."""
        return self.module.Megatron(self.job(folder, resume and (folder / self.saves if guard else resume)))

    def save(self, side, run):
        side.save(run)
        return run / f"iter_{side.run.iteration:07}"

    def adjust(self):
        super().adjust()
        self.module.FLAGS += ["--lr", "0.004", "--min-lr", "0.0004"]


class Nanotron(Framework):
    topology, saves = {"tp": 2}, "checkpoints"

    def launch(self, work, folder, resume=None):
        return self.module.launch(self.job(folder, resume), work)

    def start(self, folder, resume, guard=None):
        side = self.module.Nanotron(self.job(folder, resume))
        side.trainer.on_save = None  # or it would also save by itself
        return side

    def save(self, side, run):
        path = self.module.harness.nanotron.trainer.DistributedTrainer.save_checkpoint(side.trainer)
        dist.barrier()
        return path

    def adjust(self):
        super().adjust()
        self.lower_rates()


class Torchtitan(Framework):
    """Its own CheckpointManager saves and loads, around the loop of `dcp/titan.py`."""

    counts_samples = False

    def __init__(self, name):
        super().__init__(name)
        self.module.titan.import_torchtitan()

    def start(self, folder, resume, guard=None):
        titan = self.module.titan

        class Side(titan.Job):
            def train(self, steps):
                losses = []
                for _ in range(steps):
                    self.rates.append([group["lr"] for group in self.optimizers.optimizers[0].param_groups])
                    losses += super().train(1)
                return losses

            def counters(self):
                adam = sorted({int(state["step"]) for state in self.optimizers.optimizers[0].state.values()})
                scheduled = self.schedulers.schedulers[0].last_epoch
                return {"step": self.step, "adam_steps": adam, "scheduler_step": scheduled}

            def tensors(self):
                live = titan.harness.live_state(self.model, self.optimizers.optimizers[0])
                return {key: tensor.clone() for key, tensor in live.items()}

        titan.TOTAL_STEPS = recipe.TOTAL_STEPS
        args = argparse.Namespace(dp=2, tp=1, pp=1, seed=int(bool(resume)), own_checkpointer=False)
        side = Side(recipe.MODEL, args, str(folder / self.saves if guard or not resume else resume))
        side.rates = []
        if resume:
            assert side.manager.load(guard.resume_step() if guard else -1)
        return side

    def save(self, side, run):
        side.manager.save(side.step)
        return run / f"step-{side.step}"


def note(path: Path, result: object) -> bool:
    if dist.get_rank() == 0:
        path.write_text(json.dumps(result))
    return True


def guarded(framework: Framework, out: Path) -> None:
    from ckpttool.integrations import CheckpointGuard

    run = (folder := out / "guarded") / framework.saves
    folder.mkdir()

    def work(dies: bool) -> bool:
        guard = CheckpointGuard(run, keep=KEEP, resumable=True, stop_on_failure=True)
        side, losses = framework.start(folder, guard.resume_path(), guard), []
        for step in range(side.counters()["step"] + EVERY, STEPS + 1, EVERY):
            losses += side.train(EVERY)
            if dies and step == KILLED_AT:
                assert all(guard.wait())
                dist.barrier()
                die_while_writing(5000)
            guard.saved(framework.save(side, run))
            assert not guard.should_stop()
        assert all(guard.wait()), guard.wait()
        return note(out / "restarted.json", {"losses": losses, "left": sorted(os.listdir(run))})

    assert not framework.launch(lambda: work(True), folder), "the job was not killed"
    (out / "killed.json").write_text(json.dumps({"left": sorted(os.listdir(run))}))
    assert framework.launch(lambda: work(False), folder, run)


def uninterrupted(framework: Framework, out: Path) -> None:
    def work() -> bool:
        side = framework.start(folder, None)
        losses = side.train(recipe.STEPS)
        framework.save(side, folder / framework.saves)
        tensors = side.tensors()
        if dist.get_rank() == 0:
            save_file(tensors, out / "whole.safetensors")
        losses += side.train(EDITS["step"] + recipe.NEXT_STEPS - recipe.STEPS)
        return note(out / "whole.json", {"losses": losses, "rates": side.rates})

    (folder := out / "whole").mkdir()
    assert framework.launch(work, folder)


def edited(framework: Framework, out: Path) -> None:
    import ckpttool

    def work() -> bool:
        side = framework.start(folder, out / "converted")
        tensors, counters = side.tensors(), side.counters()
        if dist.get_rank() == 0:
            save_file(tensors, out / "edited.safetensors")
        losses = side.train(recipe.NEXT_STEPS)
        return note(out / "edited.json", {"counters": counters, "losses": losses, "rates": side.rates})

    (folder := out / "edited").mkdir()
    skip = SKIPPED_SAMPLES if framework.counts_samples else None
    ckpttool.convert(out / "whole" / framework.saves, out / "converted", framework.name, skip_samples=skip, **EDITS)
    before = recipe.VOCAB, recipe.LR, recipe.MIN_LR
    framework.adjust()
    assert framework.launch(work, folder, out / "converted")
    recipe.VOCAB, recipe.LR, recipe.MIN_LR = before
    recipe.MODEL["vocab_size"] = recipe.VOCAB


if __name__ == "__main__":
    root, sys.executable, paths, *names = sys.argv[1:]
    sys.path += paths.split(os.pathsep)
    os.environ["PYTHONPATH"] = paths.split(os.pathsep)[0]
    for name in names:
        (out := Path(root) / name).mkdir()
        uninterrupted(framework := globals()[name.title()](name), out)
        if not isinstance(framework, Dcp):  # `field/guarded_job.py` kills those
            guarded(framework, out)
        edited(framework, out)
