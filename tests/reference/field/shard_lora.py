"""Save a LoRA case's model as per-rank FSDP2 files in verl's layout: `shard_lora.py OUT --case CASE --dp 3`.

The optimizer takes one step at a rate of zero, so that it has state and the weights stay the case's.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import tiny  # noqa: F401  (makes `harness` importable)
import torch
import torch.distributed as dist
import transformers
from peft import PeftModel
from torch.distributed.fsdp import fully_shard

# isort: split
import harness


def main(args: argparse.Namespace) -> None:
    base = transformers.AutoModelForCausalLM.from_pretrained(args.case / "base")
    model = PeftModel.from_pretrained(base, args.case / "checkpoint", is_trainable=True, autocast_adapter_dtype=True)
    fully_shard(model.float())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)
    model(harness.probe_tokens(base.config.vocab_size)).logits.sum().backward()
    optimizer.step()
    folder = args.out / "global_step_1/actor"
    folder.mkdir(parents=True, exist_ok=True)
    parts = {"model": model.state_dict(), "optim": optimizer.state_dict(), "extra_state": {"lr_scheduler": None}}
    for kind, state in parts.items():
        torch.save(state, folder / f"{kind}_world_size_{args.dp}_rank_{dist.get_rank()}.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--case", type=Path, required=True)
    parser.add_argument("--dp", type=int, default=2)
    arguments = parser.parse_args()
    harness.launch(arguments.dp, main, arguments)
