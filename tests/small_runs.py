"""A small model that torch really trains in this process, with a save every few steps."""

import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters, lr, betas=(0.9, 0.99)):
        super().__init__(parameters, {"lr": lr, "betas": betas})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                mean = self.state[weight].setdefault("exp_avg", torch.zeros_like(weight))
                weight -= group["lr"] * mean.lerp(weight.grad, 1 - group["betas"][0]).sign()
                mean.lerp_(weight.grad, 1 - group["betas"][1])


class SmallRun:
    def __init__(self, folder, optimizer=torch.optim.AdamW, dtype=torch.float32, seed=0, width=24, **settings):
        torch.manual_seed(seed)
        layers = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(3)))
        self.model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(40, width), "layers": layers}).to(dtype)
        self.optimizer = optimizer(self.model.parameters(), **{"lr": 1e-3} | settings)
        self.folder, self.step, self.scheduler = folder, 0, None
        folder.mkdir(exist_ok=True)

    def train(self, steps):
        for _ in range(steps):
            tokens = torch.randint(30, (8,))
            output = self.model["layers"](self.model["embed"](tokens)).float()
            torch.nn.functional.cross_entropy(output, tokens % 7).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            if self.scheduler:
                self.scheduler.step()
            self.step += 1
        return self

    def memory(self, slot, layer=1):
        weight = self.model["layers"][layer].weight
        return weight.data if slot == "weight" else self.optimizer.state[weight][slot]

    def save(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        state = {"model": model, "optimizer": optimizer, "step": self.step}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that there is no process group
            dcp.save(
                state | ({"scheduler": self.scheduler.state_dict()} if self.scheduler else {}), checkpoint_id=self.path
            )
        return self

    @property
    def path(self):
        return self.folder / f"step-{self.step}"

    def saves(self, count, every=5):
        for _ in range(count):
            self.train(every).save()
        return self


def spoiled_run(folder, after=2):
    """Saves at steps 5 to 25. Before the one at step 15, a second moment shrank in memory."""
    run = SmallRun(folder, betas=(0.9, 0.95)).saves(2).train(5)
    run.memory("exp_avg")[3, 4] = 0
    run.memory("exp_avg_sq")[3, 4] *= 1e-6
    return run.save().saves(after)
