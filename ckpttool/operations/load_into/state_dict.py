"""Opens a job's state dict as `dcp.load` does, and tells all ranks what the others have in theirs."""

from __future__ import annotations

import cmath
import hashlib
import pickle
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor

from ckpttool.core.arrays.boxes import Box
from ckpttool.core.errors import UsageError, unless_malformed
from ckpttool.engine.distributed.team import Team
from ckpttool.formats.live.job import Job, Outline, is_setting, job_of
from ckpttool.formats.state_dict.flatten import KeyPath, joined
from ckpttool.formats.state_dict.remainder import owning_rank


@dataclass(frozen=True)
class Leaf:
    path: KeyPath
    container: Any
    index: Any
    """The leaf's own key in its container, which the path has only as text."""
    value: Any
    shards: tuple[tuple[Box, Any], ...] | None = None
    """This rank's parts of a tensor, without the empty ones. None for any other value."""
    is_new: bool = False
    """The value is to take the place of a tensor on the meta device."""


class StateDict:
    def __init__(self, given: MutableMapping[str, Any], device: Any) -> None:
        """A tensor on the meta device gets a stand-in on `device`, or on that of its mesh."""
        if not isinstance(given, MutableMapping):
            raise UsageError(f"the state dict must be a dict, as for dcp.load, and is a {type(given).__name__}")
        self._given = given
        # A `state_dict` method may hold collectives, so all ranks call them in one order.
        self._of_objects = {key: given[key].state_dict() for key in sorted(given, key=str) if _is_object(given[key])}
        self.leaves: dict[str, Leaf] = {}
        self._stand_ins: dict[object, Any] = {}
        for key, value in given.items():
            for leaf in _leaves((str(key),), given, key, self._of_objects.get(key, value)):
                # A module's `load_state_dict` copies into a meta tensor with no error and no effect.
                leaf = _with_shards(leaf if key in self._of_objects else self._off_meta(leaf, device))
                if self.leaves.setdefault(joined(leaf.path), leaf) is not leaf:
                    raise UsageError(f"two entries of the state dict are both named {joined(leaf.path)}")
        self.ties = dict(self._ties())
        """For a key whose tensor has the memory of an earlier one, that one's key."""

    def whole_job(self, team: Team) -> Job:
        """Joins the keys of all ranks. Of ranks that have the same, as within a pipeline stage, only one sends them."""
        outlines = {leaf.path: self._outline(key, leaf) for key, leaf in self.leaves.items()}
        own = {path: outline for path, outline in outlines.items() if owning_rank(path) is not None}
        usual = {path: outline for path, outline in outlines.items() if path not in own}
        digests = team.exchange("digests", hashlib.sha256(pickle.dumps(usual)).digest())
        is_first = digests.index(digests[team.rank]) == team.rank
        whole: dict[KeyPath, Any] = {}
        told = team.exchange("keys", (outlines if is_first else own, self._dp()))
        for rank, (theirs, _) in enumerate(told):
            for path, outline in theirs.items():
                if _form(first := whole.setdefault(path, outline)) != _form(outline):
                    raise UsageError(f"{joined(path)} is {_form(outline)} on rank {rank}, and {_form(first)} elsewhere")
                if isinstance(outline, Outline) and outline.tied_to:
                    whole[path] = outline
        with unless_malformed("the state dict is not laid out as a job's is"):
            return job_of(whole, max(dp for _, dp in told))

    def finish(self, values: Mapping[str, Any]) -> None:
        """Sets the leaves that are no tensors or are new, and gives each `Stateful` object its state."""
        for key, value in values.items():
            self.leaves[key].container[self.leaves[key].index] = value
        for key, state in self._of_objects.items():
            self._given[key].load_state_dict(state)

    def _off_meta(self, leaf: Leaf, device: Any) -> Leaf:
        """Tied tensors get the same stand-in. That of a parameter is one too, so that assigning it keeps the tie."""
        local = tensor = leaf.value
        if not isinstance(tensor, torch.Tensor) or hasattr(tensor, "local_shards") or not tensor.is_meta:
            return leaf
        if isinstance(tensor, DTensor):
            local, device = tensor.detach().to_local(), tensor.device_mesh.device_type
        view = local.untyped_storage(), local.storage_offset(), local.shape, local.stride(), local.dtype
        if view not in self._stand_ins:
            new, is_parameter = torch.empty_like(tensor, device=device), isinstance(tensor, torch.nn.Parameter)
            self._stand_ins[view] = torch.nn.Parameter(new, tensor.requires_grad) if is_parameter else new
        return replace(leaf, value=self._stand_ins[view], is_new=True)

    def _ties(self) -> Iterator[tuple[str, str]]:
        owners: dict[object, str] = {}
        for key, leaf in self.leaves.items():
            memory = tuple((box, t.device, t.dtype, t.data_ptr(), t.stride()) for box, t in leaf.shards or ())
            # A subclass that wraps other tensors has no address of its own.
            if memory and all(own[3] for own in memory) and (owner := owners.setdefault(memory, key)) != key:
                yield key, owner

    def _outline(self, key: str, leaf: Leaf) -> Any:
        if leaf.shards is None:
            return leaf.value if is_setting(leaf.path) else None
        shape, tied_to = tuple(leaf.value.size()), self.leaves[self.ties[key]].path if key in self.ties else None
        has_number = not shape and not leaf.is_new and is_setting(leaf.path)
        number = leaf.shards[0][1].item() if leaf.shards and has_number else 0
        return Outline(str(leaf.value.dtype), shape, number if cmath.isfinite(number) else 0, tied_to)

    def _dp(self) -> int:
        """Counts the data-parallel ranks, as far as the meshes tell."""
        meshes = {id(mesh): mesh for leaf in self.leaves.values() if (mesh := getattr(leaf.value, "device_mesh", None))}
        axes = (zip(mesh.mesh_dim_names or [""] * mesh.ndim, mesh.shape, strict=True) for mesh in meshes.values())
        return max((prod(size for name, size in own if name != "tp") for own in axes), default=1)


def _is_object(value: Any) -> bool:
    return isinstance(value, Stateful)


def _form(outline: Any) -> str:
    return f"a {outline.dtype} {list(outline.shape)}" if isinstance(outline, Outline) else "no tensor"


def _leaves(path: KeyPath, container: Any, index: Any, value: Any) -> Iterator[Leaf]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _leaves((*path, str(key)), value, key, inner)
    elif _is_opened(value):
        for position, inner in enumerate(value):
            yield from _leaves((*path, position), value, position, inner)
    else:
        yield Leaf(path, container, index, value)


def _with_shards(leaf: Leaf) -> Leaf:
    is_tensor = isinstance(leaf.value, torch.Tensor)
    return replace(leaf, shards=tuple(_shards(joined(leaf.path), leaf.value))) if is_tensor else leaf


def _is_opened(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(v, torch.Tensor | Mapping) or _is_opened(v) for v in value)


def _shards(key: str, tensor: Any) -> Iterator[tuple[Box, Any]]:
    """A DTensor says what it holds through the two methods that DCP calls, and a ShardedTensor in its own way."""
    if hasattr(tensor, "__create_chunk_list__"):
        chunks = enumerate(tensor.__create_chunk_list__())
        found = [(c.offsets, c.sizes, tensor.__get_tensor_shard__(MetadataIndex(key, c.offsets, i))) for i, c in chunks]
    elif hasattr(tensor, "local_shards"):
        found = [(own.metadata.shard_offsets, own.metadata.shard_sizes, own.tensor) for own in tensor.local_shards()]
    else:
        found = [((0,) * tensor.ndim, tensor.shape, tensor)]
    for offsets, sizes, local in (shard for shard in found if shard[2].numel()):
        box = Box(tuple(offsets), tuple(sizes))
        if local.is_meta:
            raise UsageError(f"{key} is on the meta device and has no memory to fill; call to_empty first")
        if tuple(local.shape) != box.shape or not box.fits(tuple(tensor.size())):
            raise UsageError(f"this rank holds {list(local.shape)} of {key}, and its placements say {box}")
        yield box, local.detach()
