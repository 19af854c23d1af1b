"""Removes the segments that DDP, `torch.compile`, activation checkpointing and FSDP put into parameter names."""

from __future__ import annotations

_WRAPPERS = frozenset(
    ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_fpw_module", "_forward_module")
)


def unwrapped_outside(name: str) -> str:
    """Keeps `module` below the top, where a model may use that word itself."""
    outer, _, inner = name.partition(".")
    if outer in _WRAPPERS and inner:
        return unwrapped_outside(inner)
    return ".".join(part for part in name.split(".") if part == "module" or part not in _WRAPPERS)


def unwrapped(name: str) -> str:
    if _WRAPPERS.isdisjoint(parts := name.split(".")):
        return name
    *modules, leaf = parts
    return ".".join([*(part for part in modules if part not in _WRAPPERS), leaf])
