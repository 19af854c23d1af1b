"""Arranges a model's tensors and its config for the rules."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.findings import Code, Finding
from ckpttool.core.tensors import Role, Tensor, tensor_key
from ckpttool.formats.registry import format_of
from ckpttool.mapping.classes.expectations import Expected
from ckpttool.mapping.classes.table import ModelClass, class_of
from ckpttool.mapping.lora import bare, belongs_to_lora, in_base
from ckpttool.mapping.wrappers import unwrapped

Config = Mapping[str, Any]
Stack = dict[int, dict[str, Tensor]]
"""Numbered layers, each with its tensors by the rest of their names."""

_IN_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)(\.)(\d{1,6})\.(.+)")
_BESIDE_THE_LANGUAGE_MODEL = re.compile(r"mtp|projector|qformer|resampler|perceiver")
_COPY_TO_TRAIN = re.compile(r"\.(original_module|modules_to_save\.[^.]+)\.")
_EXPERT = re.compile(r"(experts\.(?:expert_)?)\d+")
_SENSES = {"vision": re.compile(r"vis(ion|ual)|image|\bvit\b"), "audio": re.compile(r"audio|speech|sound")}
TEXT = "text"


class Described:
    def __init__(self, checkpoint: Checkpoint, config: Config) -> None:
        self.config = config
        self.is_pretrained = format_of(checkpoint).is_model_folder
        """`from_pretrained` loads it, and not the job that saved it."""
        self.stored_names = checkpoint.role(Role.MODEL)
        self.checked: set[str] = set()
        """The aspects that a rule found enough in the config to judge."""

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Returns the weights under the names that the model has without wrappers and adapters."""
        if self.is_pretrained:
            return self.stored_names
        own = {name: tensor for name, tensor in self.stored_names.items() if not belongs_to_lora(name)}
        return {_COPY_TO_TRAIN.sub(".", in_base(bare(unwrapped(name)))): tensor for name, tensor in own.items()}

    @cached_property
    def stacks(self) -> dict[str, Stack]:
        """Returns each stack of layers, by the name before the layers' numbers."""
        stacks: dict[str, Stack] = {}
        for name, tensor in self.tensors.items():
            if match := _IN_LAYER.search(name):
                stacks.setdefault(name[: match.start(1)], {}).setdefault(int(match[2]), {})[match[3]] = tensor
        return stacks

    @cached_property
    def outside(self) -> dict[str, Tensor]:
        """Returns the language model's tensors that lie in no layer."""
        inside = {tensor.name for stack in self.stacks.values() for own in stack.values() for tensor in own.values()}
        return {name: t for name, t in self.tensors.items() if t.name not in inside and sense_of(name) == TEXT}

    @cached_property
    def text(self) -> Config:
        """Returns the settings of the language model, or of the only model."""
        inner = (self.config.get(key) for key in ("text_config", "llm_config", "language_config"))
        return next((section for section in inner if isinstance(section, Mapping)), self.config)

    @cached_property
    def text_stack(self) -> tuple[str, Stack] | None:
        """Returns the language model's layers, unless several stacks could be."""
        found = [name for name in self.stacks if sense_of(name) == TEXT and not _BESIDE_THE_LANGUAGE_MODEL.search(name)]
        return (found[0], self.stacks[found[0]]) if len(found) == 1 else None

    @cached_property
    def kind(self) -> ModelClass | None:
        """Returns the model's class in the table, or another of its type."""
        return class_of(self.config, self.tensors)

    @cached_property
    def expected(self) -> Expected | None:
        return Expected(self.kind, self.config, self.tensors) if self.kind and self.kind.expects else None

    @property
    def has_own_code(self) -> bool:
        return "auto_map" in self.config

    def missing(self, message: str, names: Iterable[str], certain: bool = True) -> Finding:
        keys = tuple(tensor_key(Role.MODEL, name) for name in names)
        return Finding(Code.CONFIG_TENSOR_MISSING if certain else Code.CONFIG_REMARK, message, None, keys)


def sense_of(name: str) -> str:
    """Tells whether a name belongs to the vision, the audio or the text part of a model."""
    return next((sense for sense, pattern in _SENSES.items() if pattern.search(name)), TEXT)


@lru_cache(maxsize=1 << 12)  # every layer has the same names
def of_first_expert(name: str) -> str:
    return _EXPERT.sub(r"\g<1>0", name)


def count(config: Config, *aliases: str) -> int | None:
    """Returns the first of these settings that is a positive whole number."""
    return next((value for key in aliases if type(value := config.get(key)) is int and value > 0), None)


def absent_numbers(present: Iterable[int], total: int, most: int = 64) -> Iterator[int]:
    """Returns the first few numbers below `total` that are not present. A config may claim any total."""
    held = set(present)
    return (number for number in range(min(total, len(held) + most)) if number not in held)
