"""Megatron-Core 0.21 on CPU, with any Megatron flags.

    modern_job.py save   CASE            --ranks 2 [--preset P ...] -- <Megatron flags>
    modern_job.py resume CASE --from DIR --ranks 2 [--preset P ...] -- <Megatron flags>

The truth is gathered from memory. Where each local element belongs is asked of the model's own
sharded state dict, by sending element numbers through it, so no table of layers is needed.
"""

import argparse
import faulthandler
import json
import os
import sys
import zlib
from pathlib import Path

from spec import launch, prepare_environment

BASE = """--distributed-backend gloo --num-layers 2 --hidden-size 16 --ffn-hidden-size 24
--num-attention-heads 4 --seq-length 16 --max-position-embeddings 16 --tokenizer-type NullTokenizer
--vocab-size 64 --make-vocab-size-divisible-by 8 --micro-batch-size 1 --global-batch-size 4 --seed 1234
--train-iters 20 --lr-warmup-iters 2 --lr 0.01 --min-lr 0.001 --lr-decay-style cosine --weight-decay 0.1
--adam-beta2 0.95 --clip-grad 1.0 --bf16 --hidden-dropout 0 --attention-dropout 0 --transformer-impl local
--no-persist-layer-norm --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-rope-fusion
--no-bias-swiglu-fusion --no-bias-gelu-fusion --no-bias-dropout-fusion --no-one-logger --mock-data
--eval-iters 0 --eval-interval 1000 --save checkpoint --save-interval 1000 --normalization RMSNorm --swiglu
--disable-bias-linear --position-embedding-type rope --untie-embeddings-and-output-weights"""
PRESETS = {
    "dist": "--use-distributed-optimizer",
    "gqa": "--group-query-attention --num-query-groups 2",
    "mla": """--multi-latent-attention --q-lora-rank 8 --kv-lora-rank 12 --qk-head-dim 6
        --qk-pos-emb-head-dim 4 --v-head-dim 6 --qk-layernorm --rope-type rope""",
    "moe": """--num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 8
        --moe-token-dispatcher-type alltoall --moe-router-load-balancing-type none""",
    "v3": """--moe-shared-expert-intermediate-size 8 --moe-layer-freq [0,1] --moe-router-score-function sigmoid
        --moe-router-enable-expert-bias --moe-router-bias-update-rate 0.01 --moe-router-dtype fp32
        --moe-router-topk-scaling-factor 2.5""",
    "mtp": "--mtp-num-layers 1",
    "mamba": """--num-layers 4 --hybrid-layer-pattern M*M- --spec modern_shims STACK --mamba-state-dim 4
        --mamba-head-dim 4 --mamba-num-groups 2""",
    "gdn": """--num-layers 4 --hybrid-layer-pattern G-*- --spec modern_shims STACK --gdn-kernel-backend torch
        --linear-key-head-dim 4 --linear-value-head-dim 4 --linear-num-key-heads 2 --linear-num-value-heads 4""",
}


def leaves(node):
    if isinstance(node, dict):
        node = list(node.values())
    if isinstance(node, (list, tuple)):
        for child in node:
            yield from leaves(child)
    else:
        yield node


class Job:
    """One rank of a real Megatron job. Torch and Megatron are imported below, after the shims that must come first."""

    def __init__(self, flags):
        self.chunks, self.optimizer, self.scheduler = self.parts = training_run.set_up(flags)
        settings = get_model_config(self.chunks[0])
        settings.grad_scale_func = self.optimizer.scale_loss
        settings.finalize_model_grads_func = finalize_model_grads
        self.iteration = 0

    def places(self):
        """(tensor, key, global shape, local element numbers, global element numbers)"""
        from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory

        for module in unwrap_model(self.chunks):
            sharded = module.sharded_state_dict(
                metadata={"dp_cp_group": mpu.get_data_parallel_group(with_context_parallel=True)}
            )
            for name, tensor in module.state_dict(keep_vars=True).items():
                if not torch.is_tensor(tensor) or name not in sharded or name.endswith("_extra_state"):
                    continue
                entry, numbers = sharded[name], torch.arange(tensor.numel()).view(tensor.shape)
                if isinstance(entry, ShardedTensorFactory):
                    parts = [(p, p.data) for p in leaves(entry.build_fn(entry.key, numbers, entry.replica_id, None))]
                else:
                    parts = [(entry, numbers)]
                for part, local in parts:
                    shape = torch.Size(part.global_shape)
                    sizes = (1,) * part.prepend_axis_num + tuple(part.local_shape)
                    box = tuple(slice(o, o + n) for o, n in zip(part.global_offset, sizes, strict=True))
                    yield (
                        tensor,
                        part.key,
                        shape,
                        local.flatten(),
                        torch.arange(shape.numel()).view(shape)[box].flatten(),
                    )

    def randomize(self, seed):
        with torch.no_grad():
            for tensor, key, shape, local, where in self.places():
                noise = 0.2 * torch.randn(
                    shape.numel(), generator=torch.Generator().manual_seed(zlib.crc32(key.encode()) + seed)
                )
                noise += "norm" in key and key.endswith("weight")
                tensor.view(-1)[local] = noise[where].to(tensor.dtype)
        self.optimizer.reload_model_params()

    def inner(self, optimizer=None):
        optimizer = optimizer or self.optimizer
        if hasattr(optimizer, "chained_optimizers"):
            return [leaf for child in optimizer.chained_optimizers for leaf in self.inner(child)]
        return [optimizer] if getattr(optimizer, "optimizer", None) is not None else []

    def shards(self):
        """For each parameter, where this rank's share of its optimizer state starts, and that share by role."""
        found = {}
        for outer in self.inner():
            if distributed := hasattr(outer, "model_float16_groups"):
                pairs = zip(
                    outer.model_float16_groups + outer.model_fp32_groups,
                    outer.shard_fp32_from_float16_groups + outer.shard_fp32_groups,
                    strict=True,
                )
            else:
                pairs = zip(
                    outer.float16_groups + outer.fp32_from_fp32_groups,
                    outer.fp32_from_float16_groups + outer.fp32_from_fp32_groups,
                    strict=True,
                )
            for params, masters in pairs:
                for param, master in zip(params, masters, strict=True):
                    state = {
                        k: v
                        for k, v in outer.optimizer.state.get(master, {}).items()
                        if torch.is_tensor(v) and v.shape == master.shape
                    }
                    start = outer._get_model_param_range_map(param)["param"].start if distributed else 0
                    found[param] = (start, {"master": master, **state})
        return found

    def gather(self):
        """Weights and optimizer state from the memory of all ranks, under the keys of a store."""
        shards, mine = self.shards(), []
        for tensor, key, shape, local, where in self.places():
            mine.append((f"model/{key}", shape, where.clone(), tensor.detach().flatten()[local]))
            start, state = shards.get(tensor, (0, {}))
            for kind, values in state.items():
                held = (local >= start) & (local < start + values.numel())
                mine.append((f"{kind}/{key}", shape, where[held], values.detach().flatten()[local[held] - start]))
        full = {}
        for key, shape, where, values in (share for own in from_all_ranks(mine) for share in own):
            full.setdefault(key, torch.zeros(shape, dtype=values.dtype)).view(-1)[where] = values
        return full

    def run(self, rows, training):
        positions, mask = torch.arange(16)[None], torch.ones(1, 1, 16, 16, dtype=torch.bool).triu(1)

        def finish(output):
            loss = output.float().mean()
            return loss, (loss if training else output).detach().clone()

        def forward(data, chunk):
            row = next(data)[None]
            extra = {"labels": row[:, 1:], "loss_mask": torch.ones(1, 16)} if training else {}
            return chunk(row[:, :-1], positions, mask, **extra), finish

        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(rows) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(rows),
            seq_length=16,
            micro_batch_size=1,
            forward_only=not training,
        )

    def step(self, forward):
        """Without `forward` the gradients are noise, for layers whose kernels need a GPU."""
        rows = torch.randint(64, (4, 17), generator=torch.Generator().manual_seed(self.iteration))
        losses = []
        while get_rerun_state_machine().should_run_forward_backward(None):
            for chunk in self.chunks:
                chunk.zero_grad_buffer()
            self.optimizer.zero_grad()
            if forward:
                losses = self.run(rows.chunk(mpu.get_data_parallel_world_size())[mpu.get_data_parallel_rank()], True)
                continue
            for tensor, key, shape, local, where in self.places():
                if hasattr(tensor, "main_grad"):
                    seed = torch.Generator().manual_seed(zlib.crc32(key.encode()) + self.iteration)
                    tensor.main_grad.view(-1)[local] = (0.001 * torch.randn(shape.numel(), generator=seed))[where].to(
                        tensor.main_grad.dtype
                    )
        assert self.optimizer.step()[0]
        self.scheduler.step(increment=4)
        self.iteration += 1
        return sum(from_all_ranks(sum(map(float, losses)) * (mpu.get_tensor_model_parallel_rank() == 0))) / 4

    def groups(self):
        keep = ("lr", "max_lr", "min_lr", "weight_decay", "wd_mult", "betas", "eps", "step", "momentum")
        seen = {
            json.dumps({k: g[k] for k in keep if k in g}, default=float)
            for o in self.inner()
            for g in o.optimizer.param_groups
            if g["params"]
        }
        return sorted(set().union(*from_all_ranks(seen)))


def work():
    faulthandler.dump_traceback_later(25)  # shows where a rank hangs
    os.chdir(options.case)
    job, forward = Job(flags), not options.no_forward
    if options.mode == "save":
        truth = {}
        if not (options.no_truth or options.keep_init):
            job.randomize(0)
        losses = [job.step(forward) for _ in range(3)]
        if not options.no_truth:
            truth = job.gather()
        if options.probe:
            rows = torch.randint(64, (2, 17), generator=torch.Generator().manual_seed(999))
            job.chunks[0].eval()
            with torch.no_grad():
                truth |= {
                    "probe/logits": torch.cat(job.run(rows, False)).float(),
                    "probe/input_ids": rows[:, :-1].contiguous(),
                }
            job.chunks[0].train()
        groups = job.groups()
        training_run.save(job.parts, job.iteration, job.iteration * 4)
        if options.verbose:
            report(f"module order: {[name for name, _ in unwrap_model(job.chunks)[0].named_parameters()]}")
        after = [job.step(forward) for _ in range(3)]
        if torch.distributed.get_rank() == 0:
            save_file(truth, "truth.safetensors")
            Path("case.json").write_text(
                json.dumps({"command": command, "next_losses": after, "groups": groups}, indent=1)
            )
        report(f"saved; losses {[round(x, 4) for x in losses + after]}")
        return True
    case, truth = json.loads(Path("case.json").read_text()), load_file("truth.safetensors")
    if not options.no_truth:
        job.randomize(77)
    job.iteration = training_run.load(job.parts, source, options.finetune)
    live = {} if options.no_truth else job.gather()
    keys = [
        k
        for k in live.keys() | truth.keys()
        if k.startswith("model/" if options.finetune else "") and not k.startswith("probe/")
    ]
    wrong = sorted(k for k in keys if k not in live or k not in truth or not same_bits(live[k], truth[k]))
    report(f"iteration {job.iteration}; {len(keys)} tensors, {len(wrong)} differ {wrong[:6]}")
    groups = job.groups()
    if groups != case["groups"]:
        report(f"groups are {groups}, were {case['groups']}")
    losses = [job.step(forward) for _ in range(3)]
    gap = max(abs(a - b) for a, b in zip(losses, case["next_losses"], strict=True))
    report(f"next losses {[round(x, 4) for x in losses]} off by {gap:.2g}")
    passed = not wrong and (options.finetune or (gap < 0.01 and groups == case["groups"]))
    report("PASS" if passed else "FAIL")
    return passed


if __name__ == "__main__":
    command = sys.argv[1:]
    cut = command.index("--") if "--" in command else len(command)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=("save", "resume"))
    parser.add_argument("case", type=Path)
    parser.add_argument("--from", dest="source", type=Path)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--preset", nargs="*", default=[], choices=PRESETS)
    parser.add_argument("--shim", nargs="*", default=[], help="functions of modern_shims.py to call")
    for switch in ("keep-init", "no-forward", "no-truth", "finetune", "probe", "verbose"):
        parser.add_argument(f"--{switch}", action="store_true")
    options = parser.parse_args(command[:cut])
    flags = " ".join([BASE, *(PRESETS[p] for p in options.preset)]).split() + command[cut + 1 :]
    source = str((options.source or options.case / "checkpoint").resolve())
    options.case.mkdir(exist_ok=True)
    prepare_environment()
    import modern_shims

    for shim in options.shim:
        getattr(modern_shims, f"before_import_{shim}", lambda: None)()
    import cpu_shim
    import torch
    import training_run
    from megatron.core import parallel_state as mpu
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.rerun_state_machine import get_rerun_state_machine
    from megatron.core.utils import get_model_config, unwrap_model
    from run import from_all_ranks, report, same_bits
    from safetensors.torch import load_file, save_file

    cpu_shim.use_group_step_adam()
    for shim in options.shim:
        getattr(modern_shims, shim, lambda: None)()
    sys.exit(launch(work, options.ranks, options.verbose))
