"""Save the ZeRO jobs of `fixtures/opaque/`: optimizers that keep more than plain values by element.

python save_unusual.py OUT [JOB ...]
"""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path

from ds_launch import launch  # isort: skip

import bitsandbytes
import deepspeed
import torch
import transformers

RANKS, STEPS = 2, 3
JOBS = {
    "zero2-bnb-8bit": (2, partial(bitsandbytes.optim.AdamW8bit, lr=0.01, min_8bit_size=256)),
    "zero3-bnb-32bit": (3, partial(bitsandbytes.optim.AdamW32bit, lr=0.01)),
    "zero1-adafactor": (1, partial(transformers.Adafactor, lr=0.01, relative_step=False)),
    "zero2-ademamix": (2, partial(bitsandbytes.optim.AdEMAMix8bit, lr=0.01, min_8bit_size=256)),
    "zero3-lamb": (3, partial(bitsandbytes.optim.LAMB, lr=0.01)),
}


def save(folder: Path, stage: int, optimizer_class: partial) -> bool:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 12))
    optimizer = optimizer_class(model.parameters())
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000},
        "zero_allow_untested_optimizer": True,
    }
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)
    torch.manual_seed(engine.global_rank)
    for _ in range(STEPS):
        engine.backward(engine(torch.randn(4, 16).bfloat16()).square().mean())
        engine.step()
    engine.save_checkpoint(folder)
    return True


if __name__ == "__main__":
    for name in sys.argv[2:] or JOBS:
        folder = Path(sys.argv[1]) / name
        if not launch(partial(save, folder, *JOBS[name]), RANKS):
            sys.exit(f"{name} failed")
        for script in folder.glob("*.py"):
            script.unlink()
