"""Describes the components of a save for `inspect` and `verify`, and lists what in it is not understood."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ckpttool.core.findings import Check, Finding, Status, status_of
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role
from ckpttool.discovery.saves.components import Component
from ckpttool.discovery.saves.save import Save


@dataclass(frozen=True)
class ComponentInfo:
    name: str
    """What `--component` takes."""
    format: str
    holds: str
    """In words, such as "weights, optimizer" or "not understood"."""
    files: int
    bytes: int


@dataclass(frozen=True)
class ComponentResult(ComponentInfo):
    status: Status


def describe(component: Component) -> ComponentInfo:
    holds = ", ".join(part.label for part in Part if part in component.parts)
    if component.checkpoint is None:
        holds = "cannot be read"
    elif not holds:
        holds = (component.is_understood and component.checkpoint.dialect) or "not understood"
    size = sum(file.size for file in component.files)
    own_format = "json" if component.name.endswith(".json") else component.located.format.name
    return ComponentInfo(component.name, own_format, holds, len(component.files), size)


def results(save: Save, findings: Sequence[Finding]) -> Iterator[ComponentResult]:
    """Yields each component with its status. A finding that lies in no other component counts against the main one."""
    by_file = {file.path: component for component in save.components for file in component.files}
    folders = [(os.path.join(c.located.place.folder.path, ""), c) for c in save.components if not c.is_file]
    found: dict[Component, list[Finding]] = {component: [] for component in save.components}
    for finding in (finding for finding in findings if finding.code.check is not Check.RESUME):
        around = [(len(folder), c) for folder, c in folders if f"{finding.file}/".startswith(folder)]
        owner = by_file.get(finding.file or "") or max(around, key=lambda pair: pair[0], default=(0, None))[1]
        if owner or finding.file is None:
            found[owner or save.components[0]].append(finding)
    for component, own in found.items():
        status = status_of(own, Status.NOT_CHECKED if component.checkpoint is None else Status.OK)
        yield ComponentResult(**vars(describe(component)), status=status)


def not_understood(save: Save) -> tuple[str, ...]:
    """Lists the files and tensors that have no role in the run, as far as can be told."""
    files = [component.name for component in save.components if component.checkpoint and not component.is_understood]
    tensors = [
        tensor.key if model is save.models[0] else f"{model.name}: {tensor.key}"
        for model in save.models
        for tensor in model.checkpoint.role(Role.EXTRA).values()
    ]
    carried = {file.path for c in save.components for own in c.carried if not own.dialect for file in own.files}
    files += (path for path, file in save.files.items() if file.path in carried)
    return (*files, *save.unchecked, *tensors)
