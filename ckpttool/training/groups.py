"""Makes the target job's parameter groups, and fills them with the source's hyperparameters."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from ckpttool.core.arrays.lazy import Array, constant, zeros
from ckpttool.core.checkpoint import by_key
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.grouping import grouped
from ckpttool.core.state import ParameterState
from ckpttool.core.tensors import Kind, Role, Tensor, tensor_key
from ckpttool.engine.fetch import fetch, number, same_bits
from ckpttool.mapping.architecture import Model
from ckpttool.training.counters import Counters
from ckpttool.training.job import TargetJob
from ckpttool.training.optimizers.builtin import BOOKKEEPING, OF_THE_JOB, USUAL_ENTRIES
from ckpttool.training.optimizers.factors import gathered, is_factor, require_factors
from ckpttool.training.optimizers.registry import optimizer_with
from ckpttool.training.optimizers.state import in_tensors, slots_of, step_tensor, tensor_forms
from ckpttool.training.optimizers.table import Optimizer
from ckpttool.training.schedules import peak_of_group, scheduler_at
from ckpttool.training.settings import Settings

Grouping = Literal["one", "decay-first", "no-decay-first"]
"""The values of `--set param_groups`: one group, or one of matrices with weight decay and one of vectors without."""
_NOT_OF_RUN = BOOKKEEPING | USUAL_ENTRIES


@dataclass(frozen=True)
class Group:
    settings: Mapping[str, Any]
    """torch's entries, without `params`."""
    names: tuple[str, ...]


def optimized_names(model: Model) -> set[str]:
    """The weights that the optimizer holds. Refuses state that belongs to none."""
    optimized = model.parameters.keys() | {t.name for t in model.tensors.values() if t.is_optimizer_state}
    if orphans := sorted(optimized - model.weights.keys()):
        are_numbers = all(name.rpartition(".")[2].isdecimal() for name in orphans)
        remedy = "--param-order FILE names it" if are_numbers else "--weights-only leaves the optimizer out"
        raise UsageError(f"the optimizer state of {some_of(orphans)} has no weight; {remedy}")
    return optimized


def steps_taken(model: Model, name: str) -> int:
    state = model.parameters.get(name)
    if state is None or state.step is None:
        raise UnsupportedError(f"the source does not say how many steps the optimizer has taken for {name}")
    return state.step


def hyperparameter(job: TargetJob[Settings], key: str, source: Any, like: Any) -> Any:
    """An optimizer that has no default for a setting, such as one without weight decay, gets 0."""
    default = job.words.defaults.get(key, job.optimizer.hyperparameters.get(key, 0.0))
    say = f"the source does not record the optimizer's {key}, which"
    return job.settle(key, like=like, source=source, default=default, of_run=True, say=say)


def hyperparameters(
    job: TargetJob[Settings], model: Model, names: Iterable[str], like: Mapping[str, Any], but: Collection[str] = ()
) -> dict[str, dict[str, Any]]:
    """Gives each parameter the source's settings, and fills any gap from a group of `--like` or with a default."""
    names, found = list(names), dict[str, dict[str, Any]]()
    for alike in grouped(names, lambda name: job.optimizer_of(name).name).values():
        found |= _of_one_optimizer(job.of_parameter(alike[0]), model, alike, like, but)
    return {name: found[name] for name in names}


def _of_one_optimizer(
    job: TargetJob[Settings], model: Model, names: Iterable[str], like: Mapping[str, Any], but: Collection[str]
) -> dict[str, dict[str, Any]]:
    recorded = {name: model.parameters[name].settings if name in model.parameters else {} for name in names}
    like = {**like, **{key: number(like[key]) for key in tensor_forms(like, like)}}
    for name in recorded.keys() & model.parameters.keys():
        followed = _followed(job, model.parameters[name], like).items()
        recorded[name] = {k: v for k, v in followed if k in like and k not in _NOT_OF_RUN} | dict(recorded[name])
    # A group of the job's own shows which settings its optimizer has at all.
    usual = job.optimizer.hyperparameters
    keys = [key for key in [key for key in usual if key in like] or usual if key not in but]
    numbers = [
        key for key, value in like.items() if key not in BOOKKEEPING and type(value) in (int, float, tuple, list)
    ]
    lacking = [key for key in (*keys, *numbers) if key not in but and any(key not in own for own in recorded.values())]
    job = job if model.has_optimizer_state else replace(job, assumptions=[])  # these groups are never loaded
    filled = {key: hyperparameter(job, key, None, like.get(key)) for key in dict.fromkeys(lacking)}
    return {name: {key: filled.get(key) for key in keys} | dict(own) for name, own in recorded.items()}


def _followed(job: TargetJob[Settings], state: ParameterState, like: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the further entries, if the group of `--like` has any of them. An optimizer adds some as it steps."""
    return state.further if job.takes_any_optimizer and state.further.keys() & like.keys() - _NOT_OF_RUN else {}


def as_stored(
    job: TargetJob[Settings], model: Model, names: Iterable[str], settings: Mapping[str, Any], like: Mapping[str, Any]
) -> dict[str, Any]:
    """Completes a group with its count of steps, and makes tensors of the numbers that its optimizer keeps so.

    A further entry that `like` lacks follows only if all members agree on it, since the job may have no use for it.
    """
    states = [model.parameters[name] for name in names if name in model.parameters]
    first, settings = next(iter(states), ParameterState(None, {})), dict(settings)
    followed = _followed(job, first, like)
    for key in (key for key in followed if key not in settings and key not in _NOT_OF_RUN):
        if all(state.further.get(key) == followed[key] for state in states if state.further):
            settings[key] = followed[key]
    if "step" in followed:
        settings["step"] = max(state.step or 0 for state in states)
    own = (key for key in like if key not in job.optimizer.hyperparameters and key not in OF_THE_JOB)
    return settings | in_tensors(settings, {**first.as_tensors, **tensor_forms(like, own)})


def shared_settings(job: TargetJob[Settings], model: Model, own: Mapping[str, Mapping[str, Any]]) -> Mapping[str, Any]:
    """Gives the members of one group the settings of the largest. Only their weight decay may differ."""
    weights = model.weights
    values = own[max(own, key=lambda name: weights[name].array.size)] if own else {}
    for key, value in values.items():
        if differing := [name for name, settings in own.items() if settings.get(key) != value]:
            if key != "weight_decay":
                raise UsageError(f"the job has {some_of(list(own), 2)} in one group, but the source's differ in {key}")
            job.assume(f"{some_of(differing, 2)} take the weight decay {value} of their group in the job")
    return values


def chosen_members(job: TargetJob[Settings], model: Model, own: dict[str, dict[str, Any]]) -> list[list[str]] | None:
    """Returns the groups that `--set param_groups` asks for, and gives each parameter in `own` its group's decay."""
    if (grouping := job.settle("param_groups")) is None or not own:
        return None
    weights = model.weights
    spared = {name for name in own if grouping != "one" and len(weights[name].shape) < 2}
    usual = own[max(own, key=lambda name: weights[name].array.size)].get("weight_decay", 0.0)
    decays = {name: 0.0 if name in spared else usual for name in own}
    changed = grouped((name for name in own if own[name].get("weight_decay", 0.0) != decays[name]), decays.__getitem__)
    for decay, names in changed.items():
        job.assume(f"{some_of(names, 2)} take the weight decay {decay} of their group in the job")
        own |= {name: own[name] | {"weight_decay": decay} for name in names}
    order = (True, False) if grouping == "no-decay-first" else (False, True)
    return [names for kind in order if (names := [name for name in own if (name in spared) == kind])]


def refuse_chosen_groups(job: TargetJob[Settings], giver: str) -> None:
    if job.settle("param_groups"):
        raise UsageError(f"--set param_groups does not apply, since {giver} gives the job's groups")


def _require_groups_apart(job: TargetJob[Settings], members: Iterable[Sequence[str]]) -> None:
    if job.settle("param_groups"):
        raise UsageError("a run on two optimizers gives the job its groups; leave out --set param_groups")
    for names in members:
        if len(used := {job.optimizer_of(name).name for name in names}) > 1:
            raise UsageError(
                f"the job has {some_of(names, 2)} in one group, and the source under {some_of(sorted(used))}"
            )


def torch_groups(
    job: TargetJob[Settings],
    model: Model,
    counters: Counters,
    members: Sequence[Sequence[str]] | None = None,
    like: Mapping[str, Any] | None = None,
) -> list[Group]:
    """Fills the job's groups of `members`, or else makes one for each distinct setting. `like` is one of its own."""
    optimized = optimized_names(model)
    if job.optimizers:
        _require_groups_apart(job, members or ())
    # One group of the job says nothing about those of its other optimizer.
    usual = {key: value for key, value in (like or {}).items() if key != "params" and not job.optimizers}
    settings = hyperparameters(job, model, (name for name in model.weights if name in optimized), usual)
    if members is not None:
        refuse_chosen_groups(job, "--like")
    elif (members := chosen_members(job, model, settings)) is None:
        alike = grouped(settings, lambda name: repr(settings[name])).values()
        members = sorted(alike, key=lambda names: names[0] not in job.optimizers)
        decays = [settings[names[0]].get("weight_decay") for names in members]
        remedy = job.remedy("param_groups")
        job.assume(f"the job's parameter groups have the weight decays {decays}{remedy and f'; {remedy} gives others'}")
    if left := settings.keys() - {name for names in members for name in names}:
        raise UsageError(f"only the source trains {some_of(sorted(left))}; the optimizer of --like does not")
    highest, groups = max(own["lr"] or 0.0 for own in settings.values()), []  # Adafactor may have no rate
    # A torch scheduler loads its peak from the checkpoint. Without a scheduler, the present rate is the peak.
    recorded = counters.schedule.peak_lr if counters.schedule else highest
    say = "the source does not record its schedule's peak, which"
    peak = job.settle("peak_lr", like=usual.get("initial_lr"), source=recorded, default=highest, of_run=True, say=say)
    for names in members:
        known = [name for name in names if name in settings] or list(settings)[:1]
        values = shared_settings(job, model, {name: settings[name] for name in known})
        initial = values["lr"]
        if peak != highest or initial in counters.schedule_or_step.peaks:
            initial = peak_of_group(initial or 0.0, highest, peak, counters.schedule)
        entries = dict(usual) or job.group_entries(model, known)
        if "step" in usual:  # fused optimizers count in the group
            entries["step"] = max((model.parameters[n].step or 0 for n in known if n in model.parameters), default=0)
        filled = as_stored(job, model, known, {**entries, **values, "initial_lr": initial}, usual)
        groups.append(Group(filled, tuple(names)))
    return groups


def torch_state(model: Model, name: str, roles: Iterable[str]) -> dict[str, Any]:
    """Returns one parameter's entry in the state dict of a torch optimizer. It is empty before the first update."""
    state, tensors = model.parameters.get(name), (model.tensors.get(tensor_key(role, name)) for role in roles)
    shown = state.optimizer if state else None
    slots = {tensor.role: gathered(tensor, shown) for tensor in tensors if tensor}
    if (table := optimizer_with(slots, shown)) and table.is_factored:
        shapes = {role: array.shape for role, array in slots.items()}
        require_factors(table, name, model.weights[name].shape, shapes, is_flat=False)
    return {**torch_scalars(model, name, table), **slots} if slots else {}


def torch_scalars(model: Model, name: str, table: Optimizer | None) -> dict[str, Any]:
    """Returns the step and the other numbers that a torch optimizer keeps beside a parameter's slots."""
    state = model.parameters.get(name)
    unset = dict.fromkeys(state.unset if state else ())
    if table and not table.counts_steps and (state is None or state.step is None or table.shown_by):
        return unset
    step = steps_taken(model, name)
    others = {key: step_tensor(value) for key, value in model.parameters[name].scalars.items()}
    return {"step": step if table and not table.step_is_tensor else step_tensor(step), **others, **unset}


def numbered_state(groups: Sequence[Group], by_group: Sequence[Sequence[Mapping[str, Any]]]) -> dict[str, Any]:
    """Makes a torch optimizer's state dict from each group and its members' states, which may still be empty."""
    states: list[Mapping[str, Any]] = []
    listed = []
    for group, members in zip(groups, by_group, strict=True):
        # Groups that were cut from one would otherwise count their steps in one tensor.
        step = {"step": constant(fetch(own))} if isinstance(own := group.settings.get("step"), Array) else {}
        listed.append({**group.settings, **step, "params": list(range(len(states), len(states) + len(members)))})
        states += members
    return {"state": {index: state for index, state in enumerate(states) if state}, "param_groups": listed}


def scheduler_for(groups: Sequence[Group], fields: Mapping[str, Any], counters: Counters) -> dict[str, Any]:
    peaks, rates = ([group.settings[key] for group in groups] for key in ("initial_lr", "lr"))
    return scheduler_at(fields, counters.schedule_or_step, peaks, rates)


def idle_names(model: Model) -> list[str]:
    """Lists the parameters that the optimizer holds and has never updated, though it has others."""
    stateful = {t.name for t in model.tensors.values() if t.is_optimizer_state and t.role != Role.MASTER}
    unused = (name for name, state in model.parameters.items() if not (state.step or state.keeps_nothing))
    return [name for name in unused if stateful and name not in stateful]


def with_idle_state(model: Model) -> Model:
    """Gives state to parameters that never had a gradient, since ZeRO and FSDP2 load some for every one."""
    saved = [tensor for tensor in model.tensors.values() if tensor.is_optimizer_state and tensor.role != Role.MASTER]
    dtypes = {tensor.role: tensor.dtype for tensor in saved}
    if not (idle := idle_names(model)) or any(map(is_factor, dtypes)):  # such an optimizer runs under neither
        return model
    fresh = (Tensor(role, name, zeros(dtypes[role], model.weights[name].shape)) for name in idle for role in dtypes)
    unset = max(state.unset for state in model.parameters.values())
    parameters = {**model.parameters, **{name: replace(model.parameters[name], unset=unset) for name in idle}}
    model = replace(model, tensors={**model.tensors, **by_key(fresh)}, parameters=parameters)
    return _at_step(model, idle, 0, "had no update, and get moments of zero")


def with_empty_state(model: Model, trained: Collection[str] | None) -> Model:
    """Gives state to parameters without elements, which ZeRO saves as frozen. `trained` are the job's, if known."""
    weights = model.weights
    frozen = (n for n, w in weights.items() if w.kind is Kind.FROZEN and not (w.array.size or w.alias_of))
    if not (empty := [n for n in frozen if n not in model.parameters and (trained is None or n in trained)]):
        return model
    slots = grouped((t for t in model.tensors.values() if t.is_optimizer_state), lambda tensor: tensor.name)
    donors = [
        n for n in model.parameters if n in weights and all(t.shape == weights[n].shape for t in slots.get(n, ()))
    ]
    tensors, parameters = dict(model.tensors), dict(model.parameters)
    for name in empty if donors else ():
        shape = weights[name].shape
        donor = min(donors, key=lambda own: (own not in slots, (len(weights[own].shape) > 1) != (len(shape) > 1)))
        tensors |= by_key(Tensor(t.role, name, zeros(t.dtype, shape)) for t in slots.get(donor, ()))
        parameters[name] = parameters[donor]
    return replace(model, tensors=tensors, parameters=parameters)


def with_level_steps(model: Model) -> Model:
    """Gives the others' step to parameters that lag with moments of zero, for a job that counts them together."""
    step = max((state.step or 0 for state in model.parameters.values()), default=0)
    lagging = {name for name, own in model.parameters.items() if own.step not in (None, step) and not own.scalars}
    slots = slots_of(model.tensors, lagging)
    unused = [name for name, own in slots.items() if all(same_bits(a, zeros(a.dtype, a.shape)) for a in own)]
    return _at_step(model, unused, step, f"never had a gradient, and go on from step {step}") if unused else model


def _at_step(model: Model, names: Sequence[str], step: int, why: str) -> Model:
    parameters = {**model.parameters, **{name: replace(model.parameters[name], step=step) for name in names}}
    return replace(model, parameters=parameters, assumptions=(*model.assumptions, f"{some_of(names)} {why}"))
