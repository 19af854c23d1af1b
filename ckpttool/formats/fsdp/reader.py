"""Read one model's rank files. A trainer's other models and files are components of their own."""

from __future__ import annotations

from dataclasses import dataclass

from ckpttool.containers.pickle.read import collector_paused
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.state import Topology, TrainingState
from ckpttool.engine.fetch import number
from ckpttool.formats.base import Place, ReadOptions
from ckpttool.formats.common.opaque import other_entries
from ckpttool.formats.common.reading import Reading
from ckpttool.formats.fsdp import ACTOR, EXTRA, HUGGING_FACE, MODEL, STEP_FOLDER
from ckpttool.formats.fsdp.model import SCHEDULER, SavedModel, read_model
from ckpttool.formats.state_dict.flatten import flattened
from ckpttool.formats.state_dict.remainder import training_state
from ckpttool.storage.files import File, Folder


@dataclass(frozen=True)
class Native:
    main: SavedModel
    config_file: File | None
    is_actor: bool


@collector_paused()
def read(place: Place, options: ReadOptions) -> Checkpoint:
    folder, reading = place.folder, Reading(place.folder, options)
    model = read_model(reading)
    topology = Topology(dp=model.ranks.world if model.shards else None, ranks=model.ranks.world)
    state, version = _training_state(model, folder), str(model.version)
    native = Native(model, folder.find(f"{HUGGING_FACE}/config.json"), folder.name == ACTOR)
    return reading.checkpoint("fsdp", model.tensors.values(), state, topology, version=version, native=native)


def _training_state(model: SavedModel, folder: Folder) -> TrainingState:
    parameters = model.optimizer.parameters if model.optimizer else {}
    scheduler = training_state(flattened({SCHEDULER: model.scheduler or {}})).scheduler
    saved = model.ranks.contents.get(EXTRA, {}).values()
    first = model.ranks.first
    other = other_entries(first.get(EXTRA), (SCHEDULER, "rng")) | other_entries(first[MODEL], model.shares)
    # Only the folder's name records the trainer's step. PPO updates several times in each, and schedules once.
    named = STEP_FOLDER.fullmatch(folder.name) or STEP_FOLDER.fullmatch(folder.parent.name)
    updates = max((state.step for state in parameters.values() if state.step is not None), default=None)
    return TrainingState(
        step=int(named[1]) if named else number((scheduler or {}).get("last_epoch", updates)),
        parameters=parameters,
        scheduler=scheduler,
        rng={f"rank_{rank}": own["rng"] for rank, own in enumerate(saved) if own.get("rng")} or None,
        model_config=model.config,
        other=other,
        step_is_named=bool(named),
    )
