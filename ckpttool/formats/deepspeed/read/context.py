"""What the parts of the reader share: the files opened so far, and what was noticed on the way."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from ckpttool.containers.nesting import parse_json
from ckpttool.containers.pickle.plain import plain
from ckpttool.containers.torch.read import TorchFile, checked_bytes, read_torch
from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.errors import damaged
from ckpttool.core.findings import Code
from ckpttool.engine.fetch import fetch, sample
from ckpttool.formats.common import reading
from ckpttool.formats.common.reading import mismatch
from ckpttool.storage.files import File

T = TypeVar("T")

NOTES = "ckpttool.json"
"""A zip record, which torch ignores, in the model files that ckpttool writes: what the layout would forget."""


class Reading(reading.Reading):
    def add(self, file: File) -> None:
        """Claims a torch file. It is opened again for its records, which are too many to keep."""
        self.claim(file)
        self.containers[file.path] = lambda: read_torch(file).records()

    def open(self, file: File) -> TorchFile:
        self.add(file)
        return read_torch(file)

    def load(self, file: File) -> Mapping[Any, Any]:
        return as_mapping(self.open(file).value, file)


def notes_in(saved: TorchFile) -> Mapping[str, Any]:
    if NOTES not in saved.named_records:
        return {}
    try:
        return dict(parse_json(checked_bytes(saved.named_records[NOTES]), saved.source.path))
    except (ValueError, TypeError) as error:
        raise damaged(Code.FILE_CORRUPT, f"its record {NOTES} is no JSON object", saved.source.path) from error


def as_mapping(value: Any, file: File) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise mismatch(f"holds a {type(value).__name__} where DeepSpeed saves a dict", file)
    return value


def entry(saved: Any, key: str, kind: type[T], file: File) -> T:
    value = saved.get(key) if isinstance(saved, Mapping) else None
    if not isinstance(value, kind):
        raise mismatch(f"has no {kind.__name__} under {key!r}", file)
    return value


def comparable(value: Any) -> Any:
    """Settings and counters as plain data, also those that were saved as tensors."""
    return plain(value, lambda array: fetch(array).tolist())


def looks_like(array: Array, weight: Array) -> bool:
    """Whether most of a sample rounds to the weight's values. A few damaged elements do not change the answer."""
    bits = weight.dtype.bits
    equal = sample(cast(array, weight.dtype)).view(bits) == sample(weight).view(bits)
    return bool(2 * np.count_nonzero(equal) > equal.size)
