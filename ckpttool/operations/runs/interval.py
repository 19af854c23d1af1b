"""Works out what failures and saves cost, and the interval between saves that costs least.

With a mean time between failures M, a pause C for each save, a restart time R and an interval I, the effective share
of time is 1 - I/(2M) - C/I - R/M, which is highest at I = sqrt(2CM).
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ckpttool.core.durations import Duration, seconds
from ckpttool.core.errors import UsageError
from ckpttool.core.units import byte_count
from ckpttool.operations.inspect.report import inspect
from ckpttool.operations.opening import raise_failures
from ckpttool.operations.results import PathLike, Result

_HOUR = 3600
_DEFAULT_DURATION = "30d"
_ASSUMPTIONS = (
    "failures are independent, come at a constant rate, and each stops the whole job",
    "a failure loses half an interval on average, which holds while the interval is well under the MTBF",
    "every save is good, and no failure strikes during a save or a restart",
)


@dataclass(frozen=True)
class IntervalReport(Result):
    mtbf_hours: float
    pause_hours: float
    restart_hours: float
    interval_hours: float
    duration_hours: float
    failures: float
    lost_per_failure_hours: float
    lost_hours: float
    restart_total_hours: float
    saves: float
    pause_total_hours: float
    effective_share: float
    best_interval_hours: float
    best_effective_share: float
    checkpoint_bytes: int | None
    write_hours: float | None
    keep: int | None
    storage_bytes: int | None
    """For the kept checkpoints. One more is there while a new one is written."""
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...] = ()


def effective_share(every: float, mtbf: float, pause: float, restart: float = 0) -> float:
    return 1 - every / (2 * mtbf) - pause / every - restart / mtbf


def interval(
    *,
    mtbf: Duration | None = None,
    failures: float | None = None,
    period: Duration | None = None,
    pause: Duration | None = None,
    every: Duration | None = None,
    duration: Duration | None = None,
    restart: Duration = 0,
    checkpoint: PathLike | None = None,
    size: int | str | None = None,
    bandwidth: float | str | None = None,
    staging_bandwidth: float | str | None = None,
    asynchronous: bool = False,
    keep: int | None = None,
) -> IntervalReport:
    """Works out the cost of saving `every` so often; by default, at the best interval.

    M is `mtbf`, or `failures` over a `period`. C is `pause`, or the size over `bandwidth`; for an asynchronous save
    it is the size over `staging_bandwidth`. Bandwidths are the whole job's, in bytes a second.
    """
    between, stored = _mtbf(mtbf, failures, period), _size(checkpoint, size)
    asynchronous = asynchronous or staging_bandwidth is not None
    write, staging = _copy(stored, bandwidth, "--bandwidth"), _copy(stored, staging_bandwidth, "--staging-bandwidth")
    derived, source = (staging, "--staging-bandwidth") if asynchronous else (write, "--bandwidth")
    if pause is not None and derived is not None:
        hint = "" if asynchronous else ", or add --async if the write goes on after the pause"
        raise UsageError(f"--pause and {source} both set the pause; give one{hint}")
    cost = derived if pause is None else _hours(pause, "--pause")
    if cost is None:
        raise UsageError(f"give --pause, or {source} with --checkpoint or --size")
    if keep is not None and (keep < 1 or stored is None):
        raise UsageError("--keep must be at least 1, and needs --checkpoint or --size")

    back = seconds(restart, "--restart") / _HOUR
    best = math.sqrt(2 * cost * between)
    chosen = best if every is None else _hours(every, "--every")
    total = _hours(next(d for d in (duration, period, _DEFAULT_DURATION) if d is not None), "--duration")
    share, best_share = (effective_share(length, between, cost, back) for length in (chosen, best))
    if best_share <= 0:
        raise UsageError("pauses and restarts this long leave no time to train at any interval")
    if chosen <= cost:
        raise UsageError(f"--every ({chosen:.3g} h) must be longer than the pause ({cost:.3g} h)")
    if share <= 0:
        raise UsageError(f"at --every {chosen:.3g}h more is lost than is run; the best interval is {best:.3g} h")
    if chosen > total:
        raise UsageError(f"the interval ({chosen:.3g} h) is longer than --duration ({total:.3g} h): nothing is saved")

    count, saves = total / between, total / chosen
    keep = keep or (1 if stored else None)
    in_flight = ["a save counts from its staging copy, though a failure during the write loses it"] * asynchronous
    report = IntervalReport(
        mtbf_hours=between,
        pause_hours=cost,
        restart_hours=back,
        interval_hours=chosen,
        duration_hours=total,
        failures=count,
        lost_per_failure_hours=chosen / 2,
        lost_hours=count * chosen / 2,
        restart_total_hours=count * back,
        saves=saves,
        pause_total_hours=saves * cost,
        effective_share=share,
        best_interval_hours=best,
        best_effective_share=best_share,
        checkpoint_bytes=stored,
        write_hours=write,
        keep=keep,
        storage_bytes=stored * keep if stored and keep else None,
        assumptions=(*_ASSUMPTIONS, *["a restart takes no time (--restart)"] * (not back), *in_flight),
    )
    return replace(report, warnings=tuple(_warnings(report)))


def _warnings(report: IntervalReport) -> Iterator[str]:
    if report.write_hours and report.write_hours > report.interval_hours:
        yield (
            f"the write takes {report.write_hours:.2f} h, longer than the interval of {report.interval_hours:.2f} h: "
            "each save will wait for the one before, and these figures will not be reached"
        )
    if report.interval_hours + report.restart_hours > report.mtbf_hours / 2:
        yield "the interval and the restart are not well under the MTBF, so these figures overstate the loss"


def _hours(value: Duration, option: str) -> float:
    if not (length := seconds(value, option)):
        raise UsageError(f"{option} must be more than zero")
    return length / _HOUR


def _mtbf(mtbf: Duration | None, failures: float | None, period: Duration | None) -> float:
    if mtbf is not None and failures is None and period is None:
        return _hours(mtbf, "--mtbf")
    if mtbf is not None or failures is None or period is None:
        raise UsageError("give either --mtbf, or --failures with --period")
    if not 0 < failures < math.inf:
        raise UsageError("--failures must be more than zero: without a failure there is no rate to go by")
    return _hours(period, "--period") / failures


def _size(checkpoint: PathLike | None, size: int | str | None) -> int | None:
    if checkpoint is None:
        return None if size is None else int(_bytes(size, "--size"))
    if size is not None:
        raise UsageError("give either --checkpoint or --size")
    report = inspect(checkpoint)
    raise_failures(report.findings)  # a torn save is smaller than a real one
    return report.bytes


def _copy(size: int | None, bandwidth: float | str | None, option: str) -> float | None:
    """Returns the hours that a copy takes."""
    if bandwidth is None:
        return None
    if size is None:
        raise UsageError(f"{option} needs --checkpoint or --size")
    return size / _bytes(bandwidth, option) / _HOUR


def _bytes(value: float | str, option: str) -> float:
    if isinstance(value, str) and value.rstrip().endswith(("Gb/s", "Mb/s", "Tb/s")):
        raise UsageError(f"{option} {value!r} reads as bits; give bytes, as in 2GB/s")
    try:
        count = byte_count(value) if isinstance(value, str) else value
    except (ValueError, OverflowError) as error:
        raise UsageError(f"{option}: {error}") from error
    if not 1 <= count < math.inf:
        raise UsageError(f"{option} must be at least one byte")
    return count
