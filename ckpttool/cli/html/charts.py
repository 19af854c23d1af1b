"""Draws bar and line charts as SVG. Each mark has a tooltip."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckpttool.cli.html.page import Markup, tag

PALETTE = ("#3b6fb6", "#e08a2e", "#3f9b76", "#9a62b3", "#8a8f98", "#c4566b", "#4fb0c6", "#a39a2c")
_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 22, 10, 26


class Bar(NamedTuple):
    label: str
    tip: str
    parts: Sequence[tuple[str, float]]
    """Colour and height, from the bottom."""


@dataclass(frozen=True)
class Plot:
    """Takes values to positions."""

    x_range: tuple[float, float]
    y_range: tuple[float, float]
    width: int = 560
    height: int = 210

    def x(self, value: float) -> float:
        return _LEFT + _share(value, *self.x_range) * (self.width - _LEFT - _RIGHT)

    def y(self, value: float) -> float:
        return self.height - _BOTTOM - _share(value, *self.y_range) * (self.height - _TOP - _BOTTOM)

    def line(self, points: Iterable[tuple[float, float]], colour: str) -> Markup:
        listed = " ".join(f"{self.x(x):.1f},{self.y(y):.1f}" for x, y in points)
        return tag("polyline", points=listed, fill="none", stroke=colour, stroke_width=2)

    def dot(self, x: float, y: float, colour: str, tip: str, radius: int = 3) -> Markup:
        return tag("circle", tag("title", tip), cx=self.x(x), cy=self.y(y), r=radius, fill=colour)

    def draw(
        self, marks: Iterable[Markup], x_labels: Iterable[tuple[float, str]], y_text: Callable[[float], str]
    ) -> Markup:
        axes = [tag("text", text, x=self.x(x), y=self.height - 8, text_anchor="middle") for x, text in x_labels]
        for value in ticks(*self.y_range):
            y = self.y(value)
            axes.append(tag("line", x1=_LEFT, x2=self.width - _RIGHT, y1=y, y2=y, class_="grid"))
            axes.append(tag("text", y_text(value), x=_LEFT - 6, y=y + 4, text_anchor="end"))
        return tag("svg", *axes, *marks, viewBox=f"0 0 {self.width} {self.height}", role="img")


def _share(value: float, low: float, high: float) -> float:
    return (value - low) / (high - low) if high > low else 0.5


def ticks(low: float, high: float) -> list[float]:
    """Returns about five round values for an axis."""
    if high <= low:
        return [low]
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 6)
    return [count * step for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def bar_chart(bars: Sequence[Bar], y_text: Callable[[float], str], width: int = 560, height: int = 210) -> Markup:
    top = max(sum(size for _, size in bar.parts) for bar in bars) or 1
    plot = Plot((0, len(bars)), (0, top * 1.05), width, height)
    breadth = min(0.8 * (plot.x(1) - plot.x(0)), 64.0)

    def stack(position: int, bar: Bar) -> Iterator[Markup]:
        left, base = plot.x(position + 0.5) - breadth / 2, 0.0
        for colour, size in bar.parts:
            y = plot.y(base + size)
            yield tag("rect", x=left, y=y, width=breadth, height=plot.y(base) - y, fill=colour)
            base += size

    marks = [tag("g", tag("title", bar.tip), *stack(position, bar)) for position, bar in enumerate(bars)]
    labels = [bar.label if len(bar.label) <= 20 else "…" + bar.label[-19:] for bar in bars]
    every = math.ceil(len(bars) * (7 * max(map(len, labels)) + 14) / (width - _LEFT - _RIGHT))
    return plot.draw(marks, [(i + 0.5, labels[i]) for i in range(every // 2, len(bars), every)], y_text)


def legend(colours: Mapping[str, str]) -> Markup:
    keys = (tag("span", tag("i", style=f"background:{colour}"), name) for name, colour in colours.items())
    return tag("p", *keys, class_="legend")
