"""megatron-core 0.21 with its local layers and a `fully_reshardable` optimizer. Topology: tp, pp, dp, ep."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import recipe
import torch
from recipe import ALL, FFN, HEAD_SIZE, HEADS, KV_HEADS

recipe.use_reference("megatron")
# ruff: noqa: E402 (the environment and the shim in `run` come before Megatron)
import spec

spec.prepare_environment()
import run

# isort: split
import training_run
from megatron.training import global_vars

FLAGS = f"""
    --lr {recipe.LR} --min-lr {recipe.MIN_LR} --lr-decay-style cosine --clip-grad {recipe.CLIP}
    --lr-warmup-iters {recipe.WARMUP_STEPS} --train-iters {recipe.TOTAL_STEPS}
    --adam-beta1 {recipe.BETAS[0]} --adam-beta2 {recipe.BETAS[1]} --adam-eps {recipe.EPS}
    --weight-decay {recipe.WEIGHT_DECAY} --norm-epsilon {recipe.MODEL["rms_norm_eps"]} --rotary-base 10000
    --moe-router-topk {recipe.TOP_K}
""".split()
_OUTSIDE_LAYERS = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
    "output_layer.weight": "lm_head.weight",
}


def rows_of(name: str) -> recipe.Rows:
    if name in _OUTSIDE_LAYERS:
        return {_OUTSIDE_LAYERS[name]: ALL}
    _, _, layer, inner = name.split(".", 3)
    if inner.startswith("mlp.experts."):
        halves = {"gate_proj": slice(FFN), "up_proj": slice(FFN, None)} if "fc1" in inner else {"down_proj": ALL}
        experts = ((f"model.layers.{layer}.mlp.experts.{e}", e) for e in range(recipe.EXPERTS))
        return {f"{expert}.{part}.weight": (e, rows) for expert, e in experts for part, rows in halves.items()}
    # For each KV head: its query heads, its key, its value.
    qkv = torch.arange((HEADS + 2 * KV_HEADS) * HEAD_SIZE).view(KV_HEADS, -1, HEAD_SIZE)
    parts = {
        "self_attention.linear_qkv.layer_norm_weight": {"input_layernorm": ALL},
        "self_attention.linear_qkv.weight": {
            "self_attn.q_proj": qkv[:, :-2].flatten(),
            "self_attn.k_proj": qkv[:, -2].flatten(),
            "self_attn.v_proj": qkv[:, -1].flatten(),
        },
        "self_attention.linear_proj.weight": {"self_attn.o_proj": ALL},
        "mlp.linear_fc1.layer_norm_weight": {"post_attention_layernorm": ALL},
        "pre_mlp_layernorm.weight": {"post_attention_layernorm": ALL},
        "mlp.router.weight": {"mlp.gate": ALL},
        "mlp.linear_fc1.weight": {"mlp.gate_proj": slice(FFN), "mlp.up_proj": slice(FFN, None)},
        "mlp.linear_fc2.weight": {"mlp.down_proj": ALL},
    }[inner]
    return {f"model.layers.{layer}.{module}.weight": rows for module, rows in parts.items()}


class _Run(training_run.TrainingRun):
    def _tokens(self, seed: int, rows: int) -> torch.Tensor:
        return recipe.batch(self.iteration)


class Megatron:
    def __init__(self, job: recipe.Job) -> None:
        assert (spec.GLOBAL_BATCH, spec.SEQ_LENGTH) == (recipe.GLOBAL_BATCH, recipe.SEQUENCE)
        os.chdir(job.out)  # the run saves into ./checkpoint
        sizes = {"heads": HEADS, "kv_heads": KV_HEADS, "head_dim": HEAD_SIZE, "ffn": FFN, "vocab": recipe.VOCAB}
        own = spec.Spec(
            spec.Topology(**job.topology),
            spec.Model(layers=recipe.LAYERS, hidden=recipe.HIDDEN, experts=recipe.EXPERTS * job.moe, **sizes),
            spec.Storage(sharding="fully_reshardable"),
        )
        with mock.patch.object(training_run, "command_line", return_value=self.arguments(job, own)):
            self.run = _Run(own)
        with torch.no_grad():
            for place in self.run.placements():
                whole = recipe.starting_weight(place.shape, rows_of(place.name), job.seed)
                place.param.copy_(whole.flatten()[place.index].view_as(place.param))
        self.run.optimizer.reload_model_params()
        self.resumed, self.rates = bool(job.resume), []
        if job.resume:
            self.run.load(job.resume, weights_only=False)

    def arguments(self, job: recipe.Job, own: spec.Spec) -> list[str]:
        return training_run.command_line(own) + FLAGS

    def train(self, steps: int) -> list[float]:
        losses = []
        for _ in range(steps):
            self.rates.append([group["lr"] for group in self._groups()])
            losses.append(self.run.step())
        return losses

    def _groups(self) -> list[dict[str, Any]]:
        return [group for part in self.run.optimizers() for group in part.optimizer.param_groups if group["params"]]

    def save(self, folder: Path) -> None:
        self.run.save()

    def tensors(self) -> recipe.Tensors:
        return recipe.as_transformers(self.run.gather(), rows_of)

    def counters(self) -> dict[str, Any]:
        ranks = run.from_all_ranks([group | {"params": None} for group in self._groups()])
        # Megatron's own loop counts samples; the reference loop sets them when it saves.
        loaded = global_vars.get_train_state().consumed_train_samples
        return {
            "step": self.run.iteration,
            "adam_steps": self.run.adam_steps(),
            "adam": recipe.adam_settings((not group["wd_mult"], group) for rank in ranks for group in rank),
            "scheduler_step": self.run.scheduler.num_steps / recipe.GLOBAL_BATCH,
            "consumed_samples": loaded if self.resumed else self.run.iteration * recipe.GLOBAL_BATCH,
        }

    def moments(self) -> Iterable[torch.Tensor]:
        states = [state for part in self.run.optimizers() for state in part.optimizer.state.values()]
        return [state[role] for state in states for role in recipe.MOMENTS]


if __name__ == "__main__":
    recipe.main(lambda job: spec.launch(lambda: recipe.run(job, Megatron), job.world) == 0)
