"""Presents a checkpoint as a mapping of lazy tensors."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.dtypes import Values
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.arrays.tiling import pad
from ckpttool.core.arrays.views import narrow, select
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.state import Part, Topology, TrainingState
from ckpttool.core.tensors import Role
from ckpttool.discovery.locate import Parts, locate
from ckpttool.engine.gather import Gatherer
from ckpttool.engine.workers import Workers
from ckpttool.mapping.wrappers import unwrapped
from ckpttool.operations.given_files import ParamOrder, read_options
from ckpttool.operations.opening import open_save, raise_failures, settled_checksums
from ckpttool.operations.results import PathLike
from ckpttool.storage.descriptors import POOL

if TYPE_CHECKING:
    import torch


class LazyTensor:
    """Takes NumPy's integers, slices and `...` as an index. Nothing is read until `numpy()` or `torch()`."""

    def __init__(self, key: str, array: Array, owner: OpenCheckpoint) -> None:
        self.key, self._array, self._owner = key, array, owner

    @property
    def shape(self) -> Shape:
        return self._array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """bfloat16 and float8 are those of `ml_dtypes`."""
        return self._array.dtype.numpy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    def __getitem__(self, index: Any) -> LazyTensor:
        parts = list(index) if isinstance(index, tuple) else [index]
        ellipses = [at for at, part in enumerate(parts) if part is Ellipsis]
        if len(ellipses) > 1 or len(parts) - len(ellipses) > self.ndim:
            raise IndexError(f"too many indices for a tensor of shape {self.shape}")
        for at in ellipses:
            parts[at : at + 1] = [slice(None)] * (self.ndim - len(parts) + 1)
        array = self._array
        for axis, part in reversed(list(enumerate(parts))):
            array = _sliced(array, axis, part) if isinstance(part, slice) else _picked(array, axis, part)
        return LazyTensor(self.key, array, self._owner)

    def numpy(self) -> Values:
        return self._owner._load(self._array)

    def torch(self, device: torch.device | str | None = None) -> torch.Tensor:
        import torch

        data = torch.from_numpy(self.numpy().reshape(-1).view(np.uint8))
        dtype = getattr(torch, self._array.dtype.name)
        tensor = data.view(dtype).reshape(self.shape) if data.numel() else torch.empty(self.shape, dtype=dtype)
        return tensor if device is None else tensor.to(device)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Values:
        return self.numpy() if dtype is None else self.numpy().astype(dtype)

    def __repr__(self) -> str:
        return f"<LazyTensor {self.key} {self._array.dtype} {list(self.shape)}>"


def _picked(array: Array, axis: int, index: Any) -> Array:
    if isinstance(index, bool) or not hasattr(index, "__index__"):
        raise TypeError(f"index with integers, slices and ..., not with {index!r}")
    size, position = array.shape[axis], operator.index(index)
    if not -size <= position < size:
        raise IndexError(f"index {position} is outside axis {axis} of size {size}")
    return select(array, axis, position % size)


def _sliced(array: Array, axis: int, part: slice) -> Array:
    start, stop, step = part.indices(array.shape[axis])
    if step < 0:
        raise IndexError("a slice's step must be positive")
    array, count = narrow(array, axis, start, max(start, stop)), len(range(start, stop, step))
    if step == 1:
        return array
    rows = reshape(pad(array, axis, count * step), (*array.shape[:axis], count, step, *array.shape[axis + 1 :]))
    return select(rows, axis + 1, 0)


class OpenCheckpoint(Mapping[str, LazyTensor]):
    """Maps `<role>/<name>` to tensors. As a context manager it closes its files at the end."""

    def __init__(self, path: str, checkpoint: Checkpoint, check: bool) -> None:
        self.path = path
        self.format: str = checkpoint.format
        self.step: int | None = checkpoint.state.step
        self.topology: Topology = checkpoint.topology
        self.state: TrainingState = checkpoint.state
        self.resume: Mapping[Part, bool] = {part: part in checkpoint.parts for part in Part}
        self._checkpoint = checkpoint
        self._gatherer = Gatherer(summing=check)

    def __getitem__(self, key: str) -> LazyTensor:
        return LazyTensor(key, self._checkpoint.tensors[key].array, self)

    def __iter__(self) -> Iterator[str]:
        return iter(self._checkpoint.tensors)

    def __len__(self) -> int:
        return len(self._checkpoint.tensors)

    def state_dict(self, device: torch.device | str | None = None) -> dict[str, torch.Tensor]:
        """Reads all weights, under their names without the role or any wrapper's segment. Tied ones are one tensor."""
        weights = self._checkpoint.role(Role.MODEL)
        owners = {name: self[weight.key].torch(device) for name, weight in weights.items() if not weight.alias_of}
        return {unwrapped(name): owners[weight.alias_of or name] for name, weight in weights.items()}

    def __enter__(self) -> OpenCheckpoint:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        POOL.close_idle()

    def __repr__(self) -> str:
        return f"<OpenCheckpoint {self.path}: {self.format}, step {self.step}, {len(self)} tensors>"

    def _load(self, array: Array) -> Values:
        out, gatherer = np.empty(array.shape, array.dtype.numpy), self._gatherer
        gatherer.fill(array, array.box, out)
        if findings := settled_checksums(self._checkpoint, gatherer, Workers.within()):
            self._gatherer = Gatherer()  # one bad record must not spoil the tensors in other records
            raise_failures(findings)
        return out


def open(
    path: PathLike,
    *,
    check: bool = True,
    component: str | None = None,
    parts: Parts = (),
    param_order: ParamOrder = None,
) -> OpenCheckpoint:
    """Indexes a checkpoint without reading its tensors.

    The first read from a record reads the rest of it too, to compare its CRC; `check=False` skips that.
    """
    save = open_save(locate(path, parts), read_options(True, param_order), component)
    return OpenCheckpoint(save.located.path, save.as_one(save.further_models), check)
