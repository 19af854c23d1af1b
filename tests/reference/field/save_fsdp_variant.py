"""Per-rank files of a toy model whose optimizer is not the usual one, with a truth that torch gathers by name."""

from __future__ import annotations

import argparse
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import tiny  # noqa: F401
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

# isort: split
import harness

VARIANTS = ("orig-params", "nested-frozen", "two-groups")


def main(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    rank, world = dist.get_rank(), dist.get_world_size()
    inner = nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 7))
    model: nn.Module = nn.Sequential(nn.Linear(5, 7), inner, nn.Linear(7, 3))
    mesh = init_device_mesh("cpu", (world,), mesh_dim_names=("fsdp",))
    if args.variant == "two-groups":
        fsdp.fully_shard(model, mesh=mesh)
        groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": n / 10} for n in (2, 1)]
    else:
        inner[1].requires_grad_(False)
        model = fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=partial(lambda_auto_wrap_policy, lambda_fn=lambda module: module in (inner, inner[1])),
            device_id=torch.device("cpu"),
            device_mesh=mesh,
            use_orig_params=args.variant == "orig-params",
        )
        groups = [{"params": list(model.parameters())}]
    optimizer = torch.optim.AdamW(groups)
    model(torch.randn(4, 5) + rank).square().sum().backward()
    optimizer.step()

    folder = args.out / "checkpoint"
    folder.mkdir(parents=True, exist_ok=True)
    sharded = fsdp.FullyShardedDataParallel.state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT)
    with nullcontext() if args.variant == "two-groups" else sharded:
        torch.save(model.state_dict(), folder / f"model_world_size_{world}_rank_{rank}.pt")
    torch.save(optimizer.state_dict(), folder / f"optim_world_size_{world}_rank_{rank}.pt")
    weights, moments = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    truth = {f"model/{name}": weight for name, weight in weights.items()}
    truth |= {f"{role}/{name}": own[role] for name, own in moments["state"].items() for role in harness.MOMENTS if own}
    if rank == 0:
        save_file({key: tensor.detach().clone() for key, tensor in truth.items()}, args.out / "truth.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("variant", choices=VARIANTS)
    parser.add_argument("--dp", type=int, default=3)
    arguments = parser.parse_args()
    harness.launch(arguments.dp, main, arguments)
