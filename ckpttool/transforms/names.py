"""Chooses and renames a checkpoint's parameters, for `--include`, `--exclude` and `--rename`. Their state follows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.errors import UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.common.fp8 import scales_of
from ckpttool.formats.common.mxfp4 import packed_in
from ckpttool.formats.plan import Request
from ckpttool.formats.registry import TARGETS, namer_of
from ckpttool.mapping.architecture import Model
from ckpttool.mapping.translate import renamed
from ckpttool.transforms.base import Transform


@dataclass(frozen=True)
class EditNames(Transform):
    request: Request
    edits_parts = frozenset({Part.WEIGHTS, Part.OPTIMIZER})

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        weights = checkpoint.role(Role.MODEL)
        new = self.request.edits.new_names(weights)
        _require_scales(weights, new)
        model = only(new, Model(checkpoint.tensors, checkpoint.state.parameters))
        left_out = [name for name in weights if name not in new]
        notes = [f"left out: {some_of(left_out)}"] * bool(left_out)
        if changed := [f"{name} to {now}" for name, now in new.items() if now != name]:
            notes.append(f"renamed: {some_of(changed, 2)}")
        config = checkpoint.state.model_config if self._needs_config(checkpoint) else None
        state = replace(checkpoint.state, parameters=model.parameters, model_config=config)
        return replace(checkpoint, tensors=model.tensors, state=state, assumptions=(*checkpoint.assumptions, *notes))

    def answered(self, request: Request) -> Request:
        return replace(request, has_new_values=True)

    def _needs_config(self, checkpoint: Checkpoint) -> bool:
        """The config describes the model as it was. Without it, a target keeps the names and asks for no others."""
        target = TARGETS[self.request.to or ""]
        return namer_of(checkpoint).has_own_settings or target.is_model_folder or self.request.to in target.needs_family


def _require_scales(weights: Mapping[str, Tensor], kept: Mapping[str, str]) -> None:
    """A quantised weight without its scale still loads, as other numbers."""
    scales = scales_of(weights) | {blocks.name: scale for blocks, scale in packed_in(weights).values()}
    if lost := [scale.name for name, scale in scales.items() if scale and name in kept and scale.name not in kept]:
        raise UsageError(
            f"quantised weights would lose their scales, {some_of(lost, 2)}; "
            "take those too, or add --dtype bfloat16 to dequantise them"
        )


def only(names: Mapping[str, str], model: Model) -> Model:
    """Keeps these weights, under their new names. A tied one whose owner goes takes its place and its state."""
    heirs = {w.alias_of: name for name, w in reversed(model.weights.items()) if name in names and w.alias_of}
    heirs = {owner: name for owner, name in heirs.items() if owner not in names}
    new = {**names, **{owner: names[name] for owner, name in heirs.items()}}
    staying = new.keys() - heirs.values()
    tensors = by_key(tensor for tensor in model.tensors.values() if tensor.role == Role.EXTRA or tensor.name in staying)
    return renamed(Model(tensors, {name: own for name, own in model.parameters.items() if name in staying}), new)
