"""Defines a checkpoint as every reader describes it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ckpttool.core.arrays.records import Record, Source
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.findings import Finding
from ckpttool.core.state import Edit, ParameterState, Part, Topology, TrainingState
from ckpttool.core.tensors import Kind, Role, Tensor, tensor_key

Container = Callable[[], Iterable[Record]]
"""Opens one container, such as a torch zip, and lists its records. Raises `DamagedError` if it is broken."""


@dataclass(frozen=True)
class InFile:
    """This container is many small ones in one file. A scan leaves it to whoever reads that file, for afterwards."""

    source: Source
    records: Callable[[Sequence[int]], Iterable[Record]]
    """Gets the offsets of the containers to leave out."""

    def __call__(self) -> Iterable[Record]:
        return self.records(())


@dataclass(frozen=True)
class Opaque:
    """This is stored state that a reader found and does not understand.

    Its tensors lie under `extra/`, so they are checked for checksums and NaN, and compared. No write calls them kept.
    """

    keys: tuple[str, ...]
    reason: str
    """What it is, as far as is known, and the option that would settle it, if there is one."""
    part: Part | None = None
    """The part of a resume that it belongs to."""
    portable: bool = False
    """Its tensors are whole and belong to no rank, so the format's own writer can copy them to another topology."""
    is_decoded: bool = False
    """Its tensors have their true roles and values. They were stored as codes, which only some writers keep."""


@dataclass(frozen=True)
class Checkpoint:
    format: str
    tensors: Mapping[str, Tensor]
    """By key; weights in module order where that is known."""
    state: TrainingState
    topology: Topology
    files: Sequence[Source]
    """Every file that belongs to the checkpoint. Other files in its folder are reported as stray."""
    containers: Sequence[Container] = ()
    """Every container with checksums, whether or not a tensor lies in it."""
    dialect: str | None = None
    version: str | None = None
    findings: tuple[Finding, ...] = ()
    """What the reader saw while indexing. A fault that stops it is raised as `DamagedError` instead."""
    assumptions: tuple[str, ...] = ()
    """Choices that the files do not settle."""
    unresolved: bool = False
    """Names were given to nameless data without looking at values, so only the index may be used."""
    names_from: str | None = None
    """For an export: the format that its tensors' names and its `model_config` come from."""
    native: Any = None
    """Whatever the format's own writer needs to carry over."""
    lazy_pickles: Sequence[Container] = ()
    """Those containers inside files that hold more than a tensor, and that the reader may not have opened."""
    opaque: tuple[Opaque, ...] = ()
    edits: tuple[Edit, ...] = ()
    """What transforms have changed of the run."""

    def role(self, role: str) -> dict[str, Tensor]:
        """Returns the tensors of one role, by name."""
        return {tensor.name: tensor for tensor in self.tensors.values() if tensor.role == role}

    def get(self, role: str, name: str) -> Tensor | None:
        return self.tensors.get(tensor_key(role, name))

    def with_files_of(self, other: Checkpoint) -> Checkpoint:
        """Returns this checkpoint with another's files, and with what was found in them."""
        return replace(
            self,
            files=[*self.files, *other.files],
            containers=[*self.containers, *other.containers],
            lazy_pickles=[*self.lazy_pickles, *other.lazy_pickles],
            findings=(*self.findings, *other.findings),
        )

    @cached_property
    def parts(self) -> frozenset[Part]:
        """Tells which of the six resume parts are there."""
        state, tensors = self.state, self.tensors.values()
        stateless = bool(state.parameters) and not any(
            p.step and not p.keeps_nothing for p in state.parameters.values()
        )
        present = {
            Part.WEIGHTS: any(tensor.role == Role.MODEL for tensor in tensors),
            # Before the first step, and under plain SGD, an optimizer has settings and no tensors.
            Part.OPTIMIZER: any(tensor.is_optimizer_state for tensor in tensors) or stateless,
            Part.SCHEDULER: state.scheduler is not None,
            Part.RNG: state.rng is not None,
            Part.DATA: state.consumed_samples is not None or state.has_dataloader,
            Part.STEP: state.step is not None,
        }
        return frozenset(part for part in Part if present[part] or any(state.part is part for state in self.opaque))

    @property
    def parameter_count(self) -> int:
        """Counts the elements of all weights; tied ones once, and known buffers not at all."""
        weights = self.role(Role.MODEL).values()
        return sum(t.array.size for t in weights if t.alias_of is None and t.kind is not Kind.BUFFER)


def updated_names(tensors: Mapping[str, Tensor], parameters: Mapping[str, ParameterState]) -> set[str]:
    """Returns the parameters that have optimizer state, or that need none."""
    stateless = {name for name, state in parameters.items() if state.keeps_nothing}
    return stateless | {tensor.name for tensor in tensors.values() if tensor.is_optimizer_state}


def by_key(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    """Refuses two tensors under one key, since one of them would be lost."""
    keyed: dict[str, Tensor] = {}
    for tensor in tensors:
        if keyed.setdefault(tensor.key, tensor) is not tensor:
            raise UnsupportedError(f"two stored tensors would both be named {tensor.key}")
    return keyed
