"""Makes the summary of one save, from its verdict and a comparison with the save before."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ckpttool.checks.progress.comparison import Comparison
from ckpttool.checks.progress.regions import measure, stretches
from ckpttool.checks.progress.stretch import Side, peak_rate_of
from ckpttool.checks.progress.symptoms import Sign, Symptom
from ckpttool.checks.progress.trend import Trend, by_layer, figures_of, off_trend
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import Check, Code
from ckpttool.core.grouping import grouped
from ckpttool.core.state import Part
from ckpttool.discovery.runs.listing import RunEntry
from ckpttool.discovery.saves.save import read_save
from ckpttool.engine.workers import Workers
from ckpttool.formats.plan import Request
from ckpttool.operations.diagnose.summaries import ModelSummary, Summary
from ckpttool.operations.diff.names import under_shared_names
from ckpttool.operations.given_files import read_options
from ckpttool.operations.opening import ensure_unchanged
from ckpttool.operations.runs.save_state import Checking, SaveReport
from ckpttool.training.optimizers.bounds import EVERYWHERE

_OF_THE_STATE = (Check.VALUES, Check.BOUNDS, Check.MASTERS, Check.REPLICAS, Check.STEPS)
"""A failure of these checks in sound files was in the job's memory."""


@dataclass(frozen=True)
class Examination:
    checking: Checking
    request: Request
    """Has the model's config, for two saves that name their tensors differently."""

    def summary(
        self, save: RunEntry, report: SaveReport, bare: Summary, before: tuple[RunEntry, Summary] | None
    ) -> Summary:
        """Fills a `bare` summary in."""
        symptoms, notes, models = list(_failures(report)), list[str](), {}
        if all(found.lasting for found in symptoms):
            is_plain = report.verified is not None and report.verified.checks[Check.BOUNDS].note != EVERYWHERE
            theirs, earlier = (self._models(before[0]), before[1]) if before else ({}, bare)
            for name, checkpoint in self._models(save).items():
                # Only a bound that fails in both saves shows another optimizer. In one, it may be that one's fault.
                history = earlier.models.get(name) if name in theirs else None
                obeys = is_plain or (history is not None and history.obeys_bounds)
                now = Side(checkpoint, bare.step, peak_rate_of(checkpoint), obeys)
                then = Side(theirs[name], earlier.step, peak_rate_of(theirs[name]), obeys) if history else None
                model, found, said = self._compared(now, then, history)
                models[name] = replace(model, obeys_bounds=is_plain)
                symptoms += (replace(own, message=f"{name}: {own.message}") if name else own for own in found)
                notes += (f"{name}: {note}" if name else note for note in said)
                ensure_unchanged(checkpoint)
            notes += [EVERYWHERE] * (not is_plain)
        relative = (_relative(found, save) for found in symptoms)
        return replace(bare, symptoms=tuple(relative), notes=tuple(notes), models=models)

    def _models(self, entry: RunEntry) -> dict[str, Checkpoint]:
        """Returns the main model, and each other that is trained."""
        options = read_options(True, self.checking.param_order)
        save = read_save(entry.locate(), options, self.checking.component)
        trained = (model for model in save.further_models if {Part.WEIGHTS, Part.OPTIMIZER} <= model.checkpoint.parts)
        return {"": save.main.checkpoint, **{model.name: model.checkpoint for model in trained}}

    def _compared(
        self, now: Side, before: Side | None, history: ModelSummary | None
    ) -> tuple[ModelSummary, list[Symptom], list[str]]:
        notes = []
        if before:
            try:
                ours, theirs = under_shared_names(now.checkpoint, before.checkpoint, self.request)
                now, before = replace(now, checkpoint=ours), replace(before, checkpoint=theirs)
            except (UnsupportedError, UsageError) as error:
                before, notes = None, [f"it was not compared with the save before: {error}"]
        own, paired = self.checking, stretches(now, before)
        tallies = measure(
            now,
            paired,
            Workers.within(None, own.workers, own.progress, paths=[f.path for f in now.checkpoint.files[:1]]),
        )
        trend, steps = history.trend if history else Trend(), next((s.steps for s in paired.values()), None)
        model = ModelSummary(by_layer(now, tallies), trend.after(figures_of(now, tallies, tallies), steps))
        if not (before and history) or (steps == 0 and now.step == before.step):
            return model, [], notes
        comparison = Comparison(now, before, paired, tallies, history.still)
        symptoms = comparison.symptoms()
        if not any(found.code in (Sign.BOUND_BROKEN, Sign.SHARDS_SWAPPED) for found in symptoms):
            symptoms += off_trend(now, before, tallies, trend)
        if not now.has_state or not before.has_state:
            comparison.notes.append("only weights were compared, as a save has no optimizer state that is understood")
        return replace(model, still=tuple(sorted(comparison.still))), symptoms, comparison.notes


def _failures(report: SaveReport) -> Iterator[Symptom]:
    """Restates what `verify` found. Where a file is damaged, all else may be its consequence."""
    failures = [finding for finding in report.findings if finding.failed and finding.code.check is not Check.RESUME]
    of_files = [f for f in failures if f.code.check not in _OF_THE_STATE and f.code is not Code.FILE_STALE]
    for code, own in grouped(of_files or failures, lambda finding: finding.code).items():
        tensors = tuple(dict.fromkeys(key for finding in own for key in finding.tensors))
        files = tuple(sorted({finding.file for finding in own if finding.file}))
        subject = own[0].tensors[0] if own[0].tensors and not of_files else own[0].file
        message = f"{subject}: {own[0].message}" if subject else own[0].message
        yield Symptom(code.value, message, True, tensors, files, lasting=not of_files)


def _relative(found: Symptom, save: RunEntry) -> Symptom:
    """Makes a symptom's paths relative to its save, so that its summary holds from any current folder."""
    prefix = f"{save.path}/"
    files = tuple("" if file == save.path else file.removeprefix(prefix) for file in found.files)
    return replace(found, message=found.message.replace(prefix, ""), files=files)
