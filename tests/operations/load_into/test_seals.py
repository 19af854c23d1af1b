"""A seal covers each byte that a job uses, also where that lies in a file of which it takes no tensor."""

import hashlib
import json
import os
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
from tests.corpus import case, hf_config
from tests.operations.load_into.ranks import SCALED, counting, true_weights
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
    with pytest.raises(ckpttool.DamagedError, match=SEAL):
        ckpttool.load_shards(tmp_path, rank=0)
    with pytest.raises(ckpttool.DamagedError, match=SEAL):
        ckpttool.convert(tmp_path, tmp_path.with_suffix(".pt"), "torch", weights_only=True)


@pytest.mark.filterwarnings("ignore:Detected an existing")
def test_the_same_state_saved_again_over_a_seal_is_told_the_way_out(tmp_path):
    """Only the id in the index differs, and that cannot be told from damage."""
    dcp.save(state := {"model": {"a.weight": torch.ones(9)}}, checkpoint_id=tmp_path)
    os.utime(sealed(tmp_path) / SEAL, (1e9, 1e9))
    dcp.save(state, checkpoint_id=tmp_path)
    with pytest.raises(ckpttool.DamagedError, match="the same state here again, delete the seal"):
        ckpttool.load_into(fresh(state), tmp_path)
    ckpttool.convert(tmp_path, export := tmp_path.with_suffix(".pt"), "torch", weights_only=True)
    assert [own.tolist() for own in torch.load(export).values() if torch.is_tensor(own)] == [[1] * 9]
    os.utime(tmp_path / "__0_0.distcp", (1e8, 1e8))
    with pytest.raises(ckpttool.DamagedError, match=f"{SEAL}$"):
        ckpttool.load_into(fresh(state), tmp_path)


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


def test_a_flipped_name_is_damage_and_a_wrong_one_is_not(tmp_path):
    save_file(weights := {"up.weight": torch.ones(9), "down.weight": torch.ones(9)}, path := tmp_path / "a.safetensors")
    with pytest.raises(ckpttool.UsageError):
        ckpttool.load_into({"left.weight": torch.ones(9)}, sealed(path))
    damage.flip(path, path.read_bytes().index(b"up.weight"))
    refuses(weights, path)


@pytest.mark.parametrize("name", ["sealed.safetensors", "bare.pt"])
def test_a_flipped_bit_in_a_tied_weight_is_damage_and_another_weight_is_not(name, tmp_path):
    torch.manual_seed(0)
    values, state = torch.randn(512, 512), dict.fromkeys(["a.weight", "b.weight"], torch.zeros(512, 512))

    def saved(path, other):
        (torch.save if name == "bare.pt" else save_file)({"a.weight": values, "b.weight": other}, path)
        return path if name == "bare.pt" else sealed(path)

    with pytest.raises(ckpttool.UsageError, match="in the source they differ"):
        ckpttool.load_into(state, saved(tmp_path / f"other-{name}", values + 1))
    path = saved(tmp_path / name, values.clone())
    damage.flip(path, damage.spots(path, "model")[1].offset + values.nbytes - 4)  # where the two are sampled
    with pytest.raises(ckpttool.DamagedError):
        ckpttool.load_into(state, path)


@pytest.mark.parametrize("has_seal", [False, True])
def test_megatrons_own_list_costs_no_second_read(has_seal, tmp_path):
    torch.manual_seed(0)
    weights = {key: torch.rand([SCALED[n] for n in t.shape]) for key, t in true_weights("dcp/fsdp2-dp3").items()}
    sizes = {"hidden_size": 512, "intermediate_size": 896, "vocab_size": 1024, "head_dim": 64}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2}
    (tmp_path / "hf").mkdir()
    save_file(weights, tmp_path / "hf/model.safetensors")
    (tmp_path / "hf/config.json").write_text(json.dumps(hf_config(case("dcp/fsdp2-dp3")) | sizes))
    ckpttool.convert(tmp_path / "hf", run := tmp_path / "run", "megatron", tp=2)
    (seal := next(run.rglob(SEAL))).unlink()
    digests = {own.name: hashlib.sha256(own.read_bytes()).hexdigest() for own in seal.parent.iterdir() if own.is_file()}
    (seal.parent / "integrity.json").write_text(json.dumps({"algorithm": "sha256", "files": digests}))
    assert ckpttool.verify(run, seal=has_seal)
    with counting() as lengths:
        ckpttool.load_into(state := fresh({"model": weights}), run)
    assert comparable(state) == comparable({"model": weights})
    assert sum(lengths) < 1.1 * sum(own.nbytes for own in weights.values())
    damage.save_instead(damage.spots(run, "model")[3], lambda value: value + 1)
    with pytest.raises(ckpttool.DamagedError, match=r"does not match integrity\.json"):
        ckpttool.load_into(state, run)


def test_some_files_of_a_sealed_fp8_model_are_read_once(tmp_path, bytes_read):
    """The job has the layers of one file in eight."""
    torch.manual_seed(0)
    files, expected = {}, {}
    for layer in range(8):
        codes, name = torch.randn(2048, 1024).to(torch.float8_e4m3fn), f"layers.{layer}.up.weight"
        own = {name: codes, f"{name}_scale_inv": torch.full((16, 8), 0.5), f"layers.{layer}.norm.weight": torch.ones(8)}
        save_file(own, tmp_path / (file := f"model-0000{layer + 1}-of-00008.safetensors"))
        files |= dict.fromkeys(own, file)
        expected = {name: (codes.float() / 2).bfloat16(), f"layers.{layer}.norm.weight": torch.ones(8)}
    config = {"model_type": "own", "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    assert ckpttool.verify(tmp_path, seal=True)
    state, before = {key: torch.zeros_like(own) for key, own in expected.items()}, bytes_read()
    ckpttool.load_into(state, tmp_path, allow_unexpected="*")
    assert bytes_read() - before < 1.1 * 2048 * 1024
    assert all(torch.equal(state[key], own) for key, own in expected.items())
