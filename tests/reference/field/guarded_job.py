"""Jobs under a `CheckpointGuard`: each is killed inside a save, then loses half a finished one, and then runs on.

guarded_job.py OUT PYTHON PATH...

PYTHON runs ckpttool, which is imported from the paths. It prints the losses, and the saves that are left. It
also runs the snippets in OUT/snippets.json.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "deepspeed"))
sys.path.extend([*sys.argv[3:], str(Path(__file__).parent.parent / "cross")])
from ds_launch import launch  # isort: skip

import deepspeed
import lightning
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from dying import die_while_writing
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from ckpttool import UsageError
from ckpttool.integrations import CheckpointGuard
from ckpttool.integrations import lightning as for_lightning
from ckpttool.integrations import transformers as for_trainer

STEPS, EVERY, KILLED_AT, KEEP = 8, 2, 6, 2
DATA = torch.randn(STEPS, 5, generator=torch.Generator().manual_seed(0))


class Model(lightning.LightningModule):
    def __init__(self, run):
        super().__init__()
        torch.manual_seed(run.seed)
        self.run, self.layer = run, torch.nn.Linear(5, 5)

    def forward(self, x):
        self.run.note(x, loss := (self.layer(x) - x.flip(-1)).square().mean())
        return {"loss": loss}

    def training_step(self, batch, _):
        return self(DATA[self.global_step][None])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.05)


class Run:
    def __init__(self, folder, fate, seed=0):
        self.saves, self.log, self.seed, self.fate = folder, folder.with_suffix(f".{fate}"), seed, fate

    def note(self, x, loss):
        if not dist.is_initialized() or dist.get_rank() == 0:
            with self.log.open("a") as file:
                print(json.dumps([int((x[0] == DATA).all(1).nonzero()), loss.item()]), file=file)

    def before_save(self, step, guard):
        if self.fate == "killed" and step == KILLED_AT:
            guard.wait()
            dist.barrier()
            die_while_writing(1000)

    def after_save(self, step, save, guard):
        """The save is left as a node that lost its page cache would leave it."""
        if self.fate == "torn" and step == KILLED_AT:
            guard.wait()
            dist.barrier()
            files = [save] if save.is_file() else [path for path in save.rglob("*") if path.suffix != ".py"]
            if dist.get_rank() == 0:
                os.truncate(max(files, key=lambda path: path.stat().st_size), 300)
            dist.barrier()
            os._exit(0)


def trainer(run):
    class Dying(for_trainer.CheckpointGuard):
        def on_step_end(self, args, state, control, **others):
            run.before_save(state.global_step, self.guard)
            return super().on_step_end(args, state, control, **others)

        def on_save(self, args, state, control, **_):
            run.after_save(state.global_step, run.saves / f"checkpoint-{state.global_step}", self.guard)
            super().on_save(args, state, control)

    every = {"max_steps": STEPS, "save_steps": EVERY, "save_total_limit": 1, "per_device_train_batch_size": 1}
    args = transformers.TrainingArguments(str(run.saves), **every, learning_rate=0.05, use_cpu=True, disable_tqdm=True)
    guard = Dying(keep=KEEP, parity=1, diagnose=True)
    job = transformers.Trainer(Model(run), args, train_dataset=[{"x": x} for x in DATA], callbacks=[guard])
    job.train(resume_from_checkpoint=guard.resume_path())


def with_lightning(run):
    class Dying(for_lightning.CheckpointGuard):
        def _save_checkpoint(self, trainer, filepath):
            run.before_save(trainer.global_step, self.guard)
            if run.fate == "torn" and trainer.global_step == KILLED_AT:
                trainer.save_checkpoint(filepath)
                run.after_save(KILLED_AT, Path(filepath), self.guard)
            super()._save_checkpoint(trainer, filepath)

    guard = Dying(run.saves, keep=KEEP, every_n_train_steps=EVERY, filename="{step}")
    job = lightning.Trainer(max_steps=STEPS, callbacks=[guard], logger=False, enable_progress_bar=False)
    job.fit(Model(run), torch.utils.data.DataLoader(DATA), ckpt_path=guard.resume_path())


def loop(run, guard, first, train, save):
    for step in range(first + 1, STEPS + 1):
        train(DATA[step - 1][None])
        if step % EVERY == 0:
            run.before_save(step, guard)
            save(path := run.saves / f"step{step}", step)
            run.after_save(step, path, guard)
            guard.saved(path)
            assert not guard.should_stop()
    assert all(guard.wait())


def with_dcp(run):
    model, guard, first = Model(run), CheckpointGuard(run.saves, keep=KEEP, stop_on_failure=True), 0
    optimizer = model.configure_optimizers()

    def state(step):
        return dict(zip(("model", "optimizer", "step"), (*get_state_dict(model, optimizer), step), strict=True))

    def train(x):
        model(x)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

    if path := guard.resume_path():
        dcp.load(loaded := state(0), checkpoint_id=path)
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
        first = loaded["step"]
    loop(run, guard, first, train, lambda path, step: dcp.save(state(step), checkpoint_id=path))


def with_deepspeed(run):
    model, guard = Model(run), CheckpointGuard(run.saves, keep=KEEP, stop_on_failure=True)
    zero = {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=model.configure_optimizers(), config=config)

    def train(x):
        engine.backward(engine(x)["loss"])
        engine.step()

    if guard.resume_path():
        engine.load_checkpoint(run.saves)  # by its pointer file
    loop(run, guard, engine.global_steps, train, lambda path, _: engine.save_checkpoint(run.saves, path.name))


def snippet(code, run):
    """Runs a snippet of the manual, with the names that it takes for granted."""
    run.saves.mkdir()
    os.chdir(run.saves)
    quiet = {"use_cpu": True, "disable_tqdm": True, "per_device_train_batch_size": 1}
    names = {"args": transformers.TrainingArguments("saves", max_steps=1, **quiet), "data": [{"x": DATA[0]}]}
    names |= {"last_step": 2, "train_until_the_next_save": lambda step: step + 2}
    (model := Model(run)).training_step = lambda batch, *_: model.layer(batch).sum()
    exec(code, names | {"model": model, "loader": torch.utils.data.DataLoader(DATA[:1].repeat(500, 1))})


def finished(job, run):
    job(run)
    return True


if __name__ == "__main__":
    sys.executable, os.environ["PYTHONPATH"] = sys.argv[2:4]
    out, results = Path(sys.argv[1]), {}
    for job, ranks in (trainer, 1), (with_lightning, 1), (with_dcp, 2), (with_deepspeed, 2):
        folder = out / job.__name__
        runs = Run(out / f"{job.__name__}-whole", "whole"), Run(folder, "killed")
        runs += Run(folder, "torn", seed=1), Run(folder, "again", seed=2)
        assert [launch(partial(finished, job, run), ranks) for run in runs] == [True, False, True, True], job
        losses = [list(map(json.loads, run.log.read_text().splitlines())) for run in runs]
        results[job.__name__] = [*losses, sorted(path.name for path in folder.iterdir())]
    try:
        for_lightning.CheckpointGuard(out, keep=KEEP, monitor="loss", save_top_k=1)
    except UsageError as error:
        results["refused"] = str(error)
    results["snippets"] = []
    for index, code in enumerate(json.loads((out / "snippets.json").read_text())):
        run = Run(out / str(index), "whole")
        assert launch(partial(finished, partial(snippet, code), run), 1), code
        results["snippets"].append(len(list(run.saves.rglob("*ckpttool-seal.json"))))
    print(json.dumps(results))
