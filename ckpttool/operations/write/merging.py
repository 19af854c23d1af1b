"""`--merge-lora --base`: a write whose values come from two checkpoints."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.errors import NotACheckpointError, UsageError
from ckpttool.core.tensors import Role, Tensor
from ckpttool.discovery.locate import Located, locate
from ckpttool.engine.distributed.team import Team
from ckpttool.formats.base import Adapter, Place, ReadOptions
from ckpttool.formats.hf.fp8 import dequantised
from ckpttool.formats.peft.extract import SETTINGS, lora_in
from ckpttool.formats.peft.merge import merged
from ckpttool.formats.peft.names import has_lora
from ckpttool.formats.plan import Request
from ckpttool.formats.registry import ADAPTERS
from ckpttool.operations.opening import read_sound
from ckpttool.operations.results import PathLike
from ckpttool.operations.write.selecting import checked_cast, only_weights


@dataclass(frozen=True)
class Base:
    located: Located
    checkpoint: Checkpoint


def open_base(merge_lora: bool, path: PathLike | None, target: Adapter, team: Team) -> Base | None:
    if merge_lora != (path is not None):
        raise UsageError("--merge-lora and --base PATH go together: PATH is the model that the adapter was trained on")
    if path is None:
        return None
    if target.is_lora:
        raise UsageError("--merge-lora gives a whole model, and --to peft the adapter alone; choose one")
    try:
        located = locate(path, (), team)
    except NotACheckpointError as error:
        raise UsageError(f"--base {error}; it must be a folder or a file, as nothing is downloaded") from error
    checkpoint = read_sound(located, ReadOptions())
    if has_lora(checkpoint.role(Role.MODEL)):
        raise UsageError(f"--base {located.path} holds an adapter itself; give the plain model")
    return Base(located, checkpoint)


def require_choice(source: Checkpoint, target: Adapter, request: Request) -> None:
    """A target with a fixed set of names would have to drop the adapter, or the base."""
    if request.to in target.needs_family and (ADAPTERS[source.format].is_lora or has_lora(source.role(Role.MODEL))):
        raise UsageError(
            "the checkpoint holds an adapter: use --to peft for the adapter alone, "
            "or add --merge-lora --base PATH for the whole model"
        )


def merged_into(base: Base, source: Checkpoint, place: Place, request: Request) -> tuple[Checkpoint, Request]:
    """The merged weights, each in the base's type unless `--dtype` is given, and what is left of the request."""
    plain = only_weights(base.checkpoint)
    if request.dtype:
        plain = dequantised(plain)
        source = _from_masters(source, request.dtype.itemsize)
    whole = merged(plain, lora_in(source, place, request))
    if not request.dtype:
        weights = (_in_type_of(plain.tensors[key], weight) for key, weight in whole.tensors.items())
        whole = replace(whole, tensors=by_key(weights))
    own = {setting.key for setting in SETTINGS}
    settings = {key: value for key, value in request.settings.items() if key not in own}
    is_adapters = request.config is not None and "lora_alpha" in request.config
    return whole, replace(request, settings=settings, config=None if is_adapters else request.config)


def _from_masters(source: Checkpoint, itemsize: int) -> Checkpoint:
    """As in any export, a wider type than the stored one is taken from the masters."""

    def widest(weight: Tensor) -> Tensor:
        master = source.get(Role.MASTER, weight.name)
        wanted = itemsize > weight.dtype.itemsize
        return replace(weight, array=master.array) if master and wanted and master.shape == weight.shape else weight

    return replace(source, tensors=by_key(map(widest, source.role(Role.MODEL).values())))


def _in_type_of(before: Tensor, weight: Tensor) -> Tensor:
    return (
        weight
        if weight.dtype is before.dtype
        else replace(weight, array=checked_cast(weight.array, before.dtype, weight))
    )
