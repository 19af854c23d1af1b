"""Decides which back end a `--device` means."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from ckpttool.core.errors import UsageError
from ckpttool.engine.gather import Gatherer

AUTO = "auto"
GathererFactory = Callable[..., Gatherer]


def back_end(device: str, local_rank: int | None = None) -> GathererFactory:
    """Returns a maker of gatherers. `auto` is NumPy, until a GPU has been measured to beat it."""
    name = device.strip().lower()
    if name in (AUTO, "cpu"):
        return Gatherer
    if not re.fullmatch(r"cuda(:\d+)?|torch:cpu", name):
        raise UsageError(f"--device {device}: use auto, cpu, cuda, cuda:N or torch:cpu")
    torch = require_torch(f"--device {device}")
    from ckpttool.engine.cuda.gather import Slabs, TorchGatherer
    from ckpttool.engine.cuda.proof import proven_passes
    from ckpttool.engine.cuda.streams import require_device

    if name == "cuda" and local_rank is not None:
        # Slurm may show each task its own GPU alone.
        name = f"cuda:{local_rank % max(1, torch.cuda.device_count())}"
    slabs = Slabs(require_device(name.removeprefix("torch:")), threading.current_thread())
    return partial(TorchGatherer, slabs, partial(proven_passes, slabs))


def require_torch(needed_by: str) -> Any:
    try:
        import torch
    except ModuleNotFoundError as error:
        raise UsageError(f"{needed_by} needs PyTorch; install ckpttool's `torch` extra") from error
    return torch
