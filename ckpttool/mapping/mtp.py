"""Finds the layers for multi-token prediction, which some files number on from the model's last layer."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")
MTP_KEY = "mtp"
"""The key of `--set` that leaves them out."""
_LAYER, _MTP_LAYER = re.compile(r"^model\.layers\.(\d{1,9})\."), re.compile(r"^mtp\.layers\.(\d+)\.")


def is_of_mtp(name: str) -> bool:
    return name.startswith("mtp.") or ".mtp." in name or "/mtp." in name


def mtp_apart(names: Iterable[str]) -> Callable[[str], str]:
    """Returns what renames the layers from the first that has an MTP projection."""
    layers = (int(found[1]) for name in names if ".eh_proj." in name and (found := _LAYER.match(name)))
    if (first := min(layers, default=None)) is None:
        return str
    return lambda name: _LAYER.sub(lambda at: f"mtp.layers.{n}." if (n := int(at[1]) - first) >= 0 else at[0], name)


def mtp_after(layers: int, name: str) -> str:
    return _MTP_LAYER.sub(lambda found: f"model.layers.{layers + int(found[1])}.", name)


def without_mtp(by_name: Mapping[str, T]) -> dict[str, T]:
    return {name: value for name, value in by_name.items() if not is_of_mtp(name)}
