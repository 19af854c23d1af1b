"""Writes the page of `inspect --html`."""

from __future__ import annotations

from ckpttool.cli.html.checkpoint import checkpoint_sections, timeline
from ckpttool.cli.html.page import ensure_page_fits, page, section, tag, write_page
from ckpttool.cli.output import headline
from ckpttool.core.errors import CkpttoolError
from ckpttool.operations.inspect.report import InspectReport
from ckpttool.operations.inspect.survey import Survey


def inspect_into_page(file: str, survey: Survey) -> InspectReport:
    """Returns what `inspect` does. A run whose current save cannot be read still gets its timeline."""
    ensure_page_fits(file)
    sections = [timeline(saves, quick=not survey.stats)] if (saves := survey.saves()) is not None else []
    try:
        report, held = survey.current()
    except CkpttoolError as error:
        if sections:
            failure = section("contents", "The current save cannot be read", tag("p", str(error)), wide=True)
            write_page(file, page(survey.path, "A run folder", [*sections, failure]))
        raise
    write_page(file, page(survey.path, headline(report), [*sections, *checkpoint_sections(report, held)]))
    return survey.as_asked(report)
