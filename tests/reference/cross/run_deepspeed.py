"""DeepSpeed in bfloat16, with one parameter group and its WarmupLR held flat. Topology: dp, zero_stage."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import recipe

recipe.use_reference("deepspeed")
# ruff: noqa: E402 (`ds_launch` sets the environment for the imports after it)
import ds_launch

# isort: split
import deepspeed
import ds_state
import ds_train
import hf_llama
import torch
import torch.distributed as dist


class DeepSpeed:
    def __init__(self, job: recipe.Job) -> None:
        self.layout = ds_train.Layout(stage=job.topology.get("zero_stage", 2), dp=job.world)
        flat = {"warmup_min_lr": recipe.LR, "warmup_max_lr": recipe.LR, "warmup_num_steps": 2}
        config = {
            "train_micro_batch_size_per_gpu": recipe.GLOBAL_BATCH // job.world,
            "gradient_clipping": recipe.CLIP,
            "bf16": {"enabled": True},
            "scheduler": {"type": "WarmupLR", "params": flat},
            "zero_optimization": {"stage": self.layout.stage, "reduce_bucket_size": 100_000},
        }
        model = hf_llama.build(job.seed)
        self.engine, *_ = deepspeed.initialize(model=model, config=config, optimizer=hf_llama.adamw(model))
        if job.resume and self.engine.load_checkpoint(job.resume)[0] is None:
            raise RuntimeError(f"DeepSpeed found no checkpoint in {job.resume}")

    def train(self, steps: int) -> list[float]:
        losses = []
        for _ in range(steps):
            rows = recipe.batch(self.engine.global_steps).chunk(dist.get_world_size())[dist.get_rank()]
            self.engine.backward(loss := recipe.next_token_loss(self.engine, rows))
            self.engine.step()
            losses.append(recipe.mean_over_ranks(loss))
        return losses

    def save(self, folder: Path) -> None:
        self.engine.save_checkpoint(str(folder))

    def _gathered(self) -> ds_state.State:
        state = ds_state.gather_state(ds_train.Run(ds_train.Recipe(), self.layout, self.engine))
        if state.conflicts:
            raise RuntimeError(f"the ranks disagree: {state.conflicts}")
        return state

    def tensors(self) -> recipe.Tensors:
        return self._gathered().tensors

    def counters(self) -> dict[str, Any]:
        parameters = self._gathered().per_param.values()
        return {
            "step": self.engine.global_steps,
            "adam_steps": sorted({parameter["step"] for parameter in parameters}),
            "adam": recipe.adam_settings(parameters),
            "scheduler_step": self.engine.lr_scheduler.last_batch_iteration + 1,  # it starts at -1
            "consumed_samples": self.engine.global_samples,
        }

    def moments(self) -> Iterable[torch.Tensor]:
        return [state[role] for state in self.engine.optimizer.optimizer.state.values() for role in recipe.MOMENTS]


if __name__ == "__main__":
    recipe.main(lambda job: ds_launch.launch(lambda: recipe.run(job, DeepSpeed), job.world))
