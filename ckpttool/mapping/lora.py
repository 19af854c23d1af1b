"""Parses peft's names for tensors, in memory and in an adapter file. They are the same in every format."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ckpttool.mapping.wrappers import unwrapped

PREFIX = "base_model.model."
MAGNITUDE = "lora_magnitude_vector"

_LINEAR = re.compile(r"(.+)\.lora_([AB])(?:\.([^.]+))?\.weight")
_EMBEDDING = re.compile(r"(.+)\.lora_embedding_([AB])(?:\.([^.]+))?")
_OF_LORA = re.compile(r"\.lora_")
_MAGNITUDE = re.compile(rf"(.+)\.{MAGNITUDE}(?:\.([^.]+)(?:\.weight)?)?")
_WRAPPED = re.compile(r"\.base_layer(?=\.|$)")
_ADAPTER = "default"
_COPY = re.compile(r"(.+)\.modules_to_save\.([^.]+)\.(.+)")


class Factor(NamedTuple):
    module: str
    letter: str
    adapter: str | None
    """A file holds one adapter, and leaves its name out."""
    of_embedding: bool

    @property
    def saved_name(self) -> str:
        leaf = f"lora_embedding_{self.letter}" if self.of_embedding else f"lora_{self.letter}.weight"
        return f"{self.module}.{leaf}"

    @property
    def partner(self) -> Factor:
        return self._replace(letter="B" if self.letter == "A" else "A")


def bare(name: str) -> str:
    """Returns a name without peft's prefix, and whatever a trainer or a wrapper put around it."""
    return unwrapped(name).split(PREFIX, 1)[-1]


def factor_named(name: str) -> Factor | None:
    match = _LINEAR.fullmatch(name) or _EMBEDDING.fullmatch(name)
    return Factor(match[1], match[2], match[3], match.re is _EMBEDDING) if match else None


def magnitude_named(name: str) -> tuple[str, str | None] | None:
    """Splits the name of one of DoRA's vectors into the module and the adapter."""
    match = _MAGNITUDE.fullmatch(name)
    return (match[1], match[2]) if match else None


def copy_named(name: str) -> tuple[str, str, str] | None:
    """Splits the name of a tensor in `modules_to_save` into the module, the adapter and the rest."""
    match = _COPY.fullmatch(name)
    return (match[1], match[2], match[3]) if match else None


def as_saved(name: str) -> str:
    """Returns a name without the adapter's own, as an adapter file and FSDP's sharded weights have it."""
    if factor := factor_named(name):
        return factor.saved_name
    if copy := copy_named(name):
        return f"{copy[0]}.{copy[2]}"
    return f"{magnitude[0]}.{MAGNITUDE}" if (magnitude := magnitude_named(name)) else name


def as_in_memory(name: str, copied: Collection[str]) -> str:
    """Undoes `as_saved`. `copied` are the adapter's `modules_to_save`."""
    if as_saved(name) != name:
        return name
    if factor := factor_named(name):
        return f"{name}.{_ADAPTER}" if factor.of_embedding else f"{name.removesuffix('.weight')}.{_ADAPTER}.weight"
    if _MAGNITUDE.fullmatch(name):
        return f"{name}.{_ADAPTER}.weight"
    for module in (module for module in copied if f".{module}." in name and ".original_module." not in name):
        return name.replace(f".{module}.", f".{module}.modules_to_save.{_ADAPTER}.", 1)
    return name


def in_base(name: str) -> str:
    """Returns what the model without an adapter calls a tensor or a module."""
    return _WRAPPED.sub("", name)


def belongs_to_lora(name: str) -> bool:
    return bool(_OF_LORA.search(name))


def has_lora(names: Iterable[str]) -> bool:
    return any(map(factor_named, names))
