"""A plain loop that saves with DCP, on FSDP2 if it has several ranks. The options are `Options`' fields."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import course
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM, MixtralForCausalLM  # noqa: F401

course.use_reference("field")
import tiny  # noqa: E402

# isort: split
import harness  # noqa: E402


@dataclass(frozen=True)
class Options:
    model: str = "llama"
    precision: str = "fp32"
    """`bf16` has moments of that type too. `autocast` and `fp16` keep float32 weights, the latter with a loss scale."""
    optimizer: str = "AdamW"
    settings: dict[str, Any] = field(default_factory=lambda: {"betas": (0.9, 0.95), "weight_decay": 0.1})
    lr: float = 1e-3
    schedule: str = "cosine"
    """Or `constant`, `one-cycle`, or `by hand`, which is a cosine that no save records."""
    clip: float | None = 1.0
    unfreeze: str = ""
    """How layer 0 joins halfway: `in place`, `new optimizer` or `from rate 0`."""


class Loop:
    def __init__(self, own: course.Course) -> None:
        self.options, self.step, self.total = Options(**own.options), 0, own.every * own.saves
        torch.manual_seed(0)
        config = AutoConfig.for_model(**tiny.config(self.options.model, {"vocab_size": course.VOCAB}))
        dtype = torch.bfloat16 if self.options.precision == "bf16" else torch.float32
        self.model = AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")
        if self.options.unfreeze in ("in place", "new optimizer"):
            self.model.model.layers[0].requires_grad_(False)
        for module in [*self.model.model.layers, self.model] if own.ranks > 1 else ():
            fully_shard(module, mesh=init_device_mesh("cpu", (own.ranks,)))
        # It starts too high, so that the first steps overflow and are skipped.
        self.scaler = torch.amp.GradScaler("cpu", 2.0**22, enabled=self.options.precision == "fp16")
        self._make_optimizer()

    def _factor(self, step: int) -> float:
        warmup = max(2, self.total // 2)
        return step / warmup if step < warmup else (1 + math.cos(math.pi * (step - warmup) / warmup)) / 2

    def _make_optimizer(self) -> None:
        options, late = self.options, list(self.model.model.layers[0].parameters())
        trained = [p for p in self.model.parameters() if p.requires_grad or options.unfreeze == "in place"]
        groups = [{"params": trained}]
        if options.unfreeze == "from rate 0":
            groups = [{"params": [p for p in trained if all(p is not own for own in late)]}, {"params": late}]
        self.optimizers = [getattr(torch.optim, options.optimizer)(groups, lr=options.lr, **options.settings)]
        shape = (lambda step: 1.0) if options.schedule == "constant" else self._factor
        held = [lambda step: shape(step) * (step > self.total // 2)] * (len(groups) - 1)
        self.scheduler = LambdaLR(self.optimizers[0], [shape, *held])
        if options.schedule == "one-cycle":
            self.scheduler = OneCycleLR(self.optimizers[0], options.lr, self.total + 1)

    def train(self) -> None:
        if self.step == self.total // 2 and self.options.unfreeze:
            self.model.requires_grad_(True)
            if self.options.unfreeze == "new optimizer":
                self._make_optimizer()
        rows = course.batch(self.step).chunk(dist.get_world_size())[dist.get_rank()]
        cast = {"autocast": torch.bfloat16, "fp16": torch.float16}.get(self.options.precision)
        with torch.autocast("cpu", cast, enabled=cast is not None):
            loss = self.model(input_ids=rows, labels=rows, use_cache=False).loss
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(optimizer := self.optimizers[0])
        if self.options.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.options.clip)
        self.scaler.step(optimizer)
        self.scaler.update()
        optimizer.zero_grad()
        self.scheduler.step()
        self.step += 1

    def _state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizers[0])
        state = {"model": model, "optimizer": optimizer, "step": self.step}
        state |= {"scheduler": self.scheduler.state_dict()} if self.options.schedule != "by hand" else {}
        return state | ({"scaler": self.scaler.state_dict()} if self.scaler.is_enabled() else {})

    def save(self, run: Path) -> None:
        dcp.save(self._state(), checkpoint_id=run / f"step-{self.step}")

    def load(self, run: Path) -> None:
        dcp.load(state := self._state(), checkpoint_id=next(run.iterdir()))
        set_state_dict(
            self.model, self.optimizers[0], model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        self.scheduler.load_state_dict(state["scheduler"])
        self.step = state["step"]


def launch(own: course.Course) -> bool:
    try:
        harness.launch(own.ranks, course.follow, own, Loop)
    except SystemExit as failure:
        print(failure, flush=True)
        return False
    return True


if __name__ == "__main__":
    course.main(launch)
