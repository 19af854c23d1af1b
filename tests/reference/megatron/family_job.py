"""Runs converted models of the families that list their blocks. Prints {name: [exit code, output]} as its last line.

    family_job.py JOBS.json

Each job has a `checkpoint`, a `truth` file and a `way`:

- `start`: the model's logits must be the truth's. It then trains, and saves to
  `save`, with a truth file there of its state, its logits and its next losses.
- `resume`: the job loads such a save. Its state must be that truth's bit for bit, and its next losses must follow.

The job is Megatron-LM's, built by the command `line`. With `bridge` it is Megatron Bridge's, built from
`run_config.yaml` and the changes in `provider`.
`layers` is `local`, or else Transformer Engine's specs are built from stand-ins.
"""

# ruff: noqa: E402
import contextlib
import gc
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
import bridge_run
import engine_shim
import torch
import training_run
from any_job import Job
from megatron.core import parallel_state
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
IMAGES, FIRST_IMAGE_TOKEN = ("pixel_values", "image_grid_thw"), 60


def agrees(what, logits, expected):
    error = (logits[:, : expected.shape[1], : expected.shape[2]] - expected).abs().mean() / expected.abs().mean()
    report(f"{what}: relative mean error {error:.3g}")
    return bool(error < 1e-4)


class MegatronJob(Job):
    def __init__(self, task, truth):
        line = [word for word in shlex.split(task["line"]) if word != "--sequence-parallel"]
        line += ["--transformer-impl", task["layers"]] if task.get("layers") else []
        line += ["--save", task["save"]] if "save" in task else []
        super().__init__([*SCHEDULE.split(), *line, *ON_CPU.split()])
        self.iteration = training_run.load(self.parts, task["checkpoint"])

    def save(self, _):
        training_run.save(self.parts, self.iteration, self.iteration * 4)


class BridgeJob(Job):
    """A model that sees has the truth's image in every row."""

    def __init__(self, task, truth):
        self.trainer, parts = bridge_run.set_up(task["checkpoint"], task.get("provider", {}))
        super().__init__(None, parts)
        self.iteration = bridge_run.load(self.trainer, parts, weights_only=task["way"] == "start")
        self.probe = truth["probe/input_ids"]
        self.images = {key: truth[f"probe/{key}"] for key in IMAGES if f"probe/{key}" in truth}

    def forward(self, chunk, tokens, **targets):
        if not self.images:
            return super().forward(chunk, tokens, **targets)
        tokens = torch.where(self.probe < FIRST_IMAGE_TOKEN, tokens % FIRST_IMAGE_TOKEN, self.probe)
        positions = None if "image_grid_thw" in self.images else torch.arange(16)[None]
        output = chunk(input_ids=tokens, position_ids=positions, attention_mask=None, **self.images, **targets)
        return output[0] if isinstance(output, tuple) else output

    def save(self, folder):
        bridge_run.save(self.trainer, self.parts, folder, self.iteration)


def loaded(task):
    truth = load_file(task["truth"])
    return training((BridgeJob if task.get("bridge") else MegatronJob)(task, truth)), truth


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
    job, truth = loaded(task)
    tokens = truth["probe/input_ids"]
    expected = {key: truth[key] for key in ("probe/logits", "probe/mtp_logits") if key in truth}
    if "probe/pixel_values" in truth:  # the truth of its MTP layer was taken without the image
        expected.pop("probe/mtp_logits", None)
    verdicts = [agrees(key, own, expected[key]) for key, own in zip(expected, logits_of(job, tokens), strict=True)]
    for _ in range(2):
        job.step(True)
    state = job.gather() | {key: tensor for key, tensor in truth.items() if "logits" not in key}
    state["probe/logits"] = logits_of(job, tokens)[0].contiguous()
    job.save(task["save"])
    state["probe/losses"] = torch.tensor([job.step(True) for _ in range(2)])
    if torch.distributed.get_rank() == 0:
        save_file(state, task["save"] + ".safetensors")
    return all(verdicts)


def resume(task):
    job, truth = loaded(task)
    step, live = job.iteration, job.gather()

    def is_right(key):
        own, expected = live[key], truth[key].to(live[key].dtype)
        # Only this weight goes through a sum with 1 on its way, in float32.
        is_shifted = task.get("shifted") and key.startswith(("model/", "master/")) and key.endswith(task["shifted"])
        return torch.allclose(own, expected, rtol=0, atol=2**-23) if is_shifted else same_bits(own, expected)

    keys = {key for key in truth if not key.startswith("probe/") and (task.get("mtp", True) or "mtp." not in key)}
    wrong = sorted(keys ^ live.keys()) + sorted(key for key in keys & live.keys() if not is_right(key))
    gap = (torch.tensor([job.step(True) for _ in range(2)]) - truth["probe/losses"]).abs().max()
    report(f"{len(keys)} tensors, {len(wrong)} differ {wrong[:6]}; next losses off by {gap:.2g}")
    return not wrong and step == 2 and bool(gap < task["tolerance"])


WAYS = {"start": start, "resume": resume}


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
        if task.get("bridge"):
            bridge_run.import_bridge()
        gc.freeze()  # or each collection in each fork walks all that was imported, and so copies it
        with contextlib.redirect_stdout(io.StringIO()) as output:
            results[name] = [launch(partial(WAYS[task["way"]], task), task["ranks"]), output.getvalue()]
    print(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
