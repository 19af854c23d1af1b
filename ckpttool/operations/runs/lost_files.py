"""Finds the saves of one file of which only the parity is left, so that no listing of the run shows them."""

from __future__ import annotations

from ckpttool.core.grouping import grouped
from ckpttool.discovery.runs.listing import Run, RunEntry
from ckpttool.discovery.runs.names import is_rolling, step_number
from ckpttool.operations.repair.parity import protected_name
from ckpttool.operations.runs.save_state import last_write, stamp_of


def lost_after(run: Run, chosen: RunEntry | None) -> list[list[str]]:
    """Returns the names of the lost files that may be no older than `chosen`, save by save, the newest first.

    Parity also stays behind when a job rotates its files, or someone moves abandoned ones away. The job has then saved
    since, which the file times show.
    """
    since, floor = (chosen and last_write(stamp_of(chosen))) or 0, (chosen and step_number(chosen.numbered)) or 0
    written = {protected_name(name): file.modified_ns / 1e9 for name, file in run.folder.files.items()}
    lost = [name for name, time in written.items() if name and time >= since and not run.folder.has(name)]
    by_number = grouped(filter(step_number, lost), lambda name: step_number(name) or 0)
    numbered = (by_number[number] for number in sorted(by_number, reverse=True) if number >= floor)
    return [] if run.is_one_save else [*([name] for name in lost if is_rolling(name)), *numbered]
