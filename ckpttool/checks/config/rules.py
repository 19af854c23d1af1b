"""Runs every rule of the config check on one model."""

from __future__ import annotations

from ckpttool.checks.base import Verdict, not_checked
from ckpttool.checks.config.described import Config, Described
from ckpttool.checks.config.experts import expert_faults
from ckpttool.checks.config.layers import layer_count_faults, unlike_layers
from ckpttool.checks.config.loading import placeholders, wrapped_names
from ckpttool.checks.config.parts import class_part_faults, head_faults, router_bias_faults
from ckpttool.checks.config.shapes import class_shape_faults, hidden_size_faults, vocabulary_faults
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.findings import Check, merged
from ckpttool.mapping.lora import has_lora

RULES = {
    "layer count": layer_count_faults,
    "layers alike": unlike_layers,
    "experts": expert_faults,
    "head": head_faults,
    "router bias": router_bias_faults,
    "parts": class_part_faults,
    "vocabulary": vocabulary_faults,
    "hidden size": hidden_size_faults,
    "shapes": class_shape_faults,
}
"""By the names under which the table of classes lists a class's exceptions."""


def against_config(checkpoint: Checkpoint, config: Config) -> Verdict:
    model = Described(checkpoint, config)
    # Either of these hides all else.
    if findings := [*placeholders(model), *wrapped_names(model)]:
        return Verdict(Check.CONFIG, findings)
    if not model.is_pretrained and not _holds_the_base(model):
        return not_checked(Check.CONFIG, "the save holds only an adapter, or another small part of the model")
    skipped = model.kind.irregular if model.kind else ()
    findings = [finding for name, rule in RULES.items() if name not in skipped for finding in rule(model)]
    if not findings and not model.checked:
        return not_checked(Check.CONFIG, "the config gives no layer count or size in words that ckpttool knows")
    unchecked = [aspect for aspect in ("layer count", "vocabulary", "widths") if aspect not in model.checked]
    return Verdict(Check.CONFIG, merged(findings), note=f"not checked: {', '.join(unchecked)}" if unchecked else "")


def _holds_the_base(model: Described) -> bool:
    """Tells whether the base model is stored. A trainer may leave frozen weights out of its own files."""
    is_adapter = has_lora(model.stored_names) and not any(".base_layer." in name for name in model.stored_names)
    return bool(model.stacks) and not is_adapter
