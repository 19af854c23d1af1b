"""Lays out a job's own torch file without its optimizers. An export would not have the keys that the job loads."""

from __future__ import annotations

from collections.abc import Collection
from copy import copy
from itertools import takewhile
from typing import Any

from ckpttool.containers.torch.read import read_torch
from ckpttool.containers.torch.write import torch_file
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.output_files import OutputFile
from ckpttool.formats.state_dict.flatten import KeyPath, flattened
from ckpttool.formats.state_dict.optimizer import find_optimizers
from ckpttool.storage.files import File


def without_optimizers(file: File) -> OutputFile | None:
    optimizers = find_optimizers(leaves := flattened(value := read_torch(file).value))
    # Several optimizers lie in a list, which goes as a whole, unless it has other tensors too.
    places = {(*takewhile(lambda key: isinstance(key, str), own.container),) for own in optimizers}
    theirs = {path for own in optimizers for path in own.paths}
    others = (path for path, leaf in leaves.items() if isinstance(leaf, Array) and path not in theirs)
    if not places or any(path[: len(place)] == place for path in others for place in places):
        return None
    return torch_file("", _without(value, places))


def _without(value: Any, places: Collection[KeyPath]) -> Any:
    if not (places and isinstance(value, dict)):
        return value
    rest = copy(value)
    for key, inner in value.items():
        below = {place[1:] for place in places if place[0] == str(key)}
        if () in below:
            del rest[key]
        else:
            rest[key] = _without(inner, below)
    return rest
