"""torchtitan 0.2's Llama 3, which only resumes: its CheckpointManager is given another framework's save.

Topology: dp. Its own adapter gives the tensors transformers' names.
"""

from __future__ import annotations

from typing import Any

import recipe
import run_dcp
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

recipe.use_reference("dcp")
import harness  # noqa: E402
import titan  # noqa: E402


class Titan:
    """Doubles as the `train_state` entry of the checkpoint."""

    def __init__(self, job: recipe.Job) -> None:
        from torchtitan import config
        from torchtitan.components.checkpoint import CheckpointManager
        from torchtitan.components.lr_scheduler import LRSchedulersContainer
        from torchtitan.components.optimizer import build_optimizers
        from torchtitan.models.llama3.model.args import RoPEScalingArgs, TransformerModelArgs
        from torchtitan.models.llama3.model.model import Transformer
        from torchtitan.models.llama3.model.state_dict_adapter import Llama3StateDictAdapter

        sizes = {"dim": recipe.HIDDEN, "n_layers": recipe.LAYERS, "vocab_size": recipe.VOCAB}
        sizes |= {"n_heads": recipe.HEADS, "n_kv_heads": recipe.KV_HEADS, "max_seq_len": recipe.SEQUENCE}
        sizes |= {"multiple_of": recipe.FFN, "ffn_dim_multiplier": 0.1}
        rope = {"rope_theta": recipe.MODEL["rope_theta"], "rope_scaling_args": RoPEScalingArgs(scaling_factor=1.0)}
        self.model = Transformer(arguments := TransformerModelArgs(**sizes, **rope))
        self.adapter, self.step, self.rates = Llama3StateDictAdapter(arguments, None), 0, []
        mesh = init_device_mesh("cpu", (1, job.world, 1), mesh_dim_names=("pp", "dp", "tp"))
        titan.shard(self.model, mesh, mesh["dp"])
        self.optimizers = build_optimizers([self.model], config.Optimizer(), None)
        self.optimizer = self.optimizers.optimizers[0]
        self.schedulers = LRSchedulersContainer(self.optimizers, recipe.schedule)
        settings = config.Checkpoint(
            enable=True, folder=f"{job.out}/none", initial_load_path=job.resume, initial_load_model_only=False,
            keep_latest_k=0, exclude_from_loading=["dataloader"],
        )  # fmt: skip
        parts = (None, [self.model], self.optimizers, self.schedulers, {"train_state": self})
        assert CheckpointManager(*parts, settings, sd_adapter=None).load()

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step, "ntokens_seen": 0}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step = state["step"]

    def train(self, steps: int) -> list[float]:
        losses, world = [], dist.get_world_size()
        for _ in range(steps):
            rows = recipe.batch(self.step).chunk(world)[dist.get_rank()]
            loss = harness.next_token_loss(self.model(rows[:, :-1]), rows)
            (loss / world).backward()  # torchtitan has FSDP sum the gradients
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), recipe.CLIP)
            self.rates.append([group["lr"] for group in self.optimizer.param_groups])
            self.optimizers.step()
            self.optimizers.zero_grad()
            self.schedulers.step()
            self.step += 1
            losses.append(recipe.mean_over_ranks(loss))
        return losses

    def tensors(self) -> recipe.Tensors:
        live, state = harness.live_state(self.model, self.optimizer), {}
        for role, own in {"master": "model", "model": "model", **{m: m for m in recipe.MOMENTS}}.items():
            named = self.adapter.to_hf({k.partition("/")[2]: t for k, t in live.items() if k.startswith(f"{own}/")})
            state |= {f"{role}/{name}": t.bfloat16() if role == "model" else t for name, t in named.items()}
        return state

    def counters(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "adam_steps": sorted({int(state["step"]) for state in self.optimizer.state.values()}),
            "scheduler_step": self.schedulers.schedulers[0].last_epoch,
        }

    moments = run_dcp.Fsdp.moments


if __name__ == "__main__":
    titan.import_torchtitan()
    recipe.main(lambda job: run_dcp.launch(job, Titan))
