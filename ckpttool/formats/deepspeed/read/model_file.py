"""One model-parallel rank's model file: the engine's counters, the user's own entries, and the module's weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

from msgspec import structs

from ckpttool.containers.torch.read import in_turn
from ckpttool.containers.torch.tensors import storage_identity
from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.findings import Code, some_of
from ckpttool.core.tensors import Kind, Role, Tensor
from ckpttool.formats.common.agreement import all_disagreements, disagreements
from ckpttool.formats.common.opaque import fingerprint, other_entries
from ckpttool.formats.common.reading import as_damage, mismatch
from ckpttool.formats.common.shards import as_tiles
from ckpttool.formats.deepspeed.config import SavedLayout, Zero, decoded
from ckpttool.formats.deepspeed.layout.partitions import Gathered, share_of
from ckpttool.formats.deepspeed.read.context import Reading, as_mapping, comparable, entry, notes_in
from ckpttool.storage.files import File

COUNTERS = ("global_steps", "skipped_steps", "global_samples")
KEPT_KEYS = (
    *COUNTERS,
    "lr_scheduler",
    "data_sampler",
    "random_ltd",
    "sparse_tensor_module_names",
    "csr_tensor_module_names",
    "checkpoint_parallel_dimensions",
    "ds_config",
    "ds_version",
)
_LAYOUT_KEYS = (
    "module",
    "buffer_names",
    "optimizer",
    "param_shapes",
    "frozen_param_shapes",
    "frozen_param_fragments",
    "shared_params",
    "dp_world_size",
    "mp_world_size",
    "universal_checkpoint_info",
    "ds_autoep_layers",
)
_MUST_AGREE = (*COUNTERS, "dp_world_size", "mp_world_size", "ds_version")


@dataclass(frozen=True)
class ModelFile:
    file: File
    saved: Mapping[str, Any]
    """What data-parallel rank 0 wrote."""
    notes: Mapping[str, Any]
    clients: Sequence[Mapping[str, Any]]
    """By data-parallel rank. Ranks that agree with the first share its dict."""
    fragments: Mapping[str, Sequence[Array]]
    """Each frozen parameter's part on each data-parallel rank."""

    @property
    def module(self) -> Mapping[str, Any]:
        module = self.saved.get("module")
        return {} if module is None else as_mapping(module, self.file)

    @cached_property
    def settings(self) -> SavedLayout:
        """The notes that ckpttool left come before the configuration."""
        settings = decoded(self.saved.get("ds_config"), SavedLayout, self.file.path)
        noted = {key: value for key, value in self.notes.items() if key in Zero.__struct_fields__}
        return structs.replace(settings, zero_optimization=structs.replace(settings.zero_optimization, **noted))

    @property
    def asks_for_round_robin(self) -> bool:
        return self.settings.zero_optimization.round_robin_gradients

    @property
    def param_shapes(self) -> list[dict[str, Shape]] | None:
        return shapes_by_group(self.saved.get("param_shapes"), self.file)


def shapes_by_group(saved: Any, file: File) -> list[dict[str, Shape]] | None:
    if saved is None:
        return None
    with as_damage("its table of parameter shapes is malformed", file.path):
        groups = [saved] if isinstance(saved, Mapping) else saved
        return [{str(name): tuple(map(int, shape)) for name, shape in group.items()} for group in groups]


def read_model_files(reading: Reading, files: Sequence[Sequence[File]]) -> list[ModelFile]:
    """Only the first of a rank's files is kept whole."""
    counters: dict[str, dict[str, Any]] = {}
    models = [_read_rank(reading, by_dp_rank, counters) for by_dp_rank in files]
    reading.findings += all_disagreements(counters)
    return models


def _read_rank(reading: Reading, files: Sequence[File], counters: dict[str, dict[str, Any]]) -> ModelFile:
    opened = reading.open(files[0])
    first = as_mapping(opened.value, files[0])
    clients, schedulers = [_client_state(first)], {}
    usual = fingerprint(clients[0])
    fragments: dict[str, list[Array]] = {name: [] for name in first.get("frozen_param_fragments") or ()}
    for rank, file in enumerate(in_turn(files)):
        saved = reading.load(file) if rank else first
        counters[file.path] = {key: comparable(saved.get(key)) for key in _MUST_AGREE}
        schedulers[file.path] = comparable(saved.get("lr_scheduler"))
        for name, parts in fragments.items():
            part = (saved.get("frozen_param_fragments") or {}).get(name)
            if not isinstance(part, Array):
                raise mismatch("lacks its part of a frozen parameter", file, f"{Role.MODEL}/{name}")
            parts.append(part)
        if not rank:
            continue
        if saved.get("param_shapes") != first.get("param_shapes"):
            raise mismatch(f"lists other parameters than {files[0].name}", file)
        if saved.get("shared_params") and not first.get("shared_params"):
            raise mismatch(f"lists the tied parameters, as only rank 0 does; is it swapped with {files[0].name}?", file)
        client = _client_state(saved)
        clients.append(clients[0] if fingerprint(client) == usual else client)
    reading.findings += disagreements("scheduler state", schedulers)
    return ModelFile(files[0], first, notes_in(opened), clients, fragments)


def _client_state(saved: Mapping[str, Any]) -> dict[str, Any]:
    """DeepSpeed merges the user's entries with its own."""
    own = (*KEPT_KEYS, *_LAYOUT_KEYS, *(("num_experts",) if isinstance(saved.get("num_experts"), list) else ()))
    return other_entries(saved, own)


def aliases_in(weights: Mapping[str, Array], shared: Any) -> dict[str, str]:
    """Tied names and their owners. Stage 0 lists none, but there they share their storage."""
    owners: dict[object, str] = {}
    found = {name: owners.setdefault(storage_identity(array), name) for name, array in weights.items() if array.size}
    aliases = {name: owner for name, owner in found.items() if name != owner}
    for name, owner in (shared if isinstance(shared, Mapping) else {}).items():
        if name in weights and owner in weights and weights[name].shape == weights[owner].shape:
            aliases[name] = owner
    return aliases


def whole_weights(
    model: ModelFile, weights: Mapping[str, Array], trained: Mapping[str, Array | None], aliases: Mapping[str, str]
) -> Iterator[Tensor]:
    """Stages 0 to 2, where every weight is saved as it is."""
    buffers, frozen = set(model.saved.get("buffer_names") or ()), model.saved.get("frozen_param_shapes")
    copies: dict[str, list[Array]] = {name: list(parts) for name, parts in model.fragments.items()}
    for name, owner in aliases.items():
        copies.setdefault(owner, []).append(weights[name])
    for name, array in weights.items():
        owner = aliases.get(name, name)
        if owner in trained:
            kind = Kind.TRAINED
        elif owner in buffers or name.endswith("_extra_state"):
            kind = Kind.BUFFER
        elif not trained or "buffer_names" not in model.saved:
            kind = Kind.UNKNOWN
        else:
            kind = Kind.FROZEN if frozen is None or owner in frozen or "deepspeed_experts." in name else Kind.UNKNOWN
        others = () if "deepspeed_experts." in name else copies.get(name, ())
        alike = (copy for copy in others if (copy.dtype, copy.shape) == (array.dtype, array.shape))
        replicas = as_tiles(*(copy for copy in alike if storage_identity(copy) != storage_identity(array)))
        yield Tensor(Role.MODEL, name, weights[owner], kind, replicas, aliases.get(name))


def stage3_weights(
    reading: Reading, model: ModelFile, masters: Mapping[str, Array | None], shared: Any
) -> Iterator[Tensor]:
    """The module has an empty tensor for each parameter. A trained one is its master, rounded."""
    entries = {name: value for name, value in model.module.items() if isinstance(value, Array)}
    buffers = set(model.saved.get("buffer_names") or ())
    frozen = (shapes_by_group(model.saved.get("frozen_param_shapes"), model.file) or [{}])[0]
    owned: dict[str, Tensor] = {}
    for name, master in masters.items():
        if master is None or name not in entries:
            raise mismatch("a trained parameter is not in the module", model.file, f"{Role.MODEL}/{name}")
        owned[name] = Tensor(Role.MODEL, name, cast(master, entries[name].dtype), Kind.TRAINED, derived=True)
    for name, shape in frozen.items():
        if name in model.fragments:
            owned[name] = Tensor(Role.MODEL, name, _gather_frozen(model, name, shape), Kind.FROZEN)
    lost = []
    for name, array in entries.items():
        owner = shared.get(name) if isinstance(shared, Mapping) else None
        if name in owned:
            yield owned[name]
        elif owner in owned:
            tied = owned[owner]
            yield Tensor(Role.MODEL, name, tied.array, tied.kind, alias_of=owner, derived=tied.derived)
        elif array.size or name in buffers or name.endswith("_extra_state"):
            yield Tensor(Role.MODEL, name, array, Kind.BUFFER if name in buffers or not array.size else Kind.UNKNOWN)
        else:
            lost.append(name)
    if lost:
        _report_lost(reading, model, lost)


def _gather_frozen(model: ModelFile, name: str, shape: Shape) -> Array:
    parts, share = model.fragments[name], share_of(prod(shape), len(model.fragments[name]))
    for rank, part in enumerate(parts):
        if (part.size, part.dtype) != (share, parts[0].dtype):
            message = f"rank {rank} has {part.size} {part.dtype} elements of a frozen parameter, and needs {share}"
            raise mismatch(message, model.file, f"{Role.MODEL}/{name}")
    return reshape(Gathered([reshape(part, (share,)) for part in parts], 0, prod(shape)), shape)


def _report_lost(reading: Reading, model: ModelFile, names: Sequence[str]) -> None:
    if not reading.options.optimizer:
        keys = (f"{Role.MODEL}/{name}" for name in names)
        reading.report(Code.TENSOR_MISSING, "at stage 3 only the optimizer's files hold weights", None, *keys)
        return
    if "shared_params" not in model.saved or "frozen_param_shapes" not in model.saved:
        raise UnsupportedError(
            f"{model.file.path} is from a DeepSpeed release that saves neither ties nor frozen parameters at stage 3, "
            f"so it has no values for {some_of(names)}"
        )
    if model.saved["frozen_param_shapes"] is None:
        reading.assume(f"frozen parameters were left out on purpose (exclude_frozen_parameters): {some_of(names)}")
    else:
        message = "a parameter is neither trained, frozen nor tied, so DeepSpeed would leave it at its initial value"
        reading.report(Code.TENSOR_MISSING, message, model.file.path, *(f"{Role.MODEL}/{name}" for name in names))


def counter(model: ModelFile, key: str) -> int | None:
    return None if model.saved.get(key) is None else entry({key: comparable(model.saved[key])}, key, int, model.file)
