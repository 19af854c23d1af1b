"""Time `load_into` and `dcp.load` in turns, in one job on gloo: `time_load.py CHECKPOINT REPLICAS DP TP REPEAT`.

Prints, for the fastest call of each: the seconds, and the CPU seconds and the bytes read of all ranks together.
"""

from __future__ import annotations

import json
import re
import sys
import time
import zlib
from math import prod
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, zeros

from ckpttool import load_into

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests/reference/dcp"))
import harness


def blank(key: str, entry: Any, mesh: Any) -> Any:
    if not hasattr(entry, "size"):
        return None
    if not entry.size:
        return torch.zeros((), dtype=entry.properties.dtype)
    by_tp = Replicate() if len(entry.size) == 1 else Shard(1 if re.search("o_proj|down_proj", key) else 0)
    return zeros(entry.size, dtype=entry.properties.dtype, device_mesh=mesh, placements=[Replicate(), Shard(0), by_tp])


def counters() -> torch.Tensor:
    dist.barrier()
    read = int(Path("/proc/self/io").read_text().split()[1])
    return torch.tensor([time.perf_counter() / dist.get_world_size(), time.process_time(), read], dtype=torch.float64)


def main(folder: str, shape: tuple[int, ...], repeat: int) -> None:
    index, mesh = dcp.FileSystemReader(folder).read_metadata(), init_device_mesh("cpu", shape)
    flat = {key: blank(key, entry, mesh) for key, entry in index.state_dict_metadata.items()}
    local = [tensor.to_local() for tensor in flat.values() if isinstance(tensor, DTensor)]
    state = unflatten_state_dict(flat, index.planner_data)
    calls = {lambda: load_into(state, folder): [], lambda: dcp.load(state, checkpoint_id=folder): []}
    contents = set()
    for turn in range(repeat):
        for call, runs in calls.items():
            for tensor in local:
                tensor.zero_()
            before = counters()
            call()
            dist.all_reduce(spent := counters() - before)
            runs.append(spent.tolist())
            if turn == 0:
                contents.add(tuple(zlib.crc32(tensor.view(torch.uint8).numpy()) for tensor in local))
    assert len(contents) == 1, "the two have loaded different values"
    if dist.get_rank() == 0:
        print(json.dumps([min(runs) for runs in calls.values()]), flush=True)


if __name__ == "__main__":
    *degrees, times = map(int, sys.argv[2:])
    harness.launch(prod(degrees), main, sys.argv[1], tuple(degrees), times)
