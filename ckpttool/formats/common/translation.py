"""Translates a run from one framework to another, by way of the neutral form."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import OtherOptimizerError, UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role
from ckpttool.engine.fetch import number
from ckpttool.formats.common.neutral import Translator, require_family
from ckpttool.formats.common.opaque import other_entries
from ckpttool.formats.plan import Fate, Outcome, Plan, Request
from ckpttool.mapping.architecture import EMBEDDING, Architecture, Model, whole_scaling
from ckpttool.mapping.blocks import ZERO_CENTRED, blocks
from ckpttool.mapping.hf_config import given_architecture
from ckpttool.mapping.mtp import MTP_KEY, without_mtp
from ckpttool.training.counters import Counters
from ckpttool.training.optimizers.builtin import BOOKKEEPING, ON_IN_ADAMW, SWITCHES
from ckpttool.training.optimizers.registry import optimizer_with
from ckpttool.training.optimizers.state import has_lost_its_state
from ckpttool.training.settings import Settings

_MUST_AGREE = ("heads", "kv_heads", "head_dim", "rope_theta", "norm_eps")
_COMPUTATION = ("activation", "no_rope_layers", "sliding_window", "full_layers", "experts_per_token", "norm_topk")
_OWN_LOADER = "the source's dataloader state means nothing to another framework"
_MAY_LACK = ("max_positions", "norm_eps", "token_ids")


class _Layers(Settings, frozen=True):
    """Every target of a translation takes this key."""

    mtp: bool | None = None


def neutral_model(names: Translator, source: Checkpoint, request: Request) -> Model:
    """Reads the model through the format whose names it has, and completes its settings from `--config`."""
    leaves_mtp_out = _Layers.decode(request.settings).mtp is False
    # Where their names show them, they need not even be understood.
    lean = replace(source, tensors=without_mtp(source.tensors)) if leaves_mtp_out else source
    model = names.model_of(lean, request)
    if leaves_mtp_out and model.architecture:
        tensors = without_mtp(model.tensors)
        had_any = len(tensors) < len(model.tensors) or len(lean.tensors) < len(source.tensors)
        notes = (*model.assumptions, "the MTP layers are left out" if had_any else "the model has no MTP layers")
        model = replace(model, tensors=tensors, parameters=without_mtp(model.parameters), assumptions=notes)
    if model.architecture is None or model.architecture.hf_config or request.config is None:
        return model
    return replace(model, architecture=_completed(model.architecture, model.weights[EMBEDDING].shape[0], request))


def _completed(own: Architecture, rows: int, request: Request) -> Architecture:
    """`--config` adds what a run's own settings lack, such as the real vocabulary. It may not contradict them."""
    given = given_architecture(request.config or {}, request.catalog)
    for name in _MUST_AGREE:
        if getattr(own, name) not in (None, getattr(given, name)):
            raise UsageError(f"--config gives {name} {getattr(given, name)}, and the run used {getattr(own, name)}")
    if given.vocab and given.vocab > rows:
        raise UsageError(f"--config gives a vocabulary of {given.vocab}, and the embedding has {rows} rows")
    lacking = {name: getattr(given, name) for name in _MAY_LACK if not getattr(own, name)}
    completed = replace(own, **lacking, vocab=given.vocab or own.vocab)
    # Only a config that computes what the run computed may stand for it, and so name its family.
    names = _COMPUTATION if completed.experts_per_token or not given.blocks else _COMPUTATION[:-2]
    same = all(getattr(completed, name) == getattr(given, name) for name in names)
    return replace(completed, hf_config=given.hf_config) if same and _same_blocks(completed, given) else completed


def _same_blocks(own: Architecture, given: Architecture) -> bool:
    """The tensors show the sizes of the blocks that have any, and the centring of norms is converted."""
    told = own.blocks.keys() ^ given.blocks.keys()
    differing = (blocks()[name] for name in told if name != ZERO_CENTRED and not blocks()[name].tensors)
    return (
        not any(block.base is None or own.experts_per_token for block in differing)
        and all(given.settings.get(key, value) == value for key, value in own.settings.items() if value is not None)
        and whole_scaling(own.rope_scaling) == whole_scaling(given.rope_scaling)
    )


def require_understood(source: Checkpoint, request: Request, same_format: bool) -> None:
    """Refuses state that is not understood: it cannot be cut anew, nor given another framework's names."""
    for state in source.opaque:
        keeps_codes = state.is_decoded and request.coder.library
        if not (keeps_codes or (state.portable and (same_format or state.part is None))):
            what = f"the {state.part.label}" if state.part else "some state"
            raise (OtherOptimizerError if state.part is Part.OPTIMIZER else UnsupportedError)(
                f"{what} is not understood, so it cannot follow: {state.reason} ({some_of(state.keys, 2)}). "
                "convert --weights-only takes the weights without it"
            )


def translated(
    source: Checkpoint,
    model: Model,
    counts: Translator,
    target: str,
    request: Request,
    lay_out: Callable[[Model, Counters, Request], Plan],
    copies_state: bool = False,
) -> Plan:
    """Lays a neutral model out, and marks as dropped what the neutral form does not carry.

    With `copies_state` the target takes the source's own files along, so it knows better what it keeps.
    """
    if extras := [key for key, tensor in model.tensors.items() if tensor.role == Role.EXTRA]:
        if not request.allows_loss("all"):
            raise UnsupportedError(f"{target} has no place for {some_of(extras)}; --allow-loss all drops them")
        kept = {key: tensor for key, tensor in model.tensors.items() if tensor.role != Role.EXTRA}
        model = replace(model, tensors=kept, assumptions=(*model.assumptions, f"left out: {some_of(extras)}"))
    if MTP_KEY in request.settings:
        require_family(model, f"--set {MTP_KEY}")
    request = replace(request, settings=other_entries(request.settings, [MTP_KEY]), taken_settings=(MTP_KEY,))
    counters = counts.counters_of(source) if Part.OPTIMIZER in source.parts else Counters(step=source.state.step)
    plan = lay_out(model, replace(counters, global_batch=request.revision.batch or counters.global_batch), request)

    is_edit = request.takes_a_part or (request.edits_run and request.to == source.format)
    lost = {Part.RNG: "this edit does not carry it over" if is_edit else "the frameworks keep different generators"}
    if counters.consumed_samples is None:
        lost[Part.DATA] = _OWN_LOADER
    if counters.schedule is None:
        lost[Part.SCHEDULER] = "the position of the source's scheduler is not understood"
    outcomes = {part: Outcome(Fate.DROPPED, why) for part, why in lost.items() if part in source.parts}
    if copies_state:
        outcomes = {part: outcome for part, outcome in outcomes.items() if part not in plan.outcomes}
        outcomes |= {Part.DATA: Outcome(Fate.DROPPED, _OWN_LOADER)} if source.state.has_dataloader else {}
    if has_lost_its_state(source):
        outcomes[Part.OPTIMIZER] = Outcome(Fate.DROPPED, f"it has settings but no moments at step {source.state.step}")
    assumptions = (*source.assumptions, *model.assumptions, *plan.assumptions)
    return replace(plan, outcomes={**plan.outcomes, **outcomes}, assumptions=assumptions)


def with_untranslated(plan: Plan, source: Checkpoint, carried: tuple[str, ...] = ()) -> Plan:
    """Names the source's other state, which a job that resumes will not have. `carried` are prefixes of its keys."""
    own = [
        key for key, value in source.state.other.items() if value and not key.startswith(("param_groups.", *carried))
    ]
    notes = [f"the new job does not need the source's {some_of(own)}"] if own else []
    return replace(plan, assumptions=(*plan.assumptions, *notes, *_own_settings(source)))


def _own_settings(source: Checkpoint) -> list[str]:
    """Names the hyperparameters that are not as in a plain AdamW, and that the new job may not get from its files."""
    groups = ((key, value) for key, value in source.state.other.items() if key.startswith("param_groups."))
    settings = ((key.rpartition(".")[2], number(value)) for key, value in groups)
    states = source.state.parameters.values()
    carried = {key for state in states for key in state.settings} | BOOKKEEPING
    own = {key: value for key, value in settings if key not in carried and bool(value) != (key in ON_IN_ADAMW)}
    # Only torch's own optimizers read these from a checkpoint.
    own |= {key: value for state in states for key, value in state.settings.items() if key in SWITCHES}
    shown = filter(None, (optimizer_with((), name) for name in {state.optimizer for state in states} if name))
    words = (
        (table, table.frameworks.get(source.dialect or "") or table.frameworks.get(source.format)) for table in shown
    )
    traits = [f"the source's {table.name} {own.traits}" for table, own in words if own and own.traits]
    return [f"the source's optimizer has {own}, which the new job must set itself"] * bool(own) + traits
