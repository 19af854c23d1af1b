"""Settles the values of the job that will load the output, and records where each came from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Generic, TypeVar

from typing_extensions import Self

from ckpttool.core.arrays.dtypes import BFLOAT16, DType
from ckpttool.core.errors import OtherOptimizerError
from ckpttool.core.findings import some_of
from ckpttool.core.grouping import collected
from ckpttool.core.state import ParameterState
from ckpttool.core.tensors import Role, Tensor
from ckpttool.mapping.architecture import Model
from ckpttool.training.optimizers.builtin import ADAM, USUAL_ENTRIES
from ckpttool.training.optimizers.registry import optimizer_with, slot_roles
from ckpttool.training.optimizers.state import lacks_some, require_same_slots
from ckpttool.training.optimizers.table import Optimizer, Words
from ckpttool.training.settings import Settings

_WITHOUT = "--weights-only leaves it out"
S_co = TypeVar("S_co", bound=Settings, covariant=True)


class Origin(Enum):
    """Lists where a value can come from, in the order of precedence."""

    SET = "--set"
    LIKE = "--like"
    SOURCE = "the source"
    DEFAULT = "the default"


_SOURCE_FIRST = (Origin.SET, Origin.SOURCE, Origin.LIKE, Origin.DEFAULT)


@dataclass
class TargetJob(Generic[S_co]):
    given: S_co
    """The values of `--set`."""
    framework: str
    """Its name in the optimizers' tables."""
    has_like: bool = False
    optimizer: Optimizer = ADAM
    optimizers: Mapping[str, Optimizer] = field(default_factory=dict)
    """Those of the parameters that have another than `optimizer`, by name."""
    origins: dict[str, Origin] = field(default_factory=dict)
    assumptions: list[str] = field(default_factory=list)

    def settle(
        self,
        name: str,
        *,
        like: Any = None,
        source: Any = None,
        default: Any = None,
        of_run: bool = False,
        say: str = "",
    ) -> Any:
        """Takes the first value that is not None of `--set`, `--like`, the source and the default.

        A value `of_run` is one that the run so far depends on, so `--like` only stands in where the source has none.
        `say` describes the value, and has it reported as an assumption whenever it is such a stand-in or a default.
        """
        offers = dict(zip(Origin, (getattr(self.given, name, None), like, source, default), strict=True))
        origin = next((o for o in (_SOURCE_FIRST if of_run else Origin) if offers[o] is not None), Origin.DEFAULT)
        self.origins[name] = origin
        if say and origin is Origin.DEFAULT:
            remedy = self.remedy(name)
            self.assume(f"{say} is taken to be {default}{remedy and f'; {remedy} changes that'}")
        elif say and of_run and origin is Origin.LIKE:
            self.assume(f"{say} is taken to be {like}, as in --like")
        return offers[origin]

    def remedy(self, *names: str) -> str:
        """Names the options that can give these values, such as "--set lr or --like PATH"."""
        keys = ", ".join(key for name, key in self.given.keys_by_field().items() if name in names)
        return " or ".join([f"--set {keys}"] * bool(keys) + ["--like PATH"] * (not self.has_like))

    def assume(self, *texts: str) -> None:
        self.assumptions += texts

    def weight_dtype(self, source: DType, like: DType | None) -> DType:
        """Chooses the type of a mixed-precision job's weights. The source's counts only if it has 16 bits."""
        own = source if source.itemsize == 2 else None
        dtype: DType = self.settle("dtype", like=like, source=own, default=BFLOAT16)
        return dtype

    @property
    def words(self) -> Words:
        return self.optimizer.frameworks[self.framework]

    def optimizer_of(self, name: str) -> Optimizer:
        return self.optimizers.get(name, self.optimizer)

    def of_parameter(self, name: str) -> Self:
        """Returns the job as one parameter's optimizer sees it."""
        return replace(self, optimizer=self.optimizer_of(name))

    @property
    def takes_any_optimizer(self) -> bool:
        """Tells whether the job's own code makes its optimizer, where other frameworks have an option for it."""
        return self.framework in ADAM.frameworks and not ADAM.frameworks[self.framework].name

    def further_entries(self, model: Model, names: Sequence[str]) -> dict[str, Any]:
        """Returns the entries that no table knows, and on which these parameters agree in the source."""
        states = [model.parameters[name] for name in names if name in model.parameters]
        if not (states and self.takes_any_optimizer):
            return {}
        counted = {"step": max(state.step or 0 for state in states)} if "step" in states[0].further else {}
        first = states[0].further.items()
        return {k: v for k, v in first if all(k in s.further and s.further[k] == v for s in states)} | counted

    def group_entries(self, model: Model, names: Sequence[str]) -> dict[str, Any]:
        """Returns what the group of these parameters has besides its hyperparameters."""
        own = self.optimizer_of(names[0])
        others = (table.frameworks[self.framework] for table in self.optimizers.values() if own is self.optimizer)
        usual = {**own.frameworks[self.framework].group, **next((words.beside for words in others), {})}
        return self.further_entries(model, names) | usual

    def adopt_optimizer(self, model: Model, like: Mapping[str, Tensor] | None = None, mixes: bool = False) -> None:
        """Takes the source's optimizer, if the job has it. `like` is None where no other job can show one.

        A job that `mixes` may have a second one beside AdamW, as Muon is.
        """
        own, theirs, by_name = slot_roles(model.tensors), slot_roles(like or {}), _optimizers_of(model)
        found = {table.name: table for table in by_name.values() if table}
        is_mixed = mixes and len(found) == 2 and ADAM.name in found and any(t.needs_adam for t in found.values())
        is_known = all(table and self.framework in table.frameworks for table in by_name.values())
        if is_known and (len(found) == 1 or is_mixed):
            self.optimizer = ADAM if is_mixed else next(iter(found.values()))
            self.optimizers = {name: table for name, table in by_name.items() if table and table is not self.optimizer}
            for table in (table for table in found.values() if table.frameworks[self.framework].traits):
                self.assume(f"the job's {table.name} {table.frameworks[self.framework].traits}")
        elif found and None not in by_name.values() and (own != theirs or not own):
            raise OtherOptimizerError(
                f"the optimizer is {' beside '.join(sorted(found))}, which this target does not have; {_WITHOUT}"
            )
        tables = {table.name: table for table in (self.optimizer, *self.optimizers.values())}.values()
        always = (r for table in tables if not table.slots_vary for r in table.roles if r not in table.only_with)
        wanted = theirs or {*always, *(role for table in tables for role in table.roles if role in own)}
        other = "" if like is None or self.has_like else "--like PATH names a job with the same one, and "
        require_same_slots(own, wanted, other)
        further = {key for state in model.parameters.values() for key in state.further} - USUAL_ENTRIES
        if further and not (self.has_like and self.takes_any_optimizer):
            fate = "those are left out"
            if self.takes_any_optimizer:
                fate = "those are kept for a job with the same one, and --like PATH tells if it needs more"
            self.assume(
                f"the source's groups have {some_of(sorted(further))}, so its optimizer may be another than "
                f"{self.optimizer.name}; {fate}"
            )


def _optimizers_of(model: Model) -> dict[str, Optimizer | None]:
    """Gives None for state that fits no table. A parameter without state counts only if its group shows one."""
    slots = collected(
        (t.name, t.role) for t in model.tensors.values() if t.is_optimizer_state and t.role != Role.MASTER
    )
    found = {}
    for name in dict.fromkeys([*slots, *(name for name, state in model.parameters.items() if state.optimizer)]):
        state = model.parameters.get(name) or ParameterState(None, {})
        if lacks_some(state, slots.get(name, ())):
            raise OtherOptimizerError(f"{name} lacks a part of the state that {state.optimizer} keeps; {_WITHOUT}")
        table = optimizer_with(slots.get(name, ()), state.optimizer)
        # Adam that has lost its second moments has the slots of Lion, and a setting more.
        is_short = table and set(table.roles) < set(ADAM.roles) and state.settings.keys() - table.hyperparameters.keys()
        found[name] = None if is_short else table
    return found
