"""Indexes a nanotron checkpoint. Features are taken from the files, as the version did not change with all of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ckpttool.containers.pickle.plain import plain
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Code, Finding, merged
from ckpttool.core.state import Topology, TrainingState
from ckpttool.core.tensors import Kind, Role, Tensor
from ckpttool.formats.base import Place, ReadOptions
from ckpttool.formats.common.reading import Reading, stop_at
from ckpttool.formats.nanotron import METADATA, MODEL_CONFIG, RUN_CONFIG
from ckpttool.formats.nanotron.layout.architecture import Architecture, Arrangement, architecture_of
from ckpttool.formats.nanotron.layout.documents import Documents, read_documents, setting, settle_grid
from ckpttool.formats.nanotron.layout.job import Job
from ckpttool.formats.nanotron.layout.versions import NEW, OLD, VERSIONS, neutral_progress, with_implied_settings
from ckpttool.formats.nanotron.read.optimizer import Optimizer, misordered, read_optimizer
from ckpttool.formats.nanotron.read.rank_state import LAMBDAS, RATES, read_random, read_scheduler
from ckpttool.formats.nanotron.read.weights import against_config, list_weights, read_weights, with_lost
from ckpttool.storage.files import Folder
from ckpttool.training.optimizers.state import hyperparameter_names, parameter_state


def read(place: Place, options: ReadOptions) -> Checkpoint:
    folder, reading = place.folder, Reading(place.folder, options)
    documents, listed = read_documents(reading), list_weights(folder)
    if not listed:
        stop_at([Finding(Code.FILE_MISSING, "holds no weights", folder.path_of("model"))], *reading.findings)
    reading.claim(*listed)
    grid, naming = settle_grid(reading, documents, listed)
    weights = read_weights(reading, listed, grid, naming)

    expected = None
    if model := _architecture(reading, documents):
        reading.findings += (faults := list(against_config(folder, weights, model, grid, naming)))
        expected = model.arranged(grid.tp, grid.pp)
        if any(fault.code is Code.FILE_MISSING for fault in faults):
            if not (options.salvage and weights):
                raise DamagedError(*reading.findings)
            weights = with_lost(weights, model, expected)
        weights = {name: weights[name] for name in expected.weights if name in weights} | weights
    shardings = {name: weight.sharding for name, weight in weights.items()}
    if expected and expected.weights != shardings:
        expected = None

    saved = folder.folders.keys() - (set() if options.optimizer else {"optimizer"})
    optimizer = read_optimizer(reading, grid, naming, weights, expected) if "optimizer" in saved else Optimizer()
    if expected:
        # The order of the versions in between was not examined.
        code = Code.LAYOUT_MISMATCH if documents.version in VERSIONS else Code.FORMAT_REMARK
        reading.findings += misordered(optimizer, expected, code)
    scheduler = read_scheduler(reading, grid, naming, optimizer) if saved & {"optimizer", "lr_scheduler"} else None
    random, rng = read_random(reading, grid) if "random" in saved else ({}, None)

    state = _training_state(documents, optimizer, scheduler, rng)
    reading.findings = list(merged([*reading.findings, *_unexpected_steps(folder, state)]))
    reading.find_quantised(optimizer.tensors)
    dp, stage = grid.dp if documents.metadata or optimizer.ranks else None, int(grid.zero) if optimizer.ranks else None
    topology = Topology(tp=grid.tp, pp=grid.pp, dp=dp, zero_stage=stage)
    # nanotron's own converter writes no metadata, and only 1.5 has `rope_interleaved`.
    config, files = documents.model_config or {}, optimizer.ranks.values()
    version = documents.version or (NEW if "rope_interleaved" in config else OLD)
    # The first DP rank has a run of everything.
    held = {(rank.pp, rank.tp): tuple(file.trained) for rank, file in optimizer.ranks.items() if rank.dp == 0}
    native = Job(
        version,
        grid,
        naming,
        group_per_parameter=any(len(file.group_sizes) > 1 for file in files) if files else version != OLD,
        arrangement=Arrangement(shardings, held),
        arrays={},
        trained=optimizer.trained,
        model_config=config,
        scheduler=scheduler,
        metadata=documents.metadata,
        run_config=documents.run_config,
        random=random,
        obstacle=next(filter(None, (file.obstacle for file in files)), None),
    )
    # nanotron refuses to save a buffer, so every weight is a parameter.
    kinds = {name: Kind.TRAINED if name in (optimizer.trained or weights) else Kind.FROZEN for name in weights}
    tensors = [*(Tensor(Role.MODEL, name, own.array, kinds[name]) for name, own in weights.items()), *optimizer.tensors]
    return reading.checkpoint("nanotron", tensors, state, topology, version=documents.version, native=native)


def _architecture(reading: Reading, documents: Documents) -> Architecture | None:
    try:
        return architecture_of(documents.model_config or setting(documents.run_config, "model.model_config") or {})
    except (ValueError, AttributeError) as error:
        path = reading.folder.path_of(MODEL_CONFIG if documents.model_config else RUN_CONFIG)
        reading.report(Code.FILE_CORRUPT, f"does not describe a model: {error}", path)
        return None


def _training_state(documents: Documents, optimizer: Optimizer, scheduler: Any, rng: Any) -> TrainingState:
    """The same for both versions, as far as both can hold it."""
    step, samples, other = neutral_progress(documents.metadata or {})
    schedule: dict[str, Any] | None = None
    if scheduler:
        schedule = {key: plain(value) for key, value in scheduler.items() if key != LAMBDAS}
        schedule |= {key: sorted(schedule[key], key=repr) for key in RATES}
    config = with_implied_settings(documents.model_config or {})
    keys = hyperparameter_names({tensor.role for tensor in optimizer.tensors})
    return TrainingState(
        step=step,
        parameters={name: parameter_state(own.group, own.step, keys) for name, own in optimizer.trained.items()},
        scheduler=schedule,
        consumed_samples=samples,
        rng=rng,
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
