"""Reads one folder of rank files: a model with its optimizer, scheduler and generators.

A trainer's other models and files are components of their own.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckpttool.containers.pickle.plain import plain
from ckpttool.containers.pickle.read import collector_paused
from ckpttool.containers.text import read_json
from ckpttool.containers.torch.tensors import storage_identity
from ckpttool.core.checkpoint import Checkpoint, by_key, updated_names
from ckpttool.core.findings import Code, Finding, some_of
from ckpttool.core.grouping import nested
from ckpttool.core.state import Part, Topology, TrainingState
from ckpttool.core.tensors import Kind, Role, Tensor
from ckpttool.engine.fetch import number, same_bits
from ckpttool.formats.base import Place, ReadOptions
from ckpttool.formats.common.agreement import disagreements
from ckpttool.formats.common.opaque import UNREAD_ENTRIES, Unknown, entries_of_ranks, other_entries
from ckpttool.formats.common.reading import Reading, stop_at
from ckpttool.formats.fsdp import EXTRA, HUGGING_FACE, MODEL, OPTIMIZER, STEP_FOLDER
from ckpttool.formats.fsdp.flat_parameters import recorded_units
from ckpttool.formats.fsdp.optimizer import Candidates, Optimizer, Packing, read_optimizer
from ckpttool.formats.fsdp.rank_files import RankFiles, open_ranks
from ckpttool.formats.fsdp.shares import SHARDED_TENSOR, Share, assembled
from ckpttool.formats.state_dict.flatten import flattened
from ckpttool.formats.state_dict.remainder import training_state
from ckpttool.formats.state_dict.ties import with_stored_head_tied
from ckpttool.mapping.architecture import Model
from ckpttool.mapping.ties import possible_tie
from ckpttool.storage.files import Folder

SCHEDULER = "lr_scheduler"
CONFIG = f"{HUGGING_FACE}/config.json"
_UNKNOWN_PADDING = "its flat parameters fit no wrapping of the model, so their padding is not known"


@dataclass(frozen=True)
class SavedModel:
    ranks: RankFiles
    version: int
    """Of FSDP: 1 or 2."""
    shares: Mapping[str, Share]
    """Rank 0's, by weight."""
    shards: int | None
    """Ranks that hold one copy of the model. None unless FSDP alone has placed the weights."""
    optimizer: Optimizer | None
    folder: Folder

    @property
    def scheduler(self) -> Any:
        return self.ranks.first.get(EXTRA, {}).get(SCHEDULER)

    @property
    def is_stateless(self) -> bool:
        return bool(self.optimizer and not self.optimizer.fields and Model({}, self.optimizer.parameters).is_stateless)

    @property
    def why_not_cut(self) -> str | None:
        """Says why the optimizer's state cannot be laid out anew, if it cannot."""
        if self.optimizer is None or self.version != 1 or self.is_stateless:
            return None
        if self.optimizer.packing is not Packing.FLAT and not self.optimizer.spans:
            return "the files do not settle how use_orig_params aligns the parameters, though convert --to dcp keeps it"
        return None if self.optimizer.names else _UNKNOWN_PADDING


@collector_paused()
def read(place: Place, options: ReadOptions) -> Checkpoint:
    folder, reading = place.folder, Reading(place.folder, options)
    ranks = open_ranks(reading)
    config_file = folder.find(CONFIG) or folder.find("config.json")
    config = read_json(config_file) if config_file else None
    by_weight = _by_weight(ranks.contents[MODEL])
    shares = {name: next(iter(held.values())) for name, held in by_weight.items()}
    weights = list(_weights(by_weight))
    units = recorded_units(ranks.first[MODEL])
    version = 1 if units or _is_fsdp1(ranks, shares) else 2
    counts = {s.cut and s.cut.shards for held in by_weight.values() for s in held.values() if s.wrapper} or {1}
    shards = counts.pop() if len(counts) == 1 else None

    optimizer = None
    if OPTIMIZER in ranks.contents:
        # On one shard FSDP1 saves plain tensors, and only names tell parameters from buffers.
        wrapped = {name for name, share in shares.items() if share.wrapper}
        owners = [w for w in weights if not w.alias_of and (w.name in wrapped if wrapped else w.is_parameter)]
        shapes = {weight.name: weight.shape for weight in weights if not weight.alias_of}
        model = Candidates(shapes, _orders([w.name for w in owners], config), units, version == 1, shards)
        optimizer = read_optimizer(ranks.contents[OPTIMIZER], model, options.param_order)
        if version == 1 and not wrapped and not optimizer.names:  # full weights beside a sharded optimizer
            optimizer = read_optimizer(ranks.contents[OPTIMIZER], replace(model, shards=ranks.world), None)
    moments = by_key(optimizer.tensors if optimizer else ())
    trained = updated_names(moments, optimizer.parameters if optimizer else {})
    held = optimizer.parameters.keys() if optimizer else trained
    kinds = dict.fromkeys(held, Kind.FROZEN) | dict.fromkeys(trained, Kind.TRAINED)
    weights = [replace(weight, kind=kinds.get(weight.alias_of or weight.name, weight.kind)) for weight in weights]
    tied = with_stored_head_tied(weights, trained, moments, options.resolve)

    schedulers = {path: plain(own.get(SCHEDULER), number) for path, own in ranks.contents.get(EXTRA, {}).items()}
    reading.findings += (*tied.findings, *disagreements("scheduler", schedulers))
    if optimizer:
        reading.findings += optimizer.findings
        others = [other_entries(own, ("state", "param_groups")) for own in ranks.contents[OPTIMIZER].values()]
        reading.unknown += (*entries_of_ranks("optimizer.", others, UNREAD_ENTRIES, Part.OPTIMIZER), *optimizer.unknown)
    reading.assume(*(optimizer.assumptions if optimizer else ()), tied.assumed)
    if options.resolve and (unequal := [w.name for w in weights if not w.is_parameter and _copies_differ(w)]):
        reading.assume(f"the ranks differ in the buffers {some_of(unequal)}; rank 0's are taken")
    reading.unknown += _unknown_entries(ranks, shares)
    reading.find_quantised(moments.values())
    reading.unresolved = tied.assumed is not None
    saved = SavedModel(ranks, version, shares, shards, optimizer, folder)
    tensors, state = [*tied.weights, *moments.values()], _training_state(saved, config)
    topology = Topology(dp=ranks.world if shards else None, ranks=ranks.world)
    return reading.checkpoint("fsdp", tensors, state, topology, version=str(version), native=saved)


def _training_state(model: SavedModel, config: Mapping[str, Any] | None) -> TrainingState:
    parameters = model.optimizer.parameters if model.optimizer else {}
    scheduler = training_state(flattened({SCHEDULER: model.scheduler or {}})).scheduler
    saved = model.ranks.contents.get(EXTRA, {}).values()
    first = model.ranks.first
    other = other_entries(first.get(EXTRA), (SCHEDULER, "rng")) | other_entries(first[MODEL], model.shares)
    # Only the folder's name records the trainer's step. PPO updates several times in each, and schedules once.
    named = STEP_FOLDER.fullmatch(model.folder.name) or STEP_FOLDER.fullmatch(model.folder.parent.name)
    updates = max((state.step for state in parameters.values() if state.step is not None), default=None)
    return TrainingState(
        step=int(named[1]) if named else number((scheduler or {}).get("last_epoch", updates)),
        parameters=parameters,
        scheduler=scheduler,
        rng={f"rank_{rank}": own["rng"] for rank, own in enumerate(saved) if own.get("rng")} or None,
        model_config=config,
        other=other,
        step_is_named=bool(named),
    )


def _unknown_entries(ranks: RankFiles, weights: Collection[str]) -> Iterator[Unknown]:
    of_modules = [other_entries(own, weights) for own in ranks.contents[MODEL].values()]
    yield from entries_of_ranks(f"{MODEL}.", of_modules, "a module saved extra state")
    of_job = [other_entries(own, (SCHEDULER, "rng")) for own in ranks.contents.get(EXTRA, {}).values()]
    yield from entries_of_ranks(f"{EXTRA}.", of_job, "the job saved state of its own")


def _by_weight(by_file: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Share]]:
    by_weight = nested((n, path, s) for path, own in by_file.items() for n, s in own.items() if isinstance(s, Share))
    lacking = {path: tuple(f"model/{name}" for name, held in by_weight.items() if path not in held) for path in by_file}
    stop_at(Finding(Code.TENSOR_MISSING, "lacks what other ranks hold", p, keys) for p, keys in lacking.items() if keys)
    return by_weight


def _weights(by_weight: Mapping[str, Mapping[str, Share]]) -> Iterator[Tensor]:
    """Weights that share their storage on every rank are tied, and the first name owns them."""
    sharded = any(share.wrapper for held in by_weight.values() for share in held.values())
    owners: dict[object, Tensor] = {}
    for name, held in by_weight.items():
        whole = assembled(f"model/{name}", held)
        weight = Tensor(Role.MODEL, name, whole.array, replicas=whole.replicas)
        if sharded and not weight.is_parameter and not any(share.wrapper for share in held.values()):
            weight = replace(weight, kind=Kind.BUFFER)
        storages = tuple(storage_identity(tile.array) for share in held.values() for tile in share.tiles)
        owner = owners.setdefault(storages or name, weight)
        yield weight if owner is weight else replace(owner, name=name, alias_of=owner.name, replicas=())


def _is_fsdp1(ranks: RankFiles, shares: Mapping[str, Share]) -> bool:
    if ranks.facts.get("FSDP_version") in (1, 2):
        return bool(ranks.facts["FSDP_version"] == 1)
    if any(share.wrapper == SHARDED_TENSOR for share in shares.values()):
        return True
    state = next(iter(ranks.contents[OPTIMIZER].values()))["state"] if OPTIMIZER in ranks.contents else {}
    moments = [value for fields in state.values() for value in fields.values() if isinstance(value, Share)]
    return bool(moments) and all(not share.wrapper and len(share.shape) == 1 for share in moments)


def _orders(names: list[str], config: Mapping[str, Any] | None) -> list[list[str]]:
    tie = possible_tie(names)
    if tie is None:
        return [names]
    tied = [name for name in names if name != tie.alias]
    return [tied, names] if config and config.get("tie_word_embeddings") else [names, tied]


def _copies_differ(buffer: Tensor) -> bool:
    copies = (copy.array for copy in buffer.replicas if copy.box == buffer.array.box)
    return not all(same_bits(buffer.array, copy) for copy in copies)
