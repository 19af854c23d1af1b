"""Compare a checkpoint with the one that DeepSpeed saves straight after loading it (`resume.py --same-files`)."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Any

from ds_train import Run

# isort: split
import torch
import torch.distributed as dist


def outline(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Every leaf under its path: a tensor's dtype and shape, and any other value as it is."""
    if isinstance(value, torch.Tensor):
        yield path, (value.dtype, tuple(value.shape))
    elif isinstance(value, dict):
        if value and "param_shapes" in path:  # the order is the layout
            yield path, list(value)
        for key, part in value.items():
            yield from outline(part, f"{path}/{key}")
    elif isinstance(value, list | tuple):
        for index, part in enumerate(value):
            yield from outline(part, f"{path}/{index}")
    elif hasattr(value, "__dict__") and not isinstance(value, Enum):
        yield path, type(value)
        yield from outline(vars(value), path)
    elif value is not None:
        yield path, value


def leaves(folder: Path, round_robin: bool) -> dict[str, Any]:
    found = {}
    for file in folder.glob("*.pt"):
        saved = torch.load(file, weights_only=False)
        found[file.name] = sorted(saved)
        # The job's own configuration is no part of the layout. With round robin, DeepSpeed's slice mappings are wrong.
        saved.pop("ds_config", None)
        if round_robin:
            saved.get("optimizer_state_dict", {}).pop("param_slice_mappings", None)
        found.update(outline(saved, file.name))
    return found


def layout_problems(run: Run, folder: Path, client_state: dict[str, Any]) -> list[str]:
    """Collective. Only rank 0 reports."""
    scratch = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(scratch)
    run.engine.save_checkpoint(scratch[0], tag="again", client_state=dict(client_state))
    if dist.get_rank():
        return []
    round_robin = run.layout.zero.get("round_robin_gradients", False)
    given, native = leaves(folder, round_robin), leaves(Path(scratch[0], "again"), round_robin)
    shutil.rmtree(scratch[0])
    return [
        f"{path}: {given.get(path, 'nothing')}, where DeepSpeed saves {native.get(path, 'nothing')}"
        for path in sorted(given.keys() | native.keys())
        if given.get(path) != native.get(path)
    ]
