"""Gives tensors the module names under which Megatron-FSDP stores them. `read/from_fsdp.py` goes the other way."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.tiling import concatenate
from ckpttool.core.arrays.views import select, split
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.grouping import grouped
from ckpttool.formats.megatron.layout.engine_layers import norm_names
from ckpttool.formats.megatron.layout.fsdp_order import HALVES, is_halved
from ckpttool.formats.megatron.layout.parameters import EXPERTS, MTP_LAYER, Parameter
from ckpttool.formats.megatron.layout.slots import module_position
from ckpttool.formats.megatron.write.target import Target

_MTP_IN_MEMORY = re.compile(rf"(?<=\.){re.escape(MTP_LAYER)}")


@dataclass(frozen=True)
class Held:
    """One parameter as a module holds it."""

    name: str
    pieces: Sequence[Parameter]
    expert: int | None
    is_halved: bool

    @property
    def parameter(self) -> Parameter:
        return self.pieces[0]

    @property
    def group_names(self) -> list[str]:
        """0.21 renames the layer within MTP everywhere but in the groups' settings."""
        return list(dict.fromkeys([self.name, _MTP_IN_MEMORY.sub("mtp_model_layer.", self.name)]))

    def stored(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Takes its part of one role's arrays, by the name that it is stored under."""
        if not (own := [arrays[piece.name] for piece in self.pieces if piece.name in arrays]):
            return {}
        if len(own) < len(self.pieces):
            raise UnsupportedError(f"only some rows of {self.name} are trained")
        array = concatenate(own) if self.expert is None else select(own[0], 0, self.expert)
        if not self.is_halved:
            return {self.name: array}
        return {
            self.name + end: half for end, half in zip(HALVES, split(array, [array.shape[0] // 2] * 2), strict=True)
        }


def held_parameters(
    parameters: Mapping[str, Parameter], target: Target, layers: Collection[str], is_grouped: bool
) -> Iterator[Held]:
    """A norm comes once for each name that it has in these kinds of `layers`."""
    norms = norm_names(parameters, target.settings)
    for whole, pieces in grouped(sorted(parameters.values(), key=module_position), lambda p: p.whole).items():
        halved = is_halved(pieces[0], target.settings)
        if pieces[0].is_expert:
            experts = range(pieces[0].shape[0])
            yield from (Held(_of_expert(whole, expert, is_grouped), pieces, expert, halved) for expert in experts)
            continue
        name = whole if target.order.convolution_module else whole.replace("mixer.conv1d.", "mixer.conv1d_")
        names = dict.fromkeys(norms[whole][kind] for kind in layers) if whole in norms else [name]
        yield from (Held(name, pieces, None, halved) for name in names)


def _of_expert(name: str, expert: int, is_grouped: bool) -> str:
    if is_grouped:
        return name.replace(EXPERTS, "mlp.experts.") + str(expert)
    return name.replace(EXPERTS, f"mlp.experts.local_experts.{expert}.")
