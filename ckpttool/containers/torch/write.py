"""Lays out a file that `torch.load` reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from ckpttool.containers.pickle.write import pickled
from ckpttool.containers.torch.tensors import Permuted, TorchTensor, describe_tensor
from ckpttool.containers.zip.write import ALIGNMENT, zip_segments
from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.dtypes import DType
from ckpttool.core.arrays.lazy import Array, zeros
from ckpttool.core.arrays.views import permute
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.output_files import CrcOf, OutputFile, Segment, Summed


def torch_segments(
    value: Any, attachments: Mapping[str, bytes] | None = None, keep_marks: bool = True
) -> list[Segment]:
    """Lays out a value, with each `Array` as a row-major tensor. One that occurs twice is stored once, and so tied.

    `attachments` are further zip records, which torch ignores. Without `keep_marks`, a `TorchTensor` is written
    as a plain tensor that needs no gradient.
    """
    arrays: list[Array] = []

    def describe(array: Any) -> Any:
        if not isinstance(array, Array):
            raise UnsupportedError(f"cannot write a {type(array).__name__} into a torch file")
        axes = array.axes if isinstance(array, Permuted) else None
        arrays.append(permute(array, axes) if axes else array)
        return describe_tensor(array if keep_marks else TorchTensor(array), str(len(arrays) - 1), axes)

    records: list[tuple[str, bytes | Array]] = [("data.pkl", pickled(value, describe))]
    records += [(".storage_alignment", b"%d" % ALIGNMENT), ("byteorder", b"little")]
    records += [(f"data/{key}", array) for key, array in enumerate(arrays)]
    records += [("version", b"3\n"), *(attachments or {}).items()]
    return zip_segments((f"archive/{name}", content) for name, content in records)


def plain_tensor_segments(array: Array) -> list[Segment]:
    """Lays out one tensor that needs no gradient, whatever marks the array had where it came from."""
    filled: dict[type, Segment] = {Summed: (data := Summed(array)), CrcOf: CrcOf(data)}
    return [filled.get(type(own), own) for own in _template(array.dtype, array.shape)]


@lru_cache(maxsize=1 << 12)
def _template(dtype: DType, shape: Shape) -> Sequence[Segment]:
    """The files of two tensors of one dtype and shape differ only in their data and its CRC."""
    return torch_segments(zeros(dtype, shape))


def torch_file(path: str, value: Any) -> OutputFile:
    return OutputFile.of(path, torch_segments(value))
