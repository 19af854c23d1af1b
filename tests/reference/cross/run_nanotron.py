"""nanotron 0.4, which reads and writes checkpoint version 1.2. Topology: tp, pp, dp, zero_stage."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import recipe
import torch
import yaml
from recipe import ALL, FFN, HEAD_SIZE, HEADS, KV_HEADS

recipe.use_reference("nanotron")
import harness  # noqa: E402

harness.GLOBAL_BATCH = recipe.GLOBAL_BATCH
harness.sample = lambda settings, index: recipe.sample(index)

_OUTSIDE_LAYERS = {
    "model.token_position_embeddings.pp_block.token_embedding.weight": "model.embed_tokens.weight",
    "model.final_layer_norm.pp_block.weight": "model.norm.weight",
    "model.lm_head.pp_block.weight": "lm_head.weight",
}


def rows_of(name: str) -> recipe.Rows:
    if name in _OUTSIDE_LAYERS:
        return {_OUTSIDE_LAYERS[name]: ALL}
    _, _, layer, _, inner = name.removesuffix(".weight").split(".", 4)
    heads = torch.arange((HEADS + 2 * KV_HEADS) * HEAD_SIZE).view(-1, HEAD_SIZE)
    halves = torch.cat([heads[:, 0::2], heads[:, 1::2]], dim=1)  # RoPE pairs are neighbours here
    parts = {
        "attn.qkv_proj": {
            "self_attn.q_proj": halves[:HEADS].flatten(),
            "self_attn.k_proj": halves[HEADS:-KV_HEADS].flatten(),
            "self_attn.v_proj": heads[-KV_HEADS:].flatten(),
        },
        "attn.o_proj": {"self_attn.o_proj": ALL},
        "mlp.gate_up_proj": {"mlp.gate_proj": slice(FFN), "mlp.up_proj": slice(FFN, None)},
    }.get(inner, {inner: ALL})
    return {f"model.layers.{layer}.{module}.weight": rows for module, rows in parts.items()}


class _Trainer(harness.Trainer):
    def _seed_weights(self, model: Any) -> None:
        for name, param in model.get_named_params_with_correct_tied():
            shape, where = harness.placement(param)
            param.data.copy_(recipe.starting_weight(shape, rows_of(name), self.settings.seed).flatten()[where])


def settings_of(job: recipe.Job) -> harness.Settings:
    sizes = {"hidden": recipe.HIDDEN, "heads": HEADS, "kv_heads": KV_HEADS, "intermediate": FFN, "vocab": recipe.VOCAB}
    zero = job.topology.get("zero_stage", 0)
    return harness.Settings(**sizes, layers=recipe.LAYERS, zero=zero, seed=job.seed, steps=recipe.STEPS)


class Nanotron:
    def __init__(self, job: recipe.Job) -> None:
        self.trainer = _Trainer(settings_of(job), "run.yaml")
        if job.resume and self.trainer.init_checkpoint_path is None:
            raise RuntimeError(f"nanotron found no checkpoint in {job.resume}")
        if job.resume:
            # 0.4 takes its first step at the rate of step 0, from its own checkpoints too. This is the usual patch.
            rates = self.trainer.lr_scheduler.get_last_lr()
            for group, rate in zip(self.trainer.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
        else:
            self.trainer.on_save = lambda path: None  # lets the trainer save at its last step

    @property
    def rates(self) -> list[list[float]]:
        return [[rate] for rate in self.trainer.rates]

    def train(self, steps: int) -> list[float]:
        trainer = self.trainer
        # The loop is made to be entered once: it starts where the job was loaded, and is stopped one step late.
        trainer.start_iteration_step = first = trainer.progress()["step"]
        trainer.run_until(first + steps)
        trainer.iteration_step = first + steps
        return trainer.losses[-steps:]

    def save(self, folder: Path) -> None:
        torch.distributed.barrier()
        if torch.distributed.get_rank() == 0:
            shutil.move("checkpoints", folder)

    def tensors(self) -> recipe.Tensors:
        return recipe.as_transformers(self.trainer.live_tensors(), rows_of)

    def counters(self) -> dict[str, Any]:
        trainer = self.trainer
        held = [(name, own) for name, ranks in trainer.hyperparameters().items() for own in ranks]
        return {
            "step": trainer.progress()["step"],
            "adam_steps": sorted({int(own["step"]) for _, own in held}),
            "adam": recipe.adam_settings(("norm" in name, own) for name, own in held),
            "scheduler_step": trainer.lr_scheduler.last_epoch,
            "consumed_samples": trainer.progress()["consumed_train_samples"],
        }

    def moments(self) -> Iterable[torch.Tensor]:
        states = self.trainer.optimizer.get_base_optimizer().state.values()
        return [state[role] for state in states for role in recipe.MOMENTS]


def launch(job: recipe.Job, work: Callable[[], bool] | None = None) -> bool:
    assert harness.SEQ == recipe.SEQUENCE
    out, topology = Path(job.out), harness.Topology(*map(job.degree, ("tp", "pp", "dp")))
    path = out / harness.write_config(out, settings_of(job), topology, job.resume and Path(job.resume))
    config = yaml.safe_load(path.read_text())
    config["optimizer"] |= {"weight_decay": recipe.WEIGHT_DECAY, "clip_grad": recipe.CLIP}
    config["optimizer"]["learning_rate_scheduler"] = {
        "learning_rate": recipe.LR,
        "min_decay_lr": recipe.MIN_LR,
        "lr_warmup_style": "linear",
        "lr_warmup_steps": recipe.WARMUP_STEPS,
        "lr_decay_style": "cosine",
        "lr_decay_steps": recipe.TOTAL_STEPS - recipe.WARMUP_STEPS,
    }
    path.write_text(yaml.safe_dump(config))
    return harness.launch(topology, job.out, work or (lambda: recipe.run(job, Nanotron))) == 0


if __name__ == "__main__":
    recipe.main(launch)
