"""Names sharded objects, which are values other than tensors that are stored one for each cell of a grid."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.grouping import collected
from ckpttool.formats.megatron.layout.parameters import Parameter, split_key

Loader = Callable[[], Any]
"""Reads a value when it is wanted. A job has some for each rank, and most commands need none."""

COMMON_STATE = "common_state"
RNG_STATE = "rng_state"
RERUN_STATE = "rerun_state_machine_state"
EXTRA_STATE = "_extra_state"

_HYBRID_NORM = "decoder.final_norm.weight"
_KEY = re.compile(r"(.+)/shard_(\d+(?:\.\d+)*|)_(\d+(?:\.\d+)*|)")


class ObjectKey(NamedTuple):
    name: str
    cell: Shape = (0,)
    grid: Shape = (1,)

    @staticmethod
    def parse(key: str) -> ObjectKey | None:
        if match := _KEY.fullmatch(key):
            cell, grid = (tuple(int(n) for n in match[group].split(".") if n) for group in (2, 3))
            return ObjectKey(match[1], cell, grid)
        return None

    def __str__(self) -> str:
        return f"{self.name}/shard_{'.'.join(map(str, self.cell))}_{'.'.join(map(str, self.grid))}"


def missing_objects(keys: Iterable[ObjectKey]) -> Iterator[ObjectKey]:
    """The first empty cell of each grid that has one."""
    for (name, grid), cells in collected(((key.name, key.grid), key.cell) for key in keys).items():
        if len(present := set(cells)) < prod(grid):
            ranges = (range(min(size, len(present) + 1)) for size in grid)
            yield next(ObjectKey(name, cell, grid) for cell in itertools.product(*ranges) if cell not in present)


def held(value: Any) -> list[Any]:
    """A value as it is stored: in a list of the rank's shards of that object."""
    return [value]


IDLE: Loader = partial(held, None)
"""Loads the extra state of a module that has none."""


def extra_state_key(name: str, layers: int | None, expert: tuple[int, int] | None) -> ObjectKey:
    """`name` has its layer's number. `layers` is given if they are stacked, and `expert` as one of how many."""
    stack, layer, leaf = split_key(name)
    axes = [expert] if expert else []
    if layers is not None and layer is not None:
        name, axes = stack + leaf, [(layer, layers), *axes]
    return ObjectKey(name, *zip(*axes, strict=True))


def stacked_layers(parameters: Iterable[Parameter]) -> dict[str, int]:
    """Counts the layers of each stack that is stored with a layer axis."""
    return {
        stack: max(own) + 1 for stack, own in collected((p.stack, p.layer) for p in parameters if p.stacked).items()
    }


def idle_extra_states(parameters: Collection[Parameter]) -> dict[ObjectKey, Loader]:
    """What every linear layer but the output layer asks for, as a job without FP8 saves it."""
    objects: dict[ObjectKey, Loader] = {}
    layers = stacked_layers(parameters)
    for parameter in filter(lambda parameter: parameter.is_linear, parameters):
        name, count = parameter.whole.removesuffix("weight") + EXTRA_STATE, parameter.shape[0]
        for expert in [(index, count) for index in range(count)] if parameter.is_expert else [None]:
            objects[extra_state_key(name, layers.get(parameter.stack), expert)] = IDLE
    for name in (parameter.name for parameter in parameters if parameter.name.endswith(_HYBRID_NORM)):
        # Unlike a GPT model, a hybrid one asks for that of its output layer too.
        objects[ObjectKey(name.replace(_HYBRID_NORM, f"output_layer.{EXTRA_STATE}"))] = IDLE
    return objects
