"""Deal the planned files of a Llama 3 405B run among ranks, and write nothing: `plan_ranks.py dcp|megatron DP`."""

from __future__ import annotations

import gc
import sys

from scale_index import plan_405b

from ckpttool.engine.distributed.team import bytes_by_rank
from ckpttool.operations.write.commit import owners_of


def main(to: str, dp: int) -> None:
    gc.disable()
    plan = plan_405b(to, 126, dp)
    sizes = [file.size for file in plan.files]
    print(f"{len(sizes):,} files, {sum(sizes) / 1e12:.2f} TB, the largest {max(sizes) / 1e9:.2f} GB")
    for nodes in (8, 64):
        loads = bytes_by_rank(sizes, owners_of(plan, "out", ranks := 8 * nodes), ranks)
        spread = f"{min(loads) / 1e9:.2f} to {max(loads) / 1e9:.2f} GB"
        print(f"{nodes} nodes, {ranks} ranks: {spread} each, imbalance {max(loads) * ranks / sum(sizes) - 1:.1%}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
