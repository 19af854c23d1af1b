"""Finds the pointer files of a run, which tell a framework the step to resume from."""

from __future__ import annotations

from ckpttool.formats.base import Format
from ckpttool.formats.registry import FORMATS
from ckpttool.storage.files import Folder

POINTER_FILES = tuple(name for format in FORMATS for name in format.pointer_files)
MARKERS = frozenset(name for format in FORMATS for name in format.markers)


def pointing_format(run: Folder) -> Format | None:
    """Returns the format whose pointer file lies in this folder."""
    return next((f for f in FORMATS if any(p.name in run.files and p.claims(run) for p in f.pointers)), None)


def pointer_targets(run: Folder) -> dict[str, str | None]:
    """Returns the path below the run that each pointer file names, or None for one that names nothing."""
    targets: dict[str, str | None] = {}
    for format in FORMATS:
        targets |= {name: target for name, target in format.pointer_targets(run).items() if name not in targets}
    return targets
