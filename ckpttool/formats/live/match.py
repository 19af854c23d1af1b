"""Finds what a source has for each key of a job: under the same key, under another, or by way of the neutral form."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.grouping import grouped
from ckpttool.core.state import Part, Topology
from ckpttool.core.tensors import Role
from ckpttool.formats.base import Origin
from ckpttool.formats.common.dcp_store.grid import EVERYWHERE, Mesh
from ckpttool.formats.common.neutral import without_masters
from ckpttool.formats.common.own_names import under_target_names
from ckpttool.formats.common.translation import neutral_model, translated
from ckpttool.formats.dcp.convert.rekey import NotOnlyKeysError, Value, rekeyed
from ckpttool.formats.dcp.convert.template import TORCHTITAN, Template, template_of
from ckpttool.formats.dcp.convert.titan import into_titan
from ckpttool.formats.dcp.convert.translator import TitanSettings, counter_values, groups_of, optimizer_entries
from ckpttool.formats.dcp.read.reader import Native, StoredKey
from ckpttool.formats.draft import Draft
from ckpttool.formats.live.job import BLANK, Job, is_setting, lists_members
from ckpttool.formats.plan import Fate, Plan, Request
from ckpttool.formats.state_dict.flatten import flattened, joined, opened
from ckpttool.formats.state_dict.optimizer import split_path
from ckpttool.formats.state_dict.remainder import is_scheduler, owning_rank
from ckpttool.mapping.architecture import Model
from ckpttool.mapping.lora import as_saved, bare, in_base
from ckpttool.mapping.wrappers import unwrapped
from ckpttool.training.counters import Counters
from ckpttool.training.optimizers.factors import spread
from ckpttool.training.settings import Settings

_JOB = "the job"


@dataclass(frozen=True)
class Match:
    contents: Mapping[str, Any]
    """A lazy array or an unpickled value, for each key of the job that the source fills."""
    unexpected: Mapping[str, bool]
    """The source's keys that nothing takes. True for a part of a model or an optimizer of which the job takes some."""
    assumptions: tuple[str, ...] = ()
    launch: Mapping[str, Any] = field(default_factory=dict)


def matched(source: Checkpoint, origin: Origin, job: Job, request: Request, allows_gaps: bool = False) -> Match:
    """`allows_gaps` says that the job expects keys on one side only, so that its model may be another."""
    request = replace(request, like=job.like, to=job.like.dialect or job.like.format)
    match = _of_any_model(source, origin, job, request, allows_gaps)
    return replace(match, contents={key: own for key, own in match.contents.items() if own is not BLANK})


def _of_any_model(source: Checkpoint, origin: Origin, job: Job, request: Request, allows_gaps: bool) -> Match:
    try:
        return _of_one_model(source, origin, job, request)
    except (UsageError, UnsupportedError):
        with suppress(UsageError, UnsupportedError):
            if (match := _of_near_model(source, origin, job, request)) and (allows_gaps or _is_whole(match, job)):
                return match
        raise


def _of_one_model(source: Checkpoint, origin: Origin, job: Job, request: Request) -> Match:
    """Tries the plainest way first. A job that loads its own DCP checkpoint gets what `dcp.load` would give it."""
    if not _is_dcp(source):
        return _translated(source, origin, job, request)
    stored = _stored(source)
    same = _match(source, job, {key: stored[key] for key in job.keys if key in stored})
    if len(same.contents) == len(job.keys) and _has_same_groups(same, job) and not request.settings:
        return same
    with suppress(NotOnlyKeysError):
        if not (request.settings or job.has_numbers or job.blank_groups):
            return _rekeyed(source, job, request, stored)
    try:
        return _translated(source, origin, job, request)
    except (UsageError, UnsupportedError):
        # A model that has gained or lost a few weights is best told by its keys.
        ours, theirs = ({key.key for key in side.values() if key.weight} for side in (stored, job.keys))
        is_near = ours != theirs and len(ours & theirs) * 2 > min(len(ours), len(theirs))
        if request.settings or not (is_near or (job.has_numbers and _has_same_groups(same, job))):
            raise
        return same


def _of_near_model(source: Checkpoint, origin: Origin, job: Job, request: Request) -> Match | None:
    """Serves a job that has most of the source's weights, or the reverse: one with adapters, or with another head."""
    taken = _wanted_of(source, replace(job, has_optimizer=False))
    origin.format.admit(taken, origin, request)
    model = without_masters(neutral_model(origin.names, taken, request))
    weights, wanted = under_target_names(model, replace(request, like=None)).weights, job.like.role(Role.MODEL)
    ours, theirs = (grouped(side, _plain_name) for side in (weights, wanted))
    pairs = {own[0]: ours[name][0] for name, own in theirs.items() if len(own) == 1 == len(ours.get(name, ()))}
    is_same = set(map(unwrapped, weights)) == set(map(unwrapped, wanted))
    if is_same or len(pairs) * 2 <= min(len(weights), len(wanted)):
        return None
    # Under `modules_to_save` the job has a weight several times, and a base gives it to all. An adapter has only one.
    is_base = all(bare(name) == unwrapped(name) for name in weights)
    found = {name: ours.get(_plain_name(name.replace(".original_module.", ".")), ()) for name in wanted if is_base}
    names = {name: own[0] for name, own in found.items() if len(own) == 1} | pairs
    contents = {name: weights[names[key.weight]].array for name, key in job.keys.items() if key.weight in names}
    if len(weights) == len(pairs) < len(wanted):
        # The optimizer can follow too if the job adds only frozen weights, as the base under an adapter.
        like = replace(job.like, tensors={key: t for key, t in job.like.tensors.items() if t.name in pairs})
        with suppress(UsageError, UnsupportedError):
            if not any(key.parameter in wanted and key.parameter not in pairs for key in job.keys.values()):
                match = _translated(source, origin, replace(job, like=like), replace(request, like=like))
                return replace(match, contents={**contents, **match.contents})
    if request.settings:
        return None
    used = {weights[name].array for name in names.values()}  # a tied head is taken with its embedding
    unexpected = {name: True for name, weight in weights.items() if weight.array not in used}
    unexpected |= {"optimizer": job.has_optimizer} if Part.OPTIMIZER in source.parts else {}
    note = "the job's model is not the source's, so the weights follow by their names, and no optimizer does"
    return _with_loose_state(Match(contents, unexpected, (*source.assumptions, *model.assumptions, note)), source, job)


def _plain_name(name: str) -> str:
    return as_saved(in_base(bare(name)))


def _is_whole(match: Match, job: Job) -> bool:
    return job.keys.keys() <= match.contents.keys() and not any(match.unexpected.values())


def _is_dcp(source: Checkpoint) -> bool:
    return isinstance(source.native, Native) and bool(source.native.stores)


def _stored(source: Checkpoint) -> dict[str, StoredKey]:
    """Leaves out what ranks saved differently under one key: no rank of the new job can tell which is its own."""
    keys: Iterable[StoredKey] = source.native.keys
    return {key.key: key for key in keys if not (_is_loose(key) and key.store.differs_by_rank(key.key))}


def _is_loose(key: StoredKey) -> bool:
    return key.weight is None and not is_setting(key.path)


def _content(own: StoredKey | Value, source: Checkpoint) -> Any:
    if isinstance(own, Value):
        return own.value
    return tensor.array if (tensor := source.tensors.get(own.tensor or "")) else own.content


def _match(source: Checkpoint, job: Job, found: Mapping[str, StoredKey | Value], notes: Iterable[str] = ()) -> Match:
    contents = {key: _content(own, source) for key, own in found.items()}
    used = {own.key for own in found.values() if isinstance(own, StoredKey)}
    regrouped = any(isinstance(own, Value) for own in found.values())
    left = [key for key in source.native.keys if key.key not in used]
    for key in [key for key in left if not key.is_tensor and key.key not in job.keys]:
        # Older torch stores a dict without tensors as one value.
        inner = {joined(path): value for path, value in opened({(key.key,): key.content}).items()}
        if (taken := inner.keys() & job.keys.keys() - contents.keys()) or (regrouped and _is_in_group(key)):
            contents |= {name: inner[name] for name in sorted(taken)}
            left.remove(key)
    has_weights, tops = bool(job.like.role(Role.MODEL)), {key.path[0] for key in job.keys.values()}

    def matters(key: StoredKey) -> bool:
        if key.weight is not None:
            return has_weights
        return job.has_optimizer if key.parameter else owning_rank(key.path) is not None and key.path[0] in tops

    return Match(contents, {key.key: matters(key) for key in left}, tuple(notes))


def _is_in_group(key: StoredKey) -> bool:
    return bool((parts := split_path(key.path)) and parts[1] == "param_groups")


def _has_same_groups(match: Match, job: Job) -> bool:
    """`dcp.load` would give the job's first group the members of the source's, whatever they are."""
    members = (key for key in job.keys.values() if lists_members(key.path) and key.key not in job.blank_groups)
    return all(set(match.contents.get(key.key, key.content)) == set(key.content) for key in members)


def _rekeyed(source: Checkpoint, job: Job, request: Request, stored: Mapping[str, StoredKey]) -> Match:
    draft = Draft.of(replace(request, allow_loss=frozenset({"all"})), _JOB, "torch", (), Settings)
    found = rekeyed(source, list(stored.values()), job.like, draft)
    own = {key.key: content for key, content in found.items() if job.keys.get(key.key) == key}
    return _match(source, job, own, (note for note in draft.assumptions if "does not record" in note))


def _loose_state(source: Checkpoint) -> dict[str, Any]:
    """Returns what belongs to no model and no optimizer, under the source's own names."""
    if _is_dcp(source):
        return {key: _content(own, source) for key, own in _stored(source).items() if _is_loose(own)}
    loose = {key: own for key, own in source.state.loose.items() if not str(key).startswith("param_groups.")}
    extras = {name: tensor.array for name, tensor in source.role(Role.EXTRA).items()}
    return {joined(path): value for path, value in flattened(loose).items()} | extras


def _with_loose_state(match: Match, source: Checkpoint, job: Job) -> Match:
    """Such state follows only by its key."""
    loose = _loose_state(source)
    contents = dict(match.contents)
    contents |= {key: loose[key] for key, own in job.keys.items() if key in loose and _is_loose(own)}
    unexpected = {**match.unexpected, **{key: False for key in loose if key not in contents}}
    return replace(match, contents=contents, unexpected=unexpected)


def _translated(source: Checkpoint, origin: Origin, job: Job, request: Request) -> Match:
    """Serves a job that names, fuses or groups its parameters otherwise."""
    if job.blank_groups:
        raise UsageError(
            f"{job.blank_groups[0]} lists no parameters, so the job's optimizer cannot be matched with the source's; "
            "take its state dict from torch.distributed.checkpoint.state_dict.get_state_dict"
        )
    if job.has_numbers:
        raise UsageError(
            "the job's optimizer has numbers for names, so its state cannot be matched with the source's; "
            "take it from torch.distributed.checkpoint.state_dict.get_state_dict"
        )
    taken = _wanted_of(source, job)
    origin.format.admit(taken, origin, request)
    contents, unexpected = dict[str, Any](), dict[str, bool]()

    def lay_out(model: Model, counters: Counters, request: Request) -> Plan:
        return _lay_out(model, counters, request, job, contents, unexpected)

    plan = translated(taken, neutral_model(origin.names, spread(taken), request), origin.counts, _JOB, request, lay_out)
    schedule = plan.outcomes.get(Part.SCHEDULER)
    loses_schedule = schedule and schedule.fate is Fate.DROPPED and not request.allows_loss(Part.SCHEDULER.value)
    if schedule and loses_schedule and any(is_scheduler(key.path) for key in job.keys.values()):
        raise UsageError(f"{schedule.note}; --allow-loss scheduler puts the job's scheduler at the source's step")
    notes = ["the job has no optimizer, so the source's is left out"] * (Part.OPTIMIZER in source.parts)
    match = Match(contents, unexpected, (*plan.assumptions, *(() if job.has_optimizer else notes)), plan.launch)
    return _with_loose_state(match, source, job)


def _wanted_of(source: Checkpoint, job: Job) -> Checkpoint:
    """Masters stay even without an optimizer, since they are the job's weights."""
    tensors = {key: tensor for key, tensor in source.tensors.items() if tensor.role != Role.EXTRA}
    opaque = tuple(state for state in source.opaque if state.part in (Part.WEIGHTS, Part.OPTIMIZER))
    if job.has_optimizer:
        return replace(source, tensors=tensors, opaque=opaque)
    tensors = {key: tensor for key, tensor in tensors.items() if tensor.role in (Role.MODEL, Role.MASTER)}
    opaque = tuple(state for state in opaque if state.part is Part.WEIGHTS)
    return replace(source, tensors=tensors, opaque=opaque, state=replace(source.state, parameters={}))


def _without_blanks(template: Template) -> Template:
    """Blanks tell no peak rate, nor the groups of a flattened optimizer, which only show in its settings."""
    fields = dict(template.group_fields or {})
    if not any(value is BLANK for value in fields.values()):
        return template
    fields |= {"initial_lr": None} if fields.get("initial_lr") is BLANK else {}
    return replace(template, group_fields=fields, groups=None if template.flat_optimizer else template.groups)


def _lay_out(
    model: Model, counters: Counters, request: Request, job: Job, contents: dict[str, Any], unexpected: dict[str, bool]
) -> Plan:
    """Does what a conversion to DCP does, and fills `contents` where that makes files."""
    titan = job.like.dialect is not None
    draft = Draft.of(request, _JOB, job.like.dialect or "torch", (), TitanSettings)
    template = _without_blanks(template_of(job.like, TORCHTITAN if titan else Template()))
    model = draft.masters_as_weights(model, _JOB)
    model, words = into_titan(model, draft) if titan else (under_target_names(model, request), None)
    draft.assumptions[:0] = model.assumptions
    weights = model.weights
    contents |= {name: weights[key.weight].array for name, key in job.keys.items() if key.weight in weights}
    values = {} if counters.step is None else {template.step: counters.step}
    if model.has_optimizer_state:
        counters = replace(counters, sequence_length=draft.settle("sequence_length", source=counters.sequence_length))
        groups, scheduled = groups_of(draft, model, counters, template, words)
        values = counter_values(counters, scheduled, template, titan, Mesh(1, job.dp, 1, 1))
        for path, content, _ in optimizer_entries(model, groups, template, dict.fromkeys(weights, EVERYWHERE)):
            values[path] = content
            if content is not None and joined(path) not in job.keys and (split_path(path) or "??")[1] == "state":
                unexpected[joined(path)] = True
    contents |= {key: value for path, value in values.items() if (key := joined(path)) in job.keys}
    told = {"samples to skip": counters.consumed_samples, "global batch": counters.global_batch}
    draft.launch |= {name: value for name, value in told.items() if value}
    return draft.plan((), Topology())
