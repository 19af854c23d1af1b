"""Settles the values of the job that will load the output, and records where each came from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Generic, TypeVar

from ckpttool.core.arrays.dtypes import BFLOAT16, DType
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.findings import some_of
from ckpttool.core.tensors import Tensor
from ckpttool.training.optimizers.builtin import ADAM
from ckpttool.training.optimizers.registry import optimizer_with, slot_roles
from ckpttool.training.optimizers.table import Optimizer, Words
from ckpttool.training.settings import Settings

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

    def adopt_optimizer(self, tensors: Mapping[str, Tensor], like: Mapping[str, Tensor] | None = None) -> None:
        """Takes the source's optimizer, if the job has it. `like` is None where no other job can show one."""
        own, theirs = slot_roles(tensors), slot_roles(like or {})
        if table := optimizer_with(own, self.framework):
            self.optimizer = table
        if own and own != (wanted := theirs or set(self.optimizer.roles)):
            kept = f"the optimizer keeps {some_of(sorted(own))}, and the job's keeps {some_of(sorted(wanted))}"
            other = "" if like is None or self.has_like else "--like PATH names a job with the same one, and "
            raise UnsupportedError(f"{kept}; {other}--weights-only leaves it out")
