"""Make the index of a Llama 3 405B run at TP 8 x PP 16 x DP 128, over sparse files.

    scale_index.py OUT dcp|megatron [--layers N] [--dp N]

ckpttool's own planner lays the checkpoint out. Only the small items are written, and torch pickles the index again,
so that it costs what a real one costs to read. The tensor data is absent: use `verify --quick` and `--dry-run`.
"""

from __future__ import annotations

import argparse
import gc
import pickle
from pathlib import Path

from llama_shapes import Llama
from zlib_ng import zlib_ng

from ckpttool.containers.torch.write import torch_segments
from ckpttool.core.arrays.dtypes import FLOAT32
from ckpttool.core.arrays.lazy import Array, zeros
from ckpttool.core.output_files import CrcOf, OutputFile, Segment, Summed
from ckpttool.engine.fetch import fetch
from ckpttool.formats.common.dcp_store.write import ValueEntry, item_size
from ckpttool.formats.plan import Plan, Request
from ckpttool.formats.registry import TARGETS


def plan_405b(to: str, layers: int, dp: int) -> Plan:
    llama = Llama(layers, hidden=16384, intermediate=53248, vocabulary=128256, heads=128, kv_heads=8, head_dim=128)
    stages = (7, *[8] * 14, 7) if layers == 126 else None
    settings = {"optimizer_format": "dp_reshardable"} if to == "megatron" else {}
    request = Request(tp=8, pp=16, dp=dp, pp_layout=stages, settings=settings, to=to)
    return TARGETS[to].from_neutral(llama.model(lambda _, shape: zeros(FLOAT32, shape)), llama.counters, request)


def as_bytes(segments: list[Segment]) -> bytes:
    def content(segment: Segment) -> bytes:
        if isinstance(segment, CrcOf):
            return zlib_ng.crc32(content(segment.segment)).to_bytes(4, "little")
        array = segment.array if isinstance(segment, Summed) else segment
        return fetch(array).tobytes() if isinstance(array, Array) else array

    return b"".join(map(content, segments))


def write_sparsely(file: OutputFile, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as out:
        if path.suffix == ".safetensors":
            out.write(as_bytes([segment for segment in file.segments() if isinstance(segment, bytes)]))
            out.truncate(file.size)
            return
        if path.suffix != ".distcp":
            out.write(as_bytes(list(file.segments())))
            return
        for entry, box in file.segments.args[0]:  # the file's items, as `store_files` lists them
            if isinstance(entry, ValueEntry):
                out.write(as_bytes(entry.segments))
            elif box.shape:
                out.seek(item_size(entry.array.dtype, box.shape), 1)
            else:
                out.write(as_bytes(torch_segments(entry.array)))
        out.truncate(file.size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("format", choices=("dcp", "megatron"))
    parser.add_argument("--layers", type=int, default=126)
    parser.add_argument("--dp", type=int, default=128)
    args = parser.parse_args()
    gc.disable()
    for file in plan_405b(args.format, args.layers, args.dp).files:
        write_sparsely(file, args.out / file.path)
    (index,) = args.out.rglob(".metadata")
    metadata = pickle.loads(index.read_bytes())
    for position in metadata.storage_data:  # in a real save each rank sends its own copy of a name
        object.__setattr__(position, "fqn", position.fqn.encode().decode())
    with index.open("wb") as out:
        pickle.dump(metadata, out, 4)
    print(f"{len(metadata.storage_data):,} items, {index.stat().st_size:,} bytes of index")


if __name__ == "__main__":
    main()
