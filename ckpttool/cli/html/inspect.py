"""Gather what `inspect --html` shows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ckpttool.cli.html.checkpoint import checkpoint_sections, timeline
from ckpttool.cli.html.page import Markup, ensure_page_fits, page, section, tag, write_page
from ckpttool.cli.output import headline
from ckpttool.operations.given_files import read_options
from ckpttool.operations.holdings import holdings
from ckpttool.operations.inspect import InspectReport, inspect
from ckpttool.operations.runs import read_run
from ckpttool.operations.verify_run import verify_all
from ckpttool.shards.errors import CkpttoolError


def inspect_into_page(file: str, path: str, tensors: str | None, **options: Any) -> InspectReport:
    """Returns what `inspect` does. A run whose current save cannot be read still gets its timeline."""
    ensure_page_fits(file)
    sections = _timeline(path, **options)
    try:
        report = inspect(path, tensors=tensors or True, **options)
    except CkpttoolError as error:
        if sections:
            failure = section("contents", "The current save cannot be read", tag("p", str(error)), wide=True)
            write_page(file, page(path, "A run folder", [*sections, failure]))
        raise
    reads_values = options["stats"] or options["fingerprint"]
    keys = {tensor.key for tensor in report.tensors or ()}
    held = holdings(path, options["parts"], read_options(reads_values, options["param_order"]), keys)
    write_page(file, page(path, headline(report), [*sections, *checkpoint_sections(report, held)]))
    return report if tensors or reads_values else replace(report, tensors=None)


def _timeline(path: str, stats: bool, fingerprint: bool, **options: Any) -> list[Markup]:
    try:
        run = read_run(path, options["parts"])
    except CkpttoolError:  # a file, or something on which `inspect` has more to say
        return []
    if run.is_one_save or not run.saves:
        return []
    return [timeline(verify_all(path, quick=not stats, **options), quick=not stats)]
