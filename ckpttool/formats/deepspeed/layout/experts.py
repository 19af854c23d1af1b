"""`deepspeed.moe`. Expert files and ckpttool number experts over the whole model; each rank numbers its own from 0."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.limits import EXPERTS, LAYERS
from ckpttool.formats.common.reading import mismatch, missing_files, stop_at
from ckpttool.formats.deepspeed import names
from ckpttool.formats.deepspeed.layout.job import Experts, Group
from ckpttool.formats.deepspeed.read.context import Reading
from ckpttool.formats.deepspeed.read.model_file import ModelFile

DEFAULT_MAX_GROUP_SIZE = 178956971
_MOE, _EXPERTS = ".deepspeed_moe.", ".deepspeed_moe.experts.deepspeed_experts."
_EXPERT_NAME = re.compile(rf"(.*){re.escape(_EXPERTS)}(\d+)(\..*)")


class ExpertName(NamedTuple):
    layer: str
    number: int
    rest: str

    def numbered(self, number: int) -> str:
        return f"{self.layer}{_EXPERTS}{number}{self.rest}"


def parse_expert(name: str) -> ExpertName | None:
    match = _EXPERT_NAME.fullmatch(name)
    return ExpertName(match[1], int(match[2]), match[3]) if match else None


def global_name(experts: Experts | None, name: str, ep: int, ep_rank: int) -> str:
    expert = parse_expert(name)
    if experts is None or expert is None or expert.layer not in experts.counts:
        return name
    return expert.numbered(expert.number + ep_rank * (experts.counts[expert.layer] // ep))


def local_name(experts: Experts | None, name: str, ep: int, ep_rank: int) -> str | None:
    """None if another rank has this expert."""
    expert = parse_expert(name)
    if experts is None or expert is None:
        return name
    holder, number = divmod(expert.number, experts.counts[expert.layer] // ep)
    return expert.numbered(number) if holder == ep_rank else None


def expert_ranks(experts: Experts | None, dp: int, ep: int, ep_rank: int) -> range:
    """The data-parallel ranks that have the same experts, in the order of their partitions."""
    if experts and experts.data_first:
        return range(ep_rank * (dp // ep), (ep_rank + 1) * (dp // ep))
    return range(ep_rank, dp, ep)


def read_experts(
    reading: Reading, model: ModelFile, mp: int, dense: Mapping[str, Array]
) -> tuple[Experts | None, Mapping[str, Array]]:
    """All weights in module order: each layer's experts follow its gate."""
    counts = model.saved.get("num_experts")
    if not isinstance(counts, list) or not counts:
        return None, dense
    if model.saved.get("module") is None or names.RANK_MODEL.fullmatch(model.file.name):
        raise UnsupportedError(f"{model.file.path}: deepspeed.moe in a pipeline or at stage 3 is not supported")
    if not all(type(count) is int and count > 0 for count in counts):
        raise mismatch(f"records {counts} experts", model.file)
    LAYERS.check(len(counts), model.file.path)
    EXPERTS.check(sum(counts), model.file.path)
    wanted = [[names.expert_file(mp, layer, number) for number in range(count)] for layer, count in enumerate(counts)]
    stop_at(missing_files(reading.folder, (name for layer in wanted for name in layer)))

    gates = list(dict.fromkeys(name.partition(_MOE)[0] for name in dense if _MOE in name))
    by_layer: dict[str, dict[str, Array]] = {}
    layers = []
    for index, files in enumerate(wanted):
        layer = gates[index] if len(gates) == len(counts) else None
        for number, name in enumerate(files):
            file = reading.folder.files[name]
            for key, array in reading.load(file).items():
                expert = parse_expert(key)
                layer = expert.layer if layer is None and expert else layer
                if not expert or (expert.layer, expert.number) != (layer, number) or not isinstance(array, Array):
                    raise mismatch(f"holds {key}, which is no weight of expert {number} of MoE layer {index}", file)
                by_layer.setdefault(expert.layer, {})[key] = array
        layers.append(layer or str(index))
    last_of_layer = {name.partition(_MOE)[0]: name for name in dense if _MOE in name}
    weights: dict[str, Array] = {}
    for name, array in dense.items():
        weights[name] = array
        if last_of_layer.get(name.partition(_MOE)[0]) == name:
            weights |= by_layer.pop(name.partition(_MOE)[0], {})
    for rest in by_layer.values():
        weights |= rest
    data_first = model.settings.use_data_before_expert_parallelism
    return Experts(dict(zip(layers, counts, strict=True)), data_first), weights


def regroup(
    groups: Sequence[Group], experts: Experts, sizes: Mapping[str, int], ep: int, limit: int | None
) -> tuple[Group, ...]:
    """The groups that DeepSpeed's helper makes at another EP: it cuts a rank's experts into groups of `limit`.

    `sizes` is in module order.
    """
    position = {name: index for index, name in enumerate(sizes)}
    if len({group.ep for group in groups if group.ep}) > 1:
        raise UnsupportedError("the MoE layers have different expert-parallel sizes, so --ep cannot change them")
    regrouped: list[Group] = []
    for run in _uncut(groups, experts, position):
        first = run[0]
        if first.ep is None:
            if any(map(parse_expert, first.names)):
                raise UnsupportedError("experts share a parameter group with other parameters, so EP cannot change")
            regrouped.append(first)
            continue
        members = sorted((name for group in run for name in group.names), key=position.__getitem__)
        size = limit or DEFAULT_MAX_GROUP_SIZE
        if limit is None and _cut(members, experts, sizes, first.ep, size) != [group.names for group in run]:
            raise UsageError(
                "the expert groups are not those that split_params_into_different_moe_groups_for_optimizer makes by "
                "default; give the job's limit with --set max_group_size=N"
            )
        settings = {**first.settings, "name": f"ep_size_{ep}"} if first.settings else {}
        cuts = _cut(members, experts, sizes, ep, size)
        regrouped += [replace(first, settings=settings, names=cut, ep=ep) for cut in cuts]
    return tuple(regrouped)


def _uncut(groups: Sequence[Group], experts: Experts, position: Mapping[str, int]) -> list[list[Group]]:
    """Finds the runs of expert groups that were one before they were cut by size."""
    runs: list[list[Group]] = []
    for group in groups:
        if not (runs and _continues(runs[-1][-1], group, experts, position)):
            runs.append([])
        runs[-1].append(group)
    return runs


def _continues(before: Group, group: Group, experts: Experts, position: Mapping[str, int]) -> bool:
    if group.ep is None or (before.ep, repr(before.settings)) != (group.ep, repr(group.settings)):
        return False
    last = [name for name in before.names if local_name(experts, name, group.ep, 0)][-1]
    return position[last] < position[group.names[0]]


def _cut(
    members: Sequence[str], experts: Experts, sizes: Mapping[str, int], ep: int, limit: int
) -> list[tuple[str, ...]]:
    chunks: list[list[str]] = []
    held = 0
    for name in members:
        if local_name(experts, name, ep, 0):
            if not chunks or held + sizes[name] > limit:
                chunks.append([])
                held = 0
            chunks[-1].append(name)
            held += sizes[name]
    cut = [tuple(global_name(experts, name, ep, rank) for rank in range(ep) for name in chunk) for chunk in chunks]
    if sorted(name for chunk in cut for name in chunk) != sorted(members):
        raise UnsupportedError("the experts of a layer are not all trained alike, so EP cannot change")
    return cut
