"""Plans a nanotron checkpoint at another topology or version."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import cast

from msgspec import structs

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.tiling import concatenate
from ckpttool.core.arrays.views import split
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part, Topology
from ckpttool.core.tensors import Role
from ckpttool.formats.base import Place
from ckpttool.formats.common.shards import by_name
from ckpttool.formats.draft import Draft
from ckpttool.formats.nanotron import POINTER
from ckpttool.formats.nanotron.layout import versions
from ckpttool.formats.nanotron.layout.architecture import EMBEDDING, HEAD, Architecture, architecture_of
from ckpttool.formats.nanotron.layout.documents import STAGES, STEP, setting
from ckpttool.formats.nanotron.layout.job import Job, job_files
from ckpttool.formats.nanotron.layout.names import Grid, Naming, Rank
from ckpttool.formats.nanotron.layout.versions import NEW, OLD
from ckpttool.formats.nanotron.read.rank_state import LAMBDAS, RATES
from ckpttool.formats.nanotron.write import target
from ckpttool.formats.nanotron.write.target import NanotronDraft, ReshardSettings
from ckpttool.formats.plan import Fate, Outcome, Plan, Request, one_sided
from ckpttool.mapping.naming import rope_reordered
from ckpttool.training.batch import settled_batch
from ckpttool.training.vocabulary import MULTIPLE, repadded, resized


def plan(source: Checkpoint, place: Place, request: Request) -> Plan:
    draft = Draft.of(request, "nanotron", "nanotron", target.OPTIONS, ReshardSettings)
    request.refuse("a reshard of nanotron, which records its own model", "config", "family")
    job, like = _as_saved(source), draft.like(Job, "nanotron")
    if request.like and (odd := one_sided(source.role(Role.MODEL), request.like.role(Role.MODEL), "has")):
        raise UsageError(f"--like holds another model: {odd}")
    ours, theirs = ((side or source).state.model_config or {} for side in (source, request.like))
    changes = {key: value for key, value in theirs.items() if value != ours.get(key)}
    interleaved, tokens = (draft.settle(key, like=changes.get(key)) for key in ("rope_interleaved", "vocab_size"))
    model = _known_architecture(job)
    version = draft.settle("version", like=like and setting(like.metadata, "version"), source=job.version)
    job = _in_rope_order(job, model, version, interleaved, draft)
    if version != job.version:
        job = _in_version(job, version, draft)
    job = _on_grid(job, model, target.target_grid(request, job.grid), tokens, draft)
    if job.metas:
        draft.outcomes.setdefault(Part.DATA, Outcome(Fate.KEPT))
    return planned(job, model, draft, in_run_folder=place.run is not None)


def planned(job: Job, model: Architecture | None, draft: NanotronDraft, in_run_folder: bool) -> Plan:
    """The launch settings also go into `config.yaml`."""
    launch, grid = draft.launch, job.grid
    dtypes = Counter(roles[Role.MODEL].dtype.name for roles in job.arrays.values())
    if setting(job.run_config, "model.dtype") not in (None, dtype := dtypes.most_common(1)[0][0]):
        launch["model.dtype"] = dtype
    if job.run_config:
        config = target.with_settings(job.run_config, {"model.model_config": job.model_config})
        job = replace(job, run_config=target.with_settings(config, launch))
    files, home = list(job_files(job)), ""
    if in_run_folder:
        home = str(job.metas.get(STEP) or 0)
        files = [replace(file, path=f"{home}/{file.path}") for file in files]
        files.append(OutputFile.text(POINTER, home, commits=True))
    if not job.has_moments:  # nanotron cannot resume from an optimizer that is absent or has not made a step
        launch["model.init_method.path"] = f"<destination>/{home}".rstrip("/")
    topology = Topology(tp=grid.tp, pp=grid.pp, dp=grid.dp, zero_stage=int(grid.zero) if job.trained else None)
    draft.assume(*target.known_limits(job, model))
    return draft.plan(files, topology, home)


def _as_saved(source: Checkpoint) -> Job:
    """Returns the saved job with the source's values, less the parts that `--weights-only` has taken away."""
    parts, saved = source.parts, cast(Job, source.native)
    if Part.OPTIMIZER in parts and saved.obstacle:
        raise UnsupportedError(saved.obstacle)
    return replace(
        saved,
        arrays=by_name(source.tensors.values()),
        trained=saved.trained if Part.OPTIMIZER in parts else {},
        scheduler=saved.scheduler if Part.SCHEDULER in parts else None,
        random=saved.random if Part.RNG in parts else {},
    )


def _known_architecture(job: Job) -> Architecture | None:
    """Our table may lay the model out anew only if it gives the very layout that is stored."""
    if not (model := architecture_of(job.model_config)):
        return None
    expected = replace(job, arrangement=model.arranged(job.grid.tp, job.grid.pp))
    same_order = all(expected.held(Rank(pp, 0, tp)) == list(names) for (pp, tp), names in job.arrangement.held.items())
    return model if same_order and expected.arrangement.weights == job.arrangement.weights else None


def _required(model: Architecture | None, change: str) -> Architecture:
    if model is None:
        cause = "this model is not laid out as nanotron's own Llama or Qwen2"
        raise UnsupportedError(f"cannot change {change}: {cause}. --dp and --zero-stage work for any model")
    return model


def _changed(job: Job, names: Collection[str], change: Callable[[Array], Array], draft: NanotronDraft, how: str) -> Job:
    """Changes each parameter whose name has one of `names` in it. Masters and moments follow their weight."""
    for part in (Part.WEIGHTS, Part.OPTIMIZER) if job.trained else (Part.WEIGHTS,):
        draft.remapped(part, how)
    chosen = (name for name in job.arrays if any(part in name for part in names))
    changed = {name: {role: change(array) for role, array in job.arrays[name].items()} for name in chosen}
    return replace(job, arrays={**job.arrays, **changed})


def _reordered(model: Architecture, interleave: bool, qkv: Array) -> Array:
    turned, values = split(qkv, [n * model.head_size for n in (model.heads + model.kv_heads, model.kv_heads)])
    return concatenate([rope_reordered(turned, model.head_size, interleave), values])


def _in_rope_order(
    job: Job, model: Architecture | None, version: str, wanted: bool | None, draft: NanotronDraft
) -> Job:
    stored = bool(job.model_config.get("rope_interleaved", True))
    if version == OLD and wanted is False:
        raise UsageError(f"RoPE is always interleaved in nanotron {OLD}; add --set version={NEW}")
    if (wanted := version == OLD or wanted) is None or wanted == stored:
        return job
    model = _required(model, "the RoPE order")
    how = f"q and k rows are reordered for RoPE that is {'' if wanted else 'not '}interleaved"
    job = _changed(job, [".attn.qkv_proj."], partial(_reordered, model, wanted), draft, how)
    if version != OLD:
        draft.launch["model.model_config.rope_interleaved"] = wanted
    return replace(job, model_config={**job.model_config, "rope_interleaved": wanted})


def _in_version(job: Job, version: str, draft: NanotronDraft) -> Job:
    if version not in versions.VERSIONS:
        raise UsageError(f"cannot write version {version} from another; --set version={OLD} or {NEW}")
    job = _as_old(job, draft) if version == OLD else _as_new(job, draft)
    scheduler = job.scheduler and {**job.scheduler, LAMBDAS: [None if version == OLD else {}]}
    if scheduler:
        draft.remapped(Part.SCHEDULER, "one file for all ranks" if version == OLD else "a rate for each parameter")
    return replace(
        job,
        version=version,
        naming=Naming(shared_scheduler=version == OLD),
        group_per_parameter=version == NEW,
        trained={name: replace(own, group=versions.group_in(version, own.group)) for name, own in job.trained.items()},
        scheduler=scheduler,
    )


def _as_old(job: Job, draft: NanotronDraft) -> Job:
    model_config = versions.old_model_config(job.model_config)
    versions.require_one_group({name: own.group for name, own in job.trained.items()})
    if (job.metadata or {}).get("cp", 1) != 1:
        draft.assume(f"nanotron {OLD} has no context parallelism")
    if (stages := len(job.metas.get(STAGES) or ())) > 1:
        how = f"it keeps the total of all {stages}, and skips that many samples of one dataset"
        draft.remapped(Part.DATA, f"{OLD} has no data stages: {how}")
    metadata, stage = job.metadata and versions.old_metadata(job.metadata), job.metas.get("last_stage_idx") or 0
    run_config = job.run_config and versions.old_run_config(job.run_config, stage, draft.assume)
    return replace(job, model_config=model_config, metadata=metadata, run_config=run_config)


def _as_new(job: Job, draft: NanotronDraft) -> Job:
    model_config = versions.with_implied_settings(job.model_config)
    if "rope_interleaved" in model_config:  # the default of 1.5 is the opposite of what 1.2 does
        draft.launch["model.model_config.rope_interleaved"] = model_config["rope_interleaved"]
    length = draft.settle("sequence_length", source=job.settings.tokens.sequence_length)
    metadata = job.metadata and versions.new_metadata(job.metadata, length, versions.dataset_name(job.run_config))
    if job.metas and not job.metas.get(STAGES):
        draft.remapped(Part.DATA, "one data stage, which starts at step 1")
    run_config = job.run_config and versions.new_run_config(job.run_config)
    return replace(job, model_config=model_config, metadata=metadata, run_config=run_config)


def _on_grid(job: Job, model: Architecture | None, grid: Grid, tokens: int | None, draft: NanotronDraft) -> Job:
    old, config = job.grid, job.settings
    if model or (grid.tp, grid.pp) != (old.tp, old.pp):
        job = _rearranged(job, _required(model, "TP or PP"), grid, tokens, draft)
    elif tokens or draft.given.make_vocab_size_divisible_by:
        _required(model, "the vocabulary")
    if job.scheduler and not job.trained and not (model and all(len(job.scheduler[key]) == 1 for key in RATES)):
        draft.dropped("without the optimizer, its rates have no parameters", Part.SCHEDULER)
        job = replace(job, scheduler=None)

    draft.launch |= target.grid_settings(grid, config.parallelism)
    if job.trained or draft.request.zero_stage is not None:
        draft.launch["optimizer.zero_stage"] = int(grid.zero)
    if job.trained or config.batch:
        draft.launch |= target.batch_settings(draft, settled_batch(draft, config.batch, None), config, grid)
    if job.random and (grid.tp, grid.pp, grid.dp) != (old.tp, old.pp, old.dp):
        draft.remapped(Part.RNG, "each rank has a copy of an old rank's state; nanotron's trainer reads none of them")
        sources = {r: job.random[Rank(r.pp % old.pp, r.dp % old.dp, r.tp % old.tp)] for r in grid.ranks()}
        job = replace(job, random=sources)
    return replace(job, grid=grid, metadata=job.metadata and {**job.metadata, "tp": grid.tp, "dp": grid.dp})


def _rearranged(job: Job, model: Architecture, grid: Grid, tokens: int | None, draft: NanotronDraft) -> Job:
    """The saved configuration has the padded vocabulary as its size, so a job started from it pads no less."""
    multiple = draft.settle(MULTIPLE, source=job.settings.make_vocab_size_divisible_by) or 1
    rows = repadded(draft, model.vocab, tokens or model.vocab, multiple, grid.tp, draft.request.allows_loss("vocab"))
    if rows != model.vocab:
        how = f"{model.vocab} vocabulary rows become {rows}"
        job = _changed(job, (EMBEDDING, HEAD), lambda table: resized(table, rows), draft, how)
        model = structs.replace(model, vocab=rows)
        job = replace(job, model_config={**job.model_config, "vocab_size": rows})
    target.require_fit(model, grid)
    draft.launch |= {"model.model_config.vocab_size": rows, "model.make_vocab_size_divisible_by": multiple}
    return replace(job, arrangement=model.arranged(grid.tp, grid.pp))
