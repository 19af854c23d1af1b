"""Checks which of the six things that a resume needs are there."""

from __future__ import annotations

from collections.abc import Iterator

from ckpttool.checks.base import Checker, Verdict
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.findings import Check, Code, Finding, Status
from ckpttool.core.state import ParameterState, Part
from ckpttool.core.tensors import Kind, Role
from ckpttool.training.optimizers.registry import complete_table, optimizer_with
from ckpttool.training.optimizers.state import keeps_moments

_REQUIRED = (Part.WEIGHTS, Part.OPTIMIZER, Part.SCHEDULER, Part.STEP)


class ResumeCheck(Checker):
    line = Check.RESUME

    def verdict(self) -> Verdict:
        checkpoint, parts = self.checkpoint, self.checkpoint.parts
        missing = [part.label for part in _REQUIRED if part not in parts]
        findings = [Finding(Code.RESUME_PART_MISSING, f"there is no {label}") for label in missing]
        code = Code.RESUME_PART_MISSING if self.resumable else Code.OPTIMIZER_STATE_PARTIAL
        # State that is not understood may be that of any parameter.
        judges_moments = Part.OPTIMIZER in parts - {state.part for state in checkpoint.opaque}
        if judges_moments and _has_lost_its_moments(checkpoint):
            findings.append(Finding(code, f"Adam has no moments at step {checkpoint.state.step}"))
            missing.append("Adam's moments")
        if stateless := tuple(_without_state(checkpoint)) if judges_moments else ():
            findings.append(Finding(code, "a trained parameter lacks optimizer state", None, stateless))
            missing.append(f"the optimizer state of {len(stateless)} parameter{'s' * (len(stateless) > 1)}")
        if self.resumable and findings:
            return Verdict(self.line, findings, note=f"missing: {', '.join(missing)}")
        if warnings := [finding for finding in findings if not finding.failed]:
            return Verdict(self.line, warnings, note=_inventory(checkpoint))
        return Verdict(self.line, (), Status.NOT_CHECKED if findings else Status.OK, _inventory(checkpoint))


def _inventory(checkpoint: Checkpoint) -> str:
    parts, opaque = checkpoint.parts, {state.part for state in checkpoint.opaque if not state.is_decoded}
    present = ", ".join(part.label + " (not understood)" * (part in opaque) for part in Part if part in parts)
    absent = ", ".join(part.label for part in Part if part not in parts)
    return f"{present}; absent: {absent}" if absent else present


def _has_lost_its_moments(checkpoint: Checkpoint) -> bool:
    is_adam = any(keeps_moments(parameter.settings) for parameter in checkpoint.state.parameters.values())
    return (
        is_adam and bool(checkpoint.state.step) and not any(t.is_optimizer_state for t in checkpoint.tensors.values())
    )


def _without_state(checkpoint: Checkpoint) -> Iterator[str]:
    roles: dict[str, set[str]] = {}
    for tensor in checkpoint.tensors.values():
        if tensor.is_optimizer_state and tensor.role != Role.MASTER:
            roles.setdefault(tensor.name, set()).add(tensor.role)
    complete = [set(t.roles) for found in set(map(frozenset, roles.values())) if (t := complete_table(found))]
    for name, weight in checkpoint.role(Role.MODEL).items():
        state, found = checkpoint.state.parameters.get(name), roles.get(name, set())
        step = checkpoint.state.step if state is None or state.step is None else state.step
        if weight.kind is not Kind.TRAINED or weight.alias_of or step == 0 or not weight.array.size:
            continue
        expects_moments = bool(roles) or (state is not None and keeps_moments(state.settings))
        if (expects_moments and not found) or (
            any(found < slots for slots in complete) and not _is_another(found, state)
        ):
            yield weight.key


def _is_another(roles: set[str], state: ParameterState | None) -> bool:
    """Tells Lion beside Adam from an Adam that has lost a moment, by the settings of its group."""
    table = optimizer_with(roles, state.optimizer) if state and roles else None
    return bool(table and state and state.settings and state.settings.keys() <= table.hyperparameters.keys())
