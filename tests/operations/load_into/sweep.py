"""Loads fixtures on three gloo ranks: `sweep.py SCRATCH CASE...` writes `<rank>.json` there."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import ckpttool
from tests.corpus import case
from tests.reference.dcp import harness

RANKS = 3
LAYOUTS = {"rows": Shard(0), "columns": Shard(-1), "replicas": Replicate()}


def job(roles):
    """The state dict of an Adam job, or of one that only infers."""
    names = list(roles.get("exp_avg", ()))
    state = {name: {"step": torch.tensor(0.0), **{m: roles[m][name] for m in harness.MOMENTS}} for name in names}
    group = {"params": names, "lr": 0.1, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
    return {"model": roles["model"]} | ({"optimizer": {"state": state, "param_groups": [group]}} if names else {})


def loaded(source, mesh, layout):
    truth = {}
    for key, tensor in sorted(load_file(source.folder / "truth.safetensors").items()):
        truth.setdefault(key.partition("/")[0], {})[key.partition("/")[2]] = tensor
    truth["model"] |= truth.get("master", {})
    truth = {role: truth[role] for role in ("model", *harness.MOMENTS) if role in truth}

    def placed(tensor):
        return distribute_tensor(tensor, mesh, [layout if tensor.ndim else Replicate()], src_data_rank=None)

    def spread(make):
        return {role: {name: placed(make(tensor)) for name, tensor in own.items()} for role, own in truth.items()}

    state, expected = spread(lambda tensor: torch.full_like(tensor, 7)), spread(torch.clone)
    report = ckpttool.load_into(job(state), source.checkpoint)
    local = [
        {f"{r}/{n}": t.to_local() for r, own in side.items() for n, t in own.items()} for side in (state, expected)
    ]
    needed = sum(tensor.nbytes for own in truth.values() for tensor in own.values())
    return {"wrong": harness.differences(*local), "share": sum(report.bytes_by_rank) / needed}


def main(scratch, names):
    mesh, found = init_device_mesh("cpu", (RANKS,)), {}
    for name in names:
        found[name] = {way: loaded(case(name), mesh, layout) for way, layout in LAYOUTS.items()}
    (scratch / f"{dist.get_rank()}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    harness.launch(RANKS, main, Path(sys.argv[1]), sys.argv[2:])
