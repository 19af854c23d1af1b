"""Files that no framework writes, and a way to run the command on them that survives a crash."""

import io
import json
import pickle
import struct
import subprocess
import sys
import zipfile

import torch

from ckpttool.containers.pickle.read import unpickle
from ckpttool.containers.pickle.write import Persistent, pickled
from tests.corpus import ROOT

HUGE = 10**12


def capped(*args, gib=4):
    """With 4 GiB of address space. The limit on CPU time only turns a hang into a failure."""
    limits = f'ulimit -v {gib << 20}; ulimit -t 30; exec "$@"'
    command = ["bash", "-c", limits, "capped", sys.executable, "-m", "ckpttool", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False)


def torch_zip(path, data_pkl, method=zipfile.ZIP_STORED, **records):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in {"data.pkl": data_pkl, "version": b"3\n", **records}.items():
            archive.writestr(f"archive/{name}", data)
    return path


def with_value(path, opcodes):
    """A torch file with one tensor, and under `extra` whatever these opcodes leave on the stack."""
    torch.save({"weight": torch.ones(2), "extra": "HERE"}, saved := io.BytesIO())
    with zipfile.ZipFile(saved) as archive:
        data_pkl, storage = (archive.read(f"archive/{name}") for name in ("data.pkl", "data/0"))
    return torch_zip(path, data_pkl.replace(b"X\x04\x00\x00\x00HERE", opcodes), **{"data/0": storage})


def opcodes_of(value, protocol=2):
    return pickle.dumps(value, protocol)[2 if protocol >= 2 else 0 : -1]


def safetensors_file(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def edit_header(path, change):
    data = path.read_bytes()
    stop = 8 + int.from_bytes(data[:8], "little")
    change(header := json.loads(data[8:stop]))
    safetensors_file(path, header, data[stop:])


def edit_json(path, change):
    change(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))


def edit_pickle(path, change):
    """A bare pickle, or the one in a torch file, with stand-ins for its classes."""
    if not zipfile.is_zipfile(path):
        change(value := unpickle(path.read_bytes(), path.name))
        path.write_bytes(pickled(value))
        return
    with zipfile.ZipFile(path) as archive:
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    change(value := unpickle(records.pop("data.pkl"), path.name, persistent=Persistent))
    torch_zip(path, pickled(value), **records)


def replace_item(folder, key, data, transforms=None):
    """Give a DCP key's first item other bytes, in a file of their own."""

    def change(metadata):
        info = next(info for at, info in metadata.state["storage_data"].items() if at.state["fqn"] == key)
        info.state |= {"relative_path": "__0_9.distcp", "offset": 0, "length": len(data)}
        info.state["transform_descriptors"] = transforms

    (folder / "__0_9.distcp").write_bytes(data)
    edit_pickle(folder / ".metadata", change)
