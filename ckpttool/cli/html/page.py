"""Builds markup that is safe by construction, and the page around it."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from collections.abc import Iterable, Sequence
from importlib.resources import files

from ckpttool.cli.output import visible
from ckpttool.operations.reports import ensure_replaceable, write_report

_DOCTYPE = "<!doctype html>"


class Markup(str):
    """Text that is HTML already."""


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    """Builds an element. `class_` stands for `class`, and `text_anchor` for `text-anchor`."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(f"{value:.1f}" if type(value) is float else str(value))}"'
        for key, value in attributes.items()
    )
    inner = "".join(child if isinstance(child, Markup) else html.escape(visible(child)) for child in children)
    return Markup(f"<{name}{listed}>" + ("" if name in ("meta", "input") else f"{inner}</{name}>"))


def section(name: str, title: str, *children: str, wide: bool = False) -> Markup:
    return tag("section", tag("h2", title), *children, id=name, class_="wide" if wide else "")


def table(rows: Iterable[Sequence[str]], head: Sequence[str] = ()) -> Markup:
    heading = [tag("tr", *(tag("th", cell) for cell in head))] if head else []
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", *heading, *body), class_="scroll")


def note(text: str) -> Markup:
    return tag("p", text, class_="note")


def data(value: object) -> Markup:
    """Embeds JSON for the script. It has no `<`, so no name can end the element."""
    text = json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
    return tag("script", Markup(text), type="application/json", id="data")


def page(title: str, subtitle: str, sections: Iterable[Markup]) -> str:
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "map.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Markup(style)),
    )
    body = tag("body", tag("h1", title), note(subtitle), tag("main", *sections), tag("script", Markup(script)))
    return _DOCTYPE + tag("html", head, body, lang="en")


def ensure_page_fits(path: str) -> None:
    ensure_replaceable(path, "--html", (".html", ".htm"), _DOCTYPE)


def write_page(path: str, text: str) -> None:
    ensure_page_fits(path)
    write_report(path, text)
