"""Puts the source's values under the keys of another job, for `--like` from DCP to DCP.

Two jobs may differ in wrappers such as `_orig_mod.`, in their containers' names, and in whether the optimizer is
flattened. Each of the job's keys is matched with the source's by what it stands for.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool.containers.pickle.plain import plain
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.grouping import grouped
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role
from ckpttool.engine.fetch import number
from ckpttool.formats.common.opaque import other_entries
from ckpttool.formats.dcp.read.reader import StoredKey
from ckpttool.formats.draft import Draft
from ckpttool.formats.state_dict.flatten import joined
from ckpttool.formats.state_dict.optimizer import Optimizer, find_optimizers, split_path
from ckpttool.formats.state_dict.remainder import (
    is_dataloader,
    is_scheduler,
    owning_rank,
    part_of,
    scheduler_depth,
)
from ckpttool.mapping.wrappers import unwrapped
from ckpttool.training.revision import STEP_NAMES
from ckpttool.training.settings import Settings

_MEMBERS = ("params", "param_names")


class NotOnlyKeysError(Exception):
    """The two jobs differ in more than their keys, so the run has to be translated."""


@dataclass(frozen=True)
class Value:
    """This content is written anew, and not copied."""

    value: Any


Contents = dict[StoredKey, StoredKey | Value]
"""What is written under each of the job's keys."""


class _Side:
    """Sorts the keys of one checkpoint by what they stand for."""

    def __init__(self, keys: Sequence[StoredKey]) -> None:
        self.by_path = {key.path: key for key in keys}
        self.values = {key.path: key.content for key in keys}
        if any(path[-1] == "param_groups" for path in self.values):
            raise NotOnlyKeysError  # older torch saves all groups as one value
        self.optimizers = sorted(find_optimizers(self.values), key=lambda optimizer: joined(optimizer.container))
        of_groups = {path: o for o in self.optimizers for path in o.paths - o.state_paths}
        self.group_paths = {path: of_groups[path] for path in self.values if path in of_groups}  # in a fixed order
        self._fields = {p: name for o in self.optimizers for own in o.state.values() for name, p in own.items()}
        inside = self._fields.keys() | self.group_paths.keys()
        counters = [path for path in self.values if path[-1] in STEP_NAMES and path not in inside]
        self._step = min((path for path in counters if not is_dataloader(path)), key=len, default=None)
        self.meanings = {path: self._meaning(key) for path, key in self.by_path.items() if path not in self.group_paths}

    def _meaning(self, key: StoredKey) -> tuple[Hashable, ...]:
        """It starts with the part of a resume that the key belongs to, if that is known."""
        path = key.path
        if key.weight is not None:
            return Part.WEIGHTS, unwrapped(key.weight)
        if key.parameter is not None:
            return Part.OPTIMIZER, unwrapped(key.parameter), self._fields.get(path, path[-1])
        if path == self._step:
            return (Part.STEP,)
        if is_scheduler(path):
            return Part.SCHEDULER, path[scheduler_depth(path) :]
        return part_of(path), unwrapped(joined(path))

    def of(self, part: Part) -> set[tuple[Hashable, ...]]:
        return {meaning for meaning in self.meanings.values() if meaning[0] is part}

    def members(self, optimizer: Optimizer, label: str) -> list[str]:
        """Returns a group's parameters, by the bare names of their weights."""
        names = []
        for stored in map(str, optimizer.groups[label].get("params", [label])):
            path = next(iter(optimizer.state.get(stored, {}).values()), None)
            names.append(unwrapped((path and self.by_path[path].parameter) or stored))
        return names


def rekeyed(source: Checkpoint, keys: Sequence[StoredKey], like: Checkpoint, draft: Draft[Settings]) -> Contents:
    """Fills the keys of `--like` from those `keys` of the source that can follow."""
    if source.dialect != like.dialect:
        raise NotOnlyKeysError
    ours, theirs = _Side(keys), _Side(like.native.keys)
    shapes = [{unwrapped(name): w.shape for name, w in side.role(Role.MODEL).items()} for side in (source, like)]
    states = ours.of(Part.OPTIMIZER), theirs.of(Part.OPTIMIZER)
    if shapes[0] != shapes[1] or (all(states) and states[0] != states[1]):
        raise NotOnlyKeysError

    contents: Contents = {}
    by_meaning = grouped(ours.meanings, ours.meanings.__getitem__)
    for path, meaning in theirs.meanings.items():
        found = by_meaning.get(meaning, [])
        if own := path if path in found else found[0] if len(found) == 1 else None:
            contents[theirs.by_path[path]] = ours.by_path[own]
    if ours.optimizers and theirs.optimizers:
        _fill_groups(ours, theirs, contents, draft)
    _account_for_the_rest(ours, theirs, contents, draft)
    return contents


def _fill_groups(ours: _Side, theirs: _Side, contents: Contents, draft: Draft[Settings]) -> None:
    """The job gives each group's members, and the source their settings."""
    if len(ours.optimizers) != len(theirs.optimizers):
        raise NotOnlyKeysError
    settings = {
        (id(job), label): group
        for own, job in zip(ours.optimizers, theirs.optimizers, strict=True)
        for label, group in _groups_for(ours, own, theirs, job).items()
    }
    assumed = {}
    for path, job in theirs.group_paths.items():
        _, _, label, name = split_path(path) or ((), "", "", "")
        group = settings[id(job), label]
        contents[theirs.by_path[path]] = Value(group.get(name, theirs.values[path]))
        if name not in group and name not in _MEMBERS:
            assumed[name] = plain(theirs.values[path], number)
    if assumed:
        draft.assume(f"the source does not record {assumed}; they are those of --like")
    of_job = {name for job in theirs.optimizers for group in job.groups.values() for name in group}
    if unused := sorted({name for group in settings.values() for name in group} - of_job):
        draft.assume(f"the job's optimizer has no {some_of(unused)}")


def _groups_for(ours: _Side, own: Optimizer, theirs: _Side, job: Optimizer) -> dict[str, Mapping[str, Any]]:
    members = [{label: side.members(o, label) for label in o.groups} for side, o in ((ours, own), (theirs, job))]
    label_of = {name: label for label, names in members[0].items() for name in names}
    # A scheduler keeps its rates by the position of their group, so groups that have positions must be the same.
    are_listed = all("params" in group for optimizer in (own, job) for group in optimizer.groups.values())
    if are_listed and list(map(set, members[0].values())) != list(map(set, members[1].values())):
        raise NotOnlyKeysError
    if label_of.keys() != {name for names in members[1].values() for name in names}:
        raise NotOnlyKeysError
    settings = {at: other_entries(group, _MEMBERS) for at, group in own.groups.items()}
    groups: dict[str, Mapping[str, Any]] = {}
    for label, names in members[1].items():
        first, *others = (settings[at] for at in dict.fromkeys(map(label_of.__getitem__, names))) if names else [{}]
        if any(plain(other, number) != plain(first, number) for other in others):
            raise NotOnlyKeysError
        groups[label] = first
    return groups


def _account_for_the_rest(ours: _Side, theirs: _Side, contents: Contents, draft: Draft[Settings]) -> None:
    """State of single ranks keeps its keys, since `--like` may have been saved by other ranks than the new job has."""
    used = {content for content in contents.values() if isinstance(content, StoredKey)}
    by_rank = {path[0] for path in theirs.values if owning_rank(path) is not None}
    left_out, lost_tensors = [], []
    for path, meaning in ours.meanings.items():
        key, part = ours.by_path[path], meaning[0]
        if key in used:
            continue
        if owning_rank(path) is not None and path[0] in by_rank:
            contents[key] = key
        elif isinstance(part, Part) and (part is not Part.SCHEDULER or not str(path[-1]).startswith("_")):
            draft.dropped("--like has no key for it", part)
        elif key.is_tensor:
            lost_tensors.append(key.key)
        else:
            left_out.append(key.key)
    if left_out:
        draft.assume(f"the job does not load {some_of(left_out)}, so that is left out")
    filled = {key.path[0] for key in contents if owning_rank(key.path) is not None}
    empty = [k for k in theirs.by_path.values() if k not in contents]
    if lacking := [k.key for k in empty if owning_rank(k.path) is None or k.path[0] not in filled]:
        draft.assume(unfilled(lacking))
    if lost_tensors:
        if not draft.request.allows_loss("all"):
            raise UsageError(f"--like has no key for {some_of(lost_tensors)}; --allow-loss all drops them")
        draft.assume(f"left out: {some_of(lost_tensors)}")


def unfilled(keys: Sequence[str]) -> str:
    return f"the job leaves {some_of(keys)} out of what it loads: --like has that, and the source has nothing for it"
