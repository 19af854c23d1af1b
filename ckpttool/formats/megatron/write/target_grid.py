"""Chooses the ranks of the new job. A topology that Megatron would refuse is refused, with the nearest that work."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ckpttool.core.arrays.boxes import even_split
from ckpttool.core.divisors import divisors, nearest
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.formats.megatron.layout.grid import COUNT_EMBEDDING, COUNT_LOSS, Grid, Stages, counted_layers, stages_of
from ckpttool.formats.megatron.layout.job import Job
from ckpttool.formats.megatron.layout.parameters import DEEPSTACK, MODULES
from ckpttool.formats.megatron.layout.settings import DEGREES
from ckpttool.formats.plan import Request, require_divisor


def target_grid(job: Job, request: Request, chosen: Mapping[str, int]) -> Grid:
    """`chosen` holds the arguments that the user set. What is left out keeps the source's value."""
    source = job.grid
    tp = request.tp or source.tp
    # Megatron's default for experts is the dense TP, so only a job that set another keeps it.
    has_biases = any(p.is_expert and p.leaf.endswith(".bias") for p in job.parameters.values())
    etp = chosen.get(DEGREES["etp"]) or (tp if source.etp == source.tp and not has_biases else source.etp)
    if has_biases and etp not in (1, source.etp):
        raise UsageError(f"Megatron does not divide experts that have biases; use --set {DEGREES['etp']}=1")
    cp, ep = chosen.get(DEGREES["cp"]) or source.cp, request.ep or source.ep
    pp, vpp = _pipeline(source, request)
    grid = Grid(tp, pp, request.dp or source.dp, cp, ep, etp, vpp)
    _require_tensor_parallelism(job, grid)
    _require_expert_parallelism(job, grid)
    layers, stride = counted_layers(job.parameters.values(), job.settings)
    stages = replace(_stages(job, grid, layers, request.pp_layout), stride=stride)
    fed = len({p.layer for p in job.parameters.values() if p.stack.endswith(DEEPSTACK)})
    if stages.layers[0] < fed:
        raise UsageError(
            f"the vision tower feeds the first {fed} layers, which must be on the first stage, and that has "
            f"{stages.layers[0]}; use a smaller --pp, or --pp-layout"
        )
    return replace(grid, stages=stages)


def _pipeline(source: Grid, request: Request) -> tuple[int, int]:
    pp, vpp = request.pp, request.vpp
    if layout := request.pp_layout:
        if pp is None and vpp is None and len(layout) == source.pp * source.vpp:
            return source.pp, source.vpp
        pp = pp or max(len(layout) // (vpp or 1), 1)
        vpp = vpp or max(len(layout) // pp, 1)
        if pp * vpp != len(layout):
            raise UsageError(f"--pp-layout lists {len(layout)} stages, and PP {pp} x VPP {vpp} has {pp * vpp}")
    pp = pp or source.pp
    vpp = vpp or (source.vpp if pp > 1 else 1)
    if vpp > 1 and pp == 1:
        raise UsageError(f"VPP {vpp} needs a pipeline; add --pp 2 or more, or use --vpp 1")
    return pp, vpp


def _stages(job: Job, grid: Grid, layers: int, layout: tuple[int, ...] | None) -> Stages:
    chunks = grid.pp * grid.vpp
    if layout:
        if sum(layout) != layers or min(layout) < 0:
            raise UsageError(f"--pp-layout has {sum(layout)} layers, and the model {layers}")
        return Stages(layout)
    if job.grid.stages and (grid.pp, grid.vpp) == (job.grid.pp, job.grid.vpp):
        return job.grid.stages
    # A job that counts the embedding or the loss as a layer goes on doing so, where that divides.
    counting = {name: job.settings.get(name) for name in (COUNT_EMBEDDING, COUNT_LOSS)}
    if stages := stages_of(counting, layers, grid.pp, grid.vpp) or stages_of({}, layers, grid.pp, grid.vpp):
        return stages
    degree = f"PP {grid.pp}" + (f" x VPP {grid.vpp}" if grid.vpp > 1 else "")
    fitting = [pp for pp in range(1, layers + 1) if layers % (pp * (grid.vpp if pp > 1 else 1)) == 0]
    # The first and last stages have the embedding and the loss to compute, so they are the first to go short.
    sizes = [stop - start for start, stop in (even_split(layers, chunks, index) for index in range(chunks))]
    uneven = ",".join(map(str, [sizes[-1], *sizes[:-1]]))
    raise UsageError(
        f"{layers} layers do not divide by {degree}; use PP {nearest(grid.pp, fitting)}, "
        f"or uneven stages such as --pp-layout {uneven}"
    )


def _require_tensor_parallelism(job: Job, grid: Grid) -> None:
    heads, groups = job.settings.get("num_attention_heads"), job.settings.get("num_query_groups")
    dense: dict[str, int] = {}
    # Only recent releases let ranks share a KV head. A job that does so already is known to be one of them.
    if groups and groups != heads and not (job.grid.tp > groups and grid.tp % groups == 0):
        dense["KV heads"] = groups
    if heads:
        dense["attention heads"] = heads
    for block, counts in MODULES["counted_by_rank"].items():
        if any(block in name for name in job.parameters):
            dense |= {name: job.settings[name] for name in counts if job.settings.get(name)}
    if isinstance(vision := job.settings.get("vision_config"), Mapping) and vision.get("num_heads"):
        dense["heads of the vision tower"] = vision["num_heads"]
    # Unlike its weight, this bias is stored rank after rank, so its order depends on TP.
    if grid.tp != job.grid.tp and (fused := next((n for n in job.parameters if n.endswith(".in_proj.bias")), None)):
        raise UnsupportedError(f"{fused} is stored in an order that holds at TP {job.grid.tp} alone")
    experts: dict[str, int] = {}
    for parameter in job.parameters.values():
        if parameter.axis is not None and not parameter.is_vocabulary:
            size = parameter.shape[parameter.axis] // (2 if parameter.gated else 1)
            what = f"{'columns' if parameter.axis > parameter.is_expert else 'rows'} of {parameter.key}"
            (experts if parameter.is_expert and grid.etp != grid.tp else dense)[what] = size
    require_divisor("TP", grid.tp, dense)
    require_divisor("expert TP", grid.etp, experts)


def _require_expert_parallelism(job: Job, grid: Grid) -> None:
    count = next((parameter.shape[0] for parameter in job.parameters.values() if parameter.is_expert), None)
    if count is None:
        if grid.ep > 1:
            raise UsageError(f"EP {grid.ep} needs experts, and this model has none; use --ep 1")
        return
    require_divisor("EP", grid.ep, {"experts": count})
    if grid.stage_ranks % (grid.etp * grid.ep):
        unit = grid.etp * grid.ep
        fitting = [dp for dp in range(1, grid.dp + 2 * unit) if dp * grid.tp * grid.cp % unit == 0]
        degrees = [ep for ep in divisors(count) if grid.stage_ranks % (grid.etp * ep) == 0]
        other = f", or --ep {nearest(grid.ep, degrees)}" if degrees else ""
        raise UsageError(
            f"a stage's {grid.stage_ranks} ranks do not divide by EP {grid.ep} x expert TP {grid.etp}; "
            f"use --dp {nearest(grid.dp, fitting)}{other}"
        )
