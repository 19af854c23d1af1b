"""Fuzz one of ckpttool's own parsers with atheris.

    fuzz_parsers.py pickle|zip|safetensors|slices|manifest [LIBFUZZER OPTIONS]

For example `-max_total_time=300`, or `-runs=5000 -seed=1`. A parser may give a value or one of ckpttool's errors, and
a value must stand up to what the product does with it. Anything else ends the run, and leaves its input in a file
named `crash-*`, `timeout-*` or `oom-*`. Give that file in place of the options to run it again.
"""

from __future__ import annotations

import argparse
import collections
import io
import json
import os
import pickle
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["ckpttool"]):
    from ckpttool.containers import seal as manifest
    from ckpttool.containers.pickle.plain import plain
    from ckpttool.containers.pickle.read import unpickle
    from ckpttool.containers.pickle.write import pickled
    from ckpttool.containers.safetensors import read_safetensors, safetensors_segments
    from ckpttool.containers.torch.read import checked_bytes, read_torch
    from ckpttool.containers.torch.write import torch_segments
    from ckpttool.core.arrays.dtypes import FLOAT32
    from ckpttool.core.arrays.lazy import constant, zeros
    from ckpttool.core.arrays.records import InMemory
    from ckpttool.core.arrays.tiling import Tiled
    from ckpttool.core.errors import CkpttoolError
    from ckpttool.engine.fetch import fetch
    from ckpttool.formats.megatron.integrity import read_integrity
    from ckpttool.formats.nanotron.layout.slices import Sharding, parse_slices, split_evenly

from scale_index import as_bytes

MATRIX = constant(np.arange(6, dtype=np.float32).reshape(2, 3))
TORCH_FILE = as_bytes(torch_segments({"weight": MATRIX, "step": 3}))
SHARD_SHAPE = (6, 4)
LIMITS = ("-max_len=4096", "-timeout=20", "-rss_limit_mb=2048")


def read_if_small(array):
    return fetch(array).tobytes() if array.size < 1 << 16 else None


def zipped(data_pkl, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(out := io.BytesIO(), "w", method) as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), data_pkl, method)
        archive.writestr(zipfile.ZipInfo("archive/data/0"), bytes(24), method)
    return out.getvalue()


def fuzz_pickle(data):
    """Alone, and in a zip whose CRCs hold, where it can name tensors."""
    with suppress(CkpttoolError):
        value = unpickle(data, "fuzzed")
        repr(value), plain(value)
        unpickle(pickled(value), "written again")
    if b"torch" in data:
        fuzz_zip(zipped(data))


def pickle_seeds():
    loop = [argparse.Namespace(a=(1, (2, "x")), b={1, 2}), np.arange(2), frozenset([b"\x00"]), 1 << 70]
    loop += [loop, collections.OrderedDict(k=bytearray(b"v")), {((1, 2), None): 0.5}, pickle.Pickler.dump]
    yield from (pickle.dumps(loop, protocol) for protocol in range(6))
    yield checked_bytes(read_torch(InMemory(TORCH_FILE)).named_records["data.pkl"])


def fuzz_zip(data):
    saved = read_torch(InMemory(data))
    plain(saved.value, read_if_small)
    torch_segments(saved.value)
    for record in saved.records():
        checked_bytes(record)


def zip_seeds():
    data_pkl = checked_bytes(read_torch(InMemory(TORCH_FILE)).named_records["data.pkl"])
    yield from (TORCH_FILE, zipped(data_pkl), zipped(data_pkl, zipfile.ZIP_DEFLATED))
    legacy_pkl = data_pkl.replace(b"K\x06tQ", b"K\x06NtQ")
    head = [pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True})]
    yield b"".join((*head, legacy_pkl, pickle.dumps(["0"], 2), (6).to_bytes(8, "little"), bytes(24)))


def fuzz_safetensors(data):
    """As it is, and as a header whose stated length is right."""
    for image in (data, len(data).to_bytes(8, "little") + data + bytes(28)):
        with suppress(CkpttoolError):
            for array in read_safetensors(InMemory(image)).arrays.values():
                read_if_small(array)


def safetensors_seeds():
    arrays = {"a": MATRIX, "step": constant(np.float32(1)), "none": zeros(FLOAT32, (0, 2))}
    segments = safetensors_segments(arrays, {"format": "pt"})
    yield from (as_bytes(segments), segments[0][8:])


def fuzz_slices(data):
    pairs, _, shape = data.decode("latin1").partition("\n")
    try:
        slices = parse_slices(
            {"version": "1.2", "local_global_slices_pairs": pairs, "unsharded_shape": shape}, SHARD_SHAPE
        )
    except ValueError:  # its way to refuse
        return
    assert sum(box.size for _, box in slices.pairs) == 24 and all(
        box.fits(slices.full_shape) for _, box in slices.pairs
    )
    if isinstance(whole := Sharding(0, (slices,)).assembled([zeros(FLOAT32, SHARD_SHAPE)]), Tiled):
        whole.coverage_fault()


def slices_seeds():
    for slices in (split_evenly((12, 4), 0, (4, 4, 4), 2, 1), split_evenly((6, 8), 1, (), 2, 0)):
        yield f"{slices.text}\n{slices.full_shape}".encode()
        yield f"{slices.text}\n(np.int64({slices.full_shape[0]}), {slices.full_shape[1]})".encode()


def fuzz_manifest(data):
    """As it is, and with a digest that fits, so that what lies behind that check is reached."""
    with suppress(ValueError, AttributeError, TypeError, KeyError, RecursionError):
        body = json.loads(data)
        del body["digest"]
        data = json.dumps(body | {"digest": manifest._digest(body)}).encode()
    for read in (manifest.read_manifest, lambda source: read_integrity(source, {"a": 5})):
        with suppress(CkpttoolError):
            found = read(InMemory(data))
            assert isinstance(found.algorithm, str)
            for file in found.files.values():
                assert len(range(0, file.size, file.block_size)) == len(file.blocks)
                assert all(isinstance(block, str) for block in file.blocks)


def manifest_seeds():
    files = {"a": manifest.SealedFile("data", 5000, 4096, ["0a", "1b"]), "b/c": manifest.SealedFile("other", 0, 1, [])}
    yield manifest.Manifest("xxh3-128", files).to_bytes()
    yield json.dumps({"algorithm": "sha256", "files": {"a": "0a"}}).encode()


TARGETS = {
    "pickle": (fuzz_pickle, pickle_seeds),
    "zip": (fuzz_zip, zip_seeds),
    "safetensors": (fuzz_safetensors, safetensors_seeds),
    "slices": (fuzz_slices, slices_seeds),
    "manifest": (fuzz_manifest, manifest_seeds),
}
# Whole JSON values, which changes of single bytes would take long to make.
WORDS = ("null", "true", "[]", "{}", '\\"\\"', "1e999", "NaN", "-1", "0.5", "99999999999999999999", "None")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(__doc__)
    (target, seeds), options = TARGETS[sys.argv[1]], sys.argv[2:]

    def one_input(data):
        with suppress(CkpttoolError):
            target(data)

    # libFuzzer ends the process without unwinding, so the parent tidies up.
    with tempfile.TemporaryDirectory() as scratch:
        if child := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        (corpus := Path(scratch, "corpus")).mkdir()
        for number, seed in enumerate(seeds()):
            target(seed)
            (corpus / str(number)).write_bytes(seed)
        (words := Path(scratch, "words")).write_text("".join(f'"{word}"\n' for word in WORDS))
        inputs = [] if any(not option.startswith("-") for option in options) else [str(corpus)]
        atheris.Setup([sys.argv[0], *LIMITS, f"-dict={words}", *options, *inputs], one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
