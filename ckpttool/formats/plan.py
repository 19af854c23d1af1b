"""Defines what a writer is asked for, and what it answers. Planning reads no tensor data and writes nothing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property, reduce
from math import gcd
from typing import Any, TypeVar

from ckpttool.core.arrays.dtypes import DType
from ckpttool.core.arrays.records import Source
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.divisors import divisors, nearest
from ckpttool.core.errors import UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Edit, Part, Topology
from ckpttool.mapping.catalog import Catalog, builtin
from ckpttool.mapping.name_edits import NameEdits
from ckpttool.training.optimizers.low_bit import Coder
from ckpttool.training.revision import UNCHANGED, Revision
from ckpttool.training.settings import Settings

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class StateEdits:
    """These are the user's edits of the training state. None leaves a value as it is."""

    lr: float | None = None
    step: int | None = None
    consumed_samples: int | None = None
    skip_samples: int | None = None

    @property
    def option(self) -> str | None:
        """Names the first that is given, if any is."""
        return next((f"--{name.replace('_', '-')}" for name, value in vars(self).items() if value is not None), None)


@dataclass(frozen=True)
class Request:
    """None means that the option was left out."""

    tp: int | None = None
    pp: int | None = None
    dp: int | None = None
    ep: int | None = None
    vpp: int | None = None
    pp_layout: tuple[int, ...] | None = None
    zero_stage: int | None = None
    settings: Mapping[str, str] = field(default_factory=dict)
    taken_settings: tuple[str, ...] = ()
    """The keys of `--set` that are obeyed before the writer sees the request."""
    like: Checkpoint | None = None
    """Saved by the target job. Gives order, groups, dialect and arguments; never values or counters."""
    config: Mapping[str, Any] | None = None
    """A Hugging Face `config.json`."""
    allow_loss: frozenset[str] = frozenset()
    to: str | None = None
    """The target as the user named it: a format, or a dialect of one."""
    dtype: DType | None = None
    """Already applied to the weights that the writer is given."""
    weights_only: bool = False
    keeps_step: bool = False
    """The weights stay a save of their run. Otherwise a format may reset the step, for a new job to start from."""
    leaves_out: frozenset[Part] = frozenset()
    """The parts of a resume that may be lost without `--allow-loss`, since the target is an export."""
    merges_lora: bool = False
    base: str | None = None
    """The model that `--merge-lora` folds the source's adapter into, unless it is the one that the adapter names."""
    frozen_from: str | None = None
    """The model of `--base`, where no adapter is merged."""
    quantise_like: str | None = None
    scheme: Checkpoint | None = None
    """The model at `quantise_like`, once it is open."""
    edits: NameEdits = field(default_factory=NameEdits)
    tower: str | None = None
    resize_vocab: int | None = None
    state_edits: StateEdits = StateEdits()
    revision: Revision = UNCHANGED
    """What `state_edits` come to. It is applied already, except to what a writer takes from the source's files."""
    plain: bool = False
    """A one-file export has the weights under their bare names, and no notes."""
    has_new_values: bool = False
    """A transform has changed the weights, which keep the source's kind of names."""
    coder: Coder = field(default_factory=Coder)
    """Spells the state of an optimizer that quantises it."""
    families: Sequence[Source] = ()
    """The user's own family files."""
    tokenizer_files: Mapping[str, Source] = field(default_factory=dict)
    """Those found with the source, or beside its config."""

    @cached_property
    def catalog(self) -> Catalog:
        return reduce(Catalog.extended, self.families, builtin())

    @property
    def takes_a_part(self) -> bool:
        """Says whether the output has other parameters than the source, or other names for them."""
        return bool(self.edits) or self.tower is not None

    @property
    def edits_run(self) -> bool:
        return self.resize_vocab is not None or self.state_edits.option is not None

    def allows_loss(self, what: str) -> bool:
        return bool({what, "all"} & self.allow_loss)

    def accept_only(self, target: str, options: Iterable[str], settings: type[S]) -> S:
        """Refuses what this writer would otherwise ignore, and decodes `--set`. A degree of 1 asks for nothing."""
        for name in sorted({"tp", "pp", "dp", "ep", "vpp", "pp_layout", "zero_stage"} - set(options)):
            value = getattr(self, name)
            if value is not None and (value != 1 or name == "zero_stage"):
                raise UsageError(f"--{name.replace('_', '-')} does not apply to {target}")
        known = sorted([*settings.keys_by_field().values(), *self.taken_settings])
        for key in sorted(self.settings.keys() - known):
            raise UsageError(f"--set {key} does not apply to {target}, which takes: {', '.join(known) or 'none'}")
        return settings.decode(self.settings)

    def refuse(self, target: str, *options: str) -> None:
        """Refuses those of `like`, `config` and `family` that this writer has no use for."""
        for option in self._given(options):
            raise UsageError(f"--{option} does not apply to {target}")

    def not_needed(self, why: str, *options: str) -> list[str]:
        """Returns a remark for the plan's assumptions on each given option that is harmless here, and of no use."""
        return [f"--{option} was not needed: {why}" for option in self._given(options)]

    def _given(self, options: Iterable[str]) -> list[str]:
        given = {"like": self.like, "config": self.config, "family": self.families or None}
        return [option for option in options if given[option] is not None]


def one_sided(of_source: Iterable[str], of_like: Iterable[str], verb: str) -> str:
    """Returns a text such as "only the source trains lm_head.weight", or none if both have the same names."""
    ours, theirs = set(of_source), set(of_like)
    sides = {"the source": ours - theirs, "--like": theirs - ours}
    return ", and ".join(f"only {side} {verb} {some_of(sorted(names))}" for side, names in sides.items() if names)


def require_divisor(axis: str, degree: int, sizes: Mapping[str, int]) -> None:
    """Refuses a degree that does not divide each of `sizes`, such as {"KV heads": 4}, and names those that do."""
    for what, size in sizes.items():
        if size % degree:
            fitting = divisors(gcd(*sizes.values()))
            raise UsageError(f"{size} {what} do not divide by {axis} {degree}; use {nearest(degree, fitting)}")


class Fate(str, Enum):
    KEPT = "kept"
    REMAPPED = "remapped"
    COPIED = "copied"
    """Written again bit for bit, without being understood."""
    DROPPED = "dropped"
    ABSENT = "absent"


@dataclass(frozen=True)
class Outcome:
    fate: Fate
    note: str = ""
    """How it was remapped, or why it cannot follow and what the job then needs."""

    @property
    def is_unchanged(self) -> bool:
        return self.fate in (Fate.KEPT, Fate.ABSENT)


@dataclass(frozen=True)
class Plan:
    files: Sequence[OutputFile]
    topology: Topology = field(default_factory=Topology)
    outcomes: Mapping[Part, Outcome] = field(default_factory=dict)
    """A part that is left out here is kept, or absent if the source lacks it. A dropped one needs `--allow-loss`."""
    home: str = ""
    """The output's `Place.home`, relative to the destination. The seal goes there."""
    assumptions: Sequence[str] = ()
    launch: Mapping[str, Any] = field(default_factory=dict)
    """Settings that the new job needs, in the framework's words; among them those that keep the global batch."""
    keystone: str | None = None
    """For a step that has no marker of its own: a file without which nothing loads."""
    edits: Sequence[Edit] = ()
    """For the seal."""
