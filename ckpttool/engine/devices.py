"""Decides which back end a `--device` means."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from functools import partial

from ckpttool.core.errors import UsageError
from ckpttool.engine.gather import Gatherer

AUTO = "auto"
GathererFactory = Callable[..., Gatherer]


def back_end(device: str, local_rank: int | None = None) -> GathererFactory:
    """Returns a maker of gatherers. `auto` is NumPy: no GPU has beaten it, as the bytes must cross the CPU anyway."""
    name = device.strip().lower()
    if name in (AUTO, "cpu"):
        return Gatherer
    if not re.fullmatch(r"cuda(:\d+)?|torch:cpu", name):
        raise UsageError(f"--device {device}: use auto, cpu, cuda, cuda:N or torch:cpu")
    try:
        from ckpttool.engine.cuda.gather import TorchGatherer
        from ckpttool.engine.cuda.lane import Lanes
        from ckpttool.engine.cuda.streams import require_device
    except ModuleNotFoundError as error:
        raise UsageError(f"--device {device} needs PyTorch; install ckpttool's `torch` extra") from error
    if name == "cuda" and local_rank is not None:
        import torch

        # Slurm may show each task its own GPU alone.
        name = f"cuda:{local_rank % max(1, torch.cuda.device_count())}"
    return partial(TorchGatherer, Lanes(require_device(name.removeprefix("torch:")), threading.current_thread()))
