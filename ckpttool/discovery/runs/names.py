"""Tells what the name of a save says about its place in a run."""

from __future__ import annotations

import re

NUMBER = re.compile(r"\d+(?:\.\d+)?")
# accelerate's `checkpoint_7` is its eighth save, whereas the Trainer's `checkpoint-7` is step 7.
_STEP_IN_NAME = re.compile(r"(?:(?:step|iter|iteration)[-_=]?|checkpoint-|^(?=\d+$))(\d+)", re.IGNORECASE)
_JOB = re.compile(r"(?<![a-z])(?:fold|seed|stage|phase|run|trial|version|v)[-_=]?(\d+)", re.IGNORECASE)
_ROLLING = re.compile(r"((ckpt|checkpoint|model)[-_])?(last|latest)([-_](ckpt|checkpoint|model))?")


def series_of(name: str) -> str:
    """Returns what the names of a job's periodic saves share. NeMo appends `-last` to its newest."""
    return NUMBER.sub("#", name.removesuffix("-last")).replace("=-#", "=#")  # a metric in it may change its sign


def named_job(name: str) -> tuple[int, ...]:
    """Returns the numbers that tell jobs apart within a series, such as the fold in `fold2_step_100.pt`."""
    return tuple(map(int, _JOB.findall(name))) if is_numbered(name) else ()


def named_step(name: str) -> int | None:
    match = _STEP_IN_NAME.search(name)
    return int(match[1]) if match else None


def named_epoch(name: str) -> int | None:
    match = re.search(r"epoch[-_=]?(\d+)", name, re.IGNORECASE)
    return int(match[1]) if match else None


def is_numbered(name: str) -> bool:
    """Tells whether it is named as one of a job's periodic saves. `optimizer_1` and `text_encoder_2` are not."""
    return named_step(name) is not None or bool(re.search(r"(ckpt|checkpoint|epoch)[-_=]?\d", name))


def is_rolling(name: str) -> bool:
    """Tells whether it is named as a file that the job writes over at each save, such as `last.ckpt`."""
    return bool(_ROLLING.fullmatch(name.partition(".")[0]))


def is_role(name: str) -> bool:
    """Tells whether it is named as one of the models of a reinforcement-learning job."""
    return name.removeprefix("_") in ("actor", "policy", "critic")


def step_number(name: str) -> int | None:
    """Returns the number that orders it among its series: its step, or else the only number in it."""
    numbers = re.findall(r"\d+", name)
    tagged = re.search(r"(?:step|iter|iteration|checkpoint)[-_=]?(\d+)", name)
    return int(tagged[1]) if tagged else int(numbers[0]) if len(numbers) == 1 else None
