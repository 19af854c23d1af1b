"""Describes the DeepSpeed job that goes on with a run from another framework."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ckpttool.core.arrays.dtypes import DType
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.grouping import collected, grouped
from ckpttool.core.tensors import Kind, Role
from ckpttool.formats.deepspeed.layout.experts import DEFAULT_MAX_GROUP_SIZE, parse_expert, regroup
from ckpttool.formats.deepspeed.layout.job import NEWEST_VERSION, Experts, Group, Job, Layout, Pipeline, Wrapper
from ckpttool.formats.deepspeed.write.settings import ZeroDraft
from ckpttool.formats.deepspeed.write.target import with_precision
from ckpttool.formats.plan import one_sided
from ckpttool.mapping.architecture import Model
from ckpttool.mapping.classes.order import certain_order, is_out_of_order
from ckpttool.mapping.lora import factor_named
from ckpttool.training import groups as training
from ckpttool.training.counters import Counters
from ckpttool.training.groups import hyperparameters, optimized_names, shared_settings, steps_taken
from ckpttool.training.optimizers.builtin import MUON
from ckpttool.training.revision import most_skipped
from ckpttool.training.schedules import as_pickled, group_schedules, peak_of_group, scheduler_at

_OF_LAMBDA_LR = ("base_lrs", "verbose", "_is_initial", "_get_lr_called_within_step")


def new_job(
    model: Model,
    counters: Counters,
    draft: ZeroDraft,
    dtype: DType,
    pipeline: Pipeline | None,
    is_known: bool,
    given: Sequence[training.Group] = (),
) -> tuple[Job, Model]:
    """On one rank, or laid out as `--like` is. `is_known` says that the weights are in the module order of a family."""
    like = draft.like(Job, "DeepSpeed")
    draft.adopt_optimizer(model, draft.like_tensors, mixes=True)
    owners = [name for name, weight in model.weights.items() if not weight.alias_of]
    of_class = [] if is_known else certain_order(owners, model.config or {})
    model = _classified(model, draft, is_known, set(of_class))
    trained = [name for name, weight in model.weights.items() if weight.kind is Kind.TRAINED and not weight.alias_of]
    _require_its_choice(model, trained, draft)
    job = Job(Layout(1, 1, Wrapper.ZERO), {"checkpoint_parallel_dimensions": {}, "ds_version": NEWEST_VERSION})
    if given or (like and like.groups):
        training.refuse_chosen_groups(draft, "--like" if like else "the Trainer")
    if like and like.groups:
        job, groups = like, _groups_like(like, model, trained, draft)
    elif given:
        groups = tuple(Group({**draft.words.group, **group.settings}, group.names) for group in given)
    else:
        if not is_known:
            trained = _order(model, trained, draft, of_class)
        job, groups = replace(job, pipeline=pipeline), _usual_groups(model, trained, draft)
        if experts := _experts(model):
            sizes = {name: weight.array.size for name, weight in model.weights.items()}
            limit = draft.given.max_group_size or DEFAULT_MAX_GROUP_SIZE
            job, groups = replace(job, experts=experts), regroup(groups, experts, sizes, 1, limit)
        if pipeline:
            job = replace(job, pipeline=replace(pipeline, orders=(pipeline.order_on(0, groups),)))

    scheduler = _scheduler(counters, groups, like) if model.has_optimizer_state else None
    stateful = {t.name for t in model.tensors.values() if t.is_optimizer_state and t.role != Role.MASTER}
    schedules = group_schedules(scheduler, len(groups))
    engine = {
        **job.engine,
        "lr_scheduler": scheduler,
        "data_sampler": None,
        "random_ltd": None,
        "skipped_steps": _skipped_steps(model, counters),
        "global_steps": counters.step or 0,
        "ds_config": {"zero_optimization": {}, **job.config},
    }
    engine.pop("global_samples", None)  # without it, the engine takes steps x its own batch
    if counters.consumed_samples is not None:
        engine["global_samples"] = counters.consumed_samples * (1 if job.pipeline else draft.request.tp or 1)
    job = replace(
        job,
        engine=engine,
        groups=tuple(replace(group, schedule=own) for group, own in zip(groups, schedules, strict=True)),
        scalars={name: _step(model, name, like, draft, counters) if name in stateful else {} for name in trained},
        scaling={},
        wrapper_state=job.clipping,
        clients=[[{}]] * (job.layout.tp * job.layout.pp),
        module_extras={},
        has_all_frozen=(is_known or draft.request.zero_stage == 3 or bool(like)) and not _is_adapter_alone(model),
        sub_groups=(),
        consumed_samples=counters.consumed_samples,
        trainer=None,
    )
    return with_precision(job, dtype, counters.loss_scale, draft), model


def _skipped_steps(model: Model, counters: Counters) -> int:
    """Counts the steps without an update, as after an overflow. A larger gap is lost state, and must still show."""
    step, updates = counters.step or 0, max((state.step or 0 for state in model.parameters.values()), default=0)
    return step - updates if updates and 0 < step - updates <= most_skipped(step) else 0


def _require_its_choice(model: Model, trained: Sequence[str], draft: ZeroDraft) -> None:
    """DeepSpeed decides by itself which parameters Muon takes."""
    spares, weights = MUON.frameworks[draft.framework].spares, model.weights
    ours = {name for name in trained if draft.optimizer_of(name) is MUON}
    its = {name for name in trained if len(weights[name].shape) > 1 and not any(w in name.lower() for w in spares)}
    if ours and ours != its:
        raise UnsupportedError(
            f"DeepSpeed gives Muon each matrix without {' or '.join(spares)} in its name, and this run differs in "
            f"{some_of(sorted(ours ^ its))}; --weights-only leaves the optimizer out"
        )


def _is_adapter_alone(model: Model) -> bool:
    """Saved without the frozen model below it, which the job loads itself."""
    factors = filter(None, map(factor_named, model.weights))
    return any(f"{factor.module}.base_layer.weight" not in model.weights for factor in factors)


def _classified(model: Model, draft: ZeroDraft, is_known: bool, of_class: Collection[str]) -> Model:
    """Stage 3 cuts parameters, frozen ones too, and keeps buffers whole. `of_class` has the parameters, if known."""
    optimized = optimized_names(model)
    theirs = draft.request.like.role(Role.MODEL) if draft.request.like else {}
    tensors, guessed = dict(model.tensors), []
    for name, weight in model.weights.items():
        is_parameter = weight.dtype.is_float and (weight.is_parameter or (is_known and weight.kind is not Kind.BUFFER))
        if of_class and weight.kind is Kind.UNKNOWN:
            is_parameter = weight.dtype.is_float and (weight.alias_of or name) in of_class
        if (weight.alias_of or name) in optimized:
            kind = Kind.TRAINED
        elif name in theirs and theirs[name].kind is not Kind.UNKNOWN:
            kind = Kind.FROZEN if theirs[name].kind is Kind.TRAINED and optimized else theirs[name].kind
        elif not is_parameter:
            kind = Kind.BUFFER
        elif not optimized:
            kind = Kind.TRAINED
        else:
            kind = Kind.FROZEN
        guessed += [name] if weight.kind is Kind.UNKNOWN and kind is not Kind.TRAINED and not is_known else []
        tensors[weight.key] = replace(weight, kind=kind)
    if guessed and not (theirs or of_class) and draft.request.zero_stage == 3:
        draft.assume(f"whether {some_of(guessed)} are buffers or frozen parameters is judged by their names")
    return replace(model, tensors=tensors)


def _is_positional(model: Model, draft: ZeroDraft) -> bool:
    return not draft.given.universal and (model.has_optimizer_state or draft.request.zero_stage == 3)


def _order(model: Model, trained: Sequence[str], draft: ZeroDraft, of_class: Sequence[str]) -> list[str]:
    """For a model of no known family. An optimizer's own order is the best evidence, as files are often sorted."""
    if (found := draft.request.catalog.recognise(trained)) and all(map(found.match, trained)):
        return sorted(trained, key=lambda name: found.naming.position(found.bare(name)))
    is_optimizers = model.parameters.keys() == (wanted := set(trained))
    order = list(model.parameters if is_optimizers else trained)
    is_sorted = len(order) > 2 and order == sorted(order)
    if (is_sorted or not is_optimizers) and wanted <= set(of_class):
        return [name for name in of_class if name in wanted]
    if _is_positional(model, draft):
        if is_sorted or (not is_optimizers and is_out_of_order(order, model.config or {})):
            how = "alphabetically" if is_sorted else "in another order than its class"
            raise UsageError(
                f"DeepSpeed loads by position, and the source lists its parameters {how}; give a checkpoint "
                "of the target job with --like PATH, or use --set universal=true, which loads by name"
            )
        draft.assume(f"the job's parameters are in the source's order: {some_of(order)} (--like PATH gives the job's)")
    return order


def _usual_groups(model: Model, trained: Sequence[str], draft: ZeroDraft) -> tuple[Group, ...]:
    """Matrices, and then vectors without decay, if the settings allow that; otherwise one for each distinct setting."""
    own, weights = hyperparameters(draft, model, trained, {}), model.weights
    vectors = [name for name in trained if len(weights[name].shape) < 2]
    is_one = draft.optimizers or any(own[name].get("weight_decay") for name in vectors)
    usual = [] if is_one else [[], vectors]
    chosen = training.chosen_members(draft, model, own) or usual
    position = {name: index for index, names in enumerate(chosen) for name in names}
    alike = grouped(
        trained, lambda n: (bool(parse_expert(n)), position.get(n, 0), n not in draft.optimizers, repr(own[n]))
    )
    groups = tuple(
        Group(
            training.as_stored(draft, model, names, draft.group_entries(model, names) | own[names[0]], {})
            | ({"moe": True} if moe else {}),
            (*names,),
            1 if moe else None,
        )
        for (moe, *_), names in sorted(alike.items(), key=lambda item: item[0][:3])
    )
    if _is_positional(model, draft) or draft.given.universal:
        listed = "; ".join(f"{some_of(g.names, 2)} (weight decay {g.settings.get('weight_decay')})" for g in groups)
        remedy = draft.remedy("param_groups") or "--like PATH"
        draft.assume(f"the job's optimizer has these groups, each in module order: {listed}. {remedy} gives others")
    return groups


def _groups_like(like: Job, model: Model, trained: Sequence[str], draft: ZeroDraft) -> tuple[Group, ...]:
    if odd := one_sided(trained, like.scalars, "trains"):
        raise UsageError(odd)
    groups = []
    for group in like.groups:
        own = hyperparameters(draft, model, group.names, group.settings)
        known = {name: own[name] for name in group.names if name in model.parameters}
        values = shared_settings(draft, model, known)
        # Apex's optimizers count their steps in the group.
        steps = [model.parameters[name].step for name in known]
        counted = {"step": steps[0]} if group.settings.get("step") and steps else {}
        settings = training.as_stored(draft, model, known, {**group.settings, **values, **counted}, group.settings)
        groups.append(replace(group, settings=settings))
    return tuple(groups)


def _experts(model: Model) -> Experts | None:
    numbers = collected((expert.layer, expert.number) for expert in filter(None, map(parse_expert, model.weights)))
    return Experts({layer: max(own) + 1 for layer, own in numbers.items()}) if numbers else None


def _step(model: Model, name: str, like: Job | None, draft: ZeroDraft, counters: Counters) -> dict[str, Any]:
    """DeepSpeed's own Lion counts steps, though no update depends on them."""
    unset = dict.fromkeys(model.parameters[name].unset if name in model.parameters else ())
    if (table := draft.optimizer_of(name)).shown_by and not table.counts_steps:
        return unset
    step = steps_taken(model, name) if table.counts_steps else counters.step or 0
    scalars = model.parameters[name].scalars if table.scalars else {}
    others = {key: np.array(value, np.float32) for key, value in scalars.items()}
    # torch's AdamW makes a number into a tensor as it loads, unless Muon or the universal loader loads for it.
    is_tensor = isinstance(like.scalars.get(name, {}).get("step"), np.ndarray) if like else draft.given.universal
    return {"step": np.array(step, np.float32) if is_tensor or draft.optimizers else step, **others, **unset}


def _scheduler(counters: Counters, groups: Sequence[Group], like: Job | None) -> Mapping[str, Any] | None:
    """Without `--like`, a state that both DeepSpeed's own schedulers and torch's load."""
    schedule, rates = counters.schedule, [group.settings.get("lr") or 0.0 for group in groups]
    position, theirs = counters.position or 0, like.engine.get("lr_scheduler") if like else None
    state: dict[str, Any] = {"last_epoch": position, "_step_count": position + 1, "_last_lr": rates}
    state["lr_lambdas"] = [None] * len(rates)
    if schedule and schedule.peak_lr is not None:
        state["base_lrs"] = [peak_of_group(rate, max(rates), schedule.peak_lr, schedule) for rate in rates]
    state["last_batch_iteration"] = position - 1
    if like and like.trainer and "trainer_state.json" in like.trainer.files and theirs is None:
        return None
    if not isinstance(theirs, Mapping):
        # Any other than a LambdaLR has more state. `lr_lambdas` may be ours, which the job has saved again.
        own = as_pickled(counters.schedule_or_step.state_for(rates))
        if "_last_lr" not in own or ("lr_lambdas" in own and own.keys() <= {*state, *_OF_LAMBDA_LR}):
            return state
        theirs = state | own
    if "last_epoch" in theirs or "_schedulers" in theirs:
        peaks = state.get("base_lrs") or theirs.get("base_lrs") or rates
        theirs = scheduler_at(theirs, counters.schedule_or_step, peaks, rates)
    return {**theirs, **{key: value for key, value in state.items() if key in theirs and key != "lr_lambdas"}}
