"""Puts back the flat tensors that ZeRO-3 has swapped out to NVMe.

The optimizer's file then holds an empty tensor for each. A master's attribute `ds_id` names its swap file, which has
the raw elements and some padding. A sub-group that is too small to swap stays in the optimizer's file.
"""

from __future__ import annotations

import re
from dataclasses import replace
from math import prod

from ckpttool.containers.parsed import note_parsed
from ckpttool.containers.torch.tensors import TorchTensor
from ckpttool.core.arrays.lazy import Array, Stored
from ckpttool.core.arrays.records import Record
from ckpttool.core.errors import UnsupportedError, damaged
from ckpttool.core.findings import Code
from ckpttool.formats.deepspeed.layout.partitions import share_of
from ckpttool.formats.deepspeed.names import NVME_FOLDER
from ckpttool.formats.deepspeed.read.context import Reading
from ckpttool.formats.deepspeed.read.zero import Shapes, Shards

_ALIGNMENT = 1024
_WRITTEN_WITHOUT = (
    "the optimizer's state lies in NVMe swap files. A write puts it into the optimizer's own files, "
    "so a job that resumes from those needs an offload_optimizer.device other than nvme"
)


def swapped_in(reading: Reading, shards: Shards, shapes: Shapes, tp: int, tp_rank: int) -> Shards:
    _require_rank_folders(reading)
    if len(shapes) != len(shards.partitions):
        return shards  # naming the state reports that
    partitions = [list(by_rank) for by_rank in shards.partitions]
    for by_rank, table in zip(partitions, shapes, strict=True):
        length = sum(share_of(prod(shape), len(by_rank)) for shape in table.values())
        for dp_rank, part in enumerate(by_rank):
            if part.master.size or not length or not (name := _swap_name(part.master)):
                continue
            folder = f"{NVME_FOLDER}/rank{dp_rank * tp + tp_rank:02d}"
            state = {
                key: _stored(reading, f"{folder}/{key}-{name}", value, length)
                for key, value in part.state.items()
                if isinstance(value, Array) and not value.size
            }
            master = _stored(reading, f"{folder}/{name}", part.master, length)
            by_rank[dp_rank] = replace(part, master=master, state={**part.state, **state})
            reading.assume(_WRITTEN_WITHOUT)
    return replace(shards, partitions=partitions)


def _require_rank_folders(reading: Reading) -> None:
    if (swapped := reading.folder.folders.get(NVME_FOLDER)) and swapped.files:
        cause = "as older releases saved NVMe offload: nothing tells whose they are"
        raise UnsupportedError(f"{swapped.path} has swap files outside a rank's folder, {cause}")


def _swap_name(master: Array) -> str | None:
    name = master.attributes.get("ds_id") if isinstance(master, TorchTensor) and master.attributes else None
    return name if isinstance(name, str) and re.fullmatch(r"\d+_\d+", name) else None


def _stored(reading: Reading, stem: str, empty: Array, length: int) -> Array:
    file, needed = reading.folder.require(f"{stem}.tensor.swp"), length * empty.dtype.itemsize
    if file.size < needed or (file.size > needed and file.size % _ALIGNMENT):
        message = f"has {file.size} bytes, and needs {needed} with padding up to a multiple of {_ALIGNMENT}"
        raise damaged(Code.FILE_SHORT, message, file.path)
    reading.claim(file)
    note_parsed(file.path)
    return Stored(empty.dtype, (length,), Record(file, 0, needed))
