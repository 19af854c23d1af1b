"""How many rows the embedding has in the new job. Padding rows are trained, so their number matters."""

from __future__ import annotations

from dataclasses import dataclass

from ckpttool.core.errors import UsageError
from ckpttool.formats.job_sizes import padded_rows
from ckpttool.formats.megatron.layout.job import Job
from ckpttool.formats.megatron.layout.settings import true_vocabulary
from ckpttool.formats.megatron.write.options import VOCAB_SIZE
from ckpttool.formats.plan import Request, divisors

MULTIPLE = "make_vocab_size_divisible_by"


@dataclass(frozen=True)
class Vocabulary:
    rows: int
    multiple: int | None
    """The new job's `make_vocab_size_divisible_by`, if that decides the rows."""
    remark: str | None = None


def target_vocabulary(job: Job, tp: int, chosen: int | None, request: Request) -> Vocabulary | None:
    """`chosen` is the user's multiple. None for a model without a vocabulary."""
    sizes = {parameter.shape[0] for parameter in job.parameters.values() if parameter.is_vocabulary and parameter.shape}
    if not sizes:
        return None
    rows, saved = max(sizes), int(job.settings.get(MULTIPLE) or 0)
    configured = (request.config or {}).get("vocab_size")
    real = request.get(VOCAB_SIZE) or true_vocabulary(job.settings, rows) or configured
    if real and real > rows:
        given = f"--set vocab_size={real}" if request.get(VOCAB_SIZE) else f"--config's vocab_size of {real}"
        raise UsageError(f"{given} is more than the embedding's {rows} rows")
    follows_rule = saved and job.settings.get("pad_vocab_size", True) and len(sizes) == 1
    follows_rule = follows_rule and padded_rows(real or rows, saved, job.grid.tp) == rows
    if not (chosen or follows_rule):
        return _unchanged(rows, tp, None, None)

    multiple = chosen or saved
    # Without the tokenizer's size, all that is known is the range that pads to these rows.
    fewest = real or (rows - saved * job.grid.tp + 1 if follows_rule else rows)
    low, wanted = padded_rows(fewest, multiple, tp), padded_rows(real or rows, multiple, tp)
    keeping = keeping_multiple(rows, tp, fewest, multiple)
    advice = f"--set {MULTIPLE}={keeping} keeps them" if keeping else f"TP {tp} cannot keep them"
    if low != wanted:
        unknown = f"the tokenizer's size is not recorded, so {MULTIPLE} {multiple} may give {low} to {wanted} rows"
        if chosen or not keeping:
            raise UsageError(f"{unknown} at TP {tp}; give it with --set vocab_size=N")
        return _unchanged(rows, tp, keeping, f"{unknown}; all {rows} are kept, which needs {MULTIPLE} {keeping}")
    if wanted < rows and not request.allows_loss("vocab"):
        raise UsageError(
            f"at TP {tp} the padded vocabulary shrinks from {rows} to {wanted} rows, and padding rows are trained; "
            f"{advice}, or --allow-loss vocab cuts them"
        )
    change = "are cut" if wanted < rows else "grow, with zeros,"
    remark = f"the vocabulary's {rows} padded rows {change} to {wanted}, which moves the loss a little; {advice}"
    return Vocabulary(wanted, multiple, None if wanted == rows else remark)


def _unchanged(rows: int, tp: int, multiple: int | None, remark: str | None) -> Vocabulary:
    if rows % tp:
        raise UsageError(
            f"{rows} vocabulary rows do not divide by TP {tp}; say how the job pads them with --set {MULTIPLE}=N"
        )
    return Vocabulary(rows, multiple, remark)


def keeping_multiple(rows: int, tp: int, fewest: int, near: int) -> int | None:
    """The multiple nearest to the job's own under which the rows stay as they are."""
    if rows % tp:
        return None
    keeping = (n for n in divisors(rows // tp) if padded_rows(fewest, n, tp) == rows)
    return min(keeping, key=lambda n: (n & (n - 1) != 0, abs(n - near)))
