"""Count what `load_into` reads in a job at DP 2 x TP 2 on gloo: `count_load.py CHECKPOINT TEMPLATE KEYS [COPY]`.

The job has those tensors of the DCP folder TEMPLATE that match KEYS. Prints the bytes that all ranks have read, and
those of the job's tensors. With COPY, the job then saves itself there with zstd.
"""

from __future__ import annotations

import re
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from time_load import blank, counters, harness
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.device_mesh import init_device_mesh

from ckpttool import load_into


def main(folder: str, template: str, keys: str, copy: str = "") -> None:
    index, mesh = dcp.FileSystemReader(template).read_metadata(), init_device_mesh("cpu", (1, 2, 2))
    flat = {key: blank(key, entry, mesh) for key, entry in index.state_dict_metadata.items() if re.search(keys, key)}
    dcp.load(values := {key: own for key, own in flat.items() if own is None}, checkpoint_id=template)
    state = unflatten_state_dict(flat | values, index.planner_data)
    for _ in range(2):  # the first also reads modules
        before = counters()
        load_into(state, folder, allow_unexpected="*", allow_loss="vocab")
        dist.all_reduce(spent := counters() - before)
    if dist.get_rank() == 0:
        print(int(spent[2]), sum(own.nbytes for own in flat.values() if isinstance(own, torch.Tensor)), flush=True)
    if copy:
        dcp.save(state, storage_writer=dcp.FileSystemWriter(copy, _extensions=[ZStandard()]))


if __name__ == "__main__":
    harness.launch(4, main, *sys.argv[1:])
