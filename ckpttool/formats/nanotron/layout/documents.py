"""Reads the JSON and YAML files of a save, and settles its rank grid.

nanotron writes `config.yaml`, the weights, the optimizer, the scheduler, `checkpoint_metadata.json`, the random
states and `model_config.json`, in that order. So a save without the last of these never finished.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import msgspec

from ckpttool.containers.text import as_number, read_json, read_yaml
from ckpttool.containers.typed import typed
from ckpttool.core.errors import DamagedError, damaged
from ckpttool.core.findings import Code, Finding
from ckpttool.core.limits import RANKS
from ckpttool.formats.common.reading import Reading
from ckpttool.formats.nanotron import METADATA, MODEL_CONFIG, OPTIMIZER_CONFIG, RUN_CONFIG
from ckpttool.formats.nanotron.layout.names import SHARED_SCHEDULER, Grid, Naming, WeightName, parse_optimizer
from ckpttool.formats.nanotron.schema import Metadata, OptimizerConfig
from ckpttool.storage.files import File, Folder

ZERO_OPTIMIZER = "ZeroDistributedOptimizer"
STEP, SAMPLES, TOKENS, STAGES = "last_train_step", "consumed_train_samples", "consumed_tokens_total", "data_stages"
BY_FOLDER = "consumed_tokens_per_dataset_folder"

_HOLDS_TEXT = re.compile(r"^(run|project|dataset|lighteval|profiler|s3_upload)$|(^|_)(name|path|dir|revision)(_|$)")

Document = dict[str, Any]


@dataclass(frozen=True)
class Documents:
    """Each is None if its file is absent or broken."""

    metadata: Document | None
    model_config: Document | None
    run_config: Document | None
    optimizer_config: Document | None

    @property
    def version(self) -> str | None:
        return self.metadata["version"] if self.metadata else None

    @property
    def metas(self) -> Document:
        return dict(self.metadata["metas"]) if self.metadata else {}


def setting(config: Mapping[str, Any] | None, path: str) -> Any:
    """The value at a dotted path, or None."""
    value: Any = config
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def read_documents(reading: Reading) -> Documents:
    folder, findings = reading.folder, reading.findings
    reading.claim(*map(folder.find, (METADATA, MODEL_CONFIG, RUN_CONFIG, OPTIMIZER_CONFIG)))

    def read(path: str, parse: Callable[[File], Document]) -> Document | None:
        try:
            return parse(file) if (file := folder.find(path)) else None
        except DamagedError as error:
            findings.extend(error.findings)
            return None

    findings += _absences(folder)
    documents = Documents(
        read(METADATA, partial(_read_as, Metadata)),
        read(MODEL_CONFIG, partial(_read_as, Annotated[Document, msgspec.Meta(min_length=1)])),
        read(RUN_CONFIG, _read_run_config),
        read(OPTIMIZER_CONFIG, partial(_read_as, OptimizerConfig, strict=False)),
    )
    findings += _counter_faults(documents, folder)
    return documents


def _read_as(kind: Any, file: File, strict: bool = True) -> Document:
    document = read_json(file)
    typed(document, kind, lambda cause: damaged(Code.FILE_CORRUPT, f"is not valid: {cause}", file.path), strict)
    return document


def _read_run_config(file: File) -> Document:
    config = {key: _with_numbers(key, value) for key, value in read_yaml(file).items()}
    # YAML that was cut short is often still YAML. These come late in the file, and nanotron requires them.
    for path in ("model.model_config", "parallelism.dp", "parallelism.pp", "parallelism.tp"):
        if setting(config, path) is None:
            raise damaged(Code.FILE_CORRUPT, f"has no {path}; was it cut short?", file.path)
    return config


def _with_numbers(key: object, value: Any) -> Any:
    if _HOLDS_TEXT.search(str(key)):
        return value
    if isinstance(value, dict):
        return {inner: _with_numbers(inner, each) for inner, each in value.items()}
    if isinstance(value, list):
        return [_with_numbers(key, each) for each in value]
    return as_number(value)


def _absences(folder: Folder) -> Iterator[Finding]:
    def absent(code: Code, path: str, message: str) -> Iterator[Finding]:
        if not folder.find(path):
            yield Finding(code, message, folder.path_of(path))

    consequence = "the save did not finish, and nanotron pointed at this folder would start from scratch"
    yield from absent(Code.SAVE_INCOMPLETE, MODEL_CONFIG, f"is missing: {consequence}")
    # nanotron's own converter from Hugging Face writes the weights and the model's config alone.
    if {"optimizer", "lr_scheduler", "random"} & folder.folders.keys() or RUN_CONFIG in folder.files:
        yield from absent(Code.SAVE_INCOMPLETE, METADATA, "is missing, and with it the step and the data position")
    if "optimizer" in folder.folders:
        yield from absent(Code.FILE_MISSING, OPTIMIZER_CONFIG, "is missing")
        yield from absent(Code.FORMAT_REMARK, RUN_CONFIG, "is missing; training does without it, generation does not")
    elif "lr_scheduler" in folder.folders:
        message = "is missing, although a scheduler was saved: only the weights can be loaded"
        yield Finding(Code.FORMAT_REMARK, message, folder.path_of("optimizer"))


def _counter_faults(documents: Documents, folder: Folder) -> Iterator[Finding]:
    metas, path = documents.metas, folder.path_of(METADATA)
    if stages := metas.get(STAGES):
        if (samples := sum(stage[SAMPLES] for stage in stages)) != metas[SAMPLES]:
            message = f"counts {metas[SAMPLES]} samples and its data stages {samples}, which nanotron refuses"
            yield Finding(Code.LAYOUT_MISMATCH, message, path)
        # Healthy runs break this rule: those on dummy data, and fine-tuning.
        tokens = sum(sum((stage.get(BY_FOLDER) or {}).values()) for stage in stages)
        if metas.get(TOKENS) not in (None, tokens) and "optimizer" in folder.folders:
            message = f"counts {metas[TOKENS]} tokens and its data stages {tokens}; nanotron refuses to resume that"
            yield Finding(Code.FORMAT_REMARK, message, path)
    step = setting(documents.run_config, "general.step")
    if metas and step not in (None, metas[STEP]):
        yield Finding(Code.STEP_UNEXPECTED, f"is at step {metas[STEP]}, and {RUN_CONFIG} at step {step}", path)


def settle_grid(reading: Reading, documents: Documents, weights: Mapping[File, WeightName]) -> tuple[Grid, Naming]:
    """Files of several saves can share a folder. The documents were overwritten, so they tell which is current."""
    folder, metadata = reading.folder, documents.metadata or {}
    optimizers = Counter(name for file in _names_in(folder, "optimizer") if (name := parse_optimizer(file)))
    degrees = Counter(name.degrees for name in weights.values() if name.degrees)
    stated = None
    if config := documents.optimizer_config:
        tp, pp, dp = (int(config["parallelism"][f"{axis}_size"]) for axis in ("tp", "pp", "dp"))
        stated = Grid(tp, pp, dp, config.get("type") == ZERO_OPTIMIZER)

    dp = stated.dp if stated else metadata.get("dp", 1)
    found = [named if named.zero else replace(named, dp=dp) for (named, _), _ in optimizers.most_common()]
    if stated and (stated in found or not found):
        grid = stated
    elif found:
        grid = found[0]
        if stated:
            message = f"describes {stated}, and the optimizer's files are those of {grid}"
            reading.report(Code.LAYOUT_MISMATCH, message, folder.path_of(OPTIMIZER_CONFIG))
    else:
        stated_pp = setting(documents.run_config, "parallelism.pp")
        tp, pp = max(degrees, key=lambda d: (d[0] == metadata.get("tp"), d[1] == stated_pp, degrees[d]), default=(1, 1))
        grid = Grid(tp, pp, dp)
    RANKS.check(grid.size, folder.path)
    if metadata and (metadata["tp"], metadata["dp"]) != (grid.tp, grid.dp):
        message = f"says TP {metadata['tp']} and DP {metadata['dp']}, and the files are those of {grid}"
        reading.report(Code.FORMAT_REMARK, message, folder.path_of(METADATA))

    per_rank = any(name.startswith("lr_scheduler_pp-") for name in _names_in(folder, "lr_scheduler"))
    naming = Naming(
        doubled_prefix={name.doubled_prefix for name in weights.values() if name.shard} == {True},
        expert_suffix=not optimizers or any(has_suffix for _, has_suffix in optimizers),
        shared_scheduler=not per_rank and (bool(folder.find(SHARED_SCHEDULER)) or documents.version != "1.5"),
    )
    return grid, naming


def _names_in(folder: Folder, inner: str) -> Iterable[str]:
    return folder.folders[inner].files if inner in folder.folders else ()
