"""A tiny model under other optimizers than Adam, in torch and in DeepSpeed. Every rank sees the same batches.

A case is named OPTIMIZER-FRAMEWORK. In `dcp` the model is under FSDP2 if the optimizer runs there, and else whole on
each rank. `fsdp1` and `fsdp2` save one file for each rank, as verl does.

job.py save OUT [OPTIMIZER-FRAMEWORK ...]   writes the cases of fixtures/optimizers, on two ranks
job.py resume RUNS.json                     {label: [case, checkpoint, job, ranks]}; writes RUNS.json.results
"""

import json
import os
import sys
import typing
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "deepspeed"))
from ds_launch import launch  # isort: skip

import bitsandbytes
import deepspeed
import lion_pytorch
import schedulefree
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchao.optim
import typing_extensions
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from transformers.optimization import Adafactor

typing.override = typing_extensions.override  # the next package is written for Python 3.12
sys.path += [str(Path(os.environ["PYTHONPATH"]).with_name(name)) for name in ("megatron-muon", "shampoo")]
from emerging_optimizers.orthogonalized_optimizers import AdaptiveMuon  # noqa: E402
from emerging_optimizers.soap import SOAP  # noqa: E402
from pytorch_optimizer import ADOPT, GaLore, ScalableShampoo, ScheduleFreeAdamW, Shampoo  # noqa: E402

torch.compiler.set_stance("force_eager")

STEPS = 3
MUON = {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.01}
AS_THE_TRAINER = {"relative_step": False, "scale_parameter": False}
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.05, momentum=0.8, nesterov=True, weight_decay=0.01),
    "plainsgd": partial(torch.optim.SGD, lr=0.05, weight_decay=0.01),
    "nadam": partial(torch.optim.NAdam, weight_decay=0.01),
    "asgd": partial(torch.optim.ASGD, lr=0.05, lambd=0.5, t0=1, weight_decay=0.01),
    "adagrad": partial(torch.optim.Adagrad, lr_decay=0.1, weight_decay=0.01),
    "rmsprop": partial(torch.optim.RMSprop, momentum=0.5, weight_decay=0.01),
    "amsgrad": partial(torch.optim.AdamW, lr=0.01, betas=(0.9, 0.6), amsgrad=True, weight_decay=0.01),
    "lion": partial(lion_pytorch.Lion, lr=0.003, weight_decay=0.01),
    "schedulefree": partial(schedulefree.AdamWScheduleFree, lr=0.01, weight_decay=0.01, foreach=False),
    "muon": partial(torch.optim.Muon, **MUON),
    "normuon": partial(AdaptiveMuon, **MUON, nesterov=True, weight_decay_method="decoupled", moment2_method="normuon"),
    "adafactor": partial(torch.optim.Adafactor, weight_decay=0.01),
    # Under ZeRO it would clip each partition's update as a whole, so that no two world sizes take the same steps.
    "hfadafactor": partial(Adafactor, lr=0.01, beta1=0.9, weight_decay=0.01, clip_threshold=100.0, **AS_THE_TRAINER),
    "hfrelative": Adafactor,
    "soap": partial(SOAP, lr=0.01),
    "shampoo": partial(Shampoo, lr=0.01, momentum=0.9, weight_decay=0.01),
    # This one keeps its statistics inside objects of its own.
    "scalable": partial(ScalableShampoo, lr=0.01, start_preconditioning_step=1, preconditioning_compute_steps=1),
    "ao8": torchao.optim.AdamW8bit,
    "ao4": torchao.optim.AdamW4bit,
    "aofp8": torchao.optim.AdamWFp8,
    "bnb8": bitsandbytes.optim.AdamW8bit,
    "bnblion": partial(bitsandbytes.optim.Lion8bit, weight_decay=0.01),
    "plain": torch.optim.AdamW,
    "hollow": partial(torch.optim.AdamW, lr=0.01),
    # These have the slots of a known optimizer, and other entries in their groups.
    "adopt": partial(ADOPT, lr=0.01, weight_decay=0.01, weight_decouple=True),
    "galore": partial(GaLore, lr=0.01, weight_decay=0.01),
    "otherfree": partial(ScheduleFreeAdamW, lr=0.01, weight_decay=0.01, decoupling_c=20),
}
BY_ELEMENT = ("sgd", "plainsgd", "nadam", "asgd", "adagrad", "rmsprop", "amsgrad", "lion", "schedulefree")
UNDER_FSDP2 = (*BY_ELEMENT, "ao8", "ao4", "aofp8", "plain")
CASES = [f"{name}-{kind}" for name in (*BY_ELEMENT, "muon") for kind in ("dcp", "zero2")]
CASES += ["adafactor-dcp", "adafactor-zero0", "hfadafactor-dcp", "hfadafactor-zero2", "hfrelative-dcp", "normuon-dcp"]
CASES += ["soap-dcp", "soap-zero0", "ao8-dcp", "ao8-fsdp2", "ao8-zero2", "ao8-zero3", "ao4-dcp", "aofp8-dcp"]
CASES += ["bnb8-dcp", "bnb8-fsdp1", "bnb8-zero2", "bnblion-zero3"]
CASES += ["plainsgd-fsdp1", "plainsgd-fsdp2", "shampoo-dcp", "shampoo-zero0"]
ADAM = {"lr": 0.004, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.01}


class Model(torch.nn.Module):
    def __init__(self, seed, bias):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.up = torch.nn.Embedding(11, 6), torch.nn.Linear(6, 10, bias)
        self.mix, self.down = torch.nn.Linear(10, 7, bias), torch.nn.Linear(7, 6, bias)
        self.lm_head = torch.nn.Linear(6, 11, bias=False)

    def forward(self, step):
        tokens = torch.randint(11, (2, 40), generator=torch.Generator().manual_seed(step))
        logits = self.lm_head(self.down(self.mix(self.up(self.embed(tokens[0])).tanh()).tanh()))
        return torch.nn.functional.cross_entropy(logits, tokens[1])


class Wide(torch.nn.Module):
    """The libraries quantise the state of the matrix, and that of the vector only within a flat partition.

    Each has a loss of its own, so the steps of one do not depend on the other.
    """

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.weight, self.bias = torch.nn.Parameter(torch.randn(128, 64)), torch.nn.Parameter(torch.randn(512))

    def forward(self, step):
        generator = torch.Generator().manual_seed(step)
        return sum((p - torch.randn(p.shape, generator=generator)).square().mean() for p in (self.weight, self.bias))


class Hollow(Model):
    """Three of its parameters have no elements, as after pruning."""

    def __init__(self, seed):
        super().__init__(seed, bias=True)
        self.up.register_parameter("none", torch.nn.Parameter(torch.empty(0, 6)))
        self.mix.register_parameter("none", torch.nn.Parameter(torch.empty(3, 0)))
        self.down.register_parameter("none", torch.nn.Parameter(torch.empty(0)))

    def forward(self, step):
        return super().forward(step) + sum(own.none.sum() for own in (self.up, self.mix, self.down))


def model_for(name, seed):
    if name == "hollow":
        return Hollow(seed)
    return Wide(seed) if name.startswith(("ao", "bnb")) or name == "plain" else Model(seed, bias=name != "soap")


def training(optimizer):
    """Its own `train` would make empty states, and torch then makes none to load into."""
    for group in optimizer.param_groups if hasattr(optimizer, "train") else ():
        group["train_mode"] = True
    return optimizer


class Torch:
    def __init__(self, name, seed):
        self.model = fully_shard(model_for(name, seed)) if name in UNDER_FSDP2 else model_for(name, seed)
        if "muon" not in name:
            self.optimizers = [training(OPTIMIZERS[name](self.model.parameters()))]
            return
        matrices = [self.model.up.weight, self.model.mix.weight, self.model.down.weight]
        rest = [p for p in self.model.parameters() if not any(p is matrix for matrix in matrices)]
        self.optimizers = [OPTIMIZERS[name](matrices), torch.optim.AdamW(rest, **ADAM)]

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
        named = (item for item in self.model.named_parameters() if item[1].numel())
        return {n: getattr(p, "full_tensor", p.clone)().detach() for n, p in named}


class Fsdp2(Torch):
    def file(self, path, kind):
        return Path(path, f"{kind}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt")

    def save(self, path):
        path.mkdir(parents=True, exist_ok=True)
        torch.save(self.model.state_dict(), self.file(path, "model"))
        torch.save(self.optimizers[0].state_dict(), self.file(path, "optim"))

    def load(self, path):
        self.model.load_state_dict(torch.load(self.file(path, "model"), weights_only=False))
        self.optimizers[0].load_state_dict(torch.load(self.file(path, "optim"), weights_only=False))


class Fsdp1(Fsdp2):
    def __init__(self, name, seed):
        self.model = FullyShardedDataParallel(model_for(name, seed), device_id=torch.device("cpu"))
        FullyShardedDataParallel.set_state_dict_type(self.model, StateDictType.SHARDED_STATE_DICT)
        self.optimizers = [OPTIMIZERS[name](self.model.parameters())]

    def weights(self):
        with FullyShardedDataParallel.summon_full_params(self.model):
            return super().weights()


class Zero:
    def __init__(self, stage, name, seed):
        model, optimizer = model_for(name, seed), None
        config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0, "zero_allow_untested_optimizer": True}
        config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
        if name == "muon":
            rates = {"muon_lr": MUON["lr"], "adam_lr": ADAM["lr"], "torch_adam": True}
            config["optimizer"] = {"type": "Muon", "params": MUON | ADAM | rates}
            config["zero_optimization"]["reduce_scatter"] = False
        else:
            optimizer = OPTIMIZERS[name](model.parameters())
        self.engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        self.stage = stage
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
        named, whole = self.engine.module.named_parameters(), deepspeed.utils.safe_get_full_fp32_param
        named = (item for item in named if getattr(item[1], "ds_numel", item[1].numel()))
        return {name: (p if self.stage == 0 else whole(p)).detach().clone() for name, p in named}


FRAMEWORKS = {"dcp": Torch, "fsdp1": Fsdp1, "fsdp2": Fsdp2} | {f"zero{n}": partial(Zero, n) for n in range(4)}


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
    """Records how far each weight's next steps are from the uninterrupted run's, as a share of those."""
    for label, (case, checkpoint, kind, _) in runs.items():
        optimizer, framework = kind.split("-")
        job, truth = FRAMEWORKS[framework](optimizer, 1), load_file(Path(case, "truth.safetensors"))
        job.load(checkpoint)
        assert all(torch.equal(weight, truth[f"model/{name}"]) for name, weight in job.weights().items()), label
        moved = {name: truth[f"next/{name}"] - truth[f"model/{name}"] for name in job.weights()}
        gaps = {n: float((w - truth[f"next/{n}"]).norm() / moved[n].norm()) for n, w in trained(job, STEPS).items()}
        if dist.get_rank() == 0:
            with results.open("a") as file:
                print(json.dumps([label, gaps]), file=file)
    return True


if __name__ == "__main__":
    mode, path, *names = sys.argv[1:]
    if mode == "save":
        sys.exit(not launch(partial(save, [Path(path, name) for name in names or CASES]), 2))
    runs = json.loads(Path(path).read_text())
    for ranks in sorted({run[3] for run in runs.values()}):
        own = {label: run for label, run in runs.items() if run[3] == ranks}
        if not launch(partial(resume, own, Path(f"{path}.results")), ranks):
            sys.exit(1)
