"""Collects a writer's plan: the target job, and all that the user will be told about it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ckpttool.core.arrays.dtypes import FLOAT32
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import OtherOptimizerError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part, Topology
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.common.neutral import without_masters
from ckpttool.formats.common.opaque import NOT_BY_ELEMENT, OWN_SCALARS
from ckpttool.formats.plan import Fate, Outcome, Plan, Request
from ckpttool.mapping.architecture import Model
from ckpttool.training.job import S_co, TargetJob
from ckpttool.training.optimizers.registry import slot_roles
from ckpttool.training.optimizers.state import require_same_optimizer
from ckpttool.training.settings import Settings

N = TypeVar("N")
S = TypeVar("S", bound=Settings)


@dataclass
class Draft(TargetJob[S_co]):
    request: Request = field(default_factory=Request)
    outcomes: dict[Part, Outcome] = field(default_factory=dict)
    launch: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(request: Request, title: str, framework: str, options: Iterable[str], settings: type[S]) -> Draft[S]:
        """Refuses any degree that is not among `options`, and any `--set` key that is not among `settings`."""
        return Draft(request.accept_only(title, options, settings), framework, bool(request.like), request=request)

    def adopt_optimizer(self, model: Model, like: Mapping[str, Tensor] | None = None, mixes: bool = False) -> None:
        """Also tells the optimizer of `--like` from the source's where their slots do not."""
        super().adopt_optimizer(model, like, mixes)
        if self.request.like:
            require_same_optimizer(model.parameters, self.request.like.state.parameters)
            if model.has_optimizer_state:
                _require_understood(self.request.like)

    def like(self, native: type[N], title: str) -> N | None:
        """Returns the reader's own description of `--like`, which must be of the target's format."""
        like = self.request.like
        if like and not isinstance(like.native, native):
            raise UsageError(f"--like must be a {title} checkpoint of the target job, and this one is {like.format}")
        return like.native if like else None

    @property
    def like_tensors(self) -> Mapping[str, Tensor]:
        return self.request.like.tensors if self.request.like else {}

    def remapped(self, part: Part, how: str) -> None:
        earlier = self.outcomes.get(part)
        self.outcomes[part] = Outcome(Fate.REMAPPED, f"{earlier.note}; {how}" if earlier else how)

    def dropped(self, why: str, *parts: Part) -> None:
        self.outcomes |= dict.fromkeys(parts, Outcome(Fate.DROPPED, why))

    def generators_in_turn(self, saved: int, caveat: str = "") -> None:
        self.remapped(Part.RNG, f"rank r takes the state of rank r % {saved}{caveat}")

    def not_needed(self, why: str, *options: str) -> None:
        self.assume(*self.request.not_needed(why, *options))

    def masters_as_weights(self, model: Model, title: str) -> Model:
        """Serves a job whose optimizer updates float32 weights directly."""
        if model.parameters and not (slot_roles(model.tensors) or model.is_stateless):
            why = "the optimizer has settings but no moments, so only the weights are written"
            self.dropped(why, Part.OPTIMIZER, Part.SCHEDULER)
        if any(tensor.role == Role.MASTER for tensor in model.tensors.values()):
            if self.request.dtype not in (None, FLOAT32):
                raise UsageError(f"{title} has no master weights, so --dtype {self.request.dtype} would lose precision")
            self.remapped(Part.WEIGHTS, "the float32 masters")
        return without_masters(model)

    def plan(
        self, files: Sequence[OutputFile], topology: Topology, home: str = "", keystone: str | None = None
    ) -> Plan:
        return Plan(files, topology, self.outcomes, home, tuple(self.assumptions), self.launch, keystone)


def _require_understood(like: Checkpoint) -> None:
    """The job would ask for state that no conversion writes. A live one has no files, and is told what it lacks."""
    for state in (own for own in like.opaque if like.files and own.reason in (NOT_BY_ELEMENT, OWN_SCALARS)):
        raise OtherOptimizerError(
            f"the source cannot fill {some_of(state.keys, 2)} for the job of --like: {state.reason}; "
            "--weights-only leaves the optimizer out"
        )
