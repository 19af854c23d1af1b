"""Translates nanotron to and from other frameworks."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.core.arrays.dtypes import BFLOAT16
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role
from ckpttool.formats.common.neutral import require_family, target_rows, with_masters, with_rows, without_masters
from ckpttool.formats.common.shards import by_name
from ckpttool.formats.draft import Draft
from ckpttool.formats.nanotron.convert import training
from ckpttool.formats.nanotron.convert.model_config import naming_for, native_config, needs_qwen2, neutral_architecture
from ckpttool.formats.nanotron.layout import architecture, versions
from ckpttool.formats.nanotron.layout.documents import SAMPLES, STAGES, STEP, Document, setting
from ckpttool.formats.nanotron.layout.job import Job
from ckpttool.formats.nanotron.layout.names import Grid, Naming
from ckpttool.formats.nanotron.layout.versions import NEW, OLD
from ckpttool.formats.nanotron.schema import RunConfig
from ckpttool.formats.nanotron.write import target
from ckpttool.formats.nanotron.write.target import ConvertSettings
from ckpttool.formats.nanotron.write.writer import planned
from ckpttool.formats.plan import Plan, Request
from ckpttool.mapping.architecture import EMBEDDING, Model, dimensions_of
from ckpttool.mapping.translate import from_neutral, to_neutral
from ckpttool.training.batch import consumed_samples, settled_batch
from ckpttool.training.counters import Counters
from ckpttool.training.optimizers.registry import slot_roles
from ckpttool.training.settings import Settings
from ckpttool.training.vocabulary import MULTIPLE, padded_rows

# A job that has one of these wrong may load the checkpoint all the same.
_EASILY_MISSED = ("is_qwen2_config", "vocab_size", "rope_interleaved", "rope_theta", "rms_norm_eps", "no_rope_layer")


def model_of(source: Checkpoint, request: Request) -> Model:
    stored, config = Model(source.tensors, source.state.parameters), source.state.model_config or {}
    if not (layout := architecture.architecture_of(config)):
        return replace(stored, assumptions=("the model is not nanotron's Llama or Qwen2, so tensors keep their names",))
    if not layout.tied and architecture.HEAD not in stored.weights:
        raise UnsupportedError(f"the model lacks {architecture.HEAD}, and its config does not tie that")
    return to_neutral(stored, naming_for(config), neutral_architecture(config))


def counters_of(source: Checkpoint) -> Counters:
    saved: Job = source.native
    config, stages = saved.settings, saved.metas.get(STAGES)
    return Counters(
        step=source.state.step,
        schedule=training.schedule_of(saved),
        consumed_samples=source.state.consumed_samples,
        global_batch=config.batch,
        sequence_length=config.tokens.sequence_length or (stages and stages[-1].get("sequence_length")),
    )


def plan(model: Model, counters: Counters, request: Request) -> Plan:
    draft = Draft.of(request, "nanotron", "nanotron", target.OPTIONS, ConvertSettings)
    require_family(model, "nanotron")
    like, say = draft.like(Job, "nanotron"), f"the checkpoint version (nanotron 0.4 from PyPI needs {OLD})"
    version = draft.settle("version", like=like and setting(like.metadata, "version"), default=NEW, say=say)
    if version not in versions.VERSIONS:
        raise UsageError(f"--like is of version {version}, which cannot be written; --set version={OLD} or {NEW}")
    grid, resumes = target.target_grid(request, Grid(1, 1, 1)), bool(slot_roles(model.tensors))
    if resumes:
        draft.adopt_optimizer(model)
        training.require_all_trained(model, draft.optimizer.roles)
        model = _in_precision(model, draft)
    else:
        why = "nanotron loads it only together with the optimizer's moments"
        draft.dropped(why, Part.OPTIMIZER, Part.SCHEDULER, Part.DATA)
    model = _with_vocabulary(model, grid, like, draft)
    config = _model_config(model, version, like, draft)
    draft.assume(*model.assumptions)
    stored = from_neutral(model, naming_for(config), with_tied_head=False)
    layout = architecture.architecture_of(config)
    assert layout is not None
    target.require_fit(layout, grid)
    job = Job(
        version=version,
        grid=grid,
        naming=Naming(shared_scheduler=version == OLD),
        group_per_parameter=version == NEW,
        arrangement=layout.arranged(grid.tp, grid.pp),
        arrays=_arrays(stored, resumes),
        trained=training.trained_parameters(draft, stored, counters, version, like) if resumes else {},
        model_config=config,
    )
    return planned(_with_progress(job, counters, like, draft), layout, draft, in_run_folder=resumes)


def _in_precision(model: Model, draft: Draft[ConvertSettings]) -> Model:
    like = draft.request.like
    has_masters = bool(like.role(Role.MASTER)) if like and like.state.parameters else None
    if not draft.settle("accumulate_grad_in_fp32", like=has_masters, default=True):
        if any(tensor.role == Role.MASTER for tensor in model.tensors.values()):
            draft.assume("the job keeps no masters, so they become its weights, in float32")
        return without_masters(model)
    own = model.weights[EMBEDDING].dtype
    theirs = like.get(Role.MODEL, architecture.EMBEDDING) if like else None
    dtype = draft.request.dtype or draft.weight_dtype(own, theirs.dtype if theirs else None)
    if dtype is not own:
        draft.remapped(Part.WEIGHTS, f"{dtype} weights are rounded from float32 masters, which keep every bit")
    return with_masters(model, dtype)


def _with_vocabulary(model: Model, grid: Grid, like: Job | None, draft: Draft[ConvertSettings]) -> Model:
    multiple = draft.settle(MULTIPLE, like=like and like.settings.make_vocab_size_divisible_by) or 1
    theirs = like and like.model_config.get("vocab_size")
    size = draft.settle("vocab_size", like=theirs, source=target_rows(model, draft.request))
    stored, rows = model.weights[EMBEDDING].shape[0], padded_rows(size, multiple, grid.tp)
    if rows != stored:
        draft.remapped(Part.WEIGHTS, f"{stored} vocabulary rows become {rows}")
    draft.launch["model.make_vocab_size_divisible_by"] = multiple
    return with_rows(model, rows, draft.request, f"keep them with --set vocab_size={stored}")


def _model_config(model: Model, version: str, like: Job | None, draft: Draft[ConvertSettings]) -> Document:
    assert model.architecture is not None
    size, theirs = dimensions_of(model), (like and like.model_config) or None
    chosen = draft.settle("model_class", like=theirs and ("qwen2" if theirs.get("is_qwen2_config") else "llama"))
    if chosen == "llama" and needs_qwen2(size):
        lacks = "biases, experts, sliding window or layers without RoPE"
        raise UsageError(f"nanotron's Llama has no {lacks}; its Qwen2 has")
    if version == OLD and draft.given.rope_interleaved is False:
        raise UsageError(f"RoPE is always interleaved in nanotron {OLD}")
    of_like = naming_for(theirs).interleaved_rope if theirs else None
    interleaved = version == OLD or draft.settle("rope_interleaved", like=of_like, default=False)
    qwen2 = chosen == "qwen2" or needs_qwen2(size)
    config = native_config(model.architecture, size, qwen2, interleaved, draft.assumptions)
    if not chosen:
        draft.assume(f"the model is nanotron's {'Qwen2' if qwen2 else 'Llama'}, which sets the parameter order")
    if theirs:
        if not size.intermediate:  # no layer is dense, but the stages are cut by this width all the same
            config["intermediate_size"] = theirs.get("intermediate_size", config["intermediate_size"])
        _require_same_model(config, versions.with_implied_settings(theirs))
    config = versions.old_model_config(config) if version == OLD else config
    draft.launch |= {f"model.model_config.{key}": config[key] for key in _EASILY_MISSED if key in config}
    return config


def _require_same_model(ours: Document, theirs: Document) -> None:
    sizes = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    for key in (*sizes, "tie_word_embeddings", "rope_theta", "hidden_act"):
        if theirs.get(key) not in (None, ours[key]):
            raise UsageError(f"--like holds another model: its {key} is {theirs[key]}, and the source's {ours[key]}")


def _arrays(stored: Model, resumes: bool) -> dict[str, dict[str, Array]]:
    arrays = by_name(tensor for tensor in stored.tensors.values() if resumes or tensor.role == Role.MODEL)
    for name, roles in arrays.items():
        if name.endswith(".router.weight") and Role.MASTER in roles:  # nanotron routes in float32
            roles[Role.MODEL] = roles[Role.MASTER]
    return arrays


def _with_progress(job: Job, counters: Counters, like: Job | None, draft: Draft[ConvertSettings]) -> Job:
    """Add the counters, the scheduler and a `config.yaml`."""
    theirs = like.run_config if like else None
    their, step = RunConfig.of(theirs), counters.step or max((own.step or 0 for own in job.trained.values()), default=0)
    length = draft.settle(
        "sequence_length",
        like=their.tokens.sequence_length,
        source=counters.sequence_length or None,
        default=job.model_config["max_position_embeddings"],
        say="the length of the job's sequences" * bool(job.trained),
    )
    draft.launch |= target.grid_settings(job.grid, their.parallelism)
    samples = 0
    if job.trained:
        samples = _samples(job.grid, replace(counters, step=step), their, draft)
        draft.launch |= {"tokens.sequence_length": length, "optimizer.zero_stage": int(job.grid.zero)}
        draft.launch |= training.optimizer_settings(job, draft.words)
        if their.learning_rate_scheduler is None:
            peak = draft.launch[f"{training.SCHEDULER}.learning_rate"]
            shape = training.schedule_settings(counters.schedule, peak, draft)
            draft.launch |= {f"{training.SCHEDULER}.{key}": value for key, value in shape.items()}
        position = counters.schedule.position if counters.schedule else step
        draft.remapped(Part.OPTIMIZER, "one parameter group" + " for each parameter" * job.group_per_parameter)
        if counters.schedule:
            draft.remapped(Part.SCHEDULER, f"a LambdaLR at step {position}")
        if counters.loss_scale not in (None, 1):
            draft.assume(f"nanotron does not scale the loss, so the scale of {counters.loss_scale} is left out")
        job = replace(job, scheduler=training.scheduler_state(job.trained, position, job.version))

    metadata = {"version": OLD, "tp": job.grid.tp, "dp": job.grid.dp, "metas": {STEP: step, SAMPLES: samples}}
    if job.version == NEW:
        metadata = versions.new_metadata(metadata, length, versions.dataset_name(theirs))
    config = _run_config(job, theirs, counters, draft)
    config = target.with_settings(config, {"general.step": step, f"general.{SAMPLES}": samples})
    return replace(job, metadata=metadata, run_config=config)


def _samples(grid: Grid, counters: Counters, like: RunConfig, draft: Draft[Settings]) -> int:
    """Also settles the batch."""
    total = settled_batch(draft, counters.batch, like.batch)
    draft.launch |= target.batch_settings(draft, total, like, grid)
    if counters.consumed_samples is not None:
        draft.remapped(Part.DATA, f"{counters.consumed_samples} samples are skipped in the job's own data order")
    if (samples := consumed_samples(draft, counters, total)) is None:
        draft.assume("the source counts no samples, so the data starts anew; --set global_batch_size derives them")
    return samples or 0


def _run_config(job: Job, theirs: Document | None, counters: Counters, draft: Draft[ConvertSettings]) -> Document:
    """That of `--like`, or else the sections that the launch settings fill."""
    if theirs:
        if job.version == NEW:
            return versions.new_run_config(theirs)
        return versions.old_run_config(theirs, 0, draft.assume) if STAGES in theirs else theirs
    config: Document = {
        "general": {"project": "converted"},
        "parallelism": {},
        "model": {"dtype": BFLOAT16.name, "init_method": {"std": job.model_config["initializer_range"]}},
        "tokenizer": {},
    }
    if not job.trained:
        return config
    adam = {"torch_adam_is_fused": True}
    config["optimizer"] = {"clip_grad": None, "learning_rate_scheduler": {}}
    config["optimizer"] |= adam if job.version == OLD else {"optimizer_factory": {"name": draft.words.name, **adam}}
    if "tokens.micro_batch_size" in draft.launch:
        config["tokens"] = {"train_steps": (counters.schedule and counters.schedule.total_steps) or counters.step or 0}
    draft.assume("config.yaml lacks the job's data, clipping and length; --like takes all settings from the job")
    return config
