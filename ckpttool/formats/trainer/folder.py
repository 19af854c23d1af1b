"""Plans a Trainer's folder: one back end's files, and around them those that every back end needs."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ckpttool.containers.torch.write import torch_file
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UsageError
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part
from ckpttool.formats import hf, trainer
from ckpttool.formats.base import Origin
from ckpttool.formats.common.own_names import target_config, under_target_names
from ckpttool.formats.common.trainer_files import ARGUMENTS, STATE, rng_copies
from ckpttool.formats.common.translation import neutral_model, translated, with_untranslated
from ckpttool.formats.deepspeed.layout.job import Job
from ckpttool.formats.deepspeed.write.settings import ConvertSettings
from ckpttool.formats.hf.translator import json_file
from ckpttool.formats.plan import Fate, Outcome, Plan, Request
from ckpttool.formats.trainer.back_ends import BACK_ENDS, Run
from ckpttool.formats.trainer.batch import PER_DEVICE, Batch
from ckpttool.formats.trainer.optimizer import groups_and_scheduler
from ckpttool.formats.trainer.saved import SCALER, SCHEDULER, TrainerSave
from ckpttool.mapping.architecture import Model
from ckpttool.mapping.in_memory import as_trained, in_memory
from ckpttool.training.counters import Counters
from ckpttool.training.groups import with_idle_state
from ckpttool.training.optimizers.factors import spread
from ckpttool.training.settings import Settings

_INTERVALS = ("logging_steps", "eval_steps", "save_steps")
# The rest of a GradScaler's state, at torch's defaults.
_SCALER = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 2000, "_growth_tracker": 0}


class _Target(Settings, frozen=True):
    trainer: bool | None = None


def for_trainer(source: Checkpoint, request: Request) -> tuple[bool, Request]:
    """Whether a Trainer is to resume the output, and the request without the setting that says so."""
    if request.to not in BACK_ENDS:
        return False, request
    is_named = request.to == trainer.NAME
    wanted = is_named or _Target.decode(request.settings).trainer
    if not is_named:
        request = replace(request, settings={k: v for k, v in request.settings.items() if k != "trainer"})
    resumes = Model(source.tensors, source.state.parameters).has_optimizer_state
    if wanted and not resumes:
        raise UsageError("a Trainer's folder needs optimizer state; --to hf or --to peft writes the weights alone")
    if wanted is not None:
        return wanted, request
    # The Trainer runs neither a pipeline nor deepspeed.moe layers.
    degrees = (request.pp or len(request.pp_layout or (1,))) * (request.ep or 1)
    zero = ConvertSettings.decode(request.settings)
    is_beyond = degrees > 1 or zero.pipeline or zero.moe
    return resumes and not is_beyond and bool(TrainerSave.of(request.like or source).files), request


def lay_out(source: Checkpoint, origin: Origin, title: str, request: Request) -> Plan:
    """Translates a run. A Trainer's own files go along outside the neutral form, so what they hold is not lost."""
    # Its groups and its arguments describe the whole model, so a part of that starts a folder of its own.
    save = TrainerSave(source, {}) if request.takes_a_part else TrainerSave.of(source, request.revision)
    is_own = bool(save.files)
    if request.revision.samples:
        raise UsageError("a Trainer finds its place in the data from the step, so only --step moves it")
    model = _own_model(save, request) if is_own else neutral_model(origin.names, spread(source), request)
    whole = translated(source, model, origin.counts, title, request, partial(plan, save=save), is_own)
    return with_untranslated(whole, source, carried=("trainer_state",) if is_own else ())


def _own_model(save: TrainerSave, request: Request) -> Model:
    """All of a Trainer's back ends hold the same model, so no family is needed."""
    source, config = save.checkpoint, save.checkpoint.state.model_config or {}
    model = as_trained(Model(source.tensors, source.state.parameters), config)
    unused = request.not_needed("a Trainer's tensors keep their names", "family") if (request.tp or 1) == 1 else []
    model = in_memory(model, request.config or config, save.json("adapter_config.json"))
    return replace(model, assumptions=(*model.assumptions, *unused))


def plan(model: Model, counters: Counters, request: Request, save: TrainerSave) -> Plan:
    back_end, config = BACK_ENDS[request.to or ""], request.config
    if request.resize_vocab and not config:
        config = save.checkpoint.state.model_config
    like = TrainerSave.of(request.like) if request.like else None
    if not save.files:
        config = target_config(model, request)
        model = replace(under_target_names(model, request), architecture=None)
        request = replace(request, config=config)
    groups, scheduler, assumed = groups_and_scheduler(model, counters, save, like, not back_end.wraps_optimizer)
    model = model if request.to == trainer.NAME else with_idle_state(model)
    step, batch = counters.step or 0, _batch(save, like, counters)
    wanted = ConvertSettings.decode(request.settings).global_batch_size
    if counters.consumed_samples is None and batch.total:
        counters = replace(counters, consumed_samples=step * batch.total)
    counters = replace(counters, global_batch=batch.total)
    inner = back_end.plan(Run(model, groups, counters, batch, save), request)

    dp, ranks = inner.topology.dp or 1, inner.topology.ranks or 1
    launch = replace(batch, total=wanted or batch.total).launch(dp)
    progress, assumptions = _progress(save, like, step, launch.get(PER_DEVICE))
    files = [
        *_documents(save, config, request),
        *rng_copies(save.generators, ranks),
        *(() if back_end.wraps_optimizer else _scaler(save, counters)),
        # Without this file the Trainer loads no optimizer either, and does not say so.
        torch_file(SCHEDULER, scheduler),
        *inner.files,
        OutputFile.text(STATE, json.dumps(progress, indent=2, sort_keys=True) + "\n", commits=True),
    ]
    # A Trainer's place follows from its step, whatever DeepSpeed has counted at an earlier batch size.
    place = (step - request.revision.steps) * (batch.total or 0) if save.files else counters.consumed_samples
    outcomes = {**inner.outcomes, Part.DATA: batch.data_position(step, dp, wanted, place)}
    outcomes |= _generators(len(save.generators), ranks)
    if SCHEDULER in save.files:
        outcomes[Part.SCHEDULER] = Outcome(Fate.KEPT)
    told = (*model.assumptions, *inner.assumptions, *assumed, *assumptions)
    return replace(inner, files=files, outcomes=outcomes, assumptions=told, launch={**inner.launch, **launch})


def after_reshard(source: Checkpoint, resharded: Plan) -> Plan:
    """Says what becomes of a Trainer's place in the data, if the new ranks cannot share its global batch."""
    save, dp = TrainerSave.of(source), resharded.topology.dp
    if not (save.files and dp and source.state.step and (batch := Batch.of(save)).changes_at(dp)):
        return resharded
    return replace(resharded, outcomes={Part.DATA: batch.data_position(source.state.step, dp), **resharded.outcomes})


def _batch(save: TrainerSave, like: TrainerSave | None, counters: Counters) -> Batch:
    if save.files:
        return Batch.of(save)
    theirs = Batch.of(like) if like else Batch()
    return Batch(counters.batch or theirs.total, theirs.per_device)


def _progress(
    save: TrainerSave, like: TrainerSave | None, step: int, per_device: int | None
) -> tuple[dict[str, Any], list[str]]:
    """`trainer_state.json`. The job takes its intervals from it, and at its next save looks up each callback there."""
    progress, assumptions = save.json(STATE), []
    if not progress:
        theirs = like.json(STATE) if like else {}
        callbacks = {**(theirs.get("stateful_callbacks") or {}), "TrainerControl": {}}
        states = {name: _at_start(state) for name, state in callbacks.items()}
        progress = {"global_step": step, "stateful_callbacks": states}
        progress |= {key: theirs[key] for key in _INTERVALS if key in theirs}
        if not theirs:
            assumptions.append(f"the job logs and saves every 500 steps, unless {STATE} is given {_INTERVALS}")
    progress["global_step"] = step
    if per_device:
        progress["train_batch_size"] = per_device
    else:
        assumptions.append(f"where the Trainer takes {PER_DEVICE} from {STATE} (transformers 4), set it there too")
    return progress, assumptions


def _at_start(callback: Any) -> Any:
    """A callback's settings without what it has counted. Several of one class are a list."""
    if isinstance(callback, list):
        return list(map(_at_start, callback))
    return {"args": callback.get("args", {}), "attributes": {}}


def _documents(save: TrainerSave, config: Mapping[str, Any] | None, request: Request) -> Iterator[OutputFile]:
    """Not DeepSpeed's scripts, nor an index of weight files that are not written again."""
    documents = (name for name in save.files if hf.is_document(name) and not re.search(r"^zero_to_|\.index\.", name))
    own = {name: save.files[name] for name in (ARGUMENTS, *documents) if name in save.files}
    copied = {**request.tokenizer_files, **own}
    if config:
        copied.pop(hf.CONFIG, None)
    elif hf.CONFIG not in copied:  # alone, this file marks a model folder that has lost its config
        copied.pop("generation_config.json", None)
    yield from (OutputFile.copy(name, file) for name, file in copied.items())
    if config:
        yield replace(json_file(hf.CONFIG, config), commits=False)


def _scaler(save: TrainerSave, counters: Counters) -> Iterator[OutputFile]:
    if SCALER in save.files:
        yield OutputFile.copy(SCALER, save.files[SCALER])
    elif save.files and isinstance(save.checkpoint.native, Job) and counters.loss_scale:
        yield torch_file(SCALER, {"scale": counters.loss_scale, **_SCALER})


def _generators(saved: int, ranks: int) -> dict[Part, Outcome]:
    if saved in (0, ranks):
        return {Part.RNG: Outcome(Fate.KEPT)} if saved else {}
    # One process saves its device's generator, and each of several saves a list of them.
    lost = "; a GPU's generator starts anew" if 1 in (saved, ranks) else ""
    return {Part.RNG: Outcome(Fate.REMAPPED, f"rank r takes the state of rank r % {saved}{lost}")}
