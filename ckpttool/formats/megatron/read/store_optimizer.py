"""Reads the optimizer in a `torch_dist` store: its settings, and its flat buffers if it has any."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.errors import UnsupportedError, damaged
from ckpttool.core.findings import Code, Finding
from ckpttool.core.tensors import Role
from ckpttool.formats.common.dcp_store.read import Store
from ckpttool.formats.common.reading import as_damage
from ckpttool.formats.megatron.buffers.flat import FlatBuffer, coalesced_buffers, dtypes_in, role_of, without_gaps
from ckpttool.formats.megatron.layout.grid import Grid
from ckpttool.formats.megatron.layout.objects import ObjectKey
from ckpttool.formats.megatron.layout.optimizer import (
    SHARDING_TYPE,
    Layout,
    Optimizer,
    Saved,
    chain,
    combined,
    inner_state,
    optimizer_disagreements,
    saved_state,
)
from ckpttool.formats.megatron.layout.slots import Rank, optimizer_ranks
from ckpttool.formats.megatron.read.unknown_state import optimizer_tensors

_OPTIMIZER = re.compile(r"(?:chained_\d+\.)*optimizer\.|chained_\d+\.")
_OWNER = r"(?:chained_(\d+)\.)?optimizer\.distributed\.dp_group_idx_(\d+)\."
_OBJECT = re.compile(_OWNER + r"(optimizer|grad_scaler|per_bucket_numel|per_bucket_numel_unpadded|param_state)")
_BUCKET = re.compile(_OWNER + r"gbuf_idx_(\d+)\.dtype_(.+)\.bucket_idx_(\d+)\.(\w+)")
_OLD_NAMES = {"fully_sharded_bucket_space": Layout.DP_RESHARDABLE}


class _Owner(NamedTuple):
    """One optimizer of the chain, on one model-parallel rank."""

    link: int
    rank: int


def is_optimizer_key(key: str) -> bool:
    return bool(_OPTIMIZER.match(key))


def stored_state(store: Store, key: str) -> Array:
    """An optimizer's tensor that is not understood. One that lies beside a bucket has that bucket's gaps."""
    if _BUCKET.fullmatch(key) and len(store.arrays[key].shape) == 1:
        return without_gaps(store.arrays[key], store.tensors[key].starts[:, 0].tolist())
    return store.arrays[key]


class StoredOptimizer:
    def __init__(self, store: Store, objects: Mapping[ObjectKey, str], common: Mapping[str, Any], file: str) -> None:
        self._store = store
        self._objects: dict[_Owner, dict[str, str]] = {}
        self._buckets: dict[_Owner, dict[tuple[int, str], dict[int, dict[str, str]]]] = {}
        self.keys: set[str] = set()
        """Those of the store that it has taken."""
        for parsed, key in objects.items():
            if (match := _OBJECT.fullmatch(parsed.name)) and parsed.grid == (1,):
                self._objects.setdefault(_Owner(int(match[1] or 0), int(match[2])), {})[match[3]] = key
                self.keys.add(key)
        for key in store.arrays:
            if (match := _BUCKET.fullmatch(key)) and (role := role_of(match[6])):
                buffers = self._buckets.setdefault(_Owner(int(match[1] or 0), int(match[2])), {})
                buffers.setdefault((int(match[3]), match[4]), {}).setdefault(int(match[5]), {})[role] = key
                self.keys.add(key)

        self._saved = {owner: self._saved_by(owner) for owner in sorted(self._objects.keys() | self._buckets.keys())}
        links = _links(common)
        saved = [*self._saved.values(), *(saved_state(link, file) for link in links if _has_groups(link))]
        self.optimizer: Optimizer | None = combined(_layout(links, file), saved) if saved else None
        self.findings: list[Finding] = list(optimizer_disagreements(saved))
        if links and not saved:
            raise damaged(Code.TENSOR_MISSING, "lists none of the optimizer's state", store.files[0].path)

    def tensors_beside(self, buffers: Iterable[FlatBuffer]) -> dict[str, Array]:
        """Returns the tensors inside its objects that are no part of these buffers."""
        taken = {array for buffer in buffers for array in buffer.stored}
        found: dict[str, Array] = {}
        for owner, objects in self._objects.items():
            for name, key in objects.items():
                found |= optimizer_tensors({name: self._object(owner, name)[1]}, key, taken)
        return found

    def rank_count(self, experts: bool) -> int:
        return max((rank + 1 for (_, rank), saved in self._saved.items() if saved.holds_experts == experts), default=0)

    @property
    def chunk_count(self) -> int:
        """Virtual stages, as far as the buffers show them."""
        dtypes = [[dtype for _, dtype in buffers] for buffers in self._buckets.values()]
        return max((own.count(own[0]) for own in dtypes), default=1)

    def buffers(self, grid: Grid) -> list[FlatBuffer]:
        separate = self.rank_count(experts=True) > 0
        ranks = {experts: optimizer_ranks(grid, experts, separate) for experts in (False, True)}
        found: list[FlatBuffer] = []
        for owner, saved in self._saved.items():
            if owner.rank >= len(ranks[saved.holds_experts]):
                message = f"holds the optimizer of model-parallel rank {owner.rank}, which {grid.topology} lacks"
                raise damaged(Code.LAYOUT_MISMATCH, message, saved.file)
            rank = ranks[saved.holds_experts][owner.rank]
            if "param_state" in self._objects[owner]:
                file, state = self._object(owner, "param_state")
                found += coalesced_buffers(state, rank, file)
            else:
                found += self._bucketed(owner, rank)
        return found

    def _object(self, owner: _Owner, name: str) -> tuple[str, Any]:
        """The file that holds an object, and its value."""
        key = self._objects.get(owner, {}).get(name)
        if key is None:
            message = f"lacks the object {name} of model-parallel rank {owner.rank}"
            raise damaged(Code.TENSOR_MISSING, message, self._store.files[0].path)
        file, value = next(iter(self._store.copies(key).items()))
        if not isinstance(value, list) or len(value) != 1:
            raise damaged(Code.LAYOUT_MISMATCH, "holds something else where the index expects an object", file, key)
        return file, value[0]

    def _saved_by(self, owner: _Owner) -> Saved:
        file, inner = self._object(owner, "optimizer")
        scaler = self._object(owner, "grad_scaler")[1] if "grad_scaler" in self._objects[owner] else None
        return saved_state({"optimizer": inner, "grad_scaler": scaler}, file)

    def _bucketed(self, owner: _Owner, rank: Rank) -> Iterator[FlatBuffer]:
        file, recorded = self._object(owner, "per_bucket_numel_unpadded")
        store, buffers = self._store, sorted(self._buckets.get(owner, {}).items())
        keyed = [[keys for _, keys in sorted(buckets.items())] for _, buckets in buffers]
        with as_damage("has no usable bucket lengths", file):
            lengths = [list(lengths) for by_dtype in recorded for lengths in by_dtype.values()]
        roles = {role for buckets in keyed for keys in buckets for role in keys} | {Role.MASTER}
        expected = [[dict.fromkeys(roles, (length,)) for length in own] for own in lengths]
        shapes = [[{role: store.arrays[key].shape for role, key in keys.items()} for keys in own] for own in keyed]
        if shapes != expected:
            message = f"records buckets of {lengths} elements for rank {owner.rank}, and the index lists others"
            raise damaged(Code.LAYOUT_MISMATCH, message, file)
        for ((_, dtype), _), buckets in zip(buffers, keyed, strict=True):
            arrays = [{role: store.arrays[key] for role, key in keys.items()} for keys in buckets]
            borders = [frozenset(store.tensors[keys[Role.MASTER]].starts[:, 0].tolist()) for keys in buckets]
            yield FlatBuffer(rank, next(iter(dtypes_in(dtype)), None), arrays, file, borders=borders)


def _links(common: Mapping[str, Any]) -> list[Any]:
    """NeMo keeps a list of optimizers, each of which may be a chain."""
    entries = chain(common.get("optimizer") or common.get("optimizer_states"))
    return [link for entry in entries for link in chain(entry) if isinstance(link, dict)]


def _has_groups(link: Mapping[str, Any]) -> bool:
    return isinstance(inner_state(link), dict) and "param_groups" in inner_state(link)


def _layout(links: list[Any], file: str) -> Layout:
    name = next((link[SHARDING_TYPE] for link in links if SHARDING_TYPE in link), Layout.NON_DISTRIBUTED)
    try:
        return _OLD_NAMES.get(name) or Layout(name)
    except (TypeError, ValueError):
        raise UnsupportedError(f"{file} names the optimizer layout {name!r}, which is not known") from None
