"""Shows a stored model as transformers would load it, and carries changes to that back under the stored names."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.views import permute
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.grouping import collected
from ckpttool.mapping.architecture import HEAD
from ckpttool.mapping.classes.expectations import missing_prefix
from ckpttool.mapping.classes.forms import groups_of, stored_transposed
from ckpttool.mapping.classes.published import saved_name
from ckpttool.mapping.classes.rules import Config, Fusion, filled, renamed_by
from ckpttool.mapping.classes.table import ModelClass, native_class_of
from ckpttool.mapping.ties import Tie


@dataclass(frozen=True)
class _Link:
    """These stored tensors make up those in memory."""

    stored: Sequence[str]
    held: Mapping[str, Array]
    fusion: Fusion | None
    is_transposed: bool = False


class Loaded:
    """A tensor goes by its name in memory. Its stored name is taken too, since transformers 4 held many models so."""

    def __init__(self, stored: Mapping[str, Array], config: Config) -> None:
        self.stored, self.config = stored, config
        self.kind = native_class_of(config, stored)

    def find(self, name: str) -> str | None:
        """Returns this model's name for what a job of any release called a tensor."""
        if name in self._links or name in self.stored:
            return name
        # Some published files, GPT-2's among them, leave out the model's outermost name.
        outermost, _, rest = name.partition(".")
        if rest in self.stored and not any(other.startswith(f"{outermost}.") for other in self.stored):
            return rest
        if self.kind is None:
            return None
        today = self.kind.as_today(name)
        candidates = (today, renamed_by(self.kind.renames, today, to_saved=False))
        return next(filter(self._links.__contains__, candidates), None)

    def __getitem__(self, name: str) -> Array:
        return self._links[name].held[name] if name in self._links else self.stored[name]

    def left_out_head(self) -> Tie | None:
        """Returns the stored names for a head that the files leave out, if that is the class's only tie."""
        ties = self.kind.tied(self.config, surely=True) if self.kind and not self.kind.always_tied else []
        if not (self.kind and len(self.kind.ties) == len(ties) == 1) or ties[0][0] != HEAD or self.find(HEAD):
            return None
        if (link := self._links.get(owner := ties[0][1])) is None:
            return None
        return Tie(HEAD if owner in link.stored else renamed_by(self.kind.renames, HEAD, to_saved=True), link.stored[0])

    def as_stored(self, changed: Mapping[str, Array], like: Callable[[Array], Array]) -> dict[str, Array]:
        """`like` gives the type of a changed tensor to an unchanged one that is stored together with it."""
        result = {name: array for name, array in changed.items() if name not in self._links}
        linked = collected((self._links[name].stored[0], name) for name in changed if name in self._links)
        for link in (self._links[names[0]] for names in linked.values()):
            arrays = [changed[name] if name in changed else like(array) for name, array in link.held.items()]
            arrays = [permute(array, (0, 2, 1)) for array in arrays] if link.is_transposed else arrays
            result |= zip(link.stored, self._across(link.fusion, arrays, to_saved=True), strict=True)
        return result

    @cached_property
    def _links(self) -> dict[str, _Link]:
        """By the name in memory. It is empty where the table of classes does not fit the files."""
        with suppress(UnsupportedError, UsageError, ValueError, IndexError):
            if self.kind and not self.kind.refusal:
                return {name: link for link in self._linked(self.kind, self.stored) for name in link.held}
        return {}

    def _linked(self, kind: ModelClass, names: Collection[str]) -> Iterator[_Link]:
        prefix = missing_prefix(kind, names)
        today = {kind.as_today(saved_name(name, kind), prefix): name for name in names}
        groups = []
        for old, new, fusion in groups_of(dict.fromkeys(today), kind, to_saved=False):
            stored = [today[name] for name in old]
            arrays = self._across(fusion, [self.stored[name] for name in stored], to_saved=False)
            groups.append((stored, new, fusion, arrays))
        shapes = {new[0]: arrays[0].shape for _, new, _, arrays in groups if len(arrays) == 1}
        transposed = stored_transposed(shapes, kind, self.config)
        for stored, new, fusion, arrays in groups:
            if new[0] in transposed:
                yield _Link(stored, {new[0]: permute(arrays[0], (0, 2, 1))}, fusion, is_transposed=True)
            elif fusion:
                held = {filled(new[i % len(new)], (), i // len(new)): array for i, array in enumerate(arrays)}
                yield _Link(stored, held, fusion)
            elif kind.has(new[0], saved=False):
                yield _Link(stored, {new[0]: arrays[0]}, None)

    def _across(self, fusion: Fusion | None, arrays: list[Array], to_saved: bool) -> list[Array]:
        if fusion is None:
            return arrays
        if fusion.is_saved_whole == to_saved:
            return [fusion.put_together(arrays, self.config)]
        return fusion.take_apart(arrays[0], self.config)
