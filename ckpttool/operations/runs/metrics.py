"""Keeps a watch's counts, as a text file for the Prometheus node exporter."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass

from ckpttool.core.errors import StorageError
from ckpttool.operations.reports import ensure_replaceable, write_report
from ckpttool.operations.runs.save_state import SaveReport, SaveState


@dataclass
class Metrics:
    run: str
    path: str | None
    diagnoses: bool = False
    good: int = 0
    unhealthy: int = 0
    failures: int = 0
    not_checked: int = 0
    last_good: SaveReport | None = None

    def __post_init__(self) -> None:
        if self.path is not None:
            ensure_replaceable(self.path, "--metrics", (".prom",), "# HELP ckpttool_")

    def count(self, report: SaveReport) -> None:
        self.good += report.ok
        self.unhealthy += report.state is SaveState.UNHEALTHY
        self.failures += report.failed
        self.not_checked += not (report.ok or report.failed)
        if report.ok:
            self.last_good = report
        try:
            self.write()
        except StorageError as error:  # the verdict matters more than its count
            logging.getLogger("ckpttool").warning("%s", error)

    def write(self) -> None:
        if self.path is None:
            return
        now = time.time()
        step, written = (self.last_good.step, self.last_good.modified) if self.last_good else (None, None)
        series = {
            "last_good_step": (step, "Step of the last save that verified."),
            "last_good_age_seconds": (written and max(0.0, now - written), "Time since it was written."),
            "last_good_timestamp_seconds": (written, "When it was written."),
            "good_total": (self.good, "Saves that verified."),
            "failures_total": (self.failures, "Saves that failed."),
            "not_checked_total": (self.not_checked, "Saves that could not be checked."),
            "watch_timestamp_seconds": (now, "When the watch last looked."),
        }
        if self.diagnoses:
            series["last_healthy_step"] = step, "Step of the last save up to which training was sound."
            series["unhealthy_total"] = self.unhealthy, "Saves that verified and are not healthy."
        label = self.run.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
        lines = [
            f"# HELP ckpttool_{name} {meaning}\n"
            f"# TYPE ckpttool_{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
            f'ckpttool_{name}{{run="{label}"}} {round(value, 3)}\n'
            for name, (value, meaning) in series.items()
            if value is not None
        ]
        write_report(self.path, "".join(lines))
