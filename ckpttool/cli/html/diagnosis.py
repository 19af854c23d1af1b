"""Draws a run for `diagnose --html`: one heat map of layers and steps for each figure, with the findings marked."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence

from ckpttool.checks.progress.trend import OUTSIDE_LAYERS, layer_of
from ckpttool.cli.diagnosis import conclusion, finding_rows, save_rows
from ckpttool.cli.html.charts import legend
from ckpttool.cli.html.page import Markup, note, page, section, table, tag
from ckpttool.operations.diagnose.report import DiagnoseReport, SaveHealth

_TITLES = {
    "update": "Update since the save before",
    "gradient": "Second moment, as a gradient",
    "first_moment": "First moment",
    "weight": "Weights",
    "largest_gradient": "Largest second moment, as a gradient",
    "largest_weight": "Largest weight",
}
_WIDTH, _LEFT, _BOTTOM, _MOST_SAVES = 560, 44, 20, 100
_MARK, _NO_VALUE = "#cc3d3d", "#8a8f9833"


def diagnosis_page(report: DiagnoseReport) -> str:
    first_fault = next(
        (n for n, save in enumerate(report.saves) if report.findings[:1] and save.path == report.findings[0].path),
        len(report.saves),
    )
    start = max(0, min(len(report.saves) - _MOST_SAVES, first_fault - _MOST_SAVES // 2))
    saves = report.saves[start : start + _MOST_SAVES]
    marked = {(f.path, layer) for f in report.findings for layer in set(map(layer_of, f.tensors)) or [None]}
    verdict = [tag("p", conclusion(report), class_="" if report.ok else "bad"), *map(note, report.notes)]
    verdict += [tag("p", "To roll back: ", tag("code", report.rollback))] if report.rollback else []
    verdict += [table(row for finding in report.findings for row in finding_rows(finding))] * bool(report.findings)
    sections = [
        section("findings", "Findings", *verdict, wide=True),
        *(section(figure, title, *_heat_map(figure, saves, marked)) for figure, title in _TITLES.items()),
        section("saves", "Saves", table(save_rows(report)), wide=True),
    ]
    shown = f"{len(saves)} of {len(report.saves)} saves" if len(saves) < len(report.saves) else "Every save"
    return page(report.run, f"{shown} by layer and step, as root mean squares and extremes, on a log scale", sections)


def _colour(share: float) -> str:
    return f"hsl({225 - 180 * share:.0f} 65% {30 + 35 * share:.0f}%)"


def _heat_map(figure: str, saves: Sequence[SaveHealth], marked: Collection[tuple[str, str | None]]) -> Iterator[Markup]:
    values = {(save.path, layer): getattr(own, figure) for save in saves for layer, own in save.layers.items()}
    layers = sorted({layer for _, layer in values}, key=lambda layer: -1 if layer == OUTSIDE_LAYERS else int(layer))
    if not (known := list(filter(None, values.values()))):
        yield note("No save has this.")
        return
    low, high = math.log(min(known)), math.log(max(known))
    wide, tall = (_WIDTH - _LEFT) / len(saves), max(2.0, min(22.0, 260 / len(layers)))
    cells, marks = [], []
    for column, save in enumerate(saves):
        for row, layer in enumerate(layers):
            place = {"x": _LEFT + column * wide, "y": row * tall, "width": wide, "height": tall}
            value = values.get((save.path, layer))
            fill = _colour((math.log(value) - low) / (high - low or 1)) if value else _NO_VALUE
            tip = f"step {save.step}, layer {layer}: {'none' if value is None else f'{value:.3g}'}"
            cells.append(tag("rect", tag("title", tip), fill=fill, **place))
            if (save.path, layer) in marked or (save.path, None) in marked:
                marks.append(tag("rect", class_="finding", fill="none", stroke=_MARK, stroke_width=3, **place))
    height = tall * len(layers)
    labels = [
        tag("text", layers[row], x=_LEFT - 5, y=(row + 0.5) * tall + 4, text_anchor="end")
        for row in range(0, len(layers), math.ceil(13 / tall))
    ]
    labels += [
        tag("text", str(saves[column].step), x=_LEFT + (column + 0.5) * wide, y=height + 14, text_anchor="middle")
        for column in range(0, len(saves), math.ceil(56 / wide))
    ]
    yield legend(
        {f"{min(known):.3g}": _colour(0), f"{max(known):.3g}": _colour(1), **({"finding": _MARK} if marks else {})}
    )
    yield tag("svg", *cells, *marks, *labels, viewBox=f"0 0 {_WIDTH} {height + _BOTTOM:.0f}", role="img")
