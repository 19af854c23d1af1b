"""Decides how many rows the embedding has in the new job. Padding rows are trained, so their number matters."""

from __future__ import annotations

from ckpttool.core.errors import UsageError
from ckpttool.formats.draft import Draft
from ckpttool.formats.megatron.layout.job import Job
from ckpttool.formats.megatron.layout.settings import true_vocabulary
from ckpttool.formats.megatron.write.options import ReshardSettings
from ckpttool.training.vocabulary import MULTIPLE, keeping_multiple, padded_rows, repadded


def target_vocabulary(
    job: Job, tp: int, chosen: int | None, draft: Draft[ReshardSettings]
) -> tuple[int | None, int | None]:
    """Returns the rows, and the multiple if that decides them. `chosen` is the multiple of `--set` or `--like`."""
    sizes = {parameter.shape[0] for parameter in job.parameters.values() if parameter.is_vocabulary and parameter.shape}
    if not sizes:
        return None, None
    rows, saved = max(sizes), int(job.settings.get(MULTIPLE) or 0)
    configured = (draft.request.config or {}).get("vocab_size")
    real = draft.settle("vocab_size", source=true_vocabulary(job.settings, rows), default=configured)
    if real and real > rows:
        given = f"--set vocab_size={real}" if draft.given.vocab_size else f"--config's vocab_size of {real}"
        raise UsageError(f"{given} is more than the embedding's {rows} rows")
    follows_rule = saved and job.settings.get("pad_vocab_size", True) and len(sizes) == 1
    follows_rule = follows_rule and padded_rows(real or rows, saved, job.grid.tp) == rows
    if not (chosen or follows_rule):
        if rows % tp:
            remedy = f"say how the job pads them with --set {MULTIPLE}=N"
            raise UsageError(f"{rows} vocabulary rows do not divide by TP {tp}; {remedy}")
        return rows, None
    multiple = chosen or saved
    # Without the tokenizer's size, all that is known is the range that pads to these rows.
    fewest = real or (rows - saved * job.grid.tp + 1 if follows_rule else rows)
    low, high = padded_rows(fewest, multiple, tp), padded_rows(real or rows, multiple, tp)
    if low == high:
        return repadded(draft, rows, fewest, multiple, tp, draft.request.allows_loss("vocab")), multiple
    unknown = f"the tokenizer's size is not recorded, so {MULTIPLE} {multiple} may give {low} to {high} rows"
    if chosen or not (keeping := keeping_multiple(rows, tp, fewest, multiple)):
        raise UsageError(f"{unknown} at TP {tp}; give it with --set vocab_size=N")
    draft.assume(f"{unknown}; all {rows} are kept, which needs {MULTIPLE} {keeping}")
    return rows, keeping
