"""Gives the text that a command prints for a report, so that Python can print the same."""

from __future__ import annotations

from importlib import import_module

from ckpttool.cli.output import collecting
from ckpttool.operations.results import Result

_PRINTERS = {
    "InspectReport": ("commands.inspect", "show"),
    "VerifyReport": ("commands.verify", "show_report"),
    "SaveReport": ("commands.verify", "show_save"),
    "RunReport": ("saves", "show_run"),
    "RepairReport": ("commands.repair", "show"),
    "DiffReport": ("commands.diff", "show"),
    "WriteReport": ("commands.convert", "show"),
    "LatestReport": ("output", "show_path"),
    "PrepareReport": ("output", "show_path"),
    "DiagnoseReport": ("commands.diagnose", "show"),
    "PruneReport": ("commands.prune", "show"),
    "IntervalReport": ("commands.interval", "show"),
}


def text_of(report: Result) -> str:
    """Returns what goes to stdout. A report that no command has gives its `repr`."""
    if type(report).__name__ not in _PRINTERS:
        return repr(report)
    module, function = _PRINTERS[type(report).__name__]
    with collecting() as lines:
        getattr(import_module(f"{__package__}.{module}"), function)(report)
    return "\n".join(lines)
