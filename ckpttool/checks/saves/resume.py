"""Checks which of the six things that a resume needs are there."""

from __future__ import annotations

from collections.abc import Iterator

from ckpttool.checks.base import Checker, Verdict
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.findings import Check, Code, Finding, Status
from ckpttool.core.state import ParameterState, Part
from ckpttool.core.tensors import Kind, Role
from ckpttool.training.optimizers.registry import complete_table, optimizer_with
from ckpttool.training.optimizers.state import has_lost_its_state, lacks_some, needs_state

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
        if judges_moments and has_lost_its_state(checkpoint) and not checkpoint.role(Role.MASTER):
            name = next(filter(needs_state, checkpoint.state.parameters.values())).optimizer or "Adam"
            findings.append(Finding(code, f"{name} has no moments at step {checkpoint.state.step}"))
            missing.append(f"{name}'s moments")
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
        if state and state.keeps_nothing:
            continue
        is_short = any(found < slots for slots in complete) and not _is_another(found, state)
        if is_short or (roles and not found) or (state and (lacks_some(state, found) if found else needs_state(state))):
            yield weight.key


def _is_another(roles: set[str], state: ParameterState | None) -> bool:
    """Tells Lion beside Adam from an Adam that has lost a moment, by the settings of its group."""
    table = optimizer_with(roles, state.optimizer) if state and roles else None
    return bool(table and state and state.settings and state.settings.keys() <= table.hyperparameters.keys())
