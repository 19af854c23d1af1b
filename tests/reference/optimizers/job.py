"""A tiny model under other optimizers than Adam, in FSDP2 and in DeepSpeed. Every rank sees the same batches.

job.py save OUT [OPTIMIZER-FRAMEWORK ...]   writes the cases of fixtures/optimizers, on two ranks
job.py resume RUNS.json                     {label: [case, checkpoint, framework, ranks]}; writes RUNS.json.results
"""

import json
import os
import sys
from functools import partial
from pathlib import Path

os.environ["TORCH_COMPILE_DISABLE"] = "1"
sys.path.insert(0, str(Path(__file__).parent.parent / "deepspeed"))
from ds_launch import launch  # isort: skip

import deepspeed
import lion_pytorch
import schedulefree
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

STEPS = 3
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.05, momentum=0.8, nesterov=True, weight_decay=0.01),
    "amsgrad": partial(torch.optim.AdamW, lr=0.01, betas=(0.9, 0.6), amsgrad=True, weight_decay=0.01),
    "lion": partial(lion_pytorch.Lion, lr=0.003, weight_decay=0.01),
    "schedulefree": partial(schedulefree.AdamWScheduleFree, lr=0.01, weight_decay=0.01, foreach=False),
    "muon": None,
}
MUON = {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.01}
ADAM = {"lr": 0.004, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.01}


class Model(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.up = torch.nn.Embedding(11, 6), torch.nn.Linear(6, 10)
        self.mix, self.down = torch.nn.Linear(10, 7), torch.nn.Linear(7, 6)
        self.lm_head = torch.nn.Linear(6, 11, bias=False)

    def forward(self, step):
        tokens = torch.randint(11, (2, 40), generator=torch.Generator().manual_seed(step))
        logits = self.lm_head(self.down(self.mix(self.up(self.embed(tokens[0])).tanh()).tanh()))
        return torch.nn.functional.cross_entropy(logits, tokens[1])


def training(optimizer):
    """Its own `train` would make empty states, and torch then makes none to load into."""
    for group in optimizer.param_groups if hasattr(optimizer, "train") else ():
        group["train_mode"] = True
    return optimizer


class Torch:
    def __init__(self, name, seed):
        self.model = Model(seed)
        if name != "muon":
            self.optimizers = [training(OPTIMIZERS[name](fully_shard(self.model).parameters()))]
            return
        matrices = [self.model.up.weight, self.model.mix.weight, self.model.down.weight]
        rest = [p for p in self.model.parameters() if not any(p is matrix for matrix in matrices)]
        self.optimizers = [torch.optim.Muon(matrices, **MUON), torch.optim.AdamW(rest, **ADAM)]

    def step(self, step):
        self.model(step).backward()
        for optimizer in self.optimizers:
            optimizer.step()
        self.model.zero_grad()

    def state(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizers), strict=True))

    def save(self, path):
        dcp.save(self.state() | {"step": STEPS}, checkpoint_id=path)

    def load(self, path):
        dcp.load(state := self.state(), checkpoint_id=path)
        set_state_dict(
            self.model, self.optimizers, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )

    def weights(self):
        return {n: getattr(p, "full_tensor", p.clone)().detach() for n, p in self.model.named_parameters()}


class Zero:
    def __init__(self, stage, name, seed):
        model, optimizer = Model(seed), None
        config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0, "zero_allow_untested_optimizer": True}
        config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
        if name == "muon":
            rates = {"muon_lr": MUON["lr"], "adam_lr": ADAM["lr"], "torch_adam": True}
            config["optimizer"] = {"type": "Muon", "params": MUON | ADAM | rates}
            config["zero_optimization"]["reduce_scatter"] = False
        else:
            optimizer = OPTIMIZERS[name](model.parameters())
        self.engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        training(optimizer)

    def step(self, step):
        self.engine.backward(self.engine(step))
        self.engine.step()

    def save(self, path):
        self.engine.save_checkpoint(path)
        for script in path.glob("*.py") if dist.get_rank() == 0 else ():
            script.unlink()

    def load(self, path):
        assert self.engine.load_checkpoint(path)[0]

    def weights(self):
        named = self.engine.module.named_parameters()
        return {name: deepspeed.utils.safe_get_full_fp32_param(p).detach().clone() for name, p in named}


FRAMEWORKS = {"dcp": Torch, "zero1": partial(Zero, 1), "zero2": partial(Zero, 2), "zero3": partial(Zero, 3)}


def trained(job, first):
    for step in range(first, first + STEPS):
        job.step(step)
    return job.weights()


def save(cases):
    for case in cases:
        name, framework = case.name.split("-")
        now = trained(job := FRAMEWORKS[framework](name, 0), 0)
        job.save(case / "checkpoint")
        truth = {f"model/{n}": w for n, w in now.items()} | {f"next/{n}": w for n, w in trained(job, STEPS).items()}
        if dist.get_rank() == 0:
            save_file(truth, case / "truth.safetensors")
    return True


def resume(runs, results):
    """Records how far the next steps are from the uninterrupted run's, as a share of those."""
    for label, (case, checkpoint, framework, _) in runs.items():
        job, truth = FRAMEWORKS[framework](Path(case).name.split("-")[0], 1), load_file(Path(case, "truth.safetensors"))
        job.load(checkpoint)
        assert all(torch.equal(weight, truth[f"model/{name}"]) for name, weight in job.weights().items()), label
        moved = {name: truth[f"next/{name}"] - truth[f"model/{name}"] for name in job.weights()}
        gaps = ((w - truth[f"next/{name}"]).norm() / moved[name].norm() for name, w in trained(job, STEPS).items())
        gap = float(max(gaps))
        if dist.get_rank() == 0:
            with results.open("a") as file:
                print(json.dumps([label, gap]), file=file)
    return True


if __name__ == "__main__":
    mode, path, *names = sys.argv[1:]
    if mode == "save":
        names = names or [f"{name}-{framework}" for name in OPTIMIZERS for framework in ("dcp", "zero2")]
        sys.exit(not launch(partial(save, [Path(path, name) for name in names]), 2))
    runs = json.loads(Path(path).read_text())
    for ranks in sorted({run[3] for run in runs.values()}):
        own = {label: run for label, run in runs.items() if run[3] == ranks}
        if not launch(partial(resume, own, Path(f"{path}.results")), ranks):
            sys.exit(1)
