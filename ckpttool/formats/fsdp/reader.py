"""Read one model's rank files. A trainer's other models and files are components of their own."""

from __future__ import annotations

from dataclasses import dataclass

from ckpttool.containers.pickle.read import collector_paused
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.state import Topology, TrainingState
from ckpttool.engine.fetch import number
from ckpttool.formats.base import Place, ReadOptions
from ckpttool.formats.fsdp import ACTOR, EXTRA, FACTS, HUGGING_FACE, MODEL, STEP_FOLDER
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
    folder = place.folder
    model = read_model(folder, options)
    ranks = model.ranks
    return Checkpoint(
        "fsdp",
        model.tensors,
        _training_state(model, folder),
        Topology(dp=ranks.world if model.shards else None, ranks=ranks.world),
        [*(file for files in ranks.files.values() for file in files), *filter(None, [folder.files.get(FACTS)])],
        ranks.containers,
        version=str(model.version),
        findings=tuple(model.findings),
        assumptions=tuple(model.assumptions),
        unresolved=model.unresolved,
        native=Native(model, folder.find(f"{HUGGING_FACE}/config.json"), folder.name == ACTOR),
        opaque=tuple(model.opaque),
    )


def _training_state(model: SavedModel, folder: Folder) -> TrainingState:
    parameters = model.optimizer.parameters if model.optimizer else {}
    scheduler = training_state(flattened({SCHEDULER: model.scheduler or {}})).scheduler
    saved = model.ranks.contents.get(EXTRA, {}).values()
    other = {key: value for key, value in model.ranks.first.get(EXTRA, {}).items() if key not in (SCHEDULER, "rng")}
    other |= {key: value for key, value in model.ranks.first[MODEL].items() if key not in model.shares}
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
