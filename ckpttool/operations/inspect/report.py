"""Describes a checkpoint from its index; on request, also from its values."""

from __future__ import annotations

import fnmatch
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.findings import Finding
from ckpttool.core.state import Part
from ckpttool.core.tensors import Tensor
from ckpttool.discovery.locate import Parts, locate
from ckpttool.discovery.saves.save import read_save
from ckpttool.engine.workers import Progress, Workers
from ckpttool.operations.given_files import ParamOrder, read_options
from ckpttool.operations.inspect.pickled_names import PickledName, witnessing
from ckpttool.operations.inspect.shown import Shown, shown
from ckpttool.operations.inspect.statistics import Fingerprint, Statistics, fingerprint_of, measure
from ckpttool.operations.opening import closing_files, open_save, raise_failures, settled_checksums
from ckpttool.operations.results import Identity, PathLike, identity
from ckpttool.operations.verify.component_reports import ComponentInfo, describe, not_understood


@dataclass(frozen=True)
class TensorInfo:
    key: str
    role: str
    name: str
    dtype: str
    shape: Shape
    bytes: int
    alias_of: str | None
    stats: Statistics | None
    fingerprint: str | None


@dataclass(frozen=True)
class InspectReport(Identity):
    parameters: int
    tensor_count: int
    bytes_by_role: Mapping[str, Mapping[str, int]]
    """By role, then by dtype. A tied tensor counts once."""
    resume: Mapping[Part, bool]
    assumptions: tuple[str, ...]
    findings: tuple[Finding, ...]
    tensors: tuple[TensorInfo, ...] | None
    fingerprint: Fingerprint | None
    pickled: tuple[PickledName, ...]
    """The classes and functions that the checkpoint's pickles name, the unknown ones first. None of them was run."""
    components: tuple[ComponentInfo, ...] = ()
    not_understood: tuple[str, ...] = ()
    shown: Shown | None = None


@closing_files()
def inspect(
    path: PathLike,
    *,
    tensors: bool | str = False,
    stats: bool = False,
    fingerprint: bool = False,
    show: str | None = None,
    component: str | None = None,
    parts: Parts = (),
    param_order: ParamOrder = None,
    device: str = "auto",
    workers: int | None = None,
    progress: Progress | None = None,
) -> InspectReport:
    """Describes a checkpoint. `tensors` lists all, or those whose key or name matches a glob.

    `show` names one tensor, or a value of the training state. Only that, `stats` and `fingerprint` read tensor data.
    """
    pool, located = Workers.within(None, workers, progress, device, paths=[path]), locate(path, parts)
    options = read_options(stats or fingerprint or bool(show), param_order)
    with witnessing() as witness:
        save = (open_save if stats or fingerprint else read_save)(located, options, component)
        checkpoint = save.as_one(save.further_models)
        witness.look_into(replace(checkpoint, files=[*checkpoint.files, *save.files.values()]))
    pattern = tensors if isinstance(tensors, str) else "*"
    listed = (
        [t for t in checkpoint.tensors.values() if _matches(t, pattern)] if tensors or stats or fingerprint else None
    )

    statistics: Mapping[str, Statistics] = {}
    digests: Mapping[str, str] = {}
    if stats or fingerprint:
        gatherer = pool.gatherer()
        hashed = list(checkpoint.tensors.values()) if fingerprint else []
        statistics, digests = measure(listed or () if stats else (), hashed, gatherer, pool)
        raise_failures(settled_checksums(checkpoint, gatherer, pool))

    def info(t: Tensor) -> TensorInfo:
        measured = (statistics.get(t.key), digests.get(t.key))
        return TensorInfo(t.key, t.role, t.name, t.dtype.name, t.shape, t.array.nbytes, t.alias_of, *measured)

    return InspectReport(
        **identity(save),
        parameters=checkpoint.parameter_count,
        tensor_count=len(checkpoint.tensors),
        bytes_by_role=_bytes_by_role(checkpoint),
        resume={part: part in checkpoint.parts for part in Part},
        assumptions=checkpoint.assumptions,
        findings=(*save.faults, *checkpoint.findings),
        tensors=None if listed is None else tuple(map(info, listed)),
        fingerprint=fingerprint_of(checkpoint, digests) if fingerprint else None,
        pickled=witness.names(),
        components=tuple(map(describe, save.components)),
        not_understood=not_understood(save),
        shown=None if show is None else shown(checkpoint, show, pool),
    )


def _matches(tensor: Tensor, pattern: str) -> bool:
    return fnmatch.fnmatchcase(tensor.key, pattern) or fnmatch.fnmatchcase(tensor.name, pattern)


def _bytes_by_role(checkpoint: Checkpoint) -> dict[str, dict[str, int]]:
    sizes: dict[str, dict[str, int]] = {}
    for tensor in checkpoint.tensors.values():
        if tensor.alias_of is None:
            by_dtype = sizes.setdefault(tensor.role, {})
            by_dtype[tensor.dtype.name] = by_dtype.get(tensor.dtype.name, 0) + tensor.array.nbytes
    return sizes
