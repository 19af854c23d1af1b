"""Runs converted models of the families that list their blocks. Prints {name: [exit code, output]} as its last line.

    family_job.py JOBS.json

Each job has a `checkpoint`, the `launch` settings that its conversion printed, a `truth` file and a `way`:

- `start`: the printed command line builds the model, whose logits must be the truth's. It then trains, and saves to
  `save`, with a truth file there of its state, its logits and its next losses.
- `resume`: the job loads such a save. Its state must be that truth's bit for bit, and its next losses must follow.
- `bridge`: Megatron Bridge's provider builds the model from `run_config.yaml`. Its logits must be the truth's, and it
  saves the model and its own config to `save`.

`layers` is `local`, or else Transformer Engine's specs are built from stand-ins.
"""

# ruff: noqa: E402
import contextlib
import io
import json
import shlex
import sys
from functools import partial
from pathlib import Path

import modern_shims
from spec import launch, prepare_environment

prepare_environment()
modern_shims.before_import_hybrid()

import cpu_shim

# isort: split
import bridge_model
import engine_shim
import torch
import training_run
from any_job import Job
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.utils import unwrap_model
from run import from_all_ranks, report, same_bits
from safetensors.torch import load_file, save_file

# What a CPU needs, and what a user adds. None of it describes the model.
ON_CPU = """--distributed-backend gloo --no-persist-layer-norm --no-rope-fusion --no-gradient-accumulation-fusion
--no-masked-softmax-fusion --no-bias-swiglu-fusion --no-bias-gelu-fusion --no-bias-dropout-fusion --no-one-logger
--gdn-kernel-backend torch --moe-token-dispatcher-type alltoall --moe-router-load-balancing-type none --mock-data
--eval-iters 0 --eval-interval 1000 --train-iters 20 --seq-length 16 --save-interval 1000"""
SCHEDULE = """--global-batch-size 4 --lr 0.01 --min-lr 0.001 --lr-warmup-iters 1 --lr-decay-style cosine
--weight-decay 0.1 --use-distributed-optimizer"""
KERNELS = """apply_rope_fusion gradient_accumulation_fusion masked_softmax_fusion bias_activation_fusion
persist_layer_norm moe_permute_fusion moe_grouped_gemm"""


def agrees(what, logits, expected):
    error = (logits[:, : expected.shape[1], : expected.shape[2]] - expected).abs().mean() / expected.abs().mean()
    report(f"{what}: relative mean error {error:.3g}")
    return bool(error < 1e-4)


def real_job(task, *more):
    line = [word for word in shlex.split(task["line"]) if word != "--sequence-parallel"]
    layers = ["--transformer-impl", task["layers"]] if task.get("layers") else []
    return training(Job([*SCHEDULE.split(), *line, *ON_CPU.split(), *layers, *more]))


def training(job):
    """Without sequence parallelism, which needs a GPU, an MoE layer runs only if it is told that it does not train."""
    for module in job.chunks[0].modules():
        module.training = not isinstance(module, MoELayer)
    return job


def logits_of(job, tokens):
    """Returns the whole logits on every rank, and those of the MTP layer if there is one."""
    model, seen = unwrap_model(job.chunks[0]).eval(), []
    has_mtp = getattr(model, "mtp_process", False)
    hook = (
        model.mtp.layers[0].final_layernorm.register_forward_hook(lambda *call: seen.append(call[2]))
        if has_mtp
        else None
    )
    with torch.no_grad():
        own = job.run(torch.cat([tokens, tokens[:, :1]], 1), False)
        own += [model.output_layer(hidden)[0].transpose(0, 1) for hidden in seen]
    training(job)
    hook and hook.remove()
    shards = [shard for shard in from_all_ranks(own) if shard][: parallel_state.get_tensor_model_parallel_world_size()]
    return [torch.cat(parts, -1).float() for parts in zip(*shards, strict=True)]


def start(task):
    job, truth, folder = real_job(task, "--save", task["save"]), load_file(task["truth"]), Path(task["save"])
    training_run.load(job.parts, task["checkpoint"])
    tokens = truth["probe/input_ids"]
    expected = {key: truth[key] for key in ("probe/logits", "probe/mtp_logits") if key in truth}
    verdicts = [agrees(key, own, expected[key]) for key, own in zip(expected, logits_of(job, tokens), strict=True)]
    for _ in range(2):
        job.step(True)
    state = job.gather() | {"probe/input_ids": tokens, "probe/logits": logits_of(job, tokens)[0].contiguous()}
    training_run.save(job.parts, job.iteration, job.iteration * 4)
    state["probe/losses"] = torch.tensor([job.step(True) for _ in range(2)])
    if torch.distributed.get_rank() == 0:
        save_file(state, folder.parent / f"{folder.name}.safetensors")
    return all(verdicts)


def resume(task):
    job, truth = real_job(task), load_file(task["truth"])
    job.iteration, live = training_run.load(job.parts, task["checkpoint"]), job.gather()
    step = job.iteration

    def is_right(key):
        own, expected = live[key], truth[key].to(live[key].dtype)
        # Only this weight goes through a sum with 1 on its way, in float32.
        is_shifted = task.get("shifted") and key.startswith(("model/", "master/")) and key.endswith(task["shifted"])
        return torch.allclose(own, expected, rtol=0, atol=2**-23) if is_shifted else same_bits(own, expected)

    keys = {key for key in truth if not key.startswith("probe/") and (task.get("mtp", True) or "/mtp." not in key)}
    wrong = sorted(keys ^ live.keys()) + sorted(key for key in keys & live.keys() if not is_right(key))
    gap = (torch.tensor([job.step(True) for _ in range(2)]) - truth["probe/losses"]).abs().max()
    report(f"{len(keys)} tensors, {len(wrong)} differ {wrong[:6]}; next losses off by {gap:.2g}")
    return not wrong and step == 2 and bool(gap < task["tolerance"])


def bridge(task):
    provider, truth = bridge_model.provider_of(task["checkpoint"]), load_file(task["truth"])
    vars(provider).update(
        dict.fromkeys(KERNELS.split(), False), gdn_kernel_backend="torch", use_cpu_initialization=True
    )
    provider.finalize()
    parallel_state.initialize_model_parallel(provider.tensor_model_parallel_size)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    model, step = bridge_model.built(provider), next(Path(task["checkpoint"]).glob("*/run_config.yaml")).parent
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    loaded = dist_checkpointing.load(model.sharded_state_dict(metadata=metadata), str(step))
    model.load_state_dict({key: loaded[key] for key in model.state_dict() if key in loaded}, strict=False)

    tokens = truth["probe/input_ids"]
    images = {key: truth[f"probe/{key}"] for key in ("pixel_values", "image_grid_thw") if f"probe/{key}" in truth}
    with torch.no_grad():
        positions = None if "image_grid_thw" in images else torch.arange(16)[None]
        own = model.eval()(input_ids=tokens, position_ids=positions, attention_mask=None, **images)
    own = own[0] if isinstance(own, tuple) else own
    bridge_model.save(provider, model.sharded_state_dict(metadata=metadata), Path(task["save"]))
    return agrees("probe/logits", torch.cat(from_all_ranks(own), -1).float(), truth["probe/logits"])


WAYS = {"start": start, "resume": resume, "bridge": bridge}


def main(jobs):
    cpu_shim.use_group_step_adam()
    modern_shims.mla()
    modern_shims.yarn()
    modern_shims.delta_net()
    results, tasks = {}, json.loads(jobs.read_text())
    for name, task in sorted(tasks.items(), key=lambda item: item[1].get("layers") != "local"):
        # The local layers have had their turn. What is done here is done once for all the forks.
        if task.get("layers") != "local":
            engine_shim.install()
        if task["way"] == "bridge":
            bridge_model.import_providers()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            results[name] = [launch(partial(WAYS[task["way"]], task), task["ranks"]), output.getvalue()]
    print(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
