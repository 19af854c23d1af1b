"""Index a nanotron checkpoint. Features are taken from the files, since the version did not change with all of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ckpttool.containers.pickle.plain import plain
from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Code, Finding, merged
from ckpttool.core.state import Topology, TrainingState
from ckpttool.core.tensors import Kind, Role, Tensor
from ckpttool.formats.base import Place, ReadOptions
from ckpttool.formats.common.opaque import Unknown, quantised_moments, set_aside
from ckpttool.formats.nanotron import METADATA, MODEL_CONFIG, OPTIMIZER_CONFIG, RUN_CONFIG
from ckpttool.formats.nanotron.layout.architecture import Architecture, Arrangement, architecture_of
from ckpttool.formats.nanotron.layout.documents import (
    SAMPLES,
    STAGES,
    STEP,
    TOKENS_BY_FOLDER,
    Documents,
    read_documents,
    setting,
    settle_grid,
)
from ckpttool.formats.nanotron.layout.names import Grid, Naming
from ckpttool.formats.nanotron.layout.versions import VERSIONS, custom_metas, with_implied_settings
from ckpttool.formats.nanotron.read.optimizer import Optimizer, misordered, read_optimizer
from ckpttool.formats.nanotron.read.rank_state import LAMBDAS, RATES, RankState, read_random, read_scheduler
from ckpttool.formats.nanotron.read.weights import Weight, against_config, list_weights, read_weights
from ckpttool.storage.files import Folder
from ckpttool.training.optimizers.state import hyperparameter_names, parameter_state


@dataclass(frozen=True)
class Saved:
    """`Checkpoint.native`: what a writer carries over."""

    documents: Documents
    grid: Grid
    naming: Naming
    arrangement: Arrangement
    """As it is stored. Without an optimizer, nothing is `held`."""
    optimizer: Optimizer
    scheduler: RankState
    random: RankState


def read(place: Place, options: ReadOptions) -> Checkpoint:
    folder = place.folder
    findings: list[Finding] = []
    documents = read_documents(folder, findings)
    listed = list_weights(folder)
    if not listed:
        raise DamagedError(Finding(Code.FILE_MISSING, "holds no weights", folder.path_of("model")), *findings)
    grid, naming = settle_grid(folder, documents, listed, findings)
    weights = read_weights(folder, listed, grid, naming, findings)

    expected = None
    if model := _architecture(folder, documents, findings):
        findings += (faults := list(against_config(folder, weights, model, grid, naming)))
        if any(fault.code is Code.FILE_MISSING for fault in faults):
            raise DamagedError(*findings)
        expected = model.arranged(grid.tp, grid.pp)
        weights = {name: weights[name] for name in expected.weights if name in weights} | weights
    shardings = {name: weight.sharding for name, weight in weights.items()}
    if expected and expected.weights != shardings:
        expected = None

    optimizer, scheduler, random = Optimizer(), RankState(), RankState()
    if "optimizer" in folder.folders:
        optimizer = read_optimizer(folder, grid, naming, weights, expected, findings)
    if expected:
        # The order of the versions in between was not examined.
        code = Code.LAYOUT_MISMATCH if documents.version in VERSIONS else Code.FORMAT_REMARK
        findings += misordered(optimizer, expected, code)
    if optimizer.ranks or "lr_scheduler" in folder.folders:
        scheduler = read_scheduler(folder, grid, naming, optimizer, findings)
    if "random" in folder.folders:
        random = read_random(folder, grid, findings)

    state = _training_state(documents, optimizer, scheduler, random)
    findings += _unexpected_steps(folder, state)
    extras, opaque = set_aside(_unknown(weights, optimizer))
    opaque += quantised_moments(optimizer.tensors) if options.resolve else ()
    return Checkpoint(
        format="nanotron",
        version=documents.version,
        tensors=by_key([*_weight_tensors(weights, optimizer), *optimizer.tensors, *extras]),
        state=state,
        topology=Topology(
            tp=grid.tp,
            pp=grid.pp,
            dp=grid.dp if documents.metadata or optimizer.ranks else None,
            zero_stage=int(grid.zero) if optimizer.ranks else None,
        ),
        files=[
            *filter(None, map(folder.find, (METADATA, MODEL_CONFIG, RUN_CONFIG, OPTIMIZER_CONFIG))),
            *listed,
            *(rank.file for rank in optimizer.ranks.values()),
            *scheduler.files.values(),
            *random.files.values(),
        ],
        containers=[*(rank.container for rank in optimizer.ranks.values()), *scheduler.containers, *random.containers],
        findings=merged(findings),
        native=Saved(documents, grid, naming, Arrangement(shardings, optimizer.held), optimizer, scheduler, random),
        opaque=opaque,
    )


def _architecture(folder: Folder, documents: Documents, findings: list[Finding]) -> Architecture | None:
    try:
        return architecture_of(documents.model_config or setting(documents.run_config, "model.model_config") or {})
    except (ValueError, AttributeError) as error:
        path = folder.path_of(MODEL_CONFIG if documents.model_config else RUN_CONFIG)
        findings.append(Finding(Code.FILE_CORRUPT, f"does not describe a model: {error}", path))
        return None


def _weight_tensors(weights: Mapping[str, Weight], optimizer: Optimizer) -> Iterator[Tensor]:
    """nanotron refuses to save a buffer, so every weight is a parameter."""
    for name, weight in weights.items():
        frozen = optimizer.trained and name not in optimizer.trained
        yield Tensor(Role.MODEL, name, weight.array, Kind.FROZEN if frozen else Kind.TRAINED)


def _unknown(weights: Mapping[str, Weight], optimizer: Optimizer) -> Iterator[Unknown]:
    for name, weight in weights.items():
        for key, array in weight.extras.items():
            yield Unknown(f"{name}.{key}", array, "weight files hold further tensors")
    for file in optimizer.ranks.values():
        yield from file.unknown


def _training_state(
    documents: Documents, optimizer: Optimizer, scheduler: RankState, random: RankState
) -> TrainingState:
    """The same for both versions, as far as both can hold it."""
    metas, other = documents.metas, {}
    stages = metas.get(STAGES) or []
    if len(stages) > 1 or any(len(stage.get(TOKENS_BY_FOLDER) or ()) > 1 for stage in stages):
        other[STAGES] = stages
    if custom := custom_metas(documents.metadata or {}):
        other["custom_metas"] = custom
    schedule: dict[str, Any] | None = None
    if scheduler.value:
        schedule = {key: plain(value) for key, value in scheduler.value.items() if key != LAMBDAS}
        schedule |= {key: sorted(schedule[key], key=repr) for key in RATES}
    config = with_implied_settings(documents.model_config or {})
    keys = hyperparameter_names({tensor.role for tensor in optimizer.tensors})
    return TrainingState(
        step=metas.get(STEP),
        parameters={name: parameter_state(own.group, own.step, keys) for name, own in optimizer.trained.items()},
        scheduler=schedule,
        consumed_samples=metas.get(SAMPLES),
        rng=random.value,
        # Names that begin with an underscore choose kernels, not the model.
        model_config={key: value for key, value in config.items() if not key.startswith("_")} or None,
        other=other,
    )


def _unexpected_steps(folder: Folder, state: TrainingState) -> Iterator[Finding]:
    """Only warnings: a job can reset either counter. Each resume under 1.5 puts the scheduler one step ahead."""
    if state.step is None:
        return
    updates = max((parameter.step or 0 for parameter in state.parameters.values()), default=0)
    if updates and updates != state.step:
        message = f"has counted {updates} steps, and {METADATA} {state.step}"
        yield Finding(Code.STEP_UNEXPECTED, message, folder.path_of("optimizer"))
    if isinstance(position := setting(state.scheduler, "last_epoch"), int) and position < state.step:
        message = f"is at step {position}, and {METADATA} at step {state.step}"
        yield Finding(Code.STEP_UNEXPECTED, message, folder.path_of("lr_scheduler"))
