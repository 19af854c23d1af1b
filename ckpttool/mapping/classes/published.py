"""Handles the few classes whose published files `from_pretrained` reads, and `save_pretrained` spells otherwise."""

from __future__ import annotations

from ckpttool.mapping.architecture import Model
from ckpttool.mapping.classes.rules import Rename, renamed_by
from ckpttool.mapping.classes.table import ModelClass
from ckpttool.mapping.tables.usual_names import PUBLISHED_AS
from ckpttool.mapping.translate import renamed


def from_published(model: Model, kind: ModelClass) -> Model:
    """Returns the model under the names of `save_pretrained`. A tensor that the class does not have keeps its name."""
    return renamed(model, lambda name: saved_name(name, kind)) if _renames(kind) else model


def saved_name(name: str, kind: ModelClass) -> str:
    new = renamed_by(_renames(kind), name, to_saved=False)
    return new if new != name and not kind.knows(name) and kind.knows(new) else name


def to_published(model: Model, kind: ModelClass) -> Model:
    renames = _renames(kind)
    return renamed(model, lambda name: renamed_by(renames, name, to_saved=True))


def _renames(kind: ModelClass) -> list[Rename]:
    return [Rename(*pair) for pair in PUBLISHED_AS.get(kind.model_type, {}).items()]
