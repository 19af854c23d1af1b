"""Reads `tables/classes.jsonl`, which has a line for each class, and finds the class of a model."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache, cached_property
from itertools import chain
from typing import Any

import msgspec
from msgspec import Struct

from ckpttool.mapping import tables
from ckpttool.mapping.classes.braces import expanded
from ckpttool.mapping.classes.rules import Config, Fusion, Rename, pattern_of, renamed_by, setting, template_of
from ckpttool.mapping.tables import usual_names

PATH = os.path.join(os.path.dirname(tables.__file__), "classes.jsonl")
_TIE = "tie_word_embeddings"

Names = str
"""Templates of names as they are in memory, in braces."""


class Expectations(Struct, frozen=True, omit_defaults=True):
    """Says how a class's tensors follow from its config. A key has dots for the config's sections."""

    together: tuple[Names, ...] = ()
    """A layer has all the tensors of such a group, or none."""
    shapes: Mapping[str, Names] = {}
    """By a product of keys for each axis, such as `2*intermediate_size,hidden_size`. An empty one is any size."""
    layers: Mapping[str, str] = {}
    """The key that counts each stack of layers."""
    positive: Names = ""
    """All this was seen only where these keys are above zero."""
    assumes: Mapping[str, Any] = {}
    """And only at these values. A list gives the entries that the key's list may have."""


class ModelClass(Struct, frozen=True, omit_defaults=True, dict=True):
    model_type: str
    name: str
    tensors: Names
    """In module order."""
    buffers: Names = ""
    layer_norms: Names = ""
    """The parameters that the Trainer spares from weight decay for their class, and not for their name."""
    is_ordered: bool = True
    """The order of `tensors` held in every model that was seen."""
    in_version_4: Names | None = None
    """Its parameters in transformers 4. Empty if they are as in 5, and None if they were not seen."""
    prefix: str = "model"
    """The module that holds all but the head. Files may leave it out of their names."""
    backbones: Mapping[str, str] = {}
    """The model type that each section of the config had."""
    renames: tuple[Rename, ...] = ()
    fusions: tuple[Fusion, ...] = ()
    ties: tuple[tuple[str, str], ...] = ()
    """Each tensor that the files leave out if the config ties it, with the one that it equals."""
    always_tied: tuple[str, ...] = ()
    is_tied_by_default: bool = False
    unsaved: tuple[str, ...] = ()
    """Tensors that the files leave out, since the class computes them."""
    loads_either_way: tuple[tuple[str, int], ...] = ()
    """Stacked experts that files may hold transposed, each with the axis that has the hidden size in memory."""
    conv1d: Names = ""
    """The weights of linear layers that are `[in, out]`."""
    tp: Mapping[int, Names] = {}
    """By axis, the tensors that the class's own plan for tensor parallelism cuts."""
    tp_styles: tuple[str, ...] = ()
    """The kinds of entry in that plan, in transformers' words."""
    own_embedding: str = ""
    """For a class with a plan, the class of its embedding, if that does more than look rows up."""
    expects: Expectations | None = None
    irregular: tuple[str, ...] = ()
    """The rules of `verify` that hold for most models, and not for a healthy one of this class."""
    refusal: str | None = None
    """Why its files and its memory cannot be turned into each other."""
    is_sibling: bool = False
    """It is another head, or a part, of a class in the table. It is taken only for a config that names it."""

    @cached_property
    def templates(self) -> frozenset[str]:
        return frozenset(expanded(self.tensors))

    def is_fused(self, name: str, saved: bool) -> bool:
        return any(pattern_of(own).fullmatch(name) for fusion in self.fusions for own in fusion.side(saved))

    def has(self, name: str, saved: bool) -> bool:
        """Says whether the class has such a tensor in its files, or in its memory. Any module may have a bias."""
        if not saved:
            return (own := template_of(name)) in self.templates or own.replace(".bias", ".weight") in self.templates
        if self.is_fused(name, saved=True):
            return True
        held = renamed_by(self.renames, name, to_saved=False)
        is_kept = self.has(held, saved=False) and not self.is_fused(held, saved=False)
        return is_kept and renamed_by(self.renames, held, to_saved=True) == name

    def knows(self, name: str) -> bool:
        return self.has(name, saved=False) or self.has(name, saved=True)

    def as_today(self, name: str, prefix: str = "") -> str:
        """Returns the known name, if there is one, for that of an older release or one that lacks `prefix`."""
        newer = (re.sub(old, new, name, count=1) for old, new in usual_names.OLDER_SPELLINGS.items())
        candidates = (start + own for own in chain([name], newer) for start in dict.fromkeys((prefix, "")))
        return next(filter(self.knows, candidates), name)

    def count_known(self, names: Collection[str]) -> int:
        return sum(map(self.knows, one_of_each(names)))

    def fits(self, names: Collection[str]) -> bool:
        few = one_of_each(names)
        return 2 * sum(self.knows(self.as_today(name)) for name in few) > len(few)

    def is_named_by(self, config: Config) -> bool:
        """Says whether a config is for this very class, with the backbones that were seen."""
        found = ((setting(config, f"{section}.model_type"), seen) for section, seen in self.backbones.items())
        return class_name(config) in ("", self.name) and all(own in (None, seen) for own, seen in found)

    def tied(self, config: Config, surely: bool = False) -> list[tuple[str, str]]:
        """Where the config's sections disagree, only the outermost head is `surely` tied."""
        said = [own[_TIE] for own in (config, *config.values()) if isinstance(own, Mapping) and _TIE in own]
        outermost = config.get(_TIE, self.is_tied_by_default)

        def is_tied(alias: str) -> bool:
            if surely:
                return bool(outermost and (all(said) or alias.count(".") == 1))
            return bool(outermost or any(said))

        for (key, value), ties in usual_names.OTHER_TIES.items():
            if config.get(key) is value:
                return [tie for tie in ties if tie[0] in self.templates and is_tied(tie[0])]
        return [(alias, owner) for alias, owner in self.ties if alias in self.always_tied or is_tied(alias)]


def one_of_each(names: Collection[str]) -> Collection[str]:
    """Keeps one of the names that differ only in their numbers."""
    return {template_of(name): name for name in names}.values()


def class_name(config: Config) -> str:
    """FSDP2 gives a model a class of its own, whose name may end up in the config."""
    classes = config.get("architectures")
    return str(classes[0]).removeprefix("FSDP") if isinstance(classes, list | tuple) and classes else ""


def is_bare(config: Config) -> bool:
    """Says whether the config names a model without a head."""
    return class_name(config).endswith(("Model", "Encoder")) and not class_name(config).endswith(
        ("HeadModel", "HeadsModel")
    )


@cache
def _text() -> bytes:
    with open(PATH, "rb") as file:
        return file.read()


def classes_of(model_type: str) -> list[ModelClass]:
    return [kind for kind in with_siblings(model_type) if not kind.is_sibling]


def bare_name(model_type: str) -> str | None:
    """Returns the name of the type's class without a head, if that has no line of its own."""
    names: dict[str, str] = msgspec.json.decode(_text().partition(b"\n")[0])["bare"]
    return names.get(model_type)


@cache
def with_siblings(model_type: str) -> list[ModelClass]:
    """Decodes only the lines of one model type."""
    start = re.escape(f'\n{{"model_type":"{model_type}",'.encode(errors="replace"))
    return [msgspec.json.decode(line, type=ModelClass) for line in re.findall(start + b".*", _text())]


def classes_with(words: Collection[str]) -> Iterator[ModelClass]:
    """Yields the classes whose lines have all these words."""
    wanted = [word.encode(errors="replace") for word in words]
    lines = (line for line in _text().splitlines()[1:] if all(word in line for word in wanted))
    return (kind for line in lines if not (kind := msgspec.json.decode(line, type=ModelClass)).is_sibling)


def class_of(config: Config, names: Collection[str] = ()) -> ModelClass | None:
    """Returns the class that the config names, or else the one of its type that has most of these tensors."""
    model_type = str(config.get("model_type"))
    named = [kind for kind in with_siblings(model_type) if kind.name == class_name(config)]
    # A job that puts a head on a published model may keep its config, so a sibling must also fit best.
    candidates = named if named and not named[0].is_sibling else [*named, *classes_of(model_type)]
    return candidates[0] if len(candidates) == 1 else max(candidates, key=lambda c: c.count_known(names), default=None)


def native_class_of(config: Config, names: Collection[str]) -> ModelClass | None:
    """A model with code of its own may do anything under a known type, so it has no class here."""
    return None if config.get("auto_map") else class_of(config, names)
