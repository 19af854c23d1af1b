"""FSDP2 with fp32 weights and bfloat16 arithmetic, saved with DCP. Topology: dp."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import hf_model
import recipe
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

recipe.use_reference("dcp")
import harness  # noqa: E402
from load_into import replace_dcp_load  # noqa: E402


def _unnamed(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "name"}


class Fsdp:
    def __init__(self, job: recipe.Job) -> None:
        self.model, self.step, self.rates = hf_model.seeded(hf_model.build(job.moe), job.seed), 0, []
        mesh = init_device_mesh("cpu", (job.world,))
        for module in [*self.model.model.layers, self.model]:
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        self.optimizer = hf_model.adamw([_unnamed(group) for group in hf_model.groups_of(self.model, job)])
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, recipe.schedule)
        if job.resume:
            dcp.load(state := self._state(), checkpoint_id=job.resume)
            set_state_dict(
                self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
            self.scheduler.load_state_dict(state["scheduler"])
            self.step = state["step"]

    def _state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "scheduler": self.scheduler.state_dict(), "step": self.step}

    def train(self, steps: int) -> list[float]:
        losses = []
        for _ in range(steps):
            rows = recipe.batch(self.step).chunk(dist.get_world_size())[dist.get_rank()]
            (loss := recipe.next_token_loss(self.model, rows)).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), recipe.CLIP)
            self.rates.append([group["lr"] for group in self.optimizer.param_groups])
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            self.step += 1
            losses.append(recipe.mean_over_ranks(loss))
        return losses

    def save(self, folder: Path) -> None:
        dcp.save(self._state(), checkpoint_id=folder)

    def tensors(self) -> recipe.Tensors:
        """The fp32 weights are the masters, and what the forward pass uses is the model."""
        state = harness.live_state(self.model, self.optimizer)
        for key in [key for key in state if key.startswith("model/")]:
            state[key.replace("model/", "master/", 1)], state[key] = state[key], state[key].bfloat16()
        return recipe.as_transformers(state, hf_model.rows_of)

    def counters(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "adam_steps": sorted({int(state["step"]) for state in self.optimizer.state.values()}),
            "adam": recipe.adam_settings((p.ndim < 2, g) for g in self.optimizer.param_groups for p in g["params"]),
            "scheduler_step": self.scheduler.last_epoch,
        }

    def moments(self) -> Iterable[torch.Tensor]:
        return [state[role] for state in self.optimizer.state.values() for role in recipe.MOMENTS]


def _run(job: recipe.Job, side: type) -> None:
    if job.load_into:
        replace_dcp_load(**job.load_into)
    recipe.run(job, side)


def launch(job: recipe.Job, side: type = Fsdp) -> bool:
    try:
        harness.launch(job.world, _run, job, side)
    except SystemExit as failure:
        print(failure, flush=True)
        return False
    return True


if __name__ == "__main__":
    recipe.main(launch)
