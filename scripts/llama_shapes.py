"""A Llama run of any size in the neutral form, for generated benchmark inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.checkpoint import by_key
from ckpttool.core.state import ParameterState
from ckpttool.core.tensors import Kind, Tensor
from ckpttool.mapping.architecture import Architecture, Model
from ckpttool.training.counters import Counters
from ckpttool.training.schedules import Schedule

STEP, BATCH, LENGTH, RATE = 1000, 3072, 8192, 8e-5


@dataclass(frozen=True)
class Llama:
    layers: int
    hidden: int
    intermediate: int
    vocabulary: int
    heads: int
    kv_heads: int
    head_dim: int

    counters = Counters(STEP, Schedule(STEP, RATE), STEP * BATCH, BATCH, LENGTH)

    def model(self, array: Callable[[str, Shape], Array]) -> Model:
        shapes = {f"{module}.weight": shape for module, shape in self._modules()}
        roles, adam = ("model", "exp_avg", "exp_avg_sq"), {"lr": RATE, "betas": (0.9, 0.95), "eps": 1e-8}
        tensors = by_key(
            Tensor(r, name, array(r, shape), Kind.TRAINED) for r in roles for name, shape in shapes.items()
        )
        parameters = {n: ParameterState(STEP, adam | {"weight_decay": 0.1 * (len(s) > 1)}) for n, s in shapes.items()}
        architecture = Architecture(
            self.heads, self.kv_heads, self.head_dim, self.vocabulary, LENGTH, 1e-5, rope_theta=5e5
        )
        return Model(tensors, parameters, architecture)

    def _modules(self) -> Iterator[tuple[str, Shape]]:
        hidden, wide = self.hidden, self.intermediate
        yield "model.embed_tokens", (self.vocabulary, hidden)
        for layer in (f"model.layers.{index}" for index in range(self.layers)):
            for part, heads in (("q", self.heads), ("k", self.kv_heads), ("v", self.kv_heads), ("o", self.heads)):
                yield f"{layer}.self_attn.{part}_proj", (heads * self.head_dim, hidden)
            for part, shape in (("gate", (wide, hidden)), ("up", (wide, hidden)), ("down", (hidden, wide))):
                yield f"{layer}.mlp.{part}_proj", shape
            yield from ((f"{layer}.{norm}_layernorm", (hidden,)) for norm in ("input", "post_attention"))
        yield "model.norm", (hidden,)
        yield "lm_head", (self.vocabulary, hidden)
