"""Loads one rank's shards straight into device tensors, so that an elastic restart needs no second checkpoint."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from ckpttool.checks.saves.seal import SealCheck
from ckpttool.core.arrays.boxes import Box, Shape
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.views import crop
from ckpttool.core.errors import UsageError
from ckpttool.core.grouping import firsts, in_groups
from ckpttool.core.tensors import Role, Tensor
from ckpttool.discovery.locate import Parts, locate
from ckpttool.engine.devices import require_torch
from ckpttool.engine.workers import Workers
from ckpttool.formats.base import ReadOptions
from ckpttool.formats.plan import Request
from ckpttool.formats.registry import origin_of
from ckpttool.operations.given_files import read_config
from ckpttool.operations.opening import closing_files, open_save
from ckpttool.operations.results import PathLike
from ckpttool.operations.write.guard import Guard

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Shard:
    tensor: torch.Tensor
    offsets: Shape
    global_shape: Shape


@closing_files()
def load_shards(
    path: PathLike,
    rank: int,
    *,
    dp: int = 1,
    tp: int = 1,
    pp: int = 1,
    replicate: int = 1,
    device: object = "cpu",
    component: str | None = None,
    parts: Parts = (),
    config: PathLike | None = None,
    workers: int | None = None,
) -> dict[str, Shard]:
    """Returns what one rank of an FSDP2 job holds, by `<role>/<name>`: the local tensors of its DTensors.

    Ranks form the mesh (pp, replicate, dp / replicate, tp). A DCP source keeps its names. Any other is given those of
    transformers if its family is known, and its masters as its weights.
    """
    from ckpttool.formats.common.dcp_store.grid import EVERYWHERE, Placement, holders
    from ckpttool.formats.common.dcp_store.sharding import mesh_of, shard_weights

    torch = require_torch("load_shards")
    request = Request(tp=tp, pp=pp, dp=dp, settings={"replicate": str(replicate)}, config=read_config(config))
    if min(tp, pp, dp) < 1 or not 0 <= rank < tp * pp * dp:
        raise UsageError(f"there is no rank {rank} at PP {pp} x DP {dp} x TP {tp}")
    mesh, save = mesh_of(request), open_save(locate(path, parts), ReadOptions(), component)
    save.require_one_model()
    pool = Workers.within(wanted=workers, device=str(device), paths=[path])
    guard = Guard(SealCheck(save), save.as_one(save.further_models), pool, whole=False, heed_masters=False)
    head = save.main.head.located
    model = head.format.state_dict_of(guard.checkpoint, origin_of(guard.checkpoint, head.place), request)
    heads = (
        {"num_key_value_heads": model.architecture.kv_heads} if model.architecture else model.config or request.config
    )
    weights = model.weights
    placements = shard_weights(weights, mesh, request, heads).placements

    def my_box(tensor: Tensor) -> Box | None:
        placement = EVERYWHERE if tensor.role == Role.EXTRA else placements.get(tensor.name, EVERYWHERE)
        if tensor.name in weights and weights[tensor.name].shape != tensor.shape:
            placement = Placement(placement.stage)
        return next((box for box, ranks in holders(tensor.shape, placement, mesh).items() if rank in ranks), None)

    gatherer: Any = guard.gatherer
    boxes = {key: box for key, tensor in model.tensors.items() if (box := my_box(tensor))}
    owners = firsts({key: (model.tensors[key].array, box) for key, box in boxes.items()})  # of tied weights
    arrays = {key: crop(model.tensors[key].array, boxes[key]) for key in owners.values()}
    loaded: dict[str, Any] = {}

    def on_host(array: Array) -> Any:
        tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu")
        if array.size:
            gatherer.fill_range(array, 0, tensor.view(-1).view(torch.uint8).numpy().view(array.dtype.numpy))
        return tensor

    def load(keys: list[str]) -> None:
        own = [arrays[key] for key in keys]
        loaded.update(zip(keys, gatherer.tensors(own) if pool.has_device else map(on_host, own), strict=True))

    with guard.watching():
        pool.run(partial(load, keys) for keys in in_groups(((a.nbytes, k) for k, a in arrays.items()), gatherer.band))
    loaded |= {key: loaded[owner].clone() for key, owner in owners.items() if key != owner}
    return {key: Shard(loaded[key], box.start, model.tensors[key].shape) for key, box in boxes.items()}
