"""Finds data files from different saves, as far as the step counters tell.

DCP stores each counter once, in whichever rank's file had least to write. So a stale file holds a few counters that lag
and no other. A parameter that went unused lags too, but has no reason to share its file with the others that did.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from ckpttool.core.arrays.lazy import Array, files_of
from ckpttool.core.errors import CkpttoolError
from ckpttool.core.findings import Code, Finding
from ckpttool.core.grouping import collected
from ckpttool.engine.fetch import number, sample
from ckpttool.formats.common.agreement import disagreements, much_older
from ckpttool.formats.common.dcp_store.read import Store
from ckpttool.formats.state_dict.interpret import Meaning
from ckpttool.training.optimizers.state import slots_of

_EXPERT = re.compile(r"experts?[._]")
_JOB_COUNTER = re.compile(r"(\w+\.)?(global_)?step|.*sched\w*\.(\d+\.)?last_epoch")


def mixed_steps(meaning: Meaning, stores: Collection[Store]) -> Iterator[Finding]:
    steps = {name: meaning.checkpoint.state.parameters[name].step or 0 for name in meaning.step_counters}
    newest = max(steps.values(), default=0)
    behind = tuple(name for name, step in steps.items() if step != newest)
    old = much_older(file for store in stores for file in store.files)
    if not behind:
        yield from _old_and_behind(_job_counters(stores) if old else {}, old, newest)
        return
    by_file = collected((files_of(counter)[0], name) for name, counter in meaning.step_counters.items())
    step_of = {path: steps[names[0]] for path, names in by_file.items()}
    lagging = [path for path, names in by_file.items() if any(steps[name] != newest for name in names)]
    if all(steps[name] == step_of[path] for path, names in by_file.items() for name in names):
        # Under expert parallelism, an expert that got no tokens does have a file to itself.
        if _is_no_accident(by_file, lagging) and not all(map(_EXPERT.search, behind)):
            current_first = sorted(step_of.items(), key=lambda item: item[1] != meaning.checkpoint.state.step)
            yield from disagreements("optimizer step", dict(current_first))
            return
        if old.keys() >= set(lagging):
            yield from _old_and_behind(step_of, old, newest)
            return
    slots = slots_of(meaning.checkpoint.tensors, set(behind))
    if behind := tuple(name for name in behind if not _seems_unused(slots.get(name, ()))):
        message = f"some parameters have fewer optimizer steps than {newest}"
        yield Finding(Code.STEP_UNEXPECTED, message, lagging[0] if len(lagging) == 1 else None, behind)


def _seems_unused(slots: Sequence[Array]) -> bool:
    """A job that loaded moments of zero for a parameter without gradients saves them again, at their old step."""
    try:
        return bool(slots) and not any(sample(slot).any() for slot in slots)
    except CkpttoolError:  # damage has a finding of its own
        return False


def _is_no_accident(by_file: Mapping[str, list[str]], lagging: list[str]) -> bool:
    """A counter that is alone in its file differs from the others file by file, whatever the cause."""
    crowded = sum(len(names) for names in by_file.values() if len(names) > 1)
    modules = [{name.rpartition(".")[0] or name for name in by_file[path]} for path in lagging]
    is_widespread = len(lagging) == 1 or crowded >= 0.75 * sum(map(len, by_file.values()))
    return is_widespread and max(map(len, modules)) > 1


def _job_counters(stores: Collection[Store]) -> dict[str, int]:
    """Returns the trainer's or the scheduler's step, by the file that holds it."""
    counters: dict[str, int] = {}
    for store in stores:
        for key in filter(_JOB_COUNTER.fullmatch, store.value_keys):
            counters |= {path: step for path, value in store.copies(key).items() if type(step := number(value)) is int}
    return counters


def _old_and_behind(step_of: Mapping[str, int], old: Collection[str], newest: int) -> Iterator[Finding]:
    """A file's time alone proves nothing, nor does one counter. Together they do."""
    for path, step in step_of.items():
        others = [other for file, other in step_of.items() if file not in old]
        if path in old and step < newest and step not in others:
            message = f"is from an earlier save: it is far older than the other files, and at step {step}, not {newest}"
            yield Finding(Code.FILE_STALE, message, path)
