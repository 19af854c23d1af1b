"""Reads and writes tensors as torch pickles them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from ckpttool.containers.pickle.inert import Global, named
from ckpttool.containers.pickle.read import Builder, Name, integers
from ckpttool.containers.pickle.write import Persistent
from ckpttool.containers.torch.quantised import CODES_IN_A_BYTE, from_torchao
from ckpttool.core.arrays.boxes import Box, Shape, is_row_major, row_major_strides
from ckpttool.core.arrays.dtypes import DTYPES, UINT8, DType, dtype_named
from ckpttool.core.arrays.lazy import Array, Computed, Piece, Stored
from ckpttool.core.arrays.records import Record
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.limits import ARGUMENTS, Allowance, check_shape

_STORAGE_CLASSES = {
    "float32": "FloatStorage",
    "float64": "DoubleStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "int64": "LongStorage",
    "int32": "IntStorage",
    "int16": "ShortStorage",
    "int8": "CharStorage",
    "uint8": "ByteStorage",
    "bool": "BoolStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
}
STORAGE_DTYPES = {storage: DTYPES[name] for name, storage in _STORAGE_CLASSES.items()} | {"UntypedStorage": UINT8}


class TorchTensor(Array):
    """A tensor in a pickle is an array, with the two marks that torch keeps on it."""

    __slots__ = ("attributes", "data", "is_parameter", "requires_grad")

    def __init__(self, data: Array, requires_grad: bool = False, is_parameter: bool = False) -> None:
        super().__init__(data.dtype, data.shape)
        self.data, self.requires_grad, self.is_parameter = data, requires_grad, is_parameter
        self.attributes: dict[str, Any] | None = None
        """The text that the job has attached to it. None of it is written again."""

    @property
    def parents(self) -> Iterable[Array]:
        return (self.data,)

    def pieces(self, box: Box) -> Iterator[Piece]:
        return self.data.pieces(box)

    def runs(self, start: int, stop: int) -> Iterator[tuple[Array, Box]]:
        return self.data.runs(start, stop)

    def __setstate__(self, state: Any) -> None:
        raise TypeError("a pickle tried to change a tensor")


@dataclass(frozen=True)
class Storage:
    """A storage is what a persistent id stands for."""

    dtype: DType
    record: Record
    repeats: Allowance
    """Shared by a file's storages. With strides of 0, a tensor of any size needs one stored element."""

    def __setstate__(self, state: Any) -> None:
        raise TypeError("a pickle tried to change a storage")


def storage_dtype(storage_class: Global) -> DType:
    if storage_class.name not in STORAGE_DTYPES:
        raise UnsupportedError(f"tensors in a {storage_class!r} are not supported")
    return STORAGE_DTYPES[storage_class.name]


def storage_identity(array: Array) -> object:
    """Returns a key that two tensors of one file share exactly when they are the same elements, as tied weights are."""
    data = array.data if isinstance(array, TorchTensor) else array
    if isinstance(data, Stored) and data.size:
        return data.record, data.offset, data.shape, data.strides, data.dtype
    return array


@lru_cache(maxsize=1024)
def _elements(shape: Shape, strides: Shape) -> int:
    """Checks a shape and its strides, and counts the elements. A file has many tensors and few shapes."""
    integers(strides)
    check_shape(integers(shape), "a tensor")
    return prod(shape)


def _tensor(dtype: DType, storage: Storage, offset: int, shape: Shape, strides: Shape, grad: bool, flags: Any) -> Array:
    if type(shape) is not tuple or type(strides) is not tuple:
        shape, strides = integers(shape), integers(strides)
    repeated = _elements(shape, strides) * dtype.itemsize - storage.record.length
    array: Array = Stored(dtype, shape, storage.record, offset, strides)
    if repeated > 0:
        storage.repeats.spend(repeated)
    if flags and flags.get("conj"):
        array = Computed(dtype, lambda out, values: np.conjugate(values, out=out), array)
    if flags and flags.get("neg"):
        array = Computed(dtype, lambda out, values: np.negative(values, out=out), array)
    return TorchTensor(array, bool(grad))


def _v2(
    storage: Storage, offset: int, shape: Shape, strides: Shape, grad: bool = False, _: Any = None, flags: Any = None
) -> Array:
    return _tensor(storage.dtype, storage, offset, shape, strides, grad, flags)


def _v3(
    storage: Storage, offset: int, shape: Shape, strides: Shape, grad: bool, _: Any, dtype: Global, flags: Any = None
) -> Array:
    return _tensor(dtype_named(dtype.name), storage, offset, shape, strides, grad, flags)


def _parameter(data: Any, requires_grad: bool, hooks: Any, state: Any = None) -> Any:
    if isinstance(data, TorchTensor):
        return TorchTensor(data.data, bool(requires_grad), is_parameter=True)
    return named("torch._utils", "_rebuild_parameter")(data, requires_grad, hooks)


def _from_type(rebuild: Any, kind: Any, args: tuple[Any, ...], state: Any) -> Any:
    """Reads a plain tensor with attributes as the tensor, and so too torchao's state. DTensor stays inert."""
    if isinstance(rebuild, Builder) and kind is named("torch", "Tensor"):
        tensor = rebuild(*args)
        if isinstance(tensor, TorchTensor) and isinstance(state, dict) and len(state) <= ARGUMENTS.most:
            tensor.attributes = {key: value for key, value in state.items() if isinstance(value, str)}
        return tensor
    if isinstance(kind, Global) and kind.name in CODES_IN_A_BYTE and isinstance(state, dict):
        _, dtype, shape, *_ = args
        if values := from_torchao(kind, dtype_named(dtype.name), integers(shape), state):
            return TorchTensor(values)
    return named("torch._tensor", "_rebuild_from_type_v2")(rebuild, kind, args, state)


_BUILDS: dict[Name, Callable[..., Any]] = {
    ("torch._utils", "_rebuild_tensor"): _v2,
    ("torch._utils", "_rebuild_tensor_v2"): _v2,
    ("torch._utils", "_rebuild_tensor_v3"): _v3,
    ("torch._utils", "_rebuild_parameter"): _parameter,
    ("torch._utils", "_rebuild_parameter_with_state"): _parameter,
    ("torch._tensor", "_rebuild_from_type_v2"): _from_type,
}
TENSOR_BUILDERS = {name: Builder(name, build) for name, build in _BUILDS.items()}


def storage_reference(dtype: DType, count: int, key: str) -> Persistent:
    if dtype.name in _STORAGE_CLASSES:
        return Persistent(("storage", named("torch", _STORAGE_CLASSES[dtype.name]), key, "cpu", count))
    return Persistent(("storage", named("torch.storage", "UntypedStorage"), key, "cpu", count * dtype.itemsize))


class Permuted(TorchTensor):
    """This tensor is written with its `axes` in that order, from the slowest to the fastest."""

    __slots__ = ("axes",)
    axes: Shape


def in_stored_order(array: Array) -> Array:
    """Has a tensor that torch saved whole written in the order that it had in memory."""
    if not (isinstance(array, TorchTensor) and isinstance(data := array.data, Stored)):
        return array
    axes = tuple(sorted(range(len(data.shape)), key=lambda axis: -data.strides[axis]))
    is_whole = is_row_major(*(tuple(own[axis] for axis in axes) for own in (data.shape, data.strides)))
    if not is_whole or is_row_major(data.shape, data.strides):
        return array
    permuted = Permuted(data, array.requires_grad, array.is_parameter)
    permuted.axes = axes
    return permuted


def describe_tensor(array: Array, key: str, axes: Shape | None = None) -> Any:
    """Returns the call that rebuilds `array` from the storage `key`, which is row-major or has its `axes` so."""
    strides = row_major_strides([array.shape[axis] for axis in axes] if axes else array.shape)
    strides = tuple(strides[axes.index(axis)] for axis in range(len(axes))) if axes else strides
    marks = array if isinstance(array, TorchTensor) else TorchTensor(array)
    storage, grad = storage_reference(array.dtype, array.size, key), marks.requires_grad and not marks.is_parameter
    common: tuple[Any, ...] = (storage, 0, array.shape, strides, grad, OrderedDict())
    call: Any
    if array.dtype.name in _STORAGE_CLASSES:
        call = named("torch._utils", "_rebuild_tensor_v2")(*common)
    else:
        call = named("torch._utils", "_rebuild_tensor_v3")(*common, named("torch", array.dtype.name))
    if marks.is_parameter:
        call = named("torch._utils", "_rebuild_parameter")(call, marks.requires_grad, OrderedDict())
    return call
