"""Which of the six things that a resume needs are there."""

from __future__ import annotations

from collections.abc import Iterator

from ckpttool.checks.verdict import Verdict
from ckpttool.shards.checkpoint import Checkpoint
from ckpttool.shards.findings import Check, Code, Finding, Status
from ckpttool.shards.state import Part
from ckpttool.shards.tensors import Kind, Role

_REQUIRED = (Part.WEIGHTS, Part.OPTIMIZER, Part.SCHEDULER, Part.STEP)
_ADAM = {Role.EXP_AVG, Role.EXP_AVG_SQ}


def check_resume(checkpoint: Checkpoint, required: bool) -> Verdict:
    parts = checkpoint.parts
    present, absent = ([part.label for part in Part if (part in parts) is there] for there in (True, False))
    note = ", ".join(present) + (f"; absent: {', '.join(absent)}" if absent else "")
    lacking = [f"there is no {part.label}" for part in _REQUIRED if part not in parts]
    if Part.OPTIMIZER in parts and _has_lost_its_moments(checkpoint):
        lacking.append(f"Adam has no moments at step {checkpoint.state.step}")
    findings = [Finding(Code.RESUME_PART_MISSING, message) for message in lacking]
    if stateless := tuple(_without_state(checkpoint)) if Part.OPTIMIZER in parts else ():
        code = Code.RESUME_PART_MISSING if required else Code.OPTIMIZER_STATE_PARTIAL
        partial = Finding(code, "a trained parameter lacks optimizer state", None, stateless)
        return Verdict(Check.RESUME, [*findings, partial] if required else [partial], note=note)
    if required or not findings:
        return Verdict(Check.RESUME, findings, note=note)
    return Verdict(Check.RESUME, (), Status.NOT_CHECKED, note)


def _has_lost_its_moments(checkpoint: Checkpoint) -> bool:
    is_adam = any("betas" in parameter.settings for parameter in checkpoint.state.parameters.values())
    return (
        is_adam and bool(checkpoint.state.step) and not any(t.is_optimizer_state for t in checkpoint.tensors.values())
    )


def _without_state(checkpoint: Checkpoint) -> Iterator[str]:
    roles: dict[str, set[str]] = {}
    for tensor in checkpoint.tensors.values():
        if tensor.is_optimizer_state and tensor.role != Role.MASTER:
            roles.setdefault(tensor.name, set()).add(tensor.role)
    uses_adam = any(found >= _ADAM for found in roles.values())
    for name, weight in checkpoint.role(Role.MODEL).items():
        state, found = checkpoint.state.parameters.get(name), roles.get(name, set())
        step = checkpoint.state.step if state is None or state.step is None else state.step
        if weight.kind is not Kind.TRAINED or weight.alias_of or step == 0 or not weight.array.size:
            continue
        expects_moments = bool(roles) or (state is not None and "betas" in state.settings)
        if (expects_moments and not found) or (uses_adam and found < _ADAM):
            yield weight.key
