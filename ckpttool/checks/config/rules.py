"""Runs every rule of the config check on one model."""

from __future__ import annotations

from ckpttool.checks.base import Verdict, not_checked
from ckpttool.checks.config.described import Config, Described
from ckpttool.checks.config.experts import expert_faults
from ckpttool.checks.config.layers import layer_faults
from ckpttool.checks.config.loading import placeholders, wrapped_names
from ckpttool.checks.config.parts import part_faults
from ckpttool.checks.config.shapes import shape_faults
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.findings import Check, merged
from ckpttool.mapping.lora import has_lora

_RULES = (layer_faults, expert_faults, part_faults, shape_faults)


def against_config(checkpoint: Checkpoint, config: Config) -> Verdict:
    model = Described(checkpoint, config)
    # Either of these hides all else.
    if findings := [*placeholders(model), *wrapped_names(model)]:
        return Verdict(Check.CONFIG, findings)
    if not model.is_pretrained and not _holds_the_base(model):
        return not_checked(Check.CONFIG, "the save holds only an adapter, or another small part of the model")
    findings = [finding for rule in _RULES for finding in rule(model)]
    if not findings and not model.checked:
        return not_checked(Check.CONFIG, "the config gives no layer count or size in words that ckpttool knows")
    unchecked = [aspect for aspect in ("layer count", "vocabulary", "widths") if aspect not in model.checked]
    return Verdict(Check.CONFIG, merged(findings), note=f"not checked: {', '.join(unchecked)}" if unchecked else "")


def _holds_the_base(model: Described) -> bool:
    """Tells whether the base model is stored. A trainer may leave frozen weights out of its own files."""
    is_adapter = has_lora(model.stored_names) and not any(".base_layer." in name for name in model.stored_names)
    return bool(model.stacks) and not is_adapter
