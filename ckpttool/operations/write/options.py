"""Turns the options of `reshard` and `convert` into a request to a writer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypedDict

from ckpttool.core.arrays.dtypes import dtype_named
from ckpttool.core.errors import DamagedError, UsageError
from ckpttool.core.limits import RANKS
from ckpttool.discovery.locate import Parts, locate
from ckpttool.engine.distributed.team import Team
from ckpttool.engine.workers import Progress, Workers
from ckpttool.formats.base import FileFormat, ReadOptions
from ckpttool.formats.plan import Request, StateEdits
from ckpttool.formats.registry import TARGETS, target_name
from ckpttool.mapping.name_edits import NameEdits
from ckpttool.operations.given_files import ParamOrder, family_files, read_config
from ckpttool.operations.opening import read_sound
from ckpttool.operations.results import PathLike
from ckpttool.operations.write.losses import allowed_losses

_NOT_IN_THE_OUTPUT = ("dry_run", "force", "parity", "ranks_per_node", "max_memory", "device", "workers", "progress")


class WriteOptions(TypedDict, total=False):
    """The options of `reshard` and `convert`, named as on the command line; `settings` is `--set`."""

    tp: int | None
    pp: int | None
    dp: int | None
    ep: int | None
    vpp: int | None
    pp_layout: Sequence[int] | None
    zero_stage: int | None
    settings: Mapping[str, object] | None
    parts: Parts
    like: PathLike | None
    config: PathLike | None
    family: PathLike | Iterable[PathLike]
    param_order: ParamOrder
    allow_loss: str | Iterable[str]
    dry_run: bool
    force: bool
    parity: int | None
    ranks_per_node: int | None
    max_memory: int | None
    device: str
    workers: int | None
    progress: Progress | None


@dataclass(frozen=True)
class Conversion:
    """The arguments that `convert` has beyond those of `reshard`."""

    to: str
    dtype: object
    weights_only: bool
    base: str | None = None
    quantise_like: str | None = None
    frozen_from: str | None = None
    salvage: bool = False
    merges_lora: bool = False
    edits: NameEdits = field(default_factory=NameEdits)
    plain: bool = False
    tower: str | None = None
    resize_vocab: int | None = None
    state_edits: StateEdits = field(default_factory=StateEdits)
    keeps_step: bool = False

    def added_to(self, request: Request) -> Request:
        to, dtype = target_name(self.to), None if self.dtype is None else dtype_named(str(self.dtype))
        counts = {"resize_vocab": self.resize_vocab, **vars(self.state_edits), "lr": None}
        for name in (name for name, count in counts.items() if count is not None and type(count) is not int):
            raise UsageError(f"--{name.replace('_', '-')} must be an int, and is {counts[name]!r}")
        if self.plain and not isinstance(TARGETS[to], FileFormat):
            raise UsageError("--plain applies to one file, with --to safetensors or torch")
        weights_only = self.weights_only or self.merges_lora or self.plain
        request = replace(request, to=to, dtype=dtype, base=self.base, quantise_like=self.quantise_like)
        request = replace(
            request, merges_lora=self.merges_lora, edits=self.edits, plain=self.plain, keeps_step=self.keeps_step
        )
        request = replace(request, tower=self.tower, resize_vocab=self.resize_vocab, state_edits=self.state_edits)
        request = TARGETS[to].settle(replace(request, weights_only=weights_only, frozen_from=self.frozen_from))
        if (option := self.state_edits.option) and (request.weights_only or request.leaves_out):
            raise UsageError(f"{option} edits a run that goes on, and no job resumes from an export or weights alone")
        return request


def workers_for(options: WriteOptions, team: Team, paths: Sequence[PathLike]) -> Workers:
    limits = options.get("max_memory"), options.get("workers"), options.get("progress"), options.get("device", "auto")
    return Workers.within(*limits, team, paths)


def request_of(options: WriteOptions, conversion: Conversion | None = None) -> Request:
    if unknown := options.keys() - WriteOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    layout = options.get("pp_layout")
    request = Request(
        tp=options.get("tp"),
        pp=options.get("pp"),
        dp=options.get("dp"),
        ep=options.get("ep"),
        vpp=options.get("vpp"),
        pp_layout=None if layout is None else tuple(layout),
        zero_stage=options.get("zero_stage"),
        settings={key: str(value) for key, value in (options.get("settings") or {}).items()},
        allow_loss=allowed_losses(options.get("allow_loss", ())),
        config=read_config(options.get("config")),
        families=family_files(options.get("family", ())),
    )
    for axis in ("tp", "pp", "dp", "ep", "vpp"):
        if (degree := getattr(request, axis)) is not None and degree < 1:
            raise UsageError(f"--{axis} must be at least 1")
    # What is written must be readable again, and a slip of the finger must not start a plan for millions of files.
    RANKS.check((request.tp or 1) * (request.pp or 1) * (request.dp or 1), "the new topology")
    if request.zero_stage not in (None, 0, 1, 2, 3):
        raise UsageError("--zero-stage must be 0, 1, 2 or 3")
    if (like := options.get("like")) is not None:
        try:
            request = replace(request, like=read_sound(locate(like), ReadOptions()))
        except DamagedError as error:
            raise UsageError(f"--like {error}") from error
    return conversion.added_to(request) if conversion else request


def shaping_options(options: WriteOptions) -> list[tuple[str, str]]:
    """Returns the options that shape the output. One that is left out and one that is empty mean the same."""
    given = {key: value for key, value in options.items() if value not in (None, (), [], {})}
    return sorted((key, str(value)) for key, value in given.items() if key not in _NOT_IN_THE_OUTPUT)
