"""Describes the ranks of a job, and which layers each pipeline stage holds."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any

from msgspec import structs

from ckpttool.containers.pickle.inert import Inert
from ckpttool.containers.typed import typed
from ckpttool.core.errors import damaged
from ckpttool.core.findings import Code
from ckpttool.core.limits import LAYERS, RANKS
from ckpttool.core.state import Topology
from ckpttool.formats.megatron.layout.parameters import (
    HYBRID_PATTERN,
    OLD_HYBRID_PATTERN,
    Parameter,
    Section,
    hybrid_pattern,
)
from ckpttool.formats.megatron.layout.settings import DEGREES, ParallelSizes, Settings

FIRST, LAST = "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"
LAYOUT = "pipeline_model_parallel_layout"
COUNT_EMBEDDING, COUNT_LOSS = "account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"
_CHARACTERS_A_LAYER = 4  # at most, in a layout: `t*1|`
_JOB = "the recorded job"


@dataclass(frozen=True)
class Stages:
    layers: tuple[int, ...]
    """For each model chunk in the order of a forward pass: chunk v of stage p is at v * PP + p."""
    mtp: int | None = None
    """The chunk with the multi-token prediction layers, if that is not the last."""
    stride: int = field(default=1, compare=False)
    """How many of the stored layers count as one."""

    @cached_property
    def _chunk_of_layer(self) -> list[int]:
        return [chunk for chunk, count in enumerate(self.layers) for _ in range(count * self.stride)]

    @property
    def last(self) -> int:
        return len(self.layers) - 1

    def chunk_of(self, parameter: Parameter, has_mtp: bool = False) -> int:
        match parameter.section:
            case Section.VISION | Section.EMBEDDING:
                return 0
            case Section.LAYERS if parameter.layer < len(self._chunk_of_layer):
                return self._chunk_of_layer[parameter.layer]
            case Section.FINAL_NORM if has_mtp and self._chunk_of_layer:
                return self._chunk_of_layer[-1]
        return self.mtp if parameter.section is Section.MTP and self.mtp is not None else self.last


@dataclass(frozen=True)
class Grid:
    tp: int = 1
    pp: int = 1
    dp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1
    """Tensor parallelism within experts."""
    vpp: int = 1
    stages: Stages | None = None
    """None if the recorded settings do not say how the layers were divided."""

    @property
    def replicas(self) -> int:
        """Ranks that share one dense optimizer."""
        return self.dp * self.cp

    @property
    def stage_ranks(self) -> int:
        return self.tp * self.replicas

    @property
    def world(self) -> int:
        return self.pp * self.stage_ranks

    @property
    def separates_experts(self) -> bool:
        """Whether experts have an optimizer of their own."""
        return self.ep > 1 or self.etp != self.tp

    @property
    def topology(self) -> Topology:
        return Topology(self.tp, self.pp, self.dp, self.ep, self.vpp, ranks=self.world)


def grid_of(settings: Settings, parameters: Collection[Parameter], seen: Grid) -> Grid:
    """The recorded degrees, and for any that is not recorded what the files suggest."""
    sizes = typed(settings, ParallelSizes, lambda why: damaged(Code.LAYOUT_MISMATCH, f"in the saved arguments, {why}"))
    recorded = {axis: size for axis, size in structs.asdict(sizes).items() if size}
    degrees = {axis: getattr(seen, axis) for axis in DEGREES} | {"etp": recorded.get("tp", seen.tp)} | recorded
    dense, sparse = (prod(degrees[axis] for axis in axes) for axes in (("tp", "dp", "cp"), ("etp", "ep")))
    RANKS.check(degrees["pp"] * max(dense, sparse), _JOB)
    LAYERS.check(degrees["pp"] * degrees["vpp"], _JOB)
    layers, stride = counted_layers(parameters, settings)
    stages = stages_of(settings, layers, degrees["pp"], degrees["vpp"])
    return Grid(**degrees, stages=stages and replace(stages, stride=stride))


def counted_layers(parameters: Iterable[Parameter], settings: Settings) -> tuple[int, int]:
    """Returns the layers as the job counts them, and their stride. Bridge's Qwen3.5 stores each as two."""
    stored = layer_count(parameters)
    stride = 2 if settings.get("vision_config") and stored == 2 * (settings.get("num_layers") or 0) else 1
    return stored // stride, stride


def layer_count(parameters: Iterable[Parameter]) -> int:
    return LAYERS.check(max((p.layer + 1 for p in parameters if p.section is Section.LAYERS), default=0), _JOB)


def stages_of(settings: Settings, layers: int, pp: int, vpp: int) -> Stages | None:
    """How a job with these settings divides its layers, or None if it cannot."""
    if pp * vpp == 1:
        return Stages((layers,))
    stages: Stages | None
    if "|" in (pattern := hybrid_pattern(settings).partition("/")[0]):
        stages = Stages(tuple(map(len, pattern.split("|"))))
    else:
        stages = _from_layout(settings[LAYOUT]) if settings.get(LAYOUT) else _from_counts(settings, layers, pp, vpp)
    if stages and len(stages.layers) == pp * vpp and sum(stages.layers) == layers and min(stages.layers) >= 0:
        return stages
    return None


def _from_counts(settings: Settings, layers: int, pp: int, vpp: int) -> Stages:
    embedding, loss = bool(settings.get(COUNT_EMBEDDING)), bool(settings.get(COUNT_LOSS))
    fixed = {stage: n for stage, n in ((0, settings.get(FIRST)), (pp - 1, settings.get(LAST))) if n is not None}
    usual = (layers + embedding + loss - sum(fixed.values())) // max(pp - len(fixed), 1)
    counts = [fixed.get(stage, usual) // vpp for stage in range(pp)] * vpp
    counts[0] -= embedding
    counts[-1] -= loss
    return Stages(tuple(counts))


def _from_layout(layout: Any) -> Stages | None:
    """A layout is text such as `Et*3|(tt|)*2,mL`, or a list of layer kinds for each chunk."""
    if isinstance(layout, Inert):
        layout = layout.fields.get("input_data")
    if isinstance(layout, str):
        text = _spelled_out(r"\(([^()]+)\)\*(\d+)", layout.replace(",", ""))
        chunks = _spelled_out(r"(.)\*(\d+)", text).split("|")
    elif isinstance(layout, list) and all(isinstance(chunk, list) for chunk in layout):
        chunks = ["t" * chunk.count("decoder") + "m" * chunk.count("mtp") for chunk in layout]
    else:
        return None
    mtp = next((index for index, chunk in enumerate(chunks[:-1]) if "m" in chunk), None)
    return Stages(tuple(chunk.count("t") for chunk in chunks), mtp)


def _spelled_out(repetition: str, text: str) -> str:
    characters = sum(len(part) * int(count) for part, count in re.findall(repetition, text))
    LAYERS.check(characters // _CHARACTERS_A_LAYER, _JOB)
    return re.sub(repetition, lambda match: match[1] * int(match[2]), text)


def hybrid_stage_settings(stages: Stages, settings: Settings) -> dict[str, Any]:
    """A hybrid model states its stages in its pattern, and refuses every other way beside that."""
    layers, slash, mtp = hybrid_pattern(settings).partition("/")
    letters = iter(layers.replace("|", ""))
    pattern = "|".join("".join(itertools.islice(letters, count)) for count in stages.layers)
    cleared = {name: None for name in (FIRST, LAST, OLD_HYBRID_PATTERN) if settings.get(name)}
    return {HYBRID_PATTERN: pattern + slash + mtp, **cleared}


def stage_settings(stages: Stages, pp: int, mtp_layers: int) -> dict[str, Any]:
    """The simplest arguments that give these stages."""
    layers, vpp = stages.layers, len(stages.layers) // pp
    even: dict[str, Any] = {FIRST: None, LAST: None, LAYOUT: None, COUNT_EMBEDDING: False, COUNT_LOSS: False}
    candidates = [even]
    if vpp == 1 and min(layers) > 0:
        first, last = {FIRST: layers[0]}, {LAST: layers[-1]}
        candidates += [even | first, even | last, even | first | last]
    for settings in candidates:
        if stages_of(settings, sum(layers), pp, vpp) == stages:
            return settings
    chunks = [f"t*{count}" if count > 1 else "t" * count for count in layers]
    chunks[stages.last if stages.mtp is None else stages.mtp] += "m" * mtp_layers
    return even | {LAYOUT: f"E{'|'.join(chunks)}L"}
