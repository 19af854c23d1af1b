"""Translates Megatron runs to and from the neutral form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from msgspec import structs

from ckpttool.containers.pickle.inert import instance, named
from ckpttool.containers.pickle.plain import plain
from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, dtype_named
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import OtherOptimizerError, UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role
from ckpttool.formats.common.neutral import require_family, with_masters
from ckpttool.formats.common.opaque import other_entries
from ckpttool.formats.common.shards import by_role
from ckpttool.formats.draft import Draft
from ckpttool.formats.megatron import RELEASE, RUN_CONFIG, step_folder_name
from ckpttool.formats.megatron.convert.architecture import architecture_of, spelled_out, untranslated
from ckpttool.formats.megatron.convert.arguments import epsilon_notes, model_arguments
from ckpttool.formats.megatron.convert.bridge import bridge_config, frozen_parts, provider_of
from ckpttool.formats.megatron.convert.command_line import command_line
from ckpttool.formats.megatron.convert.pairs import are_pairs, in_pair, in_whole_layer
from ckpttool.formats.megatron.convert.training import training_of
from ckpttool.formats.megatron.layout.engine_layers import LOCAL, norm_names
from ckpttool.formats.megatron.layout.grid import Grid
from ckpttool.formats.megatron.layout.job import Job, arguments
from ckpttool.formats.megatron.layout.objects import idle_extra_states
from ckpttool.formats.megatron.layout.optimizer import unusual_optimizer
from ckpttool.formats.megatron.layout.parameters import (
    HEAD,
    LANGUAGE,
    VISION,
    Parameter,
    describe,
    hybrid_pattern,
    stacks_of,
)
from ckpttool.formats.megatron.layout.settings import BatchSizes, Settings, merged_settings, model_config
from ckpttool.formats.megatron.layout.switches import ARGUMENTS, unmatched
from ckpttool.formats.megatron.read.from_fsdp import as_torch_dist
from ckpttool.formats.megatron.read.fsdp import FSDP_DIALECTS
from ckpttool.formats.megatron.write import options
from ckpttool.formats.megatron.write.options import ConvertSettings, StartSettings
from ckpttool.formats.megatron.write.writer import job_files
from ckpttool.formats.plan import Plan, Request
from ckpttool.mapping.architecture import EMBEDDING, Architecture, Model, dimensions_of
from ckpttool.mapping.blocks import ZERO_CENTRED
from ckpttool.mapping.catalog import shipped
from ckpttool.mapping.centring import recentred
from ckpttool.mapping.hf_config import family_of, given_architecture, number_in
from ckpttool.mapping.naming import Naming
from ckpttool.mapping.translate import from_neutral, renamed, to_neutral
from ckpttool.mapping.wrappers import unwrapped
from ckpttool.training.counters import Counters
from ckpttool.training.groups import optimized_names, with_level_steps
from ckpttool.training.schedules import Schedule
from ckpttool.training.vocabulary import MULTIPLE, keeping_multiple

_USUAL_MULTIPLE = 128
_TOWERS = {"vision_tower", "siglip_tower"}
_CENTRING = ARGUMENTS["blocks"][ZERO_CENTRED]["shown_by"]
_DROPOUTS = {
    "hidden_dropout": ("hidden_dropout", "resid_pdrop"),
    "attention_dropout": ("attention_dropout", "attn_pdrop"),
}
# What `--like` saved about its own progress says nothing of this run.
_PROGRESS = ("iteration", "curr_iteration", "consumed_valid_samples", "skipped_train_samples")


def _naming() -> Naming:
    return shipped("megatron").namings["megatron"]


def model_of(source: Checkpoint, request: Request) -> Model:
    source = as_torch_dist(source)
    if request.to:
        _require_known_optimizer(source)
    if source.dialect in FSDP_DIALECTS:
        cause = f"Megatron's {source.dialect} format is read and not converted"
        raise UnsupportedError(f"{cause}; --to safetensors exports it")
    if isinstance(source.native, Job) and source.native.unjoined:
        raise UnsupportedError(f"the model is not whole: {source.native.unjoined}")
    stored = Model(source.tensors, source.state.parameters)
    stored = renamed(stored, unwrapped)
    config = source.state.model_config or {}
    if "num_attention_heads" in config:
        architecture = architecture_of(config)
    elif request.config is not None:
        architecture = given_architecture(request.config or {}, request.catalog)
    else:
        return replace(stored, assumptions=("the source records no model, so tensors keep their names",))
    if architecture.blocks.keys() & _TOWERS:
        stored = renamed(stored, lambda name: name.removeprefix(LANGUAGE))
    stored, architecture = _with_whole_layers(stored, architecture, config)
    if config.get("untie_embeddings_and_output_weights") and HEAD not in stored.weights:
        raise UnsupportedError(f"the model lacks {HEAD}, and its args do not tie that to the embedding")
    shapes = {name: (weight.dtype, weight.shape) for name, weight in stored.weights.items()}
    gated = any(parameter.gated for parameter in describe(shapes, frozenset(), {}).values())
    is_interleaved = bool(config.get("rotary_interleaved") and architecture.rope_theta)
    naming = structs.replace(_naming(), interleaved_rope=is_interleaved)
    try:
        model = to_neutral(stored, naming, architecture, ["gated" if gated else "ungated"])
        if request.to and architecture.blocks.keys() - {ZERO_CENTRED}:
            family_of(model, request.catalog)
    except (UnsupportedError, UsageError) as error:
        if names := unmatched(config):
            raise UnsupportedError(f"{error}. The job has {spelled_out(names, config)}") from error
        raise
    notes = epsilon_notes(architecture, dimensions_of(model)) if request.to != "megatron" else ()
    return replace(model, assumptions=(*model.assumptions, *notes))


def _with_whole_layers(stored: Model, architecture: Architecture, config: Settings) -> tuple[Model, Architecture]:
    """A hybrid model without Mamba in which mixers and MLPs alternate is an ordinary one, with half the layers."""
    spec = ".".join(map(str, config.get("spec") or ()))
    if hybrid_pattern(config) and spec and not spec.startswith("megatron.core."):
        stored = replace(stored, assumptions=(f"the layers of {spec} are taken to compute what Megatron's own do",))
    if architecture.no_rope_layers or architecture.full_layers or not are_pairs(stored.weights):
        return stored, architecture
    others = {name: own for name, own in architecture.blocks.items() if name != "single_blocks"}
    return renamed(stored, in_whole_layer), replace(architecture, blocks=others)


def _require_known_optimizer(source: Checkpoint) -> None:
    """Another one may keep the same slots as one that has a table."""
    roles = {tensor.role for tensor in source.tensors.values() if tensor.is_optimizer_state}
    # Masters that no optimizer holds are only weights.
    job, has_state = source.native, roles if source.state.parameters else roles - {Role.MASTER}
    if (
        has_state
        and isinstance(job, Job)
        and job.optimizer
        and (name := unusual_optimizer(job.optimizer, job.settings))
    ):
        raise OtherOptimizerError(
            f"the optimizer is {name}, whose state is not converted; --weights-only leaves it out"
        )


def counters_of(source: Checkpoint) -> Counters:
    state, sizes = source.state, BatchSizes.of(source.native.settings)
    batch, saved = sizes.global_batch_size, state.scheduler
    schedule = None
    if batch and isinstance(saved, dict) and "num_steps" in saved:
        style = saved.get("lr_decay_style")
        schedule = Schedule(
            position=int(saved["num_steps"] // batch),
            peak_lr=saved.get("max_lr"),
            min_lr=saved.get("min_lr"),
            warmup_steps=round(saved.get("lr_warmup_steps", 0) / batch),
            total_steps=round(saved.get("lr_decay_steps", 0) / batch) or None,
            decay=style if style in ("constant", "linear", "cosine") else None,
        )
    return Counters(state.step, schedule, state.consumed_samples, batch, sizes.seq_length, state.loss_scale)


def plan(model: Model, counters: Counters, request: Request) -> Plan:
    draft = options.draft_for(request, ConvertSettings)
    architecture = require_family(model, "Megatron")
    like, size, resumes = draft.like(Job, "Megatron"), dimensions_of(model), model.has_optimizer_state
    model, dtype = _in_precision(model, draft, like) if resumes else _weights_alone(model, draft.given)
    if like and "num_attention_heads" in like.settings:
        model = recentred(model, any(map(like.settings.get, _CENTRING)))
    launch = draft.launch
    launch |= model_arguments(require_family(model, "Megatron"), size) | _dropouts(draft, architecture, like)
    stored = _under_stored_names(with_level_steps(model), launch)
    draft.assume(*stored.assumptions, *epsilon_notes(architecture, size))
    shapes = {name: (weight.dtype, weight.shape) for name, weight in stored.weights.items()}
    parameters = describe(shapes, stacks_of(shapes, launch), {})
    if like:
        _require_same_model(parameters, launch, like)

    launch |= {"bf16": dtype is BFLOAT16, "fp16": dtype is FLOAT16} | ({} if resumes else {"finetune": True})
    if counters.sequence_length:
        launch["seq_length"] = counters.sequence_length
    common: dict[str, Any] = {"checkpoint_version": 3.0}
    if counters.step is not None or resumes:
        common["iteration"] = counters.step or 0
    optimizer, consumed = None, None
    if resumes:
        optimizer, scheduler, consumed = training_of(draft, stored, parameters, counters, dtype is FLOAT16)
        common |= {"opt_param_scheduler": scheduler, "num_floating_point_operations_so_far": 0}
    else:  # padding matters only to a run that goes on
        draft.request = replace(draft.request, allow_loss=request.allow_loss | {"vocab"})
    real = draft.settle("vocab_size", source=architecture.vocab or size.rows)
    args = _arguments(like, draft, dtype, real, size.rows) | launch
    if consumed is not None:
        args["consumed_train_samples"] = consumed
    args.pop("finetune", None)
    args.pop("layernorm_epsilon", None)  # 0.21's name for `norm_epsilon`, in what `--like` saved
    common["args"] = instance("argparse", "Namespace", args)
    objects, config = idle_extra_states(parameters.values()), bridge_config(args, dtype, size.features, launch)
    if resumes and size.features & _TOWERS:
        config["model"] |= frozen_parts(optimized_names(stored))
    job = Job(common, merged_settings(args, None), Grid(), parameters, optimizer, objects, {}, config)
    folder = step_folder_name(str(common.get("iteration", RELEASE)))
    if not (draft.given.make_vocab_size_divisible_by or (like and like.settings.get(MULTIPLE))):
        # With no padding rule of the job's own, take one that keeps the rows as they are, or else adds fewest.
        multiple = keeping_multiple(size.rows, request.tp or 1, real, _USUAL_MULTIPLE) or 1
        draft.given = structs.replace(draft.given, make_vocab_size_divisible_by=multiple)
    if not (like or architecture.hf_config):
        draft.assume("the source records no dropout, so the job has none")
    provider = provider_of(size.features)
    if has_flags := not (provider.get("alone") or launch.keys() & ARGUMENTS["without_flag"]):
        draft.assume("to the command line add --load, the data, the tokenizer's files and the length of the run")
    else:
        builder = f"Megatron Bridge's {provider['class'].rpartition('.')[2]} builds it from {RUN_CONFIG}"
        draft.assume(f"no command line of Megatron-LM describes this model; {builder}")
        if draft.given.use_precision_aware_optimizer and draft.given.store_param_remainders is None and not like:
            draft.assume("the job keeps whole masters, as Bridge does by default; see --set store_param_remainders")
            draft.given = structs.replace(draft.given, store_param_remainders=False)
    files, target = job_files(replace(job, for_both_layers=True), by_role(stored.tensors.values()), draft, folder, {})
    draft.outcomes.pop(Part.OPTIMIZER, None)
    if has_flags:
        launch["command_line"] = command_line(launch, target)
    return draft.plan(files, target.grid.topology, folder)


def _under_stored_names(model: Model, settings: Settings) -> Model:
    """Gives the norms the names of local layers, from which the writer starts."""
    features = dimensions_of(model).features
    stored = from_neutral(model, _naming(), [] if "ungated" in features else ["gated"], with_tied_head=False)
    stored = renamed(stored, {name: own[LOCAL] for name, own in norm_names(stored.weights, settings).items()})
    stored = renamed(stored, in_pair) if provider_of(features).get("pairs") else stored
    prefix = LANGUAGE if features & _TOWERS else ""
    return renamed(stored, lambda name: name if name.startswith(VISION) else prefix + name)


def _dropouts(draft: Draft[ConvertSettings], architecture: Architecture, like: Job | None) -> dict[str, float]:
    """Megatron's default for both is 0.1, which few models were trained with."""
    config, theirs = architecture.hf_config or {}, like.settings if like else {}
    own = {name: number_in(config, keys) for name, keys in _DROPOUTS.items()}
    return {n: float(draft.settle(n, like=theirs.get(n), source=own[n], default=0)) for n in _DROPOUTS}


def _weights_alone(model: Model, given: ConvertSettings) -> tuple[Model, DType]:
    """They keep their type, since Megatron casts as it loads."""
    for key in sorted(given.stated().keys() - StartSettings.keys_by_field().values()):
        remedy = "--dtype sets the type of the weights" if key == "params_dtype" else "give it to the job instead"
        raise UsageError(f"--set {key} does not apply to weights without optimizer state; {remedy}")
    return model, model.weights[EMBEDDING].dtype


def _in_precision(model: Model, draft: Draft[ConvertSettings], like: Job | None) -> tuple[Model, DType]:
    draft.adopt_optimizer(model, mixes=True)
    own, name, asked = model.weights[EMBEDDING].dtype, draft.given.params_dtype, draft.request.dtype
    if name and asked not in (None, dtype_named(name)):
        raise UsageError(f"--dtype {asked} contradicts --set params_dtype={name}")
    if asked not in (None, BFLOAT16, FLOAT16, FLOAT32):
        raise UsageError(f"--dtype {asked}: Megatron trains in bfloat16, float16 or float32")
    asked = dtype_named(name) if name else asked
    dtype = asked or draft.weight_dtype(own, next(iter(like.parameters.values())).dtype if like else None)
    if dtype is not own and not asked:
        masters = "float32 masters that keep the source's values"
        draft.assume(f"the job trains in {dtype}, with {masters}; see --set params_dtype")
    return with_masters(model, dtype), dtype


def _require_same_model(parameters: dict[str, Parameter], launch: Settings, like: Job) -> None:
    def shapes(own: Mapping[str, Parameter]) -> set[tuple[str, tuple[int, ...]]]:
        # The vocabulary's padding and the name of one norm may differ.
        return {(unwrapped(p.name), p.shape[p.is_vocabulary :]) for p in own.values() if "norm" not in p.leaf}

    if differing := sorted({name for name, _ in shapes(parameters) ^ shapes(like.parameters)}):
        raise UsageError(f"--like holds another model: the two differ in {some_of(differing)}")
    theirs = model_config(like.settings, None) or {}
    # The centring of norms is converted, and every other block must be the source's.
    compared = (n for n in unmatched(theirs) if n in ARGUMENTS["model"] and n not in _CENTRING)
    if names := untranslated(theirs) or [name for name in compared if plain(launch.get(name)) != theirs[name]]:
        raise UsageError(f"--like computes another model, with {spelled_out(names, like.settings)}")


def _arguments(like: Job | None, draft: Draft[ConvertSettings], dtype: DType, real: int, rows: int) -> dict[str, Any]:
    """Those of a job on one rank, whose padding rule gives the rows that the source has."""
    inherited = arguments(like.common) if like else {}
    args = other_entries(inherited, (*ARGUMENTS["model"], *unmatched(inherited), *_PROGRESS, "group_query_attention"))
    args |= draft.given.stated(["tokenizer_type", "add_position_embedding"])
    if args.get("tokenizer_type") == "NullTokenizer":
        args.setdefault("null_tokenizer_eod_id", None)  # so that `vocab_size` counts the end-of-document token
    return args | {
        # RoPE ignores this, but a job stops if its own value is another.
        "add_position_embedding": args.get("add_position_embedding", True),
        "params_dtype": named("torch", dtype.name),
        "optimizer": draft.launch.get("optimizer", draft.words.name),
        "transformer_impl": "transformer_engine",
        "tensor_model_parallel_size": 1,
        "ckpt_format": "torch_dist",
        "vocab_size": real,
        MULTIPLE: rows,
    }
