"""Lists the parameters of one rank as its modules hold them: in local shapes, and in module order."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from math import prod
from typing import Any, NamedTuple

from ckpttool.core.arrays.boxes import Box, Shape, replaced
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.arrays.tiling import Tile, concatenate
from ckpttool.core.arrays.views import crop, permute, split
from ckpttool.core.grouping import collected, grouped
from ckpttool.formats.common.shards import Assembled
from ckpttool.formats.megatron.layout.grid import Grid, Stages
from ckpttool.formats.megatron.layout.parameters import (
    EMBEDDING,
    HEAD,
    MODULES,
    Parameter,
    Section,
    split_piece,
    within_layer,
)

_INPUT_NORM = "self_attention.linear_qkv.layer_norm_"  # Transformer Engine moves it into `linear_qkv`
_LOCAL_ORDER = [module + start for entry in MODULES["order"] for module, starts in entry.items() for start in starts]


def _leaves(start: str) -> list[str]:
    return [f"{start}weight", f"{start}bias"] if start.endswith((".", "_")) else [start]


_PLACES = {
    leaf: (float(place), leaf == f"{start}bias") for place, start in enumerate(_LOCAL_ORDER) for leaf in _leaves(start)
}
_TOWER_PLACES = {
    module + leaf: (number, float(place), leaf == f"{start}bias")
    for number, (module, starts) in enumerate(MODULES["towers"].items())
    for place, start in enumerate(starts)
    for leaf in _leaves(start)
}
_FUSED_INPUT_NORM = _LOCAL_ORDER.index("self_attention.linear_qkv.") - 0.5
_CONVOLUTION_MODULE = _LOCAL_ORDER.index("mixer.in_proj.") + 0.5
_Position = tuple[int, int, str, int, float, bool, tuple[int, int]]


class Experts(str, Enum):
    SEQUENTIAL = "one expert after the other"
    GROUPED = "grouped GEMM"
    """Transformer Engine: every expert's first layer, then every second."""
    TRANSPOSED = "legacy grouped GEMM"
    """As grouped, with each matrix transposed."""


@dataclass(frozen=True)
class Order:
    """A way in which a model may list its trained parameters."""

    transformer_engine: bool = False
    experts: Experts = Experts.SEQUENTIAL
    names: Mapping[str, int] | None = None
    """Positions by label, where no rule gives them. What is not listed is frozen."""
    frozen: frozenset[str] = frozenset()
    convolution_module: bool = False
    """Mamba's convolution is a module after `in_proj`, as in 0.16, and not the mixer's own first parameters."""

    def __str__(self) -> str:
        layers = "Transformer Engine" if self.transformer_engine else "local"
        text = f"{'custom' if self.names is not None else layers} order"
        text += " with Mamba's convolution after in_proj" * self.convolution_module
        return text if self.experts is Experts.SEQUENTIAL else f"{text} with {self.experts.value}"


class Rank(NamedTuple):
    """What one optimizer holds: dense parameters if `dense`, and experts unless `ep` is None."""

    tp: int
    pp: int
    ep: int | None
    dense: bool = True


@dataclass(frozen=True)
class Slot:
    """One rank's share of a parameter, or of one expert in it."""

    parameter: Parameter
    label: str
    """The parameter's name, but for the copy of a tied embedding that serves as the output layer."""
    part: int = 0
    parts: int = 1
    expert: int | None = None
    transposed: bool = False
    shared: bool = False
    """An embedding that another stage holds too."""

    @property
    def boxes(self) -> list[Box]:
        """In the whole tensor, and in the order in which the rank joins them."""
        parameter, box = self.parameter, Box.whole(self.parameter.shape)
        if self.expert is not None:
            box = box.along(0, self.expert, self.expert + 1)
        if (axis := parameter.axis) is None:
            return [box]
        halves = 2 if parameter.gated else 1
        size = parameter.shape[axis] // (halves * self.parts)
        starts = [(half * self.parts + self.part) * size for half in range(halves)]
        return [box.along(axis, start, start + size) for start in starts]

    @property
    def shape(self) -> Shape:
        """With an expert axis of length 1."""
        shape, axis = self.parameter.shape, self.parameter.axis
        shape = shape if self.expert is None else replaced(shape, 0, 1)
        return shape if axis is None else replaced(shape, axis, shape[axis] // self.parts)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def cut(self, whole: Array) -> Array:
        local = concatenate([crop(whole, box) for box in self.boxes], self.parameter.axis or 0)
        return permute(local, (0, 2, 1)) if self.transposed else local

    def tiles(self, local: Array) -> list[Tile]:
        """The inverse of `cut`. `local` may have any shape of the right size."""
        shape, boxes, axis = self.shape, self.boxes, self.parameter.axis
        if self.transposed:
            local = permute(reshape(local, (1, shape[2], shape[1])), (0, 2, 1))
        local = reshape(local, shape)
        parts = [local] if axis is None else split(local, [box.shape[axis] for box in boxes], axis)
        return [Tile(box.start, part) for box, part in zip(boxes, parts, strict=True)]


def wholes(slots: Iterable[Slot]) -> list[list[Slot]]:
    """The slots of each module's parameter: one, or its pieces, which follow each other with no gap."""
    found: list[list[Slot]] = []
    for slot in slots:
        parameter = slot.parameter
        if found and parameter.whole != parameter.name and parameter.whole == found[-1][0].parameter.whole:
            found[-1].append(slot)
        else:
            found.append([slot])
    return found


def has_known_place(parameter: Parameter) -> bool:
    leaf, piece = split_piece(within_layer(parameter.leaf))
    return bool(_in_tower(parameter)) or (leaf in _PLACES and _piece_position(leaf, piece) is not None)


def _in_tower(parameter: Parameter) -> tuple[int, float, bool] | None:
    return _TOWER_PLACES.get(parameter.stack.removeprefix("module.") + parameter.leaf)


def module_position(parameter: Parameter, order: Order | None = None) -> _Position:
    leaf, piece = split_piece(within_layer(parameter.leaf))
    if in_tower := _in_tower(parameter):
        return parameter.section, in_tower[0], "", parameter.layer, *in_tower[1:], (0, 0)
    place, is_bias = _PLACES.get(leaf, (len(_LOCAL_ORDER), False))
    if order and order.transformer_engine and leaf.startswith(_INPUT_NORM):
        place = _FUSED_INPUT_NORM
    if order and order.convolution_module and leaf.startswith("mixer.conv1d."):
        place = _CONVOLUTION_MODULE
    within = _piece_position(leaf, piece) or (0, 0)
    return parameter.section, 0, parameter.stack, parameter.layer, place, is_bias, within


def _piece_position(leaf: str, piece: str) -> tuple[int, int] | None:
    """Some pieces are numbered, as `V0` and `V1` are."""
    known, word = ("", *MODULES["pieces"].get(leaf.partition(".")[0], ())), piece.rstrip("0123456789")
    return (known.index(word), int(piece[len(word) :] or 0)) if word in known else None


class Modules:
    """A model divided among ranks, in one order."""

    def __init__(self, parameters: Iterable[Parameter], grid: Grid, stages: Stages, order: Order) -> None:
        self._grid, self._order = grid, order
        parameters = [p for p in parameters if not p.is_buffer]
        self._chunks: list[list[Slot]] = [[] for _ in stages.layers]
        copies = list(_embedding_copies(parameters, stages)) if grid.pp > 1 else []
        shared = {slot.parameter.name for _, slot in copies}
        has_mtp = any(p.section is Section.MTP for p in parameters)
        own = [(stages.chunk_of(p, has_mtp), Slot(p, p.name, shared=p.name in shared)) for p in parameters]
        for chunk, slot in own + copies:
            if slot.parameter.name not in order.frozen and (order.names is None or slot.label in order.names):
                self._chunks[chunk].append(slot)
        self._chunks = [sorted(slots, key=self._position) for slots in self._chunks]

    def _position(self, slot: Slot) -> tuple[Any, ...]:
        if self._order.names is not None:
            return (self._order.names[slot.label],)
        return module_position(slot.parameter, self._order) if slot.label == slot.parameter.name else (Section.HEAD,)

    def chunks(self, rank: Rank) -> list[list[Slot]]:
        """The rank's trained parameters, for each of its virtual stages."""
        return [list(self._local(slots, rank)) for slots in self._chunks[rank.pp :: self._grid.pp]]

    def _local(self, slots: Sequence[Slot], rank: Rank) -> Iterator[Slot]:
        grid, style = self._grid, self._order.experts
        for (is_expert, *_), run in itertools.groupby(slots, key=self._expert_run):
            if not is_expert and rank.dense:
                yield from (replace(slot, part=rank.tp, parts=grid.tp) for slot in run)
            elif is_expert and rank.ep is not None:
                matrices, transposed = list(run), style is Experts.TRANSPOSED
                count = matrices[0].parameter.shape[0] // grid.ep
                own = range(rank.ep * count, (rank.ep + 1) * count)
                # The legacy kernel's experts are one parameter, so a buffer, which runs backwards, has them in order.
                for expert, slot in itertools.product(own[::-1] if transposed else own, matrices):
                    flipped = transposed and len(slot.shape) == 3
                    yield replace(slot, part=rank.tp, parts=grid.etp, expert=expert, transposed=flipped)

    def _expert_run(self, slot: Slot) -> tuple[bool, str, int, bool]:
        """Equal for the tensors that are listed together, expert by expert."""
        parameter = slot.parameter
        second = self._order.experts is not Experts.SEQUENTIAL and "linear_fc2." in parameter.leaf
        return parameter.is_expert, parameter.stack, parameter.layer, second


def _embedding_copies(parameters: Sequence[Parameter], stages: Stages) -> Iterator[tuple[int, Slot]]:
    embedding = next((p for p in parameters if p.leaf == EMBEDDING), None)
    if embedding is None:
        return
    mtp = next((stages.chunk_of(p) for p in parameters if p.section is Section.MTP), None)
    if mtp:
        yield mtp, Slot(embedding, embedding.name, shared=True)
    if mtp != stages.last and not any(p.leaf == HEAD for p in parameters):
        yield stages.last, Slot(embedding, embedding.name.replace(EMBEDDING, HEAD), shared=True)


def optimizer_ranks(grid: Grid, experts: bool, separate: bool) -> list[Rank]:
    """In the order of `dp_group_idx`. If experts are not `separate`, the dense optimizer holds them."""
    if experts:
        cells = itertools.product(range(grid.pp), range(grid.ep), range(grid.etp))
        return [Rank(tp, pp, ep, dense=False) for pp, ep, tp in cells]
    return [Rank(tp, pp, None if separate else 0) for pp in range(grid.pp) for tp in range(grid.tp)]


def assemble(shares: Iterable[tuple[Slot, Array]]) -> dict[str, Assembled]:
    """Joins the ranks' shards into whole tensors, by name."""
    return {
        name: Assembled.of(own[0][1].dtype, own[0][0].parameter.shape, (t for s, a in own for t in s.tiles(a)))
        for name, own in grouped(shares, lambda share: share[0].parameter.name).items()
    }


def assemble_roles(shares: Iterable[tuple[str, Slot, Array]]) -> dict[str, dict[str, Assembled]]:
    return {role: assemble(own) for role, own in collected((role, (s, a)) for role, s, a in shares).items()}
