"""Look into Megatron checkpoints and edit them, under valid checksums."""

import zlib

import numpy as np

from ckpttool.containers.pickle.inert import instance
from ckpttool.containers.torch.read import read_torch
from ckpttool.containers.torch.write import torch_segments
from ckpttool.core.arrays.lazy import Array, constant
from ckpttool.core.arrays.records import InMemory
from ckpttool.core.output_files import CrcOf, Summed
from ckpttool.engine.fetch import fetch
from ckpttool.formats.common.dcp_store.read import Store
from ckpttool.formats.common.dcp_store.write import Chunk, TensorEntry, ValueEntry, store_files
from ckpttool.storage.files import folder_at
from tests.corpus import case


def megatron_case(name):
    return case(f"megatron/{name}")


def frontier_case(name):
    return case(f"frontier/{name}")


def truth_of(source):
    """A frontier case's truth has the store's keys. This gives each layer of a stacked tensor its own name."""
    truth = {}
    for key, (dtype, shape, data) in source.truth().items():
        stack, found, leaf = key.partition("decoder.layers.")
        if not found or leaf[0].isdigit():
            truth[key] = dtype, shape, data
            continue
        size = len(data) // shape[0]
        for layer in range(shape[0]):
            truth[f"{stack}{found}{layer}.{leaf}"] = dtype, shape[1:], data[layer * size : (layer + 1) * size]
    return truth


def step_of(run):
    return next(run.glob("iter_*"))


def stored_keys(run):
    return set(Store(folder_at(str(next(run.glob("*/.metadata")).parent))).keys)


def chunk_grid(run):
    """{key: (dtype, shape, chunks)} of every stored tensor."""
    tensors = Store(folder_at(str(step_of(run)))).tensors
    return {key: (t.dtype, t.shape, sorted(map(t.box, range(len(t.items))))) for key, t in tensors.items()}


def joined(segments):
    def of(segment):
        if isinstance(segment, CrcOf):
            return zlib.crc32(of(segment.segment)).to_bytes(4, "little")
        if isinstance(segment, Summed | Array):
            return fetch(getattr(segment, "array", segment)).tobytes()
        return segment

    return b"".join(map(of, segments))


def load(path):
    return read_torch(InMemory(path.read_bytes())).value


def save(path, value):
    path.write_bytes(joined(torch_segments(value)))


def edit(path, change):
    """`change` alters what a torch file holds, in place."""
    value = load(path)
    change(value)
    save(path, value)


def set_arguments(common, **arguments):
    common["args"] = instance("argparse", "Namespace", common["args"].fields | arguments)


def rewrite_common(run, **arguments):
    """Change `args` in `common.pt`, and remove the files that Megatron 0.21 would believe first, and the seal."""
    step = step_of(run)
    edit(step / "common.pt", lambda common: set_arguments(common, **arguments))
    for name in ("run_config.yaml", "train_state.pt", "ckpttool-seal.json"):
        (step / name).unlink(missing_ok=True)


def rewrite_store(run, change, keep_chunks=True):
    """`change` alters a dict of all keys, with NumPy arrays for tensors. A tensor of a new shape becomes one chunk."""
    step = step_of(run)
    store = Store(folder_at(str(step)))
    content = {key: fetch(store.arrays[key]) if key in store.arrays else store.value(key) for key in store.keys}
    change(content)
    entries = {}
    for key, value in content.items():
        if not isinstance(value, np.ndarray):
            entries[key] = ValueEntry([joined(torch_segments(value))])
            continue
        array, old = constant(value), store.tensors.get(key)
        same = keep_chunks and old and old.shape == array.shape
        entries[key] = TensorEntry(
            array, [Chunk(b, 0) for b in (map(old.box, range(len(old.items))) if same else [array.box])]
        )
    files = {file.path: joined(file.segments()) for file in store_files(entries, 1)}
    for path in [*step.glob("*.distcp"), step / ".metadata", step / "ckpttool-seal.json"]:
        path.unlink(missing_ok=True)
    for name, data in files.items():
        (step / name).write_bytes(data)


def failures(report):
    """(code, file name) of each failed finding."""
    return {(f.code.value, f.file and f.file.rpartition("iter_0000003/")[2]) for f in report.findings if f.failed}
