"""Plots the effective share of time against the interval."""

from __future__ import annotations

from ckpttool.cli.html.charts import PALETTE, Plot, legend, ticks
from ckpttool.cli.html.page import note, page, section, table, tag
from ckpttool.cli.intervals import hours_text, interval_rows
from ckpttool.operations.runs.interval import IntervalReport, effective_share

_POINTS = 400


def interval_page(report: IntervalReport) -> str:
    best, chosen = report.best_interval_hours, report.interval_hours
    shortest, longest = min(best / 5, chosen), max(4 * best, 1.2 * chosen)
    lengths = (shortest * (longest / shortest) ** (i / _POINTS) for i in range(_POINTS + 1))
    shares = ((x, effective_share(x, report.mtbf_hours, report.pause_hours, report.restart_hours)) for x in lengths)
    curve = [(x, share) for x, share in shares if share >= 0] or [(best, report.best_effective_share)]
    low, high = min(share for _, share in curve), report.best_effective_share
    plot = Plot((0, longest), (max(0, low - (high - low) / 20), high + (high - low) / 10), 1160, 340)
    points = {
        f"best: {hours_text(best)}, {high:.2%}": (best, high, PALETTE[2]),
        f"yours: {hours_text(chosen)}, {report.effective_share:.2%}": (chosen, report.effective_share, PALETTE[1]),
    }
    shown = dict(list(points.items())[: 1 + (chosen != best)])
    marks = [plot.line(curve, PALETTE[0]), *(plot.dot(*point, tip, 6) for tip, point in shown.items())]
    chart = plot.draw(marks, [(x, f"{x:g} h") for x in ticks(0, longest)], lambda share: f"{100 * share:g}%")
    keys = legend({text: colour for text, (_, _, colour) in shown.items()})
    warnings = [tag("p", f"Warning: {warning}", class_="bad") for warning in report.warnings]
    sections = [
        section("share", "Effective share of time, by the interval between saves", keys, chart, wide=True),
        section("ledger", "Ledger", table(interval_rows(report))),
        section("assumptions", "The model assumes that", *map(note, report.assumptions), *warnings),
    ]
    return page("Checkpoint interval", "effective share = 1 - I/(2M) - C/I - R/M", sections)
