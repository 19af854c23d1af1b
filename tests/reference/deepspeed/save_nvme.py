"""Runs `save.py` with the optimizer offloaded to NVMe.

    python save_nvme.py OUT --stage 3 --dp 2 ...

The swapper and the checkpoint are DeepSpeed's own. Ours: plain reads and writes in place of its libaio extension, and
a smaller least size of a swapped tensor, which is otherwise 1 MiB.
"""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import save

# isort: split
import deepspeed
import torch
from deepspeed.runtime.swap_tensor import optimizer_utils, partitioned_optimizer_swapper

LEAST_BYTES = 1024


class Handle:
    """Stands in for `aio_handle`. Each request is done at once."""

    def __init__(self, **_: object) -> None:
        self.done = 0

    def async_pread(self, buffer: torch.Tensor, path: str, offset: int = 0) -> int:
        buffer.data.copy_(torch.frombuffer(bytearray(Path(path).read_bytes()), dtype=buffer.dtype))
        self.done += 1
        return 0

    def async_pwrite(self, buffer: torch.Tensor, path: str, offset: int = 0) -> int:
        Path(path).write_bytes(buffer.detach().numpy().tobytes())
        self.done += 1
        return 0

    def wait(self) -> int:
        done, self.done = self.done, 0
        return done

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in LOCKED

    def new_cpu_locked_tensor(self, count: int, like: torch.Tensor) -> torch.Tensor:
        tensor = torch.empty(count, dtype=like.dtype)
        LOCKED[tensor.untyped_storage().data_ptr()] = tensor
        return tensor


LOCKED: dict[int, torch.Tensor] = {}


def initialize(*args: object, config: dict, start=deepspeed.initialize, **options: object) -> object:
    config = config | {"aio": {"block_size": LEAST_BYTES}, "zero_force_ds_cpu_optimizer": False}
    return start(*args, config=config, **options)


if __name__ == "__main__":
    partitioned_optimizer_swapper.AsyncIOBuilder = lambda: SimpleNamespace(
        load=lambda: SimpleNamespace(aio_handle=Handle)
    )
    optimizer_utils.MIN_AIO_BYTES, deepspeed.initialize = LEAST_BYTES, initialize
    with tempfile.TemporaryDirectory() as swap:
        zero = {"offload_optimizer": {"device": "nvme", "nvme_path": swap}, "sub_group_size": 600}
        sys.exit(save.main([*sys.argv[1:], "--zero", json.dumps(zero)]))
