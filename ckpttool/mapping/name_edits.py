"""Works out the names that `--include`, `--exclude` and `--rename` leave."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ckpttool.core.errors import UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.grouping import grouped
from ckpttool.core.tensors import Role


@dataclass(frozen=True)
class NameEdits:
    """They apply to the source's own names, in this order."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    rename: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.include or self.exclude or self.rename)

    def new_names(self, names: Collection[str]) -> dict[str, str]:
        """Maps each name that stays. An edit that does nothing is a slip, and is refused."""
        chosen = _matching("--include", self.include, names) if self.include else set(names)
        chosen -= _matching("--exclude", self.exclude, names)
        if not chosen:
            raise UsageError("--exclude leaves no tensor")
        new = {name: name for name in names if name in chosen}
        for rule in self.rename:
            before, new = new, {name: _substituted(rule, now) for name, now in new.items()}
            if new == before:
                raise UsageError(f"--rename {rule} changes no name; they are like {some_of(new.values(), 2)}")
        for name, alike in grouped(new, new.__getitem__).items():
            if len(alike) > 1 or not name:
                raise UsageError(f"--rename gives {some_of(alike)} {f'one name, {name}' if name else 'no name'}")
        return new


def _matching(option: str, globs: Sequence[str], names: Collection[str]) -> set[str]:
    """A glob may also be of the keys that `inspect` lists."""
    found: set[str] = set()
    for glob in globs:
        if not (own := {name for name in names if fnmatchcase(name, glob.removeprefix(f"{Role.MODEL}/"))}):
            raise UsageError(f"{option} {glob} matches no weight; it must match a whole name, like {some_of(names, 2)}")
        found |= own
    return found


def _substituted(rule: str, name: str) -> str:
    pattern, equals, replacement = rule.rpartition("=")
    if not (equals and pattern):
        raise UsageError(f"--rename {rule}: write PATTERN=REPLACEMENT, where PATTERN is a regular expression")
    try:
        return re.sub(pattern, replacement, name)
    except (re.error, IndexError) as error:
        raise UsageError(f"--rename {rule}: {error}") from error
