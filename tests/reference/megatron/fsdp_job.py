"""Megatron 0.21 with or without Megatron-FSDP. It takes one job a line on its input, so that it is imported once.

    {"out": DIR, "flags": "...", "ranks": 1, "load": DIR}

Flags may be presets, and `without--FLAG` takes one of modern_job.py's away.
A job loads, or else trains three steps and saves to DIR/checkpoint. On one rank it then writes its memory, by module
name, to DIR/truth.safetensors. Its next three losses go to DIR/case.json, and `exit STATUS` ends its output.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path

import modern_shims
from modern_job import BASE, PRESETS
from spec import launch, prepare_environment

PRESETS = PRESETS | {
    "fsdp": """--use-megatron-fsdp --ckpt-format fsdp_dtensor --data-parallel-sharding-strategy optim_grads_params""",
}


def memory(job):
    """Masters and moments by module name. Under Megatron-FSDP the weights are the masters."""
    found, optimizers = {}, [outer.optimizer for outer in job.inner()]
    shards = None if get_args().use_megatron_fsdp else job.shards()
    for name, parameter in job.chunks[0].named_parameters():
        state = shards[parameter][1] if shards else {"master": parameter, **optimizers[0].state[parameter]}
        for role, values in state.items():
            local = values.to_local() if hasattr(values, "to_local") else values
            found[f"{role}/{name.replace('module.', '')}"] = local.detach().reshape(parameter.shape).clone()
    return found


def start_moments(optimizer):
    """A rank with none of a parameter's rows would have no state for it, and miss the collectives of a save or load."""
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        optimizer.state[parameter] = {role: torch.zeros_like(parameter) for role in ("exp_avg", "exp_avg_sq")}


def work(order):
    words = " ".join(PRESETS.get(word, word) for word in order["flags"].split()).split()
    base = [word for word in BASE.split() if f"without{word}" not in words]
    if "--use-megatron-fsdp" in words:
        del os.environ["CUDA_DEVICE_MAX_CONNECTIONS"]
    os.chdir(order["out"])
    job = Job([*base, *(word for word in words if not word.startswith("without"))])
    if "--use-megatron-fsdp" in words:
        start_moments(job.inner()[0].optimizer)
    if "load" in order:
        job.iteration = training_run.load(job.parts, order["load"])
    else:
        for _ in range(3):
            job.step(forward=True)
        training_run.save(job.parts, job.iteration, job.iteration * 4)
    if torch.distributed.get_world_size() == 1:
        save_file(memory(job), "truth.safetensors")
    case = {"step": job.iteration, "groups": job.groups(), "next_losses": [job.step(forward=True) for _ in range(3)]}
    if torch.distributed.get_rank() == 0:
        Path("case.json").write_text(json.dumps({"flags": order["flags"], **case}, indent=1))
    return True


if __name__ == "__main__":
    prepare_environment()
    modern_shims.before_import_hybrid()
    import cpu_shim
    import torch
    import training_run
    from any_job import Job
    from megatron.training import get_args
    from safetensors.torch import save_file

    cpu_shim.use_group_step_adam()
    for shim in (modern_shims.mla, modern_shims.mtp, modern_shims.hybrid):
        shim()
    for order in map(json.loads, sys.stdin):
        Path(order["out"]).mkdir(parents=True, exist_ok=True)
        print(f"\nexit {launch(partial(work, order), order.get('ranks', 1), limit_s=300)}", flush=True)
