"""No stored byte goes up twice. The judge is the content of the transfers, in words of eight bytes."""

from collections import Counter
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch

import ckpttool
from ckpttool.engine.cuda.streams import Stream
from ckpttool.engine.fetch import fetch
from tests.corpus import case as named
from tests.corpus import each, healthy_cases
from tests.damage import read
from tests.engine.cuda.test_formulas import same_files

pytestmark = pytest.mark.slow

DEVICE = "torch:cpu"


def words(data):
    """Leaves out those that tables and padding are made of."""
    data = np.frombuffer(data, np.uint8)[: len(data) // 8 * 8].reshape(-1, 8)
    return Counter(data[(data == 0).sum(1) < 3].view(np.uint64).ravel().tolist())


def stored(path):
    """A tensor that has two names counts once."""
    places = {
        tuple((own.origin, own.offset) for own in array.pieces(array.box)): array
        for tensor in read(path).tensors.values()
        if (array := tensor.array).size
    }
    return sum((words(fetch(array).tobytes()) for array in places.values()), Counter())


@pytest.fixture
def once(monkeypatch):
    sent, upload = [], Stream.upload
    monkeypatch.setattr("ckpttool.engine.cuda.slab._WORTH_SKIPPING", -1)
    monkeypatch.setattr(Stream, "upload", lambda *own: sent.append(own[2].numpy().tobytes()) or upload(*own))

    @contextmanager
    def judging(allowed, at_least=0):
        sent.clear()
        yield
        found = Counter()
        for data in sent:
            found.update(words(data))
        assert not sum(word in allowed for word in found - allowed)
        assert (found & allowed).total() >= at_least

    return judging


@each(healthy_cases()[::6] + [own for own in healthy_cases() if "tied" in own.name])
def test_commands_that_read(case, once):
    allowed, path = stored(case.checkpoint), case.checkpoint
    with once(allowed):
        ckpttool.verify(path, device=DEVICE)
    with once(allowed, at_least=1):
        ckpttool.inspect(path, stats=True, device=DEVICE)
    with once(allowed + allowed, at_least=1):
        ckpttool.diff(path, path, device=DEVICE)


def test_a_weight_that_only_one_side_ties(once, tmp_path):
    weight = torch.randn(8, 8)
    torch.save({"a.weight": weight, "b.weight": weight}, tied := tmp_path / "tied.pt")
    torch.save({"a.weight": weight + 1, "b.weight": weight + 2}, apart := tmp_path / "apart.pt")
    with once(stored(tied) + stored(apart), at_least=64):
        found = ckpttool.diff(tied, apart, device=DEVICE)
    assert [round(change.max_abs) for change in found.tensors] == [1, 2]


@pytest.mark.parametrize("name", ["dcp/hsdp-async-threads", "hf/llama-tied-bin", "megatron/v016-tied-tp2-dp2"])
def test_the_shards_of_a_tied_model(name, once):
    with once(stored(path := named(name).checkpoint), at_least=1):
        shards = [shard.tensor for shard in ckpttool.load_shards(path, 0, device=DEVICE).values()]
    assert len({shard.data_ptr() for shard in shards}) == len(shards)


@pytest.mark.parametrize(
    ("name", "to", "options"),
    [
        ("deepspeed/zero2_bf16_dp2", "torch", {"dtype": "fp16"}),
        ("deepspeed/zero0_bf16_tied_frozen", "hdf5", {"dtype": "fp16"}),
        ("deepspeed/zero3_bf16_dp3", "deepspeed", {"dp": 2, "zero_stage": 2}),
        ("dcp/fsdp2-dp3", "deepspeed", {"dp": 2, "zero_stage": 2, "dtype": "bf16"}),
        ("nanotron/v15-tied-pp2-dp2-zero1", "megatron", {"pp": 3, "dtype": "fp16"}),
        ("hf/llama-tied-bin", "megatron", {"tp": 2, "pp": 2, "dtype": "bf16"}),
        ("hf/llama-tied-bin", "nanotron", {"tp": 2, "pp": 2, "dtype": "bf16"}),
        ("hf/qwen2-tied-bf16", "dcp", {"tp": 2, "dp": 2, "dtype": "fp32"}),
        ("hf/gpt2", "megatron", {"tp": 2, "dtype": "bf16"}),
    ],
)
def test_writes(name, to, options, once, tmp_path):
    source = named(name)
    write = partial(ckpttool.convert, source.checkpoint, to=to, allow_loss="all", **options)
    with once(stored(source.checkpoint), at_least=1):
        same_files(write, tmp_path)
