"""A Llama, a Mixtral, their data and their optimizer for all four frameworks, and the loop that runs the jobs."""

from __future__ import annotations

import json
import math
import sys
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor

MODEL: dict[str, Any] = json.loads(Path(__file__).with_name("config.json").read_text())
MOE: dict[str, Any] = json.loads(Path(__file__).with_name("moe_config.json").read_text())
EXPERTS, TOP_K = MOE["num_local_experts"], MOE["num_experts_per_tok"]
"""Each token is weighted over all experts. With fewer, bfloat16 settles near ties differently by framework and CPU."""
LAYERS, HIDDEN, FFN = MODEL["num_hidden_layers"], MODEL["hidden_size"], MODEL["intermediate_size"]
HEADS, KV_HEADS, HEAD_SIZE = MODEL["num_attention_heads"], MODEL["num_key_value_heads"], MODEL["head_dim"]
VOCAB, SEQUENCE, GLOBAL_BATCH = MODEL["vocab_size"], MODEL["max_position_embeddings"], 12
LR, BETAS, EPS, CLIP = 0.01, (0.9, 0.95), 1e-8, 1.0
WEIGHT_DECAY, MIN_LR, WARMUP_STEPS, TOTAL_STEPS = 0.1, 0.001, 2, 16
STEPS, NEXT_STEPS = 5, 4
MOMENTS = ("exp_avg", "exp_avg_sq")

Tensors = dict[str, Tensor]
Rows = Mapping[str, Any]
"""The transformers tensors in one of a framework's own, each with the rows that it takes from there, in order."""
ALL = slice(None)


def use_reference(framework: str) -> None:
    """The folders have modules of the same names, so one process can import from only one."""
    sys.path.append(str(Path(__file__).resolve().parent.parent / framework))


def schedule(step: int) -> float:
    """The share of `LR` after `step` finished steps: a linear warm-up, and a cosine down to `MIN_LR`."""
    if step < WARMUP_STEPS:
        return step / WARMUP_STEPS
    least = MIN_LR / LR
    return least + (1 - least) * (1 + math.cos(math.pi * (step - WARMUP_STEPS) / (TOTAL_STEPS - WARMUP_STEPS))) / 2


def sample(index: int) -> Tensor:
    """SEQUENCE + 1 tokens that count upwards by 1 or 2. It is learnt fast, so that lost moments show in the loss."""
    generator = torch.Generator().manual_seed(index)
    first = torch.randint(VOCAB, (1,), generator=generator)
    return (first + torch.randint(1, 3, (SEQUENCE + 1,), generator=generator).cumsum(0)) % VOCAB


def batch(step: int) -> Tensor:
    """The global batch after `step` finished steps."""
    return torch.stack([sample(step * GLOBAL_BATCH + row) for row in range(GLOBAL_BATCH)])


def next_token_loss(model: Callable[..., Any], rows: Tensor) -> Tensor:
    logits = model(input_ids=rows[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten())


def mean_over_ranks(loss: Tensor) -> float:
    total = loss.detach().double()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def starting_weight(shape: Iterable[int], rows: Rows, seed: int) -> Tensor:
    """The same model in every framework, in values that bfloat16 holds exactly."""
    weight = torch.empty(tuple(shape))
    for name, own in rows.items():
        generator = torch.Generator().manual_seed(seed + zlib.crc32(name.encode()))
        weight[own] = 0.2 * torch.randn(weight[own].shape, generator=generator) + ("norm" in name)
    return weight.bfloat16().float()


def as_transformers(state: Tensors, rows_of: Callable[[str], Rows]) -> Tensors:
    renamed = {}
    for key, tensor in state.items():
        role, _, native = key.partition("/")
        renamed |= {f"{role}/{name}": tensor[rows].clone() for name, rows in rows_of(native).items()}
    return renamed


def adam_settings(groups: Iterable[tuple[bool, Mapping[str, Any]]]) -> dict[str, list[list[float]]]:
    """The distinct betas, epsilon and weight decay of matrices and of vectors. Each group says if it is of vectors."""
    found = {(is_vector, *g["betas"], g["eps"], g["weight_decay"]) for is_vector, g in groups}
    kinds = {"matrices": False, "vectors": True}
    return {name: sorted(own for kind, *own in found if kind == is_vector) for name, is_vector in kinds.items()}


@dataclass(frozen=True)
class Job:
    out: str
    topology: dict[str, int] = field(default_factory=dict)
    resume: str | None = None
    reset_moments: bool = False
    moe: bool = False
    no_decay_first: bool = False
    load_into: dict[str, Any] | None = None
    """The arguments of `replace_dcp_load`, for a job that loads another framework's save as it is."""
    line: str | None = None
    """A command line that ckpttool printed. Megatron is started from it, and not from the recipe."""
    flags: str = ""
    """Further arguments for Megatron."""
    old_engine: bool = False
    """Transformer Engine is from before 2.1, and keeps no remainders."""

    @property
    def seed(self) -> int:
        """A job that resumes starts from other weights, so that a load which does nothing shows."""
        return 2 if self.resume else 1

    def degree(self, axis: str) -> int:
        return self.topology.get(axis, 1)

    @property
    def world(self) -> int:
        return self.degree("tp") * self.degree("pp") * self.degree("dp")


class Side(Protocol):
    """One rank of one framework. It has loaded `job.resume`, if there is one."""

    rates: list[list[float]]
    """For each step so far, the learning rate of each group."""

    def train(self, steps: int) -> list[float]:
        """On the batches that the framework's own counters point at."""

    def save(self, folder: Path) -> None: ...

    def tensors(self) -> Tensors:
        """From live memory, whole, under the names and in the row order of transformers."""

    def counters(self) -> dict[str, Any]: ...

    def moments(self) -> Iterable[Tensor]: ...


def run(job: Job, start: Callable[[Job], Side]) -> bool:
    out, side = Path(job.out), start(job)
    first_losses = [] if job.resume else side.train(STEPS)
    tensors, counters = side.tensors(), side.counters()
    if not job.resume:
        side.save(out / "checkpoint")
    if job.reset_moments:
        for moment in side.moments():
            moment.zero_()
    result = {"counters": counters, "losses": first_losses, "next_losses": side.train(NEXT_STEPS)}
    result["next_rates"] = side.rates[-NEXT_STEPS:]
    if dist.get_rank() == 0:
        save_file(tensors, out / "state.safetensors")
        (out / "result.json").write_text(json.dumps(result, indent=1) + "\n")
    return True


def main(launch: Callable[[Job], bool]) -> None:
    """Run the jobs in the JSON file that the first argument names. One that fails does not stop the others."""
    failed = []
    for job in (Job(**fields) for fields in json.loads(Path(sys.argv[1]).read_text())):
        Path(job.out).mkdir(parents=True)
        if not launch(job):
            failed.append(job.out)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
