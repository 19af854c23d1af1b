"""Tensor parallelism: how each parameter was cut, as far as the checkpoint tells, and how to join and cut it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ckpttool.core.arrays.boxes import Shape, replaced, row_major_strides
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.tiling import Tile, concatenate
from ckpttool.core.arrays.views import narrow, split
from ckpttool.core.tensors import Kind, Tensor
from ckpttool.engine.fetch import sample
from ckpttool.formats.common.opaque import other_entries
from ckpttool.formats.deepspeed.layout.job import Runs, Split
from ckpttool.formats.deepspeed.read.context import Reading
from ckpttool.mapping.tables.usual_names import PLAIN_BY_TOKEN, PLAIN_EMBEDDING

if TYPE_CHECKING:
    from ckpttool.mapping.catalog import Catalog

_REPLICATED = "tp_replicated_parameter_patterns"
_BY_COLUMNS = "parameter_with_row_parallelism_patterns"
_NOT_BOXES = (
    "parameter_with_sub_params",
    "parameter_with_2_sub_params_cat_dim_0",
    "parameter_to_average_patterns",
    "autotp_unsupported_parameter_patterns",
)


class UnknownSplitError(Exception):
    """Nothing says how a parameter is cut."""


def shard_name(name: str, tp_rank: int) -> str:
    """The name of a shard that cannot be joined with the others."""
    return f"tp_rank_{tp_rank:02d}.{name}"


def consecutive(axis: int, sizes: Iterable[int]) -> Split:
    return Split(axis, tuple((run,) for run in itertools.pairwise(itertools.accumulate(sizes, initial=0))))


def cut(array: Array, how: Split | None, tp_rank: int) -> Array:
    if how is None:
        return array
    return concatenate([narrow(array, how.axis, *run) for run in how.runs[tp_rank] or [(0, 0)]], how.axis)


def placed(shard: Array, how: Split | None, tp_rank: int) -> list[Tile]:
    """The inverse of `cut`: the boxes of the whole that a rank's shard fills."""
    if how is None:
        return [Tile(shard.box.start, shard)]
    runs, origin = how.runs[tp_rank], shard.box.start
    parts = split(shard, [stop - start for start, stop in runs], how.axis)
    return [Tile(replaced(origin, how.axis, start), part) for (start, _), part in zip(runs, parts, strict=True)]


def usual_axes(parameters: Mapping[str, Tensor], catalog: Catalog) -> dict[str, int | None]:
    """The axis along which AutoTP cuts each parameter of a dense model: its family's, but not the embedding's."""
    found, axes = catalog.recognise(parameters), {}
    for name, tensor in parameters.items():
        rule, _ = (found and found.match(name)) or (None, None)
        if rule is None or len(rule.parts) > 1 or rule.transpose or "expert" in name:
            raise UnknownSplitError(name)
        axes[name] = None if PLAIN_EMBEDDING.fullmatch(name) else rule.tp_axis(len(tensor.shape))
    return axes


def find_splits(reading: Reading, record: Any, shards: Mapping[str, Sequence[Tensor]]) -> dict[str, Split]:
    """From `universal_checkpoint_info` and each weight's shards. Raises `UnknownSplitError`."""
    record = record if isinstance(record, Mapping) else {}
    maps = record.get("affine_map") or {}
    maps = maps.get("params", {}) if maps.get("version") == 1 else {}
    is_replicated, by_columns = _matcher(record.get(_REPLICATED)), _matcher(record.get(_BY_COLUMNS))
    has_patterns = _REPLICATED in record and not any(map(record.get, _NOT_BOXES))
    parameters = {n: by_rank[0] for n, by_rank in shards.items() if by_rank[0].alias_of is None}
    is_recorded = bool(record.keys() - {"universal_checkpoint_version"})
    usual: dict[str, int | None] = {}
    if not is_recorded:
        from ckpttool.mapping.catalog import builtin  # slow to import, and seldom needed

        usual = usual_axes({n: t for n, t in parameters.items() if t.kind is not Kind.BUFFER}, builtin())
    splits: dict[str, Split] = {}
    for name, first in parameters.items():
        shapes = [tensor.shape for tensor in shards[name]]
        if exact(name) in maps:
            how = _from_map(name, maps[exact(name)])
        elif first.kind is Kind.BUFFER or is_replicated(name):
            how = None
        elif is_recorded and not has_patterns:
            raise UnknownSplitError(name)
        elif is_recorded:
            how = _along(name, int(by_columns(name)), shapes)
        else:
            axis = _vocabulary_axis(reading, shards[name]) if PLAIN_BY_TOKEN.fullmatch(name) else usual[name]
            how = _along(name, axis, shapes)
        if not _fits(how, shapes):
            raise UnknownSplitError(name)
        if how is not None:
            splits[name] = how
    if not is_recorded:
        reading.assume("the checkpoint records no split axes, so AutoTP's usual ones are taken")
    return splits


def _along(name: str, axis: int | None, shapes: Sequence[Shape]) -> Split | None:
    if axis is not None and axis >= min(map(len, shapes)):
        raise UnknownSplitError(name)
    return None if axis is None else consecutive(axis, (shape[axis] for shape in shapes))


def exact(name: str) -> str:
    return f"^{re.escape(name)}$"


def _matcher(patterns: Any) -> Callable[[str], bool]:
    """AutoTP writes one pattern for each name, and those are looked up. Only a user's own are run."""
    listed = {pattern for pattern in patterns or () if isinstance(pattern, str)}
    try:
        others = [re.compile(p) for p in listed if exact(p[1:-1].replace("\\", "")) != p]
    except re.error as error:
        raise UnknownSplitError(str(error.pattern)) from error
    return lambda name: exact(name) in listed or any(pattern.match(name) for pattern in others)


def _vocabulary_axis(reading: Reading, by_rank: Sequence[Tensor]) -> int | None:
    """The AutoTP releases that record nothing differ in whether they cut the embedding and the head."""
    if len({tensor.shape for tensor in by_rank}) == 1:
        if not reading.options.resolve:
            reading.unresolved = True
            return None
        first, second = (sample(tensor.array) for tensor in by_rank[:2])
        if 2 * np.count_nonzero(first == second) > first.size:
            return None
    if PLAIN_EMBEDDING.fullmatch(by_rank[0].name):  # by rows in some releases, and by columns in others
        raise UnknownSplitError(by_rank[0].name)
    return 0


def _from_map(name: str, described: Mapping[str, Any]) -> Split | None:
    """An affine map whose pieces are ranges of one axis."""
    try:
        shape = tuple(described["logical_shape"])
        ranks = [described["ranks"][rank] for rank in sorted(described["ranks"], key=int)]
        axes = {axis for rank in ranks for axis, size in enumerate(shape) if rank["shard_shape"][axis] != size}
        (axis,) = axes or {0}
        if not axes and all(len(rank["pieces"]) == 1 and "scale" not in rank["pieces"][0] for rank in ranks):
            return None
        how = Split(axis, tuple(_runs(shape, axis, rank) for rank in ranks))
        if how.length == shape[axis]:
            return how
    except (KeyError, IndexError, TypeError, ValueError):
        pass
    raise UnknownSplitError(name)


def _runs(shape: Shape, axis: int, rank: Mapping[str, Any]) -> Runs:
    filled = (piece for piece in rank["pieces"] if piece["shape"][axis])
    pieces = [other_entries(piece, ["locations"]) for piece in sorted(filled, key=lambda piece: piece["dest"][0])]
    starts = (piece["source"][0] // row_major_strides(shape)[axis] for piece in pieces)
    runs = tuple((start, start + piece["shape"][axis]) for start, piece in zip(starts, pieces, strict=True))
    if pieces != list(_pieces(shape, tuple(rank["shard_shape"]), axis, runs)):
        raise ValueError("not a range of the axis")
    return runs


def _pieces(shape: Shape, shard: Shape, axis: int, runs: Runs) -> Iterator[dict[str, Any]]:
    outer, inner, at = row_major_strides(shape), row_major_strides(shard), 0
    for start, stop in runs:
        source, dest = [start * outer[axis], list(outer)], [at * inner[axis], list(inner)]
        yield {"shape": list(replaced(shape, axis, stop - start)), "source": source, "dest": dest}
        at += stop - start


def _fits(how: Split | None, shapes: Sequence[Shape]) -> bool:
    if how is None:
        return len(set(shapes)) == 1
    return how.axis < len(shapes[0]) and list(shapes) == [replaced(shapes[0], how.axis, width) for width in how.widths]


def split_record(shapes: Mapping[str, Shape], splits: Mapping[str, Split], tp: int) -> dict[str, Any]:
    """AutoTP's entries of `universal_checkpoint_info`, for parameters of these whole shapes."""
    vocabulary = [n for n in filter(PLAIN_BY_TOKEN.fullmatch, splits) if splits[n].axis == 0 and len(shapes[n]) == 2]
    maps = {exact(name): _as_map(shape, splits.get(name), tp) for name, shape in shapes.items()}
    return {
        _BY_COLUMNS: sorted(exact(name) for name, how in splits.items() if how.axis == 1),
        _REPLICATED: sorted(exact(name) for name in shapes if name not in splits),
        "vocabulary_parameter_patterns": sorted(map(exact, vocabulary)),
        "parameter_with_sub_params": [],
        "autotp_unsupported_parameter_patterns": {},
        **({"original_vocab_size": shapes[vocabulary[0]][0]} if vocabulary else {}),
        "affine_map": {"version": 1, "params": maps},
    }


def _as_map(shape: Shape, how: Split | None, tp: int) -> dict[str, Any]:
    ranks = {}
    for rank in range(tp):
        if how is None:
            strides = list(row_major_strides(shape))
            shard, locations = shape, list(range(tp))
            pieces = [{"shape": list(shape), "source": [0, strides], "dest": [0, list(strides)]}]
        else:
            shard, locations = replaced(shape, how.axis, how.widths[rank]), [rank]
            pieces = list(_pieces(shape, shard, how.axis, how.runs[rank]))
        ranks[rank] = {"shard_shape": list(shard), "pieces": [{**piece, "locations": locations} for piece in pieces]}
    return {"logical_shape": list(shape), "ranks": ranks}
