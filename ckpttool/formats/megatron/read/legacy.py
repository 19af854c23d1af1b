"""Reads the legacy `torch` format: one file for each model-parallel rank, with local tensors under module names."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ckpttool.containers.torch.read import TorchFile
from ckpttool.core.arrays.boxes import Shape, replaced
from ckpttool.core.arrays.dtypes import DType
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.tiling import concatenate
from ckpttool.core.errors import DamagedError, UnsupportedError, UsageError, damaged
from ckpttool.core.findings import Code, some_of
from ckpttool.core.grouping import collected
from ckpttool.core.limits import EXPERTS
from ckpttool.core.state import Part
from ckpttool.formats.common.opaque import other_entries
from ckpttool.formats.common.reading import Reading, as_damage
from ckpttool.formats.megatron.buffers.by_position import Local, Positions
from ckpttool.formats.megatron.buffers.flat import ORDER_REMEDY, Ambiguous, FlatBuffer, coalesced_buffers
from ckpttool.formats.megatron.layout.grid import Grid, Stages, layer_count, stages_of
from ckpttool.formats.megatron.layout.job import Contents, Job, arguments
from ckpttool.formats.megatron.layout.objects import (
    EXTRA_STATE,
    Loader,
    ObjectKey,
    extra_state_key,
    held,
    idle_extra_states,
)
from ckpttool.formats.megatron.layout.optimizer import (
    Layout,
    chain,
    combined,
    inner_state,
    optimizer_disagreements,
    saved_state,
)
from ckpttool.formats.megatron.layout.parameters import (
    EMBEDDING,
    Parameter,
    describe,
    hybrid_pattern,
    split_key,
    stacks_of,
    tensor_parallel_axis,
)
from ckpttool.formats.megatron.layout.settings import Settings, merged_settings
from ckpttool.formats.megatron.layout.slots import Rank, Slot, assemble, assemble_roles, wholes
from ckpttool.formats.megatron.read.module_names import Entry, entries, layers_in, order_in
from ckpttool.formats.megatron.read.rank_files import (
    OPTIMIZER_FILE,
    RankFile,
    entries_of_ranks,
    rank_findings,
    read_rank_files,
)
from ckpttool.formats.megatron.read.unknown_state import (
    leave_optimizer_state,
    leave_over,
    optimizer_tensors,
    tensors_in,
)

_Held = tuple[RankFile, list[Entry]]


def read_legacy(reading: Reading, run_config: Settings | None) -> Contents:
    common, grid, files = read_rank_files(reading, run_config)
    settings, options = merged_settings(arguments(common), run_config), reading.options
    findings = list(rank_findings(files, grid, settings))
    if any(finding.code is Code.LAYOUT_MISMATCH for finding in findings):
        raise DamagedError(*findings)
    grid = _with_stages(grid, files, settings)
    ranks = [(file, _entries(file, grid, settings)) for file in files]
    apart = {e.name: None for _, own in ranks for e in own if _is_tensor(e) and not _can_be_joined(e, grid)}
    unjoined = f"the files do not record how tensor parallelism divides {some_of(apart)}" if apart else None
    parameters = _parameters(ranks, grid, settings)
    tensors = [list(_rejoined(list(_locals(file, own, parameters, grid)))) for file, own in ranks]
    weights = assemble(share for own in tensors for tensor in own for share in tensor.shares(tensor.array))

    links = [(file, own, link) for file, own in zip(files, tensors, strict=True) for link in chain(file.optimizer)]
    links = links if options.optimizer else []
    saved = [saved_state(link, file.file.path) for file, _, link in links]
    distributed = bool(links) and "state" not in inner_state(links[0][2])
    optimizer = None
    if saved:
        optimizer = combined(Layout.GATHER_SCATTER if distributed else Layout.NON_DISTRIBUTED, saved)
        optimizer = replace(optimizer, order=order_in([chunk for file in files for chunk in file.chunks]))
    flat = [(file, reading.open(file.folder.require(OPTIMIZER_FILE))) for file in files if distributed]
    positions = Positions(settings, options, {name: weight.array for name, weight in weights.items()})
    separate = any(one.holds_experts for one in saved)
    shares: list[tuple[str, Slot, Array]] = []
    unnamed = None
    try:
        for (_, own, link), one in zip(links, saved, strict=True) if not (distributed or unjoined) else ():
            trained = [t for t in own if not separate or t.parameter.is_expert == one.holds_experts]
            with as_damage("has no usable optimizer state", one.file):
                shares += positions.shares(link, [t for t in trained if not t.parameter.is_buffer], one.file)
    except Ambiguous as error:
        if options.param_order is not None:
            raise UsageError(f"--param-order lists more than the trained parameters: {error}") from None
        shares, unnamed = [], f"{error}; {ORDER_REMEDY}"
    buffers = [buffer for file, stored in flat for buffer in _buffers(file, stored, separate)]

    taken = {array for buffer in buffers for array in buffer.stored} | (set() if unnamed else positions.taken)
    own_entries = entries_of_ranks(files, reading)
    for file, listed in ranks:
        reason = unjoined or "the model's state dict has entries that are no weights"
        for entry in (e for e in listed if not (_can_be_joined(e, grid) or e.name.endswith(EXTRA_STATE))):
            name = ".".join(map(str, (file.folder.name, "model", entry.label, *entry.experts[:1])))
            leave_over(reading, reason, tensors_in(entry.value, name), Part.WEIGHTS)
        leave_optimizer_state(
            reading, optimizer_tensors(file.optimizer, f"{file.folder.name}.optimizer", taken), unnamed
        )
    for file, stored in flat:
        leave_optimizer_state(reading, optimizer_tensors(stored.value, f"{file.folder.name}.distrib_optim", taken))
    objects, obstacles = _extra_states(ranks, parameters, grid, settings)
    rng = collected(((file.pp, file.tp), partial(held, file.rng)) for file in files if file.rng is not None)
    job = Job(other_entries(common, own_entries), settings, grid, parameters, optimizer, objects, rng)
    reading.findings += findings or optimizer_disagreements(saved)
    reading.unresolved |= positions.assumed
    job = replace(job, obstacles=obstacles, unjoined=unjoined)
    other = {name: value for values in own_entries.values() for name, value in values.items()}
    return Contents("torch", job, weights, assemble_roles(shares), buffers, other)


def _with_stages(grid: Grid, files: Sequence[RankFile], settings: Settings) -> Grid:
    """The files themselves show how many layers each stage has."""
    leaders = [file for file in files if file.tp == file.ep == 0]
    vpp = len(leaders[0].chunks)
    for file in files:
        if [*map(layers_in, file.chunks)] != [*map(layers_in, leaders[file.pp].chunks)] or len(file.chunks) != vpp:
            raise damaged(Code.LAYOUT_MISMATCH, "has other layers than the rest of its stage", file.file.path)
    holders = [file for file in leaders if any(key.endswith(EMBEDDING) for chunk in file.chunks for key in chunk)]
    if holders and holders[0].pp:
        raise damaged(Code.LAYOUT_MISMATCH, "holds the embedding of the first stage", holders[0].file.path)
    counts = tuple(layers_in(leader.chunks[index]) for index in range(vpp) for leader in leaders)
    recorded = stages_of(settings, sum(counts), grid.pp, vpp)
    return replace(grid, vpp=vpp, stages=recorded if recorded and recorded.layers == counts else Stages(counts))


def _entries(file: RankFile, grid: Grid, settings: Settings) -> list[Entry]:
    firsts = list(itertools.accumulate(grid.stages.layers if grid.stages else (), initial=0))[file.pp :: grid.pp]
    experts = EXPERTS.check(settings.get("num_experts") or 0, file.file.path) // grid.ep
    chunks = zip(file.chunks, firsts, strict=False)
    return [entry for chunk, first in chunks for entry in entries(chunk, first, experts, settings)]


def _is_tensor(entry: Entry) -> bool:
    """Transformer Engine lists an empty tensor for a bias that is switched off."""
    return isinstance(entry.value, Array) and entry.value.size > 0 and not entry.name.endswith(EXTRA_STATE)


def _can_be_joined(entry: Entry, grid: Grid) -> bool:
    """Whether it is a tensor of which the ranks' shares make a whole."""
    return _is_tensor(entry) and (grid.tp == 1 or tensor_parallel_axis(entry.name)[1])


def _parameters(ranks: Iterable[_Held], grid: Grid, settings: Settings) -> dict[str, Parameter]:
    shapes: dict[str, tuple[DType, Shape]] = {}
    for file, own in ranks:
        for entry in own:
            if _can_be_joined(entry, grid) and entry.name not in shapes:
                shapes[entry.name] = entry.value.dtype, _whole_shape(entry, file, grid, settings)
    return describe(shapes, stacks_of(shapes, settings), {})


def _whole_shape(entry: Entry, file: RankFile, grid: Grid, settings: Settings) -> Shape:
    shape: Shape = entry.value.shape
    if entry.transposed:
        hidden = settings["hidden_size"]
        inner = entry.value.size // (hidden * len(entry.experts))
        shape = (inner, hidden) if "linear_fc1." in entry.name else (hidden, inner)
    elif len(entry.experts) > 1:
        shape = shape[1:]
    if entry.experts:
        if not settings.get("num_experts"):
            raise UnsupportedError(f"{file.file.path} has experts, and no args that say how many")
        shape = (settings["num_experts"], *shape)
    axis, _ = tensor_parallel_axis(entry.name)
    return shape if axis is None or axis >= len(shape) else replaced(shape, axis, shape[axis] * grid.tp)


def _locals(file: RankFile, own: Iterable[Entry], parameters: Mapping[str, Parameter], grid: Grid) -> Iterator[Local]:
    for entry in (entry for entry in own if _can_be_joined(entry, grid)):
        parameter, array = parameters[entry.name], entry.value
        first = file.ep * (parameter.shape[0] // grid.ep) if entry.experts else 0
        experts: list[int | None] = [first + expert for expert in entry.experts] or [None]
        slots = [Slot(parameter, entry.label, file.tp, grid.tp, expert, entry.transposed) for expert in experts]
        fits = len(slots) > 1 or entry.transposed or slots[0].shape[parameter.is_expert :] == array.shape
        if not fits or array.dtype is not parameter.dtype or sum(slot.size for slot in slots) != array.size:
            message = f"holds a {array.dtype} {list(array.shape)} shard, unlike the other ranks"
            raise damaged(Code.LAYOUT_MISMATCH, message, file.file.path, entry.name)
        yield Local(array, slots)


def _rejoined(tensors: Sequence[Local]) -> Iterator[Local]:
    """The optimizer holds a parameter whole, so put its pieces together again."""
    remaining = iter(tensors)
    for whole in wholes(tensor.slots[0] for tensor in tensors):
        pieces = list(itertools.islice(remaining, len(whole)))
        yield Local(concatenate([piece.array for piece in pieces]), whole) if pieces[1:] else pieces[0]


def _buffers(file: RankFile, stored: TorchFile, separate: bool) -> Iterator[FlatBuffer]:
    """In a chain, only the first rank of the experts' group holds the dense optimizers' state."""
    path, links = stored.source.path, chain(file.optimizer)
    states = stored.value if isinstance(stored.value, list) else [stored.value]
    if len(states) != len(links):
        raise damaged(Code.LAYOUT_MISMATCH, f"holds {len(states)} optimizers, and the job has {len(links)}", path)
    for link, state in zip(links, states, strict=True):
        if state is None:
            continue
        experts = saved_state(link, path).holds_experts
        rank = Rank(file.tp, file.pp, file.ep if experts or not separate else None, dense=not experts)
        yield from coalesced_buffers(state, rank, path)


def _extra_states(
    ranks: Iterable[_Held], parameters: Mapping[str, Parameter], grid: Grid, settings: Settings
) -> tuple[dict[ObjectKey, Loader], list[str]]:
    """As `torch_dist` keeps them: those of the first tensor rank, one for each layer and expert."""
    objects, obstacles = idle_extra_states(parameters.values()), set()
    stacked = {p.stack for p in parameters.values() if p.stacked}
    layers, experts = layer_count(parameters.values()), settings.get("num_experts") or 0
    for file, own in ranks:
        for entry in own if file.tp == 0 else ():
            # A GPT model leaves out that of its output layer, and a hybrid one does not.
            if not entry.name.endswith(EXTRA_STATE) or ("output_layer." in entry.name and not hybrid_pattern(settings)):
                continue
            if len(entry.experts) > 1 and settings.get("fp8") and getattr(entry.value, "size", 0):
                obstacles.add("the FP8 scales of its grouped experts are one pickle, which torch_dist wants divided")
            stack_size = layers if split_key(entry.name)[0] in stacked else None
            first = file.ep * (experts // grid.ep)
            for expert in [(first + local, experts) for local in entry.experts] if entry.experts else [None]:
                objects[extra_state_key(entry.name, stack_size, expert)] = partial(held, entry.value)
    if uncut := [name for name in parameters if re.search(r"\.(in_proj|conv1d)\.weight$", name)]:
        obstacles.add(f"the pieces that torch_dist cuts {some_of(uncut, 1)} into are not known")
    return objects, sorted(obstacles)
