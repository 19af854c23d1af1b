"""A Megatron job with any layers. Import it after the shims.

Its state is gathered from memory. Where each local element belongs is asked of the model's own sharded state dict, by
sending element numbers through it, so no table of layers is needed.
"""

import json
import zlib

import torch
import training_run
from megatron.core import parallel_state as mpu
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.utils import get_model_config, unwrap_model
from run import from_all_ranks


def leaves(node):
    if isinstance(node, dict):
        node = list(node.values())
    if isinstance(node, (list, tuple)):
        for child in node:
            yield from leaves(child)
    else:
        yield node


class Job:
    """One rank of a real Megatron job."""

    def __init__(self, flags, parts=None):
        self.chunks, self.optimizer, self.scheduler = self.parts = parts or training_run.set_up(flags)
        settings = get_model_config(self.chunks[0])
        settings.grad_scale_func = self.optimizer.scale_loss
        settings.finalize_model_grads_func = finalize_model_grads
        self.iteration = 0

    def places(self):
        """(tensor, key, global shape, local element numbers, global element numbers)"""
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
        # NumPy's arrays pickle many times faster than torch's tensors.
        mine = [(key, shape, own.dtype, at.numpy(), own.double().numpy()) for key, shape, at, own in mine]
        full = {}
        for key, shape, dtype, where, values in (share for own in from_all_ranks(mine) for share in own):
            full.setdefault(key, torch.zeros(shape, dtype=dtype)).view(-1)[where] = torch.from_numpy(values).to(dtype)
        return full

    def forward(self, chunk, tokens, **targets):
        return chunk(tokens, torch.arange(16)[None], torch.ones(1, 1, 16, 16, dtype=torch.bool).triu(1), **targets)

    def run(self, rows, training):
        def finish(output):
            loss = output.float().mean()
            return loss, (loss if training else output).detach().clone()

        def forward(data, chunk):
            row = next(data)[None]
            extra = {"labels": row[:, 1:], "loss_mask": torch.ones(1, 16)} if training else {}
            return self.forward(chunk, row[:, :-1], **extra), finish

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
