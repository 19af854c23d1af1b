"""A seal covers each byte that a job uses, also where that lies in a file of which it takes no tensor."""

import struct
import zipfile
import zlib

import h5py
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import ckpttool
from ckpttool.containers.seal import SEAL
from tests import damage
from tests.corpus import case
from tests.operations.load_into.test_one_rank import comparable, fresh, weights_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage")


def sealed(path):
    assert ckpttool.verify(path, seal=True)
    return path


def refuses(state, path, **options):
    with pytest.raises(ckpttool.DamagedError, match=f"does not match .*{SEAL}"):
        ckpttool.load_into(state, path, **options)


def count_on(file, key):
    """As if the job had saved a higher count under a key: the pickle's CRC is valid."""
    with zipfile.ZipFile(file) as archive:
        old = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    (new := bytearray(old))[old.index(b"K\x03", old.index(key)) + 1] += 1
    crcs = (struct.pack("<I", zlib.crc32(data)) for data in (old, new))
    damage.rewrite(file, file.read_bytes().replace(old, new).replace(*crcs))


@pytest.mark.parametrize("name", ["zero2_bf16_dp2", "zero3_bf16_dp3"])
def test_a_counter_in_a_file_of_which_no_tensor_is_taken(name, tmp_path):
    folder = sealed((source := case(f"deepspeed/{name}")).copy(tmp_path))
    for file in folder.glob("*/*_model_states.pt"):
        count_on(file, b"global_steps")
    refuses({"model": weights_of(source, "master")[0], "step": 0}, folder)


def test_an_index_that_names_other_chunks(tmp_path):
    dcp.save(state := {"model": {"a.weight": torch.zeros(9), "b.weight": torch.ones(9)}}, checkpoint_id=tmp_path)
    index = sealed(tmp_path) / ".metadata"
    damage.rewrite(index, index.read_bytes().replace(b"a.w", b"?.w").replace(b"b.w", b"a.w").replace(b"?.w", b"b.w"))
    refuses(fresh(state), tmp_path)


def test_the_notes_of_an_export_of_which_only_the_step_is_taken(tmp_path):
    source, path = case("deepspeed/zero3_bf16_dp3").checkpoint, tmp_path / "run.safetensors"
    ckpttool.convert(source, path, "safetensors", allow_loss="all")
    ckpttool.load_into(state := {"step": 0}, sealed(path))
    assert state == {"step": 3}
    data = path.read_bytes()
    damage.flip(path, data.index(b"3", data.index(b'\\"step\\"')))
    refuses(state, path)


def test_a_file_whose_tensors_are_left_may_be_damaged(tmp_path):
    folder = sealed((source := case("deepspeed/zero2_bf16_dp2")).copy(tmp_path))
    damage.flip((spot := damage.spots(folder, "exp_avg")[0]).path, spot.offset)
    state, expected = weights_of(source, "model")
    ckpttool.load_into({"model": state}, folder, allow_loss="optimizer")
    assert comparable(state) == comparable({key: own.to(state[key].dtype) for key, own in expected.items()})


def test_a_chunked_dataset_among_larger_ones(tmp_path):
    """Such a dataset does not say where in the file it lies."""
    values = np.random.default_rng(0).random(1000, np.float32)
    with h5py.File(path := tmp_path / "model.h5", "w") as file:
        file.create_dataset("early", data=np.zeros(20_000, np.float32), chunks=True)
        file.create_dataset("taken", data=values, chunks=True)
        file.create_dataset("late", data=np.zeros(200_000, np.float32), chunks=True)
    damage.flip(sealed(path), path.read_bytes().index(values.tobytes()))
    refuses({"taken": torch.zeros(1000)}, path, allow_unexpected="*")


def test_masters_that_are_given_up_are_not_hashed(tmp_path, bytes_read):
    weights = {f"{n}.weight": torch.randn(512, 1024) for n in range(4)}
    tensors = {f"master/{key}": own for key, own in weights.items()}
    save_file(
        tensors | {f"model/{key}": own.bfloat16() for key, own in weights.items()}, path := tmp_path / "run.safetensors"
    )
    assert len(damage.spots(sealed(path), "master")) == 4
    for _ in range(2):  # the first also reads modules
        state, before = {key: torch.zeros_like(own) for key, own in weights.items()}, bytes_read()
        ckpttool.load_into({"model": state}, path, allow_loss="optimizer")
    assert bytes_read() - before < (4 + 3) << 20
