"""Describes the optimizer apart from its tensors: parameter groups, Adam's step and the loss scaler."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from ckpttool.containers.pickle.plain import plain
from ckpttool.core.findings import Code, Finding
from ckpttool.core.grouping import collected, grouped
from ckpttool.core.state import ParameterState
from ckpttool.engine.fetch import number
from ckpttool.formats.common.agreement import disagreements
from ckpttool.formats.common.opaque import other_entries
from ckpttool.formats.common.reading import as_damage
from ckpttool.formats.megatron.layout.parameters import Parameter
from ckpttool.formats.megatron.layout.settings import Settings
from ckpttool.formats.megatron.layout.slots import Order
from ckpttool.training.optimizers.builtin import ADAM, MUON
from ckpttool.training.optimizers.registry import tables
from ckpttool.training.optimizers.state import hyperparameter_names, keeps_moments, keeps_nothing, parameter_state

Group = Mapping[str, Any]
IS_EXPERT = "is_expert_parallel"
ALGORITHM = "optimizer"
SHARDING_TYPE = "param_state_sharding_type"
_MUON, _LAYER_WISE = MUON.frameworks["megatron"], "dist_"
_BEFORE_ADAM = (_MUON.name, "adaptive_muon", "lion")
"""Megatron gives these its matrices, and chains an Adam for the rest. Their state has the weights' shapes."""
_SCALES: dict[str | None, tuple[str, float]] = {None: ("shape_scaling", 1.0), "match_rms_adamw": ("spectral", 0.2)}


class Layout(str, Enum):
    """How optimizer state is stored, in Megatron's words."""

    NON_DISTRIBUTED = "non_distributed"
    FULLY_RESHARDABLE = "fully_reshardable"
    MODEL_SPACE = "fully_sharded_model_space"
    DP_RESHARDABLE = "dp_reshardable"
    GATHER_SCATTER = "dp_zero_gather_scatter"


@dataclass(frozen=True)
class Optimizer:
    layout: Layout
    groups: Sequence[Group]
    """Dense groups, then any of experts; without their parameters and their step."""
    step: int | None = None
    scaler: Mapping[str, Any] | None = None
    order: Order | None = None
    """Of the parameters in the job's modules, if the files show it."""
    remainders: bool = False
    """Masters are stored as the 16 bits that their bf16 weights lack."""


@dataclass(frozen=True)
class Saved:
    """What one optimizer on one rank saved."""

    file: str
    groups: Sequence[Group]
    steps: frozenset[int]
    scaler: Mapping[str, Any] | None

    @property
    def holds_experts(self) -> bool:
        return any(group.get(IS_EXPERT) for group in self.groups)

    @property
    def algorithm(self) -> str:
        """Empty for the job's main optimizer. The one that serves beside Muon names itself in its groups."""
        return next((str(group[ALGORITHM]) for group in self.groups if ALGORITHM in group), "")


def chain(state: Any) -> list[Any]:
    """The states of a chain of optimizers, or of a single one."""
    if isinstance(state, list):
        return state
    if isinstance(state, dict) and state and all(isinstance(key, int) for key in state):
        return [state[key] for key in sorted(state)]
    return [state] if state else []


def inner_state(state: Any) -> Any:
    """The wrapped torch optimizer's. That of an fp32 job is not wrapped."""
    return state.get("optimizer", state)


def saved_state(state: Any, file: str) -> Saved:
    with as_damage("has no usable optimizer settings", file):
        inner = inner_state(state)
        groups, by_parameter = inner["param_groups"], inner.get("state", {})
        # Fused kernels count in the group, and leave one without parameters behind. torch counts for each parameter.
        steps = [group.get("step") for group in groups if group.get("params", True)]
        steps += [entry if key == "common_step" else entry.get("step") for key, entry in by_parameter.items()]
        settings = [other_entries(group, ("params", "step")) for group in groups]
        counted = frozenset(int(number(step)) for step in steps if step is not None)
        return Saved(file, settings, counted, state.get("grad_scaler"))


def combined(layout: Layout, saved: Sequence[Saved]) -> Optimizer:
    """Old releases leave out groups that are empty on a rank, so take the longest lists."""
    groups: list[Group] = []
    for experts, algorithm in itertools.product((False, True), sorted({one.algorithm for one in saved})):
        alike = (one for one in saved if one.algorithm == algorithm)
        longest = max(([g for g in one.groups if bool(g.get(IS_EXPERT)) == experts] for one in alike), key=len)
        groups += longest
    step = max((step for one in saved for step in one.steps), default=None)
    return Optimizer(layout, groups, step, next((one.scaler for one in saved if one.scaler is not None), None))


def optimizer_disagreements(saved: Sequence[Saved]) -> Iterator[Finding]:
    steps = collected((one.file, max(one.steps)) for one in saved if one.steps)
    mixed = ((file, sorted(set(own))) for file, own in steps.items() if len(set(own)) > 1)
    found = [Finding(Code.RANKS_DISAGREE, f"its optimizers are at steps {own}", file) for file, own in mixed]
    if found := found or list(disagreements("optimizer step", {file: max(own) for file, own in steps.items()})):
        # Another step has another learning rate too, which is no second fault.
        yield from found
        return
    for alike in grouped(saved, lambda one: (one.algorithm, one.holds_experts, len(one.groups))).values():
        yield from disagreements("list of parameter groups", {one.file: plain(one.groups, number) for one in alike})
    yield from disagreements("loss scale", {one.file: loss_scale(one.scaler) for one in saved if one.scaler})


def unusual_optimizer(optimizer: Optimizer, settings: Settings) -> str | None:
    """Returns the name of an optimizer that has no table for Megatron."""
    known = (words.name for table in tables() if (words := table.frameworks.get("megatron")))
    if "optimizer" in settings and str(settings["optimizer"]).removeprefix(_LAYER_WISE) not in known:
        return str(settings["optimizer"])
    others = {group.get(ALGORITHM) for group in optimizer.groups} - {None}
    is_usual = others <= {ADAM.frameworks["megatron"].name} if uses_muon(settings) else not others
    return (
        None if is_usual or all(ALGORITHM in group for group in optimizer.groups) else "a chain of different optimizers"
    )


def is_before_adam(optimizer: Optimizer, settings: Settings) -> bool:
    others = {group.get(ALGORITHM) for group in optimizer.groups} - {None}
    name = str(settings.get("optimizer")).removeprefix(_LAYER_WISE)
    return name in _BEFORE_ADAM and others == {ADAM.frameworks["megatron"].name}


def uses_muon(settings: Settings) -> bool:
    return str(settings.get("optimizer")).removeprefix(_LAYER_WISE) == _MUON.name


def muon_scale(adjust_lr_fn: str | None) -> dict[str, Any]:
    """Returns the arguments under which Megatron scales an update as torch does."""
    mode, factor = _SCALES.get(adjust_lr_fn) or _SCALES[None]
    return {"muon_scale_mode": mode, "muon_extra_scale_factor": factor}


def _muon_settings(settings: Settings) -> dict[str, Any]:
    """Megatron keeps these in its arguments, and torch in each group."""
    own = {key: settings[name] for key, (name,) in _MUON.options.items() if name in settings}
    scale = settings.get("muon_scale_mode"), settings.get("muon_extra_scale_factor")
    for name in (name for name, its in _SCALES.items() if its == scale):
        own["adjust_lr_fn"] = name
    return {"use_muon": True, **own}


def loss_scale(scaler: Mapping[str, Any] | None) -> float | None:
    return float(number(scaler["scale"])) if scaler and "scale" in scaler else None


def groups_for(parameter: Parameter, groups: Iterable[Group], settings: Settings) -> list[Group]:
    """Groups list no parameters, so apply Megatron's rules. More than one is left if a job has rules of its own."""
    leaf, rate = parameter.leaf, settings.get("decoupled_lr")
    decays = not parameter.is_vector
    if "norm" in leaf and leaf.endswith("weight"):
        is_qk = "q_layernorm." in leaf or "k_layernorm." in leaf
        decays = bool(settings.get("rmsnorm_weight_decay_mult") or (is_qk and settings.get("apply_wd_to_qk_layernorm")))
    decoupled = rate is not None and parameter.is_vocabulary and not parameter.is_vector
    left = list(groups)
    for fits in (
        lambda group: bool(group.get(IS_EXPERT)) == parameter.is_expert,
        lambda group: bool(group.get("wd_mult", 1)) == decays,
        lambda group: bool(group.get("is_decoupled_lr") or (rate and group.get("max_lr") == rate)) == decoupled,
        lambda group: bool(group.get("is_dsa_indexer")) == ("indexer." in leaf),
    ):
        left = list(filter(fits, left)) or left
    return left


def state_of(parameter: Parameter, roles: Collection[str], optimizer: Optimizer, settings: Settings) -> ParameterState:
    """With the settings on which all groups agree that a parameter with state in these `roles` may belong to."""
    groups = [g for g in optimizer.groups if keeps_moments(g) == (ADAM.roles[0] in roles)] or optimizer.groups
    if is_before_adam(optimizer, settings):  # Lion has the first of Adam's moments too
        groups = [group for group in optimizer.groups if (ALGORITHM in group) == (ADAM.roles[-1] in roles)]
    keys = hyperparameter_names(roles)
    unsaid = _muon_settings(settings) if uses_muon(settings) and MUON.roles[0] in roles else {}
    states = [parameter_state({**unsaid, **group}, None, keys) for group in groups_for(parameter, groups, settings)]
    first, *others = states or [ParameterState(None, {})]
    agreed = {k: value for k, value in first.settings.items() if all(own.settings.get(k) == value for own in others)}
    return ParameterState(optimizer.step, agreed, first.optimizer, keeps_nothing(first.optimizer, agreed))
