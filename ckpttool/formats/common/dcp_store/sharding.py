"""Spreads parameters over a mesh. DP needs no knowledge of the model; TP and PP go by its family or class."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ckpttool.core.arrays.boxes import Shape, even_split
from ckpttool.core.divisors import nearest
from ckpttool.core.errors import UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.tensors import Tensor
from ckpttool.formats.common.dcp_store.grid import Mesh, Placement
from ckpttool.formats.plan import Request, require_divisor
from ckpttool.mapping.architecture import FINAL_NORM, HEAD
from ckpttool.mapping.catalog import Recognised
from ckpttool.mapping.classes.parallel import class_with_plan, has_own_plan, planned_axes
from ckpttool.mapping.naming import Fields, Rule
from ckpttool.mapping.torchtitan import parts
from ckpttool.training.settings import Count, Settings

OPTIONS = ("dp", "tp", "pp", "pp_layout")


class MeshSettings(Settings, frozen=True):
    replicate: Count | None = None


@dataclass(frozen=True)
class Sharding:
    placements: Mapping[str, Placement]
    """By weight name, in module order where that is known."""
    assumptions: tuple[str, ...]


def mesh_of(request: Request, usual_dp: int = 1) -> Mesh:
    pp = request.pp or len(request.pp_layout or (1,))
    mesh = Mesh(pp, request.dp or usual_dp, request.tp or 1, MeshSettings.decode(request.settings).replicate or 1)
    require_divisor("replicate", mesh.replicate, {"data-parallel ranks": mesh.dp})
    return mesh


def shard_weights(
    weights: Mapping[str, Tensor], mesh: Mesh, request: Request, config: Mapping[str, Any] | None
) -> Sharding:
    found = request.catalog.recognise(weights)
    follows_class = mesh.tp > 1 and not has_own_plan(config or {}, request.catalog)
    kind = class_with_plan(weights, config or {}) if follows_class else None
    planned = planned_axes(kind, weights) if kind else {}
    if found is None and not planned and mesh.ranks > mesh.dp and parts.is_language_model(weights):
        return _torchtitan_sharding(weights, mesh, request.pp_layout)
    if found is None:
        if mesh.pp > 1 or (mesh.tp > 1 and not planned):
            remedy = (
                "add their names to the table of --family" if request.families else "describe it with --family FILE"
            )
            raise UsageError(
                "--tp and --pp need a known model family, or for --tp a --config whose class has a plan, "
                f"and {some_of(weights, 2)} are of none; "
                f"{remedy}, or use --dp alone: DCP loads any chunks at any topology"
            )
        return Sharding({name: Placement(0, planned.get(name), _shard_axis(w, 0)) for name, w in weights.items()}, ())

    names = sorted(weights, key=lambda name: found.naming.position(found.bare(name)))
    matches = {name: found.match(name) for name in names}
    stages = _stages(*_pipeline_parts(matches), mesh.pp, request.pp_layout)
    splits_attention, remark = _attention_splits(found, weights, 1 if planned else mesh.tp, config)
    placements = {}
    for name, match in matches.items():
        rule, weight = match and match[0], weights[name]
        is_split = rule and mesh.tp > 1 and (splits_attention or not rule.is_attention)
        tp_axis = rule.tp_axis(len(weight.shape)) if rule and is_split else None
        tp_axis = planned.get(name) if planned else tp_axis
        placements[name] = Placement(stages.get(name, 0), tp_axis, _shard_axis(weight, rule.fsdp if rule else 0))
    unknown = [name for name, match in matches.items() if match is None and weights[name].is_parameter]
    remarks = [remark] if remark else []
    shards = mesh.dp // mesh.replicate
    if uneven := [
        name for name, p in placements.items() if p.shard_axis and weights[name].shape[p.shard_axis] % shards
    ]:
        remarks.append(f"the job can cut {uneven[0]} into {shards} uneven shards; FSDP2 in torch 2.13 refuses to")
    if unknown and mesh.tp > 1 and not planned:
        remarks.append(f"TP does not split {some_of(unknown)}, which the family's table does not know")
    return Sharding(placements, tuple(remarks))


def _torchtitan_sharding(weights: Mapping[str, Tensor], mesh: Mesh, layout: Shape | None) -> Sharding:
    layer_of = {name: layer for name in weights if (layer := parts.layer_of(name)) is not None}
    stages = _stages(layer_of, [name for name in weights if not parts.is_input(name)], mesh.pp, layout)
    placements = {name: Placement(stages.get(name, 0), None, _shard_axis(w, 0)) for name, w in weights.items()}
    return Sharding(placements, ("TP cuts no tensor in the files; the job cuts them as it loads",) * (mesh.tp > 1))


def _shard_axis(weight: Tensor, axis: int) -> int | None:
    """FSDP leaves buffers whole."""
    return axis if weight.is_parameter and axis < len(weight.shape) else None


def _attention_splits(
    found: Recognised, weights: Mapping[str, Tensor], tp: int, config: Mapping[str, Any] | None
) -> tuple[bool, str | None]:
    if tp == 1:
        return True, None
    if kv_heads := config and (config.get("num_key_value_heads") or config.get("num_attention_heads")):
        if kv_heads % tp:
            return False, f"{kv_heads} KV heads do not divide by TP {tp}, so attention stays replicated"
        return True, None
    for name, weight in weights.items():
        match = found.match(name)
        # A head has an even number of rows, for its rotary pairs.
        if match and match[0].is_attention and match[0].tp == 0 and weight.shape[0] % (2 * tp):
            return False, f"the heads of {name} do not divide by TP {tp}, so attention stays replicated"
    return True, f"the KV heads divide by TP {tp}; --config FILE tells. The job loads these chunks either way"


def _pipeline_parts(matches: Mapping[str, tuple[Rule, Fields] | None]) -> tuple[dict[str, int], list[str]]:
    """Returns the layer of each weight that is in one, and the weights that come after the layers."""
    known = {name: match for name, match in matches.items() if match}
    unknown = {name: layer for name in matches.keys() - known.keys() if (layer := parts.layer_of(name)) is not None}
    layer_of = {name: int(fields["layer"]) for name, (_, fields) in known.items() if "layer" in fields}
    outputs = (HEAD, FINAL_NORM.removesuffix("weight"))
    return layer_of | unknown, [name for name, (rule, _) in known.items() if rule.parts[0].startswith(outputs)]


def _stages(layer_of: Mapping[str, int], last: Collection[str], pp: int, layout: Shape | None) -> dict[str, int]:
    """A weight that is left out is on the first stage."""
    layers = max(layer_of.values(), default=-1) + 1
    counts = layout or _usual_layout(layers, pp)
    if len(counts) != pp or sum(counts) != layers:
        raise UsageError(f"--pp-layout must give {pp} stages with {layers} layers in all")
    stage_of_layer = list(itertools.chain.from_iterable([stage] * count for stage, count in enumerate(counts)))
    return dict.fromkeys(last, pp - 1) | {name: stage_of_layer[layer] for name, layer in layer_of.items()}


def _usual_layout(layers: int, pp: int) -> tuple[int, ...]:
    """Cuts the layers as torchtitan does: the embedding and the head each count as one more layer."""
    if pp > layers + 2:
        raise UsageError(f"{layers} layers do not fill PP {pp}; use {nearest(pp, range(1, layers + 3))}")
    cuts = (even_split(layers + 2, pp, stage) for stage in range(pp))
    return tuple(min(stop, layers + 1) - max(start, 1) for start, stop in cuts)
