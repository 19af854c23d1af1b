"""DeepSpeed in bfloat16, with its own WarmupCosineLR. Topology: dp, zero_stage, ep.

With `ep` the experts are `deepspeed.moe` layers, and without it those of transformers.
"""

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
import hf_model
import torch
import torch.distributed as dist
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer


def rows_of(name: str) -> recipe.Rows:
    for own, usual in (("deepspeed_moe.gate.wg", "gate"), ("deepspeed_moe.experts.deepspeed_experts", "experts")):
        name = name.replace(own, usual)
    return hf_model.rows_of(name)


class DeepSpeed:
    def __init__(self, job: recipe.Job) -> None:
        self.layout = ds_train.Layout(stage=job.topology.get("zero_stage", 2), dp=job.world, ep=job.degree("ep"))
        self.recipe, self.rates = ds_train.Recipe(experts=recipe.EXPERTS), []
        schedule = {"warmup_type": "linear", "warmup_num_steps": recipe.WARMUP_STEPS}
        schedule |= {"total_num_steps": recipe.TOTAL_STEPS, "cos_min_ratio": recipe.MIN_LR / recipe.LR}
        config = {
            "train_micro_batch_size_per_gpu": recipe.GLOBAL_BATCH // job.world,
            "gradient_clipping": recipe.CLIP,
            "bf16": {"enabled": True},
            "scheduler": {"type": "WarmupCosineLR", "params": schedule},
            "zero_optimization": {"stage": self.layout.stage, "reduce_bucket_size": 100_000},
        }
        model = hf_model.build(job.moe and "ep" not in job.topology)
        for block in model.model.layers if "ep" in job.topology else ():
            routing = {"k": recipe.TOP_K, "drop_tokens": False, "use_rts": False, "top2_2nd_expert_sampling": False}
            block.mlp = ds_train.MoEFeedForward(recipe.HIDDEN, block.mlp, recipe.EXPERTS, self.layout.ep, **routing)
        hf_model.seeded(model, job.seed, lambda name: rows_of(ds_train.global_name(name, self.recipe, self.layout)))
        groups = list(split_params_into_different_moe_groups_for_optimizer(hf_model.groups_of(model, job)))
        self.engine, *_ = deepspeed.initialize(model=model, config=config, optimizer=hf_model.adamw(groups))
        if job.resume and self.engine.load_checkpoint(job.resume)[0] is None:
            raise RuntimeError(f"DeepSpeed found no checkpoint in {job.resume}")

    def train(self, steps: int) -> list[float]:
        losses = []
        for _ in range(steps):
            rows = recipe.batch(self.engine.global_steps).chunk(dist.get_world_size())[dist.get_rank()]
            self.engine.backward(loss := recipe.next_token_loss(self.engine, rows))
            self.rates.append(self.engine.get_lr())
            self.engine.step()
            losses.append(recipe.mean_over_ranks(loss))
        return losses

    def save(self, folder: Path) -> None:
        self.engine.save_checkpoint(str(folder))

    def _gathered(self) -> ds_state.State:
        state = ds_state.gather_state(ds_train.Run(self.recipe, self.layout, self.engine))
        if state.conflicts:
            raise RuntimeError(f"the ranks disagree: {state.conflicts}")
        return state

    def tensors(self) -> recipe.Tensors:
        return recipe.as_transformers(self._gathered().tensors, rows_of)

    def counters(self) -> dict[str, Any]:
        parameters = self._gathered().per_param
        return {
            "step": self.engine.global_steps,
            "adam_steps": sorted({parameter["step"] for parameter in parameters.values()}),
            "adam": recipe.adam_settings(("norm" in name, own) for name, own in parameters.items()),
            "scheduler_step": self.engine.lr_scheduler.last_batch_iteration + 1,  # it starts at -1
            "consumed_samples": self.engine.global_samples,
        }

    def moments(self) -> Iterable[torch.Tensor]:
        return [state[role] for state in self.engine.optimizer.optimizer.state.values() for role in recipe.MOMENTS]


if __name__ == "__main__":
    recipe.main(lambda job: ds_launch.launch(lambda: recipe.run(job, DeepSpeed), job.world))
