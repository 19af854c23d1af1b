"""Words the result of `interval`, for the terminal and the page alike."""

from __future__ import annotations

from ckpttool.cli.output import counted, size_text
from ckpttool.operations.runs.interval import IntervalReport


def hours_text(hours: float) -> str:
    """Adds minutes or seconds, since two decimals of an hour would hide a short pause."""
    finer = f"{hours * 3600:.2f} s" if hours < 1 / 60 else f"{hours * 60:.2f} min"
    return f"{hours:.2f} h" + f" ({finer})" * (0 < hours < 1)


def interval_rows(report: IntervalReport) -> list[tuple[str, str]]:
    rows = [
        ("time between failures", hours_text(report.mtbf_hours)),
        ("pause for each save", hours_text(report.pause_hours)),
        ("interval", hours_text(report.interval_hours)),
        ("duration", hours_text(report.duration_hours)),
        ("expected failures", f"{report.failures:.2f}"),
        ("work lost for each", hours_text(report.lost_per_failure_hours)),
        ("work lost in total", hours_text(report.lost_hours)),
        *[("restarts in total", hours_text(report.restart_total_hours))] * bool(report.restart_hours),
        ("saves", f"{report.saves:.2f}"),
        ("pauses in total", hours_text(report.pause_total_hours)),
        ("effective share", f"{report.effective_share:.2%}"),
        ("best interval", f"{hours_text(report.best_interval_hours)}, for {report.best_effective_share:.2%}"),
    ]
    if report.write_hours:
        rows.append(("writing one save", hours_text(report.write_hours)))
    if report.storage_bytes and report.checkpoint_bytes and report.keep:
        kept = f"{size_text(report.storage_bytes)} for {counted(report.keep, 'checkpoint')}"
        peak = size_text(report.storage_bytes + report.checkpoint_bytes)
        rows.append(("storage", f"{kept}; {peak} while the next is written"))
    return rows
