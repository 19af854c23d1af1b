"""The torch zip, judged by torch and by Python's zipfile."""

import io
import zipfile

import numpy as np
import pytest
import torch

import ckpttool
from ckpttool.containers.torch.read import checked_bytes, read_torch
from ckpttool.containers.torch.tensors import in_stored_order
from ckpttool.containers.torch.write import torch_file, torch_segments
from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.dtypes import DTYPES
from ckpttool.core.arrays.lazy import constant, zeros
from ckpttool.core.arrays.records import InMemory
from ckpttool.core.errors import DamagedError
from ckpttool.core.output_files import OutputFile
from ckpttool.engine.fetch import fetch
from ckpttool.engine.gather import Gatherer
from ckpttool.engine.workers import Workers
from ckpttool.engine.write import write_files
from ckpttool.storage.commit.staging import staged


def saved(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


def write(path, file, workers=2):
    with staged(str(path)) as staging:
        write_files([file], staging, Gatherer(), Workers.within(wanted=workers))
    return path


def test_every_flipped_bit_of_a_zip_is_noticed():
    data = saved({"w": torch.arange(4.0)})
    for at in range(len(data)):
        for bit in (0, 3, 7):
            damaged = bytearray(data)
            damaged[at] ^= 1 << bit
            with pytest.raises(ckpttool.CkpttoolError) as caught:
                list(map(checked_bytes, read_torch(InMemory(bytes(damaged))).records()))
            assert caught.type is DamagedError, (at, bit)


@pytest.mark.parametrize("zipped", [True, False])
def test_every_cut_is_noticed(zipped):
    data = saved({"w": torch.arange(4.0)}, _use_new_zipfile_serialization=zipped)
    for length in range(len(data)):
        with pytest.raises(DamagedError):
            read_torch(InMemory(data[:length]))


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_that_another_tool_repacked(compression, tmp_path):
    weight = torch.arange(700_000.0).reshape(700, 1000)
    with zipfile.ZipFile(io.BytesIO(saved({"w": weight.t()}))) as source:  # noqa: SIM117
        with zipfile.ZipFile(tmp_path / "w.pt", "w", compression) as target:
            target.comment = b"repacked"
            target.writestr("archive/", b"")
            for name in source.namelist():
                target.writestr(name, source.read(name))
    assert ckpttool.verify(tmp_path / "w.pt").checks[ckpttool.Check.CHECKSUMS].status is ckpttool.Status.OK
    assert torch.equal(ckpttool.open(tmp_path / "w.pt")["model/w"].torch(), weight.t())


@pytest.mark.parametrize("workers", [1, 5])
def test_torch_loads_what_is_written(workers, tmp_path):
    large = np.random.default_rng(0).standard_normal((1500, 1001), np.float32)
    tied = constant(large)
    parameter = read_torch(InMemory(saved(torch.nn.Parameter(torch.ones(2))))).value
    value = {
        "a": tied,
        "b": tied,
        "odd": constant(np.arange(3, dtype=np.int8)),
        "none": zeros(DTYPES["float16"], (0, 2)),
    }
    path = write(tmp_path / "x.pt", torch_file("", value | {"p": parameter, "n": [1, b"x"]}), workers)
    assert zipfile.ZipFile(path).testzip() is None
    for mmap in (False, True):
        loaded = torch.load(path, weights_only=True, mmap=mmap)
        assert np.array_equal(loaded["a"].numpy(), large)
        assert loaded["a"].data_ptr() == loaded["b"].data_ptr()
        assert (loaded["odd"].tolist(), loaded["none"].shape, loaded["n"]) == ([0, 1, 2], (0, 2), [1, b"x"])
        assert isinstance(loaded["p"], torch.nn.Parameter)


@pytest.mark.parametrize("source", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("target", ["float32", "float16", "bfloat16"])
def test_casts_round_as_torch_does(source, target):
    bits = np.random.default_rng(0).integers(0, 1 << 32, 200_000, dtype=np.uint32)
    ties = np.concatenate([bits & 0xFFFF_8000, bits & 0xFFFF_F000])
    values = torch.from_numpy(np.concatenate([bits, ties]).view(np.float32))
    values = (values[~values.isnan()].double() * (1 + 2.0**-40 * (source == "float64"))).to(getattr(torch, source))
    ours = fetch(cast(constant(values.view(torch.uint8).numpy().view(DTYPES[source].numpy)), DTYPES[target]))
    assert ours.tobytes() == values.to(getattr(torch, target)).view(torch.uint8).numpy().tobytes()


@pytest.mark.slow
def test_zip64_in_both_directions(tmp_path):
    size, last = (4 << 30) + 5, np.arange(7, dtype=np.float32)
    value = {"huge": zeros(DTYPES["uint8"], (size,)), "after": constant(last)}
    ours = write(tmp_path / "ours.pt", OutputFile.of("", torch_segments(value)))
    loaded = torch.load(ours, mmap=True)
    assert (loaded["huge"].shape, loaded["after"].tolist()) == ((size,), last.tolist())
    torch.save(loaded, theirs := tmp_path / "theirs.pt")
    del loaded
    for path in (ours, theirs):
        assert ckpttool.verify(path).checks[ckpttool.Check.CHECKSUMS].status is ckpttool.Status.OK
        assert ckpttool.open(path)["model/after"].numpy().tolist() == last.tolist()
        path.unlink()


def test_a_carried_tensor_keeps_its_order_in_memory_unless_it_has_gaps(tmp_path):
    whole = torch.arange(120.0).view(2, 3, 4, 5)
    value = {"permuted": whole.permute(2, 0, 3, 1), "cut": whole[:, :2].transpose(0, 3), "plain": whole}
    carried = {name: in_stored_order(array) for name, array in read_torch(InMemory(saved(value))).value.items()}
    ours = write(tmp_path / "ours.pt", torch_file("", carried))
    loaded = torch.load(ours)
    torch.testing.assert_close(loaded, value, rtol=0, atol=0)
    assert loaded["permuted"].stride() == value["permuted"].stride() and loaded["cut"].is_contiguous()
