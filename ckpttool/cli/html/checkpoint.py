"""Builds the sections of `inspect --html`."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ckpttool.checks.progress.trend import OUTSIDE_LAYERS, layer_of
from ckpttool.cli.html.charts import PALETTE, Bar, Plot, bar_chart, legend, ticks
from ckpttool.cli.html.page import Markup, data, note, section, table, tag
from ckpttool.cli.output import counted, finding_text, pickled_text, size_text, visible
from ckpttool.cli.saves import save_row
from ckpttool.operations.inspect.rank_shards import RankShard, RankShards
from ckpttool.operations.inspect.report import InspectReport, TensorInfo
from ckpttool.operations.runs.save_state import SaveState
from ckpttool.operations.verify.run import RunReport

_MOST_BARS, _MOST_FINDINGS = 128, 100
_STATE_COLOURS = {
    SaveState.GOOD: "#3f9b76",
    SaveState.DAMAGED: "#cc3d3d",
    SaveState.NOT_RESUMABLE: "#e08a2e",
    SaveState.UNHEALTHY: "#9a62b3",
    SaveState.WRITING: "#3b6fb6",
    SaveState.NOT_CHECKED: "#8a8f98",
}


def timeline(run: RunReport, quick: bool) -> Markup:
    tallest, rows = max(save.bytes for save in run.saves) or 1, [save_row(save) for save in run.saves]
    bars = [
        # A save without a byte still needs a mark.
        Bar(row[1].removeprefix("step "), "  ".join(row), [(_STATE_COLOURS[s.state], max(s.bytes, tallest / 40))])
        for s, row in zip(run.saves, rows, strict=True)
    ]
    states = {save.state for save in run.saves}
    depth = "Files and indexes were checked; --stats reads the values too." if quick else "Every byte was checked."
    return section(
        "timeline",
        "Saves, by step",
        legend({state.value: colour for state, colour in _STATE_COLOURS.items() if state in states}),
        bar_chart(bars, size_text, 1160, 150),
        *(tag("p", finding_text(finding, run.run), class_="bad") for finding in run.findings),
        tag("details", tag("summary", f"{counted(len(rows), 'save')}. {depth}"), table(rows)),
        wide=True,
    )


def checkpoint_sections(report: InspectReport, held: RankShards) -> Iterator[Markup]:
    colours = {role: PALETTE[number % len(PALETTE)] for number, role in enumerate(report.bytes_by_role)}
    yield _contents(report)
    if held.bytes_by_rank:
        yield _bytes_by_rank(held.bytes_by_rank, colours)
    if held.maps:
        yield _tensor_map(report.tensors or (), held)
    yield _norms(report.tensors or (), colours)


def _contents(report: InspectReport) -> Markup:
    rows = [("version", report.version or "not recorded")]
    rows.append(("parameters", f"{report.parameters:,}; {counted(report.tensor_count, 'tensor')} in all roles"))
    for role, by_dtype in report.bytes_by_role.items():
        rows.append((role, ", ".join(f"{size_text(size)} {dtype}" for dtype, size in by_dtype.items())))
    rows += [(each.name, f"{each.format}: {each.holds}") for each in report.components if report.components[1:]]
    rows += [("unknown", pickled_text(name, report.path)) for name in report.pickled if not name.standard]
    rows += [("assumed", assumption) for assumption in report.assumptions]
    rows += [(f.code.status.value, finding_text(f, report.path)) for f in report.findings[:_MOST_FINDINGS]]
    parts = (
        tag("span", part.label if there else f"no {part.label}", class_="there" if there else "absent")
        for part, there in report.resume.items()
    )
    title = f"Contents of {os.path.basename(report.path)}"
    return section("contents", title, table(rows), tag("h3", "Resume parts"), tag("p", *parts, id="resume"))


def _bytes_by_rank(sizes: Mapping[str, Mapping[str, int]], colours: Mapping[str, str]) -> Markup:
    names, totals = list(sizes), {name: sum(by_role.values()) for name, by_role in sizes.items()}
    group = math.ceil(len(names) / _MOST_BARS)
    bars = []
    for start in range(0, len(names), group):
        name = max(names[start : start + group], key=totals.__getitem__)  # a mean would hide the rank that all wait for
        tip = f"{name}: " + ", ".join(f"{role} {size_text(size)}" for role, size in sizes[name].items())
        bars.append(Bar(names[start], tip, [(c, sizes[name][r]) for r, c in colours.items() if r in sizes[name]]))
    largest = max(names, key=totals.__getitem__)
    text = f"From {size_text(min(totals.values()))} to {size_text(totals[largest])} ({largest})."
    text += f" {len(names):,} ranks; each bar is the largest of {group}." * (group > 1)
    stored = {role: colour for role, colour in colours.items() if any(role in roles for roles in sizes.values())}
    return section("ranks", "Bytes for each rank and role", legend(stored), bar_chart(bars, size_text), note(text))


def _tensor_map(tensors: Sequence[TensorInfo], held: RankShards) -> Markup:
    ranks = {name: number for number, name in enumerate(held.bytes_by_rank)}
    numbers: dict[int, int] = {}
    maps: list[tuple[RankShard, ...]] = []
    listed = []
    for tensor in tensors:
        if pieces := held.maps.get(tensor.key):
            if numbers.setdefault(id(pieces), len(maps)) == len(maps):
                maps.append(pieces)
            listed.append((visible(tensor.key), tensor.dtype, tensor.shape, numbers[id(pieces)]))
    flat = [[(ranks[p.rank], int(p.is_replica), *map(int, (*p.box.start, *p.box.stop))) for p in each] for each in maps]
    controls = tag(
        "p",
        tag("input", id="search", type="search", placeholder="Filter tensors", aria_label="Filter tensors"),
        tag("select", id="tensor", aria_label="Tensor"),
        tag("input", id="rank", type="search", placeholder="Find a rank", aria_label="Find a rank"),
        class_="controls",
    )
    views = tag("div", tag("canvas", id="canvas"), tag("div", tag("table", id="pieces"), class_="scroll"), id="views")
    left_out = f"{counted(held.unmapped, 'tensor')} did not fit on the page; choose some with --tensors GLOB."
    return section(
        "map",
        "Which rank holds which part",
        controls,
        views,
        tag("p", id="caption", class_="note"),
        *[note(left_out)] * bool(held.unmapped),
        tag("noscript", "The map needs JavaScript."),
        data({"ranks": list(map(visible, ranks)), "tensors": listed, "maps": flat}),
        wide=True,
    )


def _norms(tensors: Sequence[TensorInfo], colours: Mapping[str, str]) -> Markup:
    by_role: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    others = []
    for tensor in tensors:
        if tensor.stats and not tensor.alias_of:
            if (number := layer_of(tensor.name)) != OUTSIDE_LAYERS:
                layers, layer = by_role[tensor.role], int(number)
                layers[layer] = math.hypot(layers[layer], tensor.stats.norm)
            else:
                others.append((tensor.key, f"{tensor.stats.norm:.4g}"))
    if not by_role and not others:
        return section("norms", "Norms by layer", note("--stats reads the values, and adds them here."), wide=True)
    charts = (_norm_chart(role, norms, colours.get(role, PALETTE[0])) for role, norms in by_role.items())
    rest = tag("details", tag("summary", f"{counted(len(others), 'tensor')} outside the layers"), table(others))
    return section("norms", "Norms by layer", tag("div", *charts, class_="multiples"), rest, wide=True)


def _norm_chart(role: str, norms: Mapping[int, float], colour: str) -> Markup:
    finite = sorted((layer, norm) for layer, norm in norms.items() if norm < 1e300)
    broken = sorted(norms.keys() - dict(finite).keys())
    top = max((norm for _, norm in finite), default=0) * 1.1 or 1
    plot = Plot((min(norms), max(norms)), (0, top), 280, 150)
    marks = [plot.line(finite, colour), *(plot.dot(x, y, colour, f"layer {x}: {y:.4g}") for x, y in finite)]
    marks += [plot.dot(x, top, _STATE_COLOURS[SaveState.DAMAGED], f"layer {x}: {norms[x]}", 5) for x in broken]
    labels = [(x, f"{x:g}") for x in ticks(*plot.x_range) if x == int(x)]
    warning = [tag("p", f"not finite in {counted(len(broken), 'layer')}", class_="bad")] * bool(broken)
    return tag("div", tag("h3", role), plot.draw(marks, labels, lambda norm: f"{norm:.3g}"), *warning)
