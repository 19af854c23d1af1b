"""A large index is read as columns, and must give what the unpickler gives: for any torch pickle, and any damage."""

import pickle
import random
import re

import pytest
import torch
from torch.distributed.checkpoint import metadata as m
from torch.distributed.checkpoint.filesystem import _StorageInfo

import ckpttool
from ckpttool.containers.pickle import rows
from ckpttool.core.arrays.records import InMemory
from ckpttool.core.errors import CkpttoolError
from ckpttool.formats.common.dcp_store import index
from tests.corpus import case

SHAPES = [(), (700,), (300, 70_000), (40, 2, 3), (40, 1, 1, 1 << 33), (50, 1, 1, 1, 1, 2)]


def real_index(tensors, ranks, seed=0):
    """As a job's coordinator has it: every rank sends its own copy of each name, and some have several chunks."""
    chance, described, by_rank = random.Random(seed), {}, [[] for _ in range(ranks)]
    for number in range(tensors):
        key, shape = f"model.layer\x94{number}.w\u00e9ight" + "j)\x81" * (number % 70), SHAPES[number % len(SHAPES)]
        starts = range(shape[0] if number % 5 else 3) if shape else [0]
        boxes = [((at, *[0] * (len(shape) - 1)), (1, *shape[1:])) if shape else ((), ()) for at in starts][:ranks]
        chunks = [m.ChunkStorageMetadata(torch.Size(start), torch.Size(size)) for start, size in boxes]
        described[key] = m.TensorStorageMetadata(m.TensorProperties(torch.float32), torch.Size(shape), chunks)
        if number % 7 == 0:
            described[f"value{number}"] = m.BytesStorageMetadata()
            by_rank[number % ranks].append((f"value{number}", None, None))
        for at, (start, _) in enumerate(boxes):
            by_rank[at // 2].append((key, start, chance.choice([at, None])))
    places = {}
    for rank, items in enumerate(by_rank):
        path, offset, names = f"__{rank}_0.distcp", 0, {}
        for key, start, hint in items:
            length = 1 << 40 if start and len(start) == 4 else chance.randrange(1, 1 << chance.randrange(1, 33))
            encoded = ["stream.zstd/1"] if chance.random() < 0.01 else None
            own = names.setdefault(key, key.encode().decode())
            places[m.MetadataIndex(own, start, hint)] = _StorageInfo(path, offset, length, encoded)
            offset += length
    return m.Metadata(described, {key: ("model", key) for key in described}, places)


def outcome(data, as_rows, monkeypatch):
    monkeypatch.setattr(index, "LARGE", 0 if as_rows else 1 << 40)
    try:
        found = index.read_index(InMemory(data))
    except CkpttoolError as error:
        return str(error)
    entries = {
        key: (own.dtype, own.shape, own.starts.tolist(), own.stops.tolist(), list(own.items))
        if isinstance(own, index.ChunkedTensor)
        else own
        for key, own in found.entries.items()
    }
    return list(entries.items()), found.paths, re.sub("0x\\w+", "", repr(found.attributes)), found.old_names


def lifted(data):
    forms = index._CHUNK, index._PLACE
    return [table.size for table in rows.unpickle_rows(InMemory(data), forms, index._stand_ins()).tables]


@pytest.mark.parametrize(("protocol", "window"), [(4, 1 << 21), (5, 5001), (2, 1 << 21)])
def test_columns_say_what_torch_has(protocol, window, monkeypatch):
    monkeypatch.setattr(rows, "WINDOW", window)
    saved = real_index(90, 40)
    data = pickle.dumps(saved, protocol)
    if protocol >= 4:
        assert min(lifted(data)) > 0.8 * len(saved.storage_data)
        monkeypatch.setattr(index, "unpickle", None)
    for key, entry in outcome(data, True, monkeypatch)[0]:
        chunks = getattr(saved.state_dict_metadata[key], "chunks", None)
        places = [saved.storage_data[m.MetadataIndex(key, c and c.offsets)] for c in chunks or [None]]
        items = [(p.relative_path, p.offset, p.length, tuple(p.transform_descriptors or ())) for p in places]
        assert items == (entry[4] if chunks else [entry])
        if chunks:
            assert entry[2] == [list(c.offsets) for c in chunks]
            assert entry[3] == [[a + b for a, b in zip(c.offsets, c.sizes, strict=True)] for c in chunks]


def test_our_own_index_is_read_as_columns(tmp_path, monkeypatch):
    ckpttool.reshard(case("dcp/fsdp2-dp3").checkpoint, tmp_path / "out", dp=8)
    data = (tmp_path / "out/.metadata").read_bytes()
    assert min(lifted(data)) > 400
    assert outcome(data, True, monkeypatch) == outcome(data, False, monkeypatch)


@pytest.mark.parametrize(
    "name", ["dcp/fsdp2-dp2-tp2", "dcp/zstd-dp2", "megatron/v016-tied-tp2-dp2", "megatron/v021-llama-tp2-pp2"]
)
def test_real_indexes_read_alike(name, monkeypatch):
    data = next(case(name).checkpoint.rglob(".metadata")).read_bytes()
    assert outcome(data, True, monkeypatch) == outcome(data, False, monkeypatch)


def test_a_flipped_bit_has_the_same_outcome(monkeypatch):
    data, chance = pickle.dumps(real_index(14, 12), 4), random.Random(1)
    assert min(lifted(data)) > 40
    for _ in range(250):
        flipped = bytearray(data)
        flipped[at := chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        assert outcome(bytes(flipped), True, monkeypatch) == outcome(bytes(flipped), False, monkeypatch), at
