"""DeepSpeed with a warm-up and a cosine. Options: `stage`, `precision` (bf16, fp16, fp32), `model`, `betas`, `lr`."""

from __future__ import annotations

from pathlib import Path

import course

course.use_reference("deepspeed", "field")
# ruff: noqa: E402 (`ds_launch` sets the environment for the imports after it)
import ds_launch

# isort: split
import deepspeed
import tiny
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401


class Engine:
    def __init__(self, own: course.Course) -> None:
        options, total = own.options, own.every * own.saves
        torch.manual_seed(0)
        settings = AutoConfig.for_model(**tiny.config(options.get("model", "llama"), {"vocab_size": course.VOCAB}))
        model = AutoModelForCausalLM.from_config(settings, experts_implementation="eager")
        precision = options.get("precision", "bf16")
        config = {
            "train_micro_batch_size_per_gpu": course.BATCH // own.ranks,
            "gradient_clipping": 1.0,
            "bf16": {"enabled": precision == "bf16"},
            # The scale starts too high, so that the first steps overflow and are skipped.
            "fp16": {"enabled": precision == "fp16", "initial_scale_power": 19, "hysteresis": 1},
            "scheduler": {"type": "WarmupCosineLR", "params": {"total_num_steps": total + 5, "warmup_num_steps": 5}},
            "zero_optimization": {"stage": options.get("stage", 2), "reduce_bucket_size": 100_000},
        }
        optimizer = torch.optim.AdamW(
            model.parameters(), options.get("lr", 1e-3), tuple(options.get("betas", (0.9, 0.95)))
        )
        self.engine, *_ = deepspeed.initialize(model=model, config=config, optimizer=optimizer)
        self.optimizers = [optimizer]

    @property
    def step(self) -> int:
        return self.engine.global_steps

    @step.setter
    def step(self, step: int) -> None:
        self.engine.global_steps = step

    def train(self) -> None:
        rows = course.batch(self.step).chunk(dist.get_world_size())[dist.get_rank()]
        self.engine.backward(self.engine(input_ids=rows, labels=rows, use_cache=False).loss)
        self.engine.step()

    def save(self, run: Path) -> None:
        self.engine.save_checkpoint(str(run))

    def load(self, run: Path) -> None:
        self.engine.load_checkpoint(str(run))


if __name__ == "__main__":
    course.main(lambda own: ds_launch.launch(lambda: course.follow(own, Engine), own.ranks))
