"""Reads a save as the commands see it: its components, the models that they make up, and what was found in it."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace

from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.errors import DamagedError, NotACheckpointError, UsageError
from ckpttool.core.findings import Code, Finding, some_of
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role, Tensor
from ckpttool.discovery.locate import NESTED, Located
from ckpttool.discovery.runs.names import named_step
from ckpttool.discovery.saves.components import Component, Contents, contents_of
from ckpttool.discovery.saves.documents import absent_files, document_faults, is_loaded
from ckpttool.discovery.saves.file_kinds import FileKind, kind_by_name
from ckpttool.discovery.saves.joining import JoinedModel, join, orphans
from ckpttool.discovery.saves.pruned import pruned_from
from ckpttool.formats.base import ReadOptions
from ckpttool.formats.common.given_order import NO_OPTIMIZER
from ckpttool.formats.common.trainer_rules import step_faults
from ckpttool.storage.files import File

_FOREIGN = (FileKind.NO_STATE, FileKind.UNKNOWN)
_OF_A_MODEL = (".txt", ".md", ".py")
_MAIN = re.compile(r"_?(actor|policy|model|pytorch_model)(/.*|\.\w+)?")
_FOR_INFERENCE = re.compile(r"(adapter_|pytorch_)?model(_fsdp|-\d+-of-\d+)?\.(safetensors|bin)")


@dataclass(frozen=True)
class Save(Contents):
    """A save has its main model as the first of its components, and of its models."""

    _: KW_ONLY
    located: Located
    models: Sequence[JoinedModel]
    findings: tuple[Finding, ...]
    """About its documents, and files that are missing or cannot be checked."""
    assumptions: tuple[str, ...] = ()
    is_whole: bool = True
    """False if `--component` has picked a part of it."""

    @property
    def main(self) -> JoinedModel:
        """Raises the error of its component, if that cannot be read."""
        if error := self.components[0].error:
            raise error
        return self.models[0]

    @property
    def further_models(self) -> list[JoinedModel]:
        """Returns the models beside the main one, without copies that were saved for inference."""
        others = [] if self.is_published else self.models[1:]
        return [model for model in others if not _is_export(model.head, self.components[0])]

    @property
    def is_published(self) -> bool:
        """Recognises a model folder that no job resumes from. Other weights in it are mostly for other runtimes."""
        head = self.components[0]
        resumes = any(Part.OPTIMIZER in component.parts for component in self.components)
        return head.is_root and head.located.format.is_model_folder and not resumes

    @property
    def only_exports(self) -> bool:
        """Tells whether no job resumes from it: it is one file, or exports without an optimizer."""
        has_optimizer = any(Part.OPTIMIZER in model.checkpoint.parts for model in self.models)
        is_alone = self.located.place.file is not None
        return all(c.located.format.is_export for c in self.components) and (is_alone or not has_optimizer)

    @property
    def faults(self) -> list[Finding]:
        """Says why components are too damaged to be read."""
        return [finding for component in self.components if component.error for finding in component.findings]

    @property
    def read_files(self) -> list[File]:
        """Returns the files that a verdict rests on. A log may go on growing meanwhile."""
        return [file for path, file in self.files.items() if self.loose.get(path) in (None, FileKind.DOCUMENT)]

    def named(self, wanted: str) -> list[Component]:
        """Returns the component of this name, with or without its suffix, or those in the folder of this name."""
        wanted = posixpath.normpath(wanted)
        exact = [component for component in self.components if component.name == wanted]
        return exact or [c for c in self.components if c.name.startswith((f"{wanted}/", f"{wanted}."))]

    def holds_state(self, path: str) -> bool:
        """Tells whether a job may need this file, so that a change to it is damage."""
        kind, stray = self.loose.get(path), (f.file for f in self.findings if f.code is Code.FILE_STRAY)
        if kind is FileKind.UNKNOWN:
            return self.files[path].path not in stray
        return kind is None or (kind is FileKind.DOCUMENT and is_loaded(posixpath.basename(path)))

    def require_readable(self) -> None:
        if self.faults:
            raise DamagedError(*self.faults)
        for error in filter(None, (component.error for component in self.components)):
            raise error

    def require_one_model(self) -> None:
        """Refuses to guess among several models, for a command that takes one and has no reason to prefer any."""
        head = self.main.head
        if self.further_models and not (head.is_root or _MAIN.fullmatch(head.name)):
            names = some_of((model.name for model in (self.main, *self.further_models)), 8)
            raise UsageError(f"{self.located.path} holds several models ({names}); --component NAME picks one")

    def as_one(self, further: Iterable[JoinedModel]) -> Checkpoint:
        """Returns the main model, with the tensors of `further` ones as extras: `extra/critic.model.score.weight`."""
        whole = self.main.checkpoint
        if self.is_published and (own := self.main.head.checkpoint):
            beside = [c.name for c in self.components[1:] if c.checkpoint and c.checkpoint.tensors]
            notes = [f"the model is the folder's own, without {some_of(beside)}"] * bool(beside)
            whole = replace(own, files=whole.files, assumptions=(*own.assumptions, *notes))
        for model in further:
            whole = _with_extras(whole, model.checkpoint, model.name)
        documents = [self.files[path] for path, kind in self.loose.items() if kind is FileKind.DOCUMENT]
        return replace(
            whole,
            files=list(dict.fromkeys([*whole.files, *documents])),
            findings=(*whole.findings, *self.findings),
            assumptions=(*self.assumptions, *whole.assumptions),
        )


def _with_extras(whole: Checkpoint, other: Checkpoint, model: str) -> Checkpoint:
    def renamed(key: str) -> str:
        return f"{model}.{key.replace('/', '.', 1)}"

    extras = (Tensor(Role.EXTRA, renamed(t.key), t.array, replicas=t.replicas) for t in other.tensors.values())
    counters = {name: [own.step, dict(own.settings)] for name, own in other.state.parameters.items()}
    theirs = {"step": other.state.step, "parameters": counters, "scheduler": other.state.scheduler}
    opaque = (replace(o, keys=tuple(f"{Role.EXTRA}/{renamed(k)}" for k in o.keys)) for o in other.opaque)
    return replace(
        whole.with_files_of(other),
        tensors=by_key([*whole.tensors.values(), *extras]),
        state=replace(whole.state, other={**whole.state.other, model: theirs}),
        opaque=(*whole.opaque, *opaque),
    )


def read_save(located: Located, options: ReadOptions, component: str | None = None, resumable: bool = False) -> Save:
    """Reads every component, and keeps one that fails with its error. `resumable` makes lagging counters a failure."""
    contents = contents_of(located, options)
    components = sorted(contents.components, key=_importance)
    if not components:
        raise NotACheckpointError(f"{located.path} is not a checkpoint: none of its files holds tensors that are read")
    models = [_with_step(model, located) for model in join(components)]
    if models and not models[0].head.scope:
        first = models[0].checkpoint
        findings = (*first.findings, *step_faults(first, contents.files, resumable))
        models[0] = replace(models[0], checkpoint=replace(first, findings=findings))
    assumptions = []
    if options.param_order is not None and not any(c.error or Part.OPTIMIZER in c.parts for c in components):
        assumptions.append(NO_OPTIMIZER)
    if contents.other_saves and located.format is not NESTED:
        assumptions.append(f"this is the run's final model, and not one of its saves ({some_of(contents.other_saves)})")
    findings = (*_about_files(located, contents, options.resolve), *_runs_apart(models), *orphans(components))
    contents = replace(contents, components=components)
    save = Save(**vars(contents), located=located, models=models, findings=findings, assumptions=tuple(assumptions))
    return save if component is None else _picked(save, component)


def _importance(component: Component) -> tuple[bool | str, ...]:
    """Sorts the main model first, even if it is too damaged to tell what it is."""
    name = posixpath.basename(component.name)
    is_unknown = component.error is not None and "optim" not in name and (not component.is_file or "model" in name)
    if not (component.is_root or is_unknown or Part.WEIGHTS in component.parts):
        return True, component.name
    is_export = component.located.format.is_model_folder
    return False, not component.is_root, not _MAIN.fullmatch(component.name), is_export, component.name


def _is_export(component: Component, main: Component) -> bool:
    if component.is_file:
        return bool(_FOR_INFERENCE.fullmatch(posixpath.basename(component.name)))
    return component.located.format.is_export and (main.is_root or not main.located.format.is_export)


def _with_step(model: JoinedModel, save: Located) -> JoinedModel:
    """Where no file records the trainer's step, takes it from the save's name, or else from the optimizer's count."""
    state = model.checkpoint.state
    if state.step is not None or Part.OPTIMIZER not in model.checkpoint.parts:
        return model
    if model.head.is_root and len(model.components) == 1:
        return model
    names = [os.path.basename(save.path), *(file.name for file in save.beside)] if save.beside else [save.home.name]
    named = next((step for step in map(named_step, names) if step is not None), None)
    state = replace(state, step=state.updates if named is None else named, step_is_named=named is not None)
    return replace(model, checkpoint=replace(model.checkpoint, state=state))


def _about_files(located: Located, contents: Contents, read_data: bool) -> Iterator[Finding]:
    if located.place.file:
        return
    told = {path for c in contents.components for path in (*c.parsed, *(finding.file for finding in c.findings))}
    unchecked = set(contents.unchecked)
    strict = [c for c in contents.components if not c.located.format.is_export]
    step_folders = {component.located.place.folder.path for component in strict}
    for path, file in contents.files.items():
        kind = contents.loose.get(path)
        if kind_by_name(file.name) is FileKind.DOCUMENT and file.path not in told:
            yield from document_faults(file, read_data)
        elif kind is FileKind.LEFTOVER or (kind in _FOREIGN and _is_among_ranks(file, step_folders)):
            yield Finding(Code.FILE_STRAY, "is no part of the checkpoint", file.path)
        elif path in unchecked:
            yield Finding(Code.FILE_UNCHECKED, FileKind.UNKNOWN.value, file.path)
    tensors = [t for c in contents.components if c.checkpoint for t in c.checkpoint.tensors.values()]
    is_read = all(component.checkpoint for component in contents.components)
    if located.format is NESTED and is_read and tensors and all(tensor.is_optimizer_state for tensor in tensors):
        yield Finding(Code.COMPONENT_MISSING, "has an optimizer, and no weights", located.path)
    told |= set(map(located.home.path_of, pruned_from(located.home)))
    yield from (finding for finding in absent_files(located.home, contents.files) if finding.file not in told)


def _is_among_ranks(file: File, step_folders: set[str]) -> bool:
    """Recognises a stray file in a sharded format's folder. Trainers add only a model's own files and markers there."""
    return os.path.dirname(file.path) in step_folders and file.size > 0 and not file.name.endswith(_OF_A_MODEL)


def _runs_apart(models: Sequence[JoinedModel]) -> Iterator[Finding]:
    """Reports models whose own runs point at different steps, since the job loads whichever each pointer names."""
    pointed = [place for model in models if (place := model.head.located.place).pointer and not model.head.is_root]
    for place in pointed:
        if place.pointer and place.folder.name != pointed[0].folder.name:
            message = f"names {place.folder.name}, and another model of the save is at {pointed[0].folder.name}"
            yield Finding(Code.STEP_UNEXPECTED, message, place.pointer.path)


def _picked(save: Save, wanted: str) -> Save:
    """Narrows a save to one component. A model comes with its optimizer and its trainer's state."""
    wanted = posixpath.normpath(wanted)
    if not (named := save.named(wanted)):
        names = some_of((component.name for component in save.components), 12)
        raise UsageError(f"--component {wanted}: {save.located.path} has no such component; it has {names}")
    models = [model for model in save.models if model.head in named]
    scopes = {model.head.scope for model in models}
    # A file that is too damaged to tell whose it is may be this model's.
    unreadable = [c for c in save.components if c.error and c.is_file and any(s.startswith(c.scope) for s in scopes)]
    chosen = {*named, *unreadable, *(component for model in models for component in model.components)}
    components = [component for component in save.components if component in chosen]
    own = {file.path for component in components for file in component.files}
    folders = (f"{wanted}/", *(scopes - {""}))
    files = {
        path: file
        for path, file in save.files.items()
        if file.path in own or (path in save.loose and (path.startswith(folders) or (models and "/" not in path)))
    }
    paths = {file.path for file in files.values()}
    return replace(
        save,
        components=components,
        models=[_with_step(model, save.located) for model in join(components)],
        files=files,
        loose={path: kind for path, kind in save.loose.items() if path in files},
        findings=tuple(finding for finding in save.findings if finding.file in paths),
        is_whole=False,
    )
