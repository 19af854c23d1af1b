"""Accounts for every file of a save.

A file belongs to a component that a format reads, or is read as a container, or is parsed as a document, or carries no
state, or is reported as unchecked. Components are found by what they are, at any depth.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ckpttool.containers.parsed import noting_parsed
from ckpttool.containers.signatures import LFS_POINTER_SIZES, placeholder
from ckpttool.core.arrays.records import Record
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import (
    DamagedError,
    NotACheckpointError,
    StorageError,
    UnsupportedError,
    UsageError,
    unless_malformed,
)
from ckpttool.core.findings import Finding
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role
from ckpttool.discovery.locate import NESTED, Located, export_in, nested_in
from ckpttool.discovery.recognition import holds_a_save
from ckpttool.discovery.runs.names import is_numbered
from ckpttool.discovery.runs.pointers import POINTER_FILES
from ckpttool.discovery.runs.step_files import component_name
from ckpttool.discovery.saves.carried import open_carried
from ckpttool.discovery.saves.file_kinds import (
    NO_STATE_FOLDERS,
    FileKind,
    is_container,
    kind_of,
    may_hold_state,
)
from ckpttool.discovery.saves.placeholders import explained
from ckpttool.discovery.saves.pruned import OUR_FILES
from ckpttool.engine.distributed.team import Team
from ckpttool.formats.base import Place, ReadOptions
from ckpttool.formats.common.trainer_files import PROGRESS, with_rank
from ckpttool.formats.registry import format_of_state_file
from ckpttool.storage.files import File, Folder, ancestry, dangling_links

ROOT = "model"
"""The name of the component whose files lie at the top of its save."""
_UNREADABLE = (DamagedError, UnsupportedError, UsageError)


@dataclass(frozen=True, eq=False)
class Component:
    """A component is one part of a save in one format: a model, an optimizer, a scheduler, or a file of each rank."""

    name: str
    """Its path in the save, with `*` for the rank."""
    located: Located
    checkpoint: Checkpoint | None
    files: Sequence[File]
    error: Exception | None = None
    """Why there is no `checkpoint`."""
    is_root: bool = False
    parsed: Collection[str] = ()
    """The paths of the files that its reader has parsed."""
    carried: Sequence[Checkpoint] = ()
    """The containers among the files that its reader claims and never opens."""
    unchecked: Sequence[File] = ()
    """Those of such files that cannot be checked."""

    @property
    def is_file(self) -> bool:
        """Tells whether it lies beside a format's files, and is no folder of its own."""
        return self.located.place.file is not None and not self.is_root

    @property
    def parts(self) -> frozenset[Part]:
        return self.checkpoint.parts if self.checkpoint else frozenset()

    @property
    def findings(self) -> Sequence[Finding]:
        """Returns what its reader found, whether or not that stopped it."""
        if isinstance(self.error, DamagedError):
            return self.error.findings
        return self.checkpoint.findings if self.checkpoint else ()

    @property
    def is_understood(self) -> bool:
        """Says no for a file whose content is no known part of a run, or that has tensors which are none."""
        own = self.checkpoint
        if own is None or not self.is_file or Part.WEIGHTS in own.parts:
            return own is not None
        return bool(own.parts or own.dialect) and not own.role(Role.EXTRA)

    @property
    def scope(self) -> str:
        """Returns the folder of the save that it lies in: empty, or ending in a slash."""
        return "" if self.is_root else posixpath.join(posixpath.dirname(self.name), "")


@dataclass(frozen=True)
class Contents:
    components: Sequence[Component]
    files: Mapping[str, File]
    """All of the save's files but its seals, by relative path."""
    loose: Mapping[str, FileKind]
    """Those that are in no component."""
    other_saves: Sequence[str] = ()
    """Folders inside it that hold other steps."""
    folders: Sequence[Folder] = ()
    """Its own, from the top down."""
    skipped: Sequence[str] = ()
    """Folders inside it that hold no state, such as `.git`."""

    @property
    def unchecked(self) -> list[str]:
        carried = {file.path for component in self.components for file in component.unchecked}
        return [p for p, f in self.files.items() if self.loose.get(p) is FileKind.UNKNOWN or f.path in carried]


def contents_of(root: Located, options: ReadOptions) -> Contents:
    if root.place.file is None:
        return _Walk(root, options).contents()
    others = {
        f.name: _read_files(component_name(f.name), [f], root.place.folder, root.team, options) for f in root.beside
    }
    return Contents(
        [_read(ROOT, root, options, is_root=True), *filter(None, others.values())],
        {file.name: file for file in (root.place.file, *root.beside)},
        {name: FileKind.UNKNOWN for name, component in others.items() if component is None},
    )


class _Walk:
    def __init__(self, root: Located, options: ReadOptions) -> None:
        self._root, self._options = root, options
        self._components: list[Component] = []
        self._owners: dict[str, Component] = {}
        """By the absolute path of each file that a reader has claimed."""
        self._own_folders: dict[str, Component] = {}
        """The same for the folders that hold such files, and for the folder of a format that cannot be read."""
        self._on_the_way: set[str] = set()
        self._other_saves: list[str] = []
        self._skipped: list[str] = []
        self._folders = {"": root.home}
        if root.format is not NESTED:
            self._add(_read(ROOT, root, options, is_root=True))

    def contents(self) -> Contents:
        home = self._root.home
        files = {path: file for path, file in home.walk(self._enter) if not path.endswith(OUR_FILES)}
        _refuse_dangling_links(self._folders.values(), self._components)
        kinds = {path: self._kind(file) for path, file in files.items() if _absolute(file) not in self._owners}
        series: dict[str, list[File]] = {}
        for path in (path for path, kind in kinds.items() if kind is FileKind.CONTAINER):
            folder, name = posixpath.split(path)
            series.setdefault(posixpath.join(folder, with_rank(name, "*")), []).append(files[path])
        of_files = [
            _read_files(name, members, self._folders[posixpath.dirname(name)], self._root.team, self._options)
            for name, members in series.items()
        ]
        taken = {_absolute(file) for component in of_files if component for file in component.files}
        loose = {
            path: FileKind.UNKNOWN if kind is FileKind.CONTAINER else kind
            for path, kind in kinds.items()
            if kind and _absolute(files[path]) not in taken
        }
        components = [*self._components, *filter(None, of_files)]
        return Contents(components, files, loose, self._other_saves, list(self._folders.values()), self._skipped)

    def _enter(self, path: str, folder: Folder) -> bool:
        """Reads the folder as a component if it is one. Returns whether its files belong to this save."""
        if folder.name in NO_STATE_FOLDERS:
            self._skipped.append(path)
            return False
        if not self._on_the_way.isdisjoint(os.path.abspath(place.path) for place in folder.places):
            # A model in a folder from which a format takes only documents, such as Megatron's `tokenizer/`.
            if not self._is_claimed(folder) and (found := export_in(folder)):
                self._add_folder(path, found)
        elif self._is_another_step(path, folder):
            self._other_saves.append(path)
            return False
        elif not self._is_of_unreadable_format(folder):
            self._try(path, folder)
        self._folders[path] = folder
        return True

    def _try(self, path: str, folder: Folder) -> None:
        try:
            found = nested_in(folder)
        except _UNREADABLE as error:
            self._add(Component(path, Located(NESTED, Place(folder)), None, (), error))
        else:
            if found and found.format is NESTED:  # a run inside the save, whose newest step is nested itself
                self._on_the_way.update(ancestry(os.path.abspath(found.home.path)))
            elif found:
                self._add_folder(path, found)

    def _is_claimed(self, folder: Folder) -> bool:
        return any(is_container(name) and _absolute(file) in self._owners for name, file in folder.files.items())

    def _is_another_step(self, path: str, folder: Folder) -> bool:
        above = os.path.dirname(os.path.abspath(folder.path))
        runs = (c.located.place.run for c in self._components if not c.is_root)
        in_a_run = any(run and os.path.abspath(run.path) == above for run in runs)
        return (in_a_run or is_numbered(folder.name)) and holds_a_save(folder)

    def _is_of_unreadable_format(self, folder: Folder) -> bool:
        """Tells whether it lies in a component that cannot be read, and so may be its own. An export has no folders."""
        owners = filter(None, map(self._own_folders.get, ancestry(os.path.abspath(folder.path))))
        return any(owner.error and not owner.located.format.is_export for owner in owners)

    def _add_folder(self, path: str, found: Located) -> None:
        self._add(_read(path, replace(found, team=self._root.team), self._options))

    def _add(self, component: Component) -> None:
        self._components.append(component)
        place = component.located.place
        paths = [_absolute(file) for file in (*component.files, place.pointer) if file]
        self._owners |= {path: component for path in paths if path not in self._owners}
        folders = {os.path.dirname(path) for path in paths} | {os.path.abspath(p.path) for p in place.folder.places}
        self._own_folders |= dict.fromkeys(folders - self._own_folders.keys(), component)
        self._on_the_way.update(above for folder in folders for above in ancestry(folder))

    def _kind(self, file: File) -> FileKind | None:
        """Returns None for a pointer, and for what may belong to an unreadable format. Their formats see to those."""
        around = (self._own_folders.get(folder) for folder in ancestry(os.path.dirname(_absolute(file))))
        owner = next(filter(None, around), None)
        if file.name in POINTER_FILES and self._root.place.run is self._root.home:
            return None
        if owner and owner.error and not (owner.is_root and owner.located.format.is_export):
            return None
        if owner and owner.located.format.own_files.fullmatch(file.name):
            if owner.error:
                return None
            return FileKind.LEFTOVER if os.path.dirname(_absolute(file)) in self._own_folders else kind_of(file)
        if self._root.format.is_model_folder and _was_not_downloaded(file):
            return FileKind.UNKNOWN
        return FileKind.CONTAINER if PROGRESS.fullmatch(file.name) else kind_of(file)


def _read_files(name: str, files: list[File], folder: Folder, team: Team, options: ReadOptions) -> Component | None:
    """Returns None for a container that is whole as far as can be told, and uses something that is not handled."""
    format = format_of_state_file(name)
    located = Located(format, Place(folder, file=files[0]), team)
    try:
        with unless_malformed(f"{files[0].path} is not laid out as a trainer's state is"):
            checkpoint = format.read_state(name, files, folder, options)
        return Component(name, located, checkpoint, files, parsed=[file.path for file in files])
    except DamagedError as error:
        return Component(name, located, None, files, DamagedError(*explained(error.findings)))
    except (UnsupportedError, NotACheckpointError):
        return None


def _read(name: str, located: Located, options: ReadOptions, is_root: bool = False) -> Component:
    try:
        with noting_parsed() as parsed:
            checkpoint = located.read(options)
    except _UNREADABLE as error:
        return Component(name, located, None, (), error, is_root)
    files = [file for file in checkpoint.files if isinstance(file, File)]
    carried, unchecked = open_carried([] if located.place.file else files, parsed, located.format)
    # As the component's own, their checksums and their faults also stop a write.
    containers = [*checkpoint.containers, *(container for own in carried for container in own.containers)]
    findings = (*checkpoint.findings, *(finding for own in carried for finding in own.findings))
    checkpoint = replace(checkpoint, containers=containers, findings=findings)
    return Component(name, located, checkpoint, files, None, is_root, parsed, carried, unchecked)


def _was_not_downloaded(file: File) -> bool:
    """Recognises a Git LFS pointer that does no harm: a clone may fetch the model's weights and no other large file."""
    is_state = "optimizer" in file.name or not is_container(file.name)
    return not is_state and file.size in LFS_POINTER_SIZES and placeholder(Record(file, 0, file.size)) is not None


def _absolute(file: File) -> str:
    return os.path.abspath(file.path)


def _refuse_dangling_links(folders: Iterable[Folder], components: Sequence[Component]) -> None:
    """Raises for a link behind which a component may lie. A reader that misses a file has said so itself."""
    if any(c.checkpoint is None or any(finding.failed for finding in c.findings) for c in components):
        return
    for folder in folders:
        for name, link in dangling_links(folder).items():
            if may_hold_state(name):
                raise StorageError(f"{folder.path_of(name)} {link}; mount or restore it, or remove the link")
