"""Tells by file times that a job went back, so that its highest steps are abandoned.

A copy can scramble the times, so they only ever keep a save or raise a warning.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

from ckpttool.core.errors import CkpttoolError
from ckpttool.core.grouping import grouped
from ckpttool.core.state import Part
from ckpttool.discovery.runs.listing import Run, RunEntry
from ckpttool.discovery.runs.names import series_of
from ckpttool.discovery.saves.save import read_save
from ckpttool.formats.base import ReadOptions
from ckpttool.operations.runs.save_state import SaveReport, Stamp, but_logs, stamp_of

_NO_COPY = 5
"""Seconds. Saves whose times lie closer were copied or unpacked together."""


def since_rollback(
    reports: Mapping[RunEntry, SaveReport], stamps: Mapping[str, Stamp | None], keep: int
) -> dict[RunEntry, str]:
    """Returns the newest saves of a job that went back, and the one that it went back to, each with its reason."""
    kept, written = dict[RunEntry, str](), {save: _written(stamps[save.path]) for save in reports}
    for saves in grouped((s for s in reports if s.position is not None), lambda save: series_of(save.name)).values():
        highest = saves[-1]
        # A save that was slimmed has a new time too.
        own = [save for save in saves if Part.OPTIMIZER in reports[save].parts] or saves
        before, newer = _around_rollback(own, written, written[highest])
        kept |= dict.fromkeys(before[-1:], "the job seems to have gone back to it")
        kept |= dict.fromkeys(newer[-keep:], f"written after {highest.name}; if that was abandoned, move it away")
    return kept


def rollback_warnings(run: Run, chosen: RunEntry, report: SaveReport) -> list[str]:
    """Warns if the save that `latest` gives seems abandoned. Of the others, it reads only the later ones' indexes."""
    series = (save for save in run.saves if series_of(save.name) == series_of(chosen.name))
    lower = [s for s in series if s.position is not None and s.position < (chosen.position or 0)]
    written, since = {save: _written(stamp_of(save)) for save in lower}, _written(stamp_of(chosen))
    own = [s for s in lower if written[s] <= since + _NO_COPY or _is_like(s, report)]
    return [
        f"{save.name} was written after {chosen.name}, as if the job had gone back; "
        "if so, move the abandoned saves out of the run"
        for save in _around_rollback(own, written, since)[1][-1:]
    ]


def _is_like(save: RunEntry, report: SaveReport) -> bool:
    """Tells a save that the job has written from one that was slimmed."""
    with suppress(CkpttoolError):
        parts = read_save(save.locate(), ReadOptions(resolve=False)).main.checkpoint.parts
        return Part.OPTIMIZER in parts or Part.OPTIMIZER not in report.parts
    return False


def _around_rollback(
    saves: Sequence[RunEntry], written: Mapping[RunEntry, float], highest: float
) -> tuple[list[RunEntry], list[RunEntry]]:
    """Returns the saves up to the one that the job went back to, and those since. `highest` is that step's time."""
    newer = sorted((save for save in saves if written[save] > highest + _NO_COPY), key=written.__getitem__)
    before = [save for save in saves[: saves.index(newer[-1])] if save not in newer] if newer else []
    began_again = len(newer) > 1 and saves.index(newer[-2]) < saves.index(newer[-1])
    return (before, newer) if before or began_again else ([], [])  # else one was touched, or a copy counted down


def _written(stamp: Stamp | None) -> float:
    """Goes by the largest file, since an evaluation may add its results much later."""
    return max(((file.size, file.modified_ns) for file in (but_logs(stamp) or {}).values()), default=(0, 0))[1] / 1e9
