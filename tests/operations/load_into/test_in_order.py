"""Compressed, quantised and sealed sources: one rank reads each for all, and nothing unchecked gets through."""

import io
import random
import shutil
import tracemalloc
import zipfile
from itertools import pairwise

import pytest
import torch
import torch.distributed.checkpoint as dcp
import zstandard
from torch.distributed.checkpoint._extension import ZStandard
from torch.utils.serialization import config

import ckpttool
from ckpttool.containers.compressed import Inflated, unzstd
from ckpttool.core.arrays.records import InMemory, Record, read_bytes
from ckpttool.formats.common.dcp_store import decoded
from tests import damage
from tests.corpus import FIXTURES
from tests.operations.load_into.launch import results_of
from tests.operations.load_into.ranks import counting
from tests.operations.load_into.test_one_rank import comparable, fresh

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage")
LAYOUTS = ["rows", "columns", "replicas"]
SEAL_BLOCK, LAYER = 1 << 20, 256 * 1000 * 4
TIED = ["model.embed_tokens.weight", "lm_head.weight"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return results_of("in_order", tmp_path_factory.mktemp("in_order"))


@pytest.mark.slow
class TestOnRanks:
    def test_each_gets_its_own_part_of_compressed_chunks_bit_for_bit(self, ranks):
        assert ranks("any_compressed_layout") == [[]] * 4

    @pytest.mark.parametrize(
        "way",
        [
            *map("zstd to {}".format, [*LAYOUTS, "hybrid", "grid"]),
            *("sealed zstd", "transposed", "deflated", "Orbax to rows", "Orbax to replicas"),
        ],
    )
    def test_compressed_bytes_are_read_once_in_even_shares(self, ranks, way):
        found = ranks("compressed", way)
        assert [own["wrong"] for own in found] == [[]] * 4
        assert sum(own["share"] for own in found) <= 1.05
        assert max(own["share"] for own in found) <= 1.2 / 4

    def test_a_tie_in_compressed_chunks_is_sampled_by_one_rank(self, ranks):
        found = ranks("compressed_tie")
        assert [own["wrong"] for own in found] == [[]] * 4
        assert sum(own["sampled"] > 0 for own in found) == 1

    def test_quantised_moments_are_read_once(self, ranks):
        assert [own["wrong"] for own in ranks("torchao")] == [[]] * 4
        assert sum(own["codes"] for own in ranks("torchao")) == 2

    @pytest.mark.parametrize("layout", LAYOUTS)
    @pytest.mark.parametrize(("share", "layers"), [("all", 16), ("most", 14), ("half", 7), ("few", 2)])
    def test_a_part_of_a_sealed_file_costs_its_own_blocks_and_the_first(self, ranks, share, layers, layout):
        found = ranks("sealed", f"{share} to {layout}")
        assert [own["wrong"] for own in found] == [[]] * 4
        assert sum(own["read"] for own in found) <= layers * LAYER + 3 * SEAL_BLOCK
        ranges = sorted(pair for own in found for pair in own["ranges"] if pair[0] > 4096)  # all ranks read the header
        assert sum(max(0, min(a[1], b[1]) - b[0]) for a, b in pairwise(ranges)) < 100  # elements across two blocks

    def test_the_seal_shows_damage_in_what_is_taken_and_not_in_the_rest(self, ranks):
        for where in ("taken", "first", "name"):
            (error,) = set(ranks("sealed", where))
            assert error.startswith("DamagedError") and "does not match model.safetensors.ckpttool-seal" in error
        assert ranks("sealed", "left") == ["loaded"] * 4

    @pytest.mark.parametrize("source", ["zstd", "sealed zstd"])
    def test_a_damaged_stream_raises_on_every_rank(self, ranks, source):
        (error,) = set(ranks("damaged_streams", source))
        assert error.startswith("DamagedError") and "wide.0.weight" in error


def saved(folder, weights):
    dcp.save({"model": weights}, storage_writer=dcp.FileSystemWriter(folder, _extensions=[ZStandard()]))
    return folder / "__0_0.distcp"


def loaded(folder, weights):
    state = {name: torch.zeros(own.shape, dtype=own.dtype) for name, own in weights.items()}
    ckpttool.load_into({"model": state}, folder)
    return all(torch.equal(state[name], own) for name, own in weights.items())


def with_chunk(folder, chunk):
    """Puts other bytes through the compressor in place of a save's one chunk."""
    damage.rewrite(folder / "__0_0.distcp", packed := zstandard.compress(bytes(chunk), 1))
    damage.edit_dcp_index(folder, lambda index: setattr(*index.storage_data.values(), "length", len(packed)))


@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize("rows", [1, 400, 511, 512, 576, 3000])
def test_a_chunk_of_any_size_takes_one_pass(rows, is_turned, tmp_path, bytes_read):
    weights = {f"{n}.weight": torch.randn(1024, rows).t() if is_turned else torch.randn(rows, 1024) for n in range(3)}
    file = saved(tmp_path, weights)
    assert loaded(tmp_path, weights)
    assert bytes_read() < file.stat().st_size + 8000


def test_a_transposed_chunk_that_is_too_large_to_hold_takes_more(tmp_path, monkeypatch):
    monkeypatch.setattr(decoded, "_HELD", 3 << 20)
    saved(tmp_path, weights := {"weight": torch.randn(1024, 2000).t()})
    assert loaded(tmp_path, weights)


@pytest.mark.parametrize("rows", [8, 520])
def test_no_changed_byte_of_a_compressed_zip_gives_other_values(rows, tmp_path):
    """The damage came before the compressor, so only the zip can show it."""
    torch.manual_seed(0)
    weights, choose = {"weight": torch.randint(4, (rows, 1024)).float()}, random.Random(rows)
    chunk = zstandard.ZstdDecompressor().stream_reader(saved(tmp_path, weights).read_bytes()).read()
    in_values = [choose.randrange(1000, len(chunk) - 1000) for _ in range(3)]
    refused = set()
    for at in (*choose.sample(range(800), 40), *choose.sample(range(len(chunk) - 900, len(chunk)), 40), *in_values):
        (changed := bytearray(chunk))[at] ^= 1 << choose.randrange(8)
        with_chunk(tmp_path, changed)
        try:
            assert loaded(tmp_path, weights)
        except ckpttool.DamagedError:
            refused.add(at)
    assert refused > set(in_values) and len(refused) > 60


@pytest.mark.parametrize("kept", [0, 0.0001, 0.5, 0.9999])
def test_a_stream_that_ends_early_is_damage(kept, tmp_path):
    weights = {"weight": torch.ones(600, 1024)}
    chunk = zstandard.ZstdDecompressor().stream_reader(saved(tmp_path, weights).read_bytes()).read()
    with_chunk(tmp_path, chunk[: int(len(chunk) * kept)])
    with pytest.raises(ckpttool.DamagedError, match=r"model\.weight"):
        loaded(tmp_path, weights)


@pytest.mark.parametrize("other", [torch.ones(1024, 600), torch.ones(600, 1024, dtype=torch.int32), "text"], ids=type)
def test_a_chunk_that_holds_something_else_is_damage(other, tmp_path):
    saved(tmp_path, weights := {"weight": torch.ones(600, 1024)})
    torch.save(other, chunk := io.BytesIO())
    with_chunk(tmp_path, chunk.getvalue())
    with pytest.raises(ckpttool.DamagedError, match=r"where the index expects float32 \[600, 1024\]"):
        loaded(tmp_path, weights)


def with_adam(weights, trained):
    moments = {"step": torch.tensor(3.0), "exp_avg": torch.rand_like(weights[trained])}
    group = {"params": [trained], "lr": 0.1, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
    state = {trained: moments | {"exp_avg_sq": torch.rand_like(weights[trained])}}
    return {"model": weights, "optimizer": {"state": state, "param_groups": [group]}}


def save_compressed(state, folder):
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, _extensions=[ZStandard()]))
    return (folder / "__0_0.distcp").stat().st_size


def test_no_moment_is_decoded_to_learn_that_it_is_not_quantised(tmp_path):
    torch.manual_seed(0)
    size = save_compressed(job := with_adam({"weight": torch.randn(2048, 1024)}, "weight"), tmp_path)
    with counting() as lengths:
        ckpttool.load_into(state := fresh(job), tmp_path)
    assert comparable(state) == comparable(job)
    assert sum(lengths) < 1.05 * size


@pytest.mark.parametrize("has_optimizer", [False, True])
def test_a_tie_in_compressed_chunks_is_proved_by_their_ends(has_optimizer, tmp_path):
    """Each sample still takes a pass, since there is only one chunk."""
    torch.manual_seed(0)
    weights = dict.fromkeys(TIED, torch.randn(2048, 1024))
    size = save_compressed(with_adam(weights, TIED[0]) if has_optimizer else {"model": weights}, tmp_path)
    with counting() as lengths:
        ckpttool.load_into({"model": (state := dict.fromkeys(TIED, torch.zeros(2048, 1024)))}, tmp_path)
    assert comparable(state) == comparable(weights)
    assert sum(lengths) < (1.1 if has_optimizer else 1.6) * size


@pytest.mark.parametrize("has_crcs", [False, True])
@pytest.mark.parametrize("has_optimizer", [False, True])
def test_compressed_copies_that_differ_in_one_value_are_no_tie(has_optimizer, has_crcs, tmp_path):
    """Random bits do not compress, so the two chunks are of one length."""
    torch.manual_seed(0)
    embedding = torch.randint(-(2**31), 2**31 - 1, (1024, 1024), dtype=torch.int32).view(torch.float32)
    (head := embedding.clone())[100, 100] = 1.5
    weights = dict(zip(TIED, (embedding, head), strict=True))
    with config.patch({"save.compute_crc32": has_crcs}):
        save_compressed(with_adam(weights, TIED[0]) if has_optimizer else {"model": weights}, tmp_path)
    with pytest.raises(ckpttool.CkpttoolError, match="differ"):
        ckpttool.load_into({"model": dict.fromkeys(TIED, torch.zeros(1024, 1024))}, tmp_path)


def test_no_decoded_chunk_stays_in_memory(tmp_path):
    save_compressed(job := with_adam(dict.fromkeys(TIED, torch.ones(1024, 1024).t()), TIED[0]), tmp_path)
    ckpttool.load_into(state := fresh(job), tmp_path)  # for its imports
    tracemalloc.start()
    try:
        ckpttool.load_into(state, tmp_path)
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", range((256 << 10) - 20, (256 << 10) - 12))
def test_a_frames_checksum_counts_wherever_a_read_ends(size):
    packed = bytearray(zstandard.ZstdCompressor(write_checksum=True).compress(random.Random(0).randbytes(size)))
    packed[500] ^= 1
    with pytest.raises(ckpttool.DamagedError, match="checksum"):
        read_bytes(Inflated(Record(InMemory(bytes(packed)), 0, len(packed)), unzstd, size))


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_directory_that_names_other_values_than_the_headers_is_damage(tmp_path):
    saved(tmp_path, weights := {"weight": torch.ones(600, 1024)})
    torch.save(weights["weight"], plain := io.BytesIO())
    with zipfile.ZipFile(plain) as first, zipfile.ZipFile(chunk := io.BytesIO(), "w") as second:
        for name in first.namelist():
            for data in [bytes(600 * 4096)] * name.endswith("data/0") + [first.read(name)]:
                second.writestr(name, data)
    with_chunk(tmp_path, chunk.getvalue())
    with pytest.raises(ckpttool.DamagedError, match="belies its headers"):
        loaded(tmp_path, weights)


@pytest.mark.parametrize("names", [["stream.rot13/1"], ["stream.zstd/1", "stream.rot13/1"]])
def test_an_unknown_encoding_is_refused_by_name(names, tmp_path):
    saved(tmp_path, weights := {"weight": torch.ones(9)})
    damage.edit_dcp_index(tmp_path, lambda own: setattr(*own.storage_data.values(), "transform_descriptors", names))
    with pytest.raises(ckpttool.UnsupportedError, match="rot13"):
        loaded(tmp_path, weights)


def test_a_flipped_code_of_a_quantised_moment_is_damage(tmp_path):
    folder = shutil.copytree(FIXTURES / "opaque/torchao-8bit-dcp", tmp_path / "save")
    items = dcp.FileSystemReader(folder).read_metadata().storage_data.items()
    item = next(own for key, own in items if key.fqn.endswith("0.weight.exp_avg"))
    damage.flip(folder / item.relative_path, item.offset + 3000)
    state = {"optimizer": {"state": {"0.weight": {"exp_avg": torch.zeros(64, 64)}}}}
    with pytest.raises(ckpttool.DamagedError, match=r"CRC-32.*exp_avg"):
        ckpttool.load_into(state, folder, allow_unexpected="*")
