"""Past a limit the command exits 2 and names it, within 4 GiB. Each case is a small file that claims a great deal."""

import io
import pickle
import re
import shutil
import struct
import zipfile
from itertools import pairwise
from unittest import mock

import h5py
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint
import zstandard

import ckpttool
from ckpttool.containers.pickle.inert import Size
from ckpttool.containers.torch.read import read_torch
from ckpttool.containers.zip import structs as zip_structs
from ckpttool.core import limits
from ckpttool.storage.files import entry_at
from tests.corpus import ROOT, case
from tests.hostile.files import (
    HUGE,
    capped,
    edit_header,
    edit_json,
    edit_pickle,
    opcodes_of,
    replace_item,
    safetensors_file,
    torch_zip,
    with_value,
)

LIMITS = [limit for limit in vars(limits).values() if isinstance(limit, limits.Limit)]
CASES = {}


def over(limit, *command):
    """Register a function that makes a file or folder past `limit`. `command` has None for its path."""

    def register(make):
        CASES[make.__name__] = (limit, make, command or ("verify", None))
        return make

    return register


def doubling(wrap, levels=60):
    """Each level holds the one below twice."""
    return b"Nq\xf0" + (b"0" + wrap + b"q\xf0") * levels


def fetched_arguments():
    """Each call's arguments are those of the call before, twice."""
    index = [struct.pack("<I", 300 + level) for level in range(61)]
    calls = (b"cm\nf\n(%s%str%sR0" % (b"j" + before, b"j" + before, own) for before, own in pairwise(index))
    return b"Nr%s0" % index[0] + b"".join(calls) + b"j" + index[-1]


def kept(opcodes):
    """Built once, and left in memo entry 0xf0."""
    return opcodes + b"q\xf00"


PICKLES = {
    "deep_lists": (limits.NESTING, b"]" * 200_000 + b"a" * 199_999),
    "deep_dicts": (limits.NESTING, b"}K\x00" * 5000 + b"N" + b"s" * 5000),
    "deep_objects": (limits.NESTING, b"cm\nC\n)\x81" * 5000 + b"b" * 4999),
    "a_deep_tuple_as_a_key": (limits.NESTING, b"})" + b"\x85" * 1_000_000 + b"Ns"),
    "a_deep_tuple_in_a_set": (limits.NESTING, b"(" + b"(" * 500_000 + b"t" * 500_000 + b"\x91"),
    "arguments_fetched_as_a_key": (limits.KEY_VALUES, b"}" + b"N0" * 200 + fetched_arguments() + b"Ns"),
    "doubling_lists": (limits.REPEATED_VALUES, doubling(b"(h\xf0h\xf0l")),
    "doubling_tuples_as_a_key": (limits.KEY_VALUES, b"}N" + b"2\x86" * 60 + b"Ns"),
    "a_long_string_many_times": (limits.REPEATED_VALUES, opcodes_of(["x" * 100_000] * 100_000)),
    "a_list_copied_many_times": (
        limits.REPEATED_VALUES,
        kept(b"(" + b"N" * 100_000 + b"l") + b"(" + b"c__builtin__\nset\nh\xf0\x85R" * 100_000 + b"l",
    ),
    "arguments_copied_many_times": (limits.ARGUMENTS, b"cm\nf\n(" + b"N" * 100_000 + b"tR"),
    "many_names": (limits.PICKLED_NAMES, b"(" + b"".join(b"cm\nC%d\n" % n for n in range(20_000)) + b"l"),
    "a_long_class_name": (limits.NAME_LENGTH, b"cm\n" + b"C" * 5000 + b"\n"),
    "a_long_integer": (limits.INTEGER_BYTES, opcodes_of(1 << 100_000)),
    "a_long_size": (limits.DIMENSIONS, b"ctorch\nSize\n(" + b"K\x01" * 100 + b"t\x85R"),
}
for name, (limit, opcodes) in PICKLES.items():
    CASES[name] = (limit, lambda tmp, opcodes=opcodes: with_value(tmp / "x.pt", opcodes), ("inspect", None))


@over(limits.REPEATED_VALUES)
def lists_that_all_hold_each_other(tmp):
    lists = [[] for _ in range(30)]
    for one in lists:
        one += lists
    torch.save({"weight": torch.ones(2), "extra": (lists,)}, tmp / "x.pt")
    return tmp / "x.pt"


@over(limits.NESTING)
def a_state_dict_that_holds_itself(tmp):
    state = {"weight": torch.ones(2)}
    state["again"] = state
    torch.save(state, tmp / "x.pt")
    return tmp / "x.pt"


@over(limits.NAME_LENGTH)
def a_long_prefix_for_many_tensors(tmp):
    torch.save({"x" * 1_000_000: dict.fromkeys(range(10_000), torch.ones(1))}, tmp / "x.pt")
    return tmp / "x.pt"


@over(limits.NESTING)
def a_deep_dcp_index(tmp):
    (tmp / ".metadata").write_bytes(b"\x80\x04})" + b"\x85" * 1_000_000 + b"Ns.")
    return tmp


@over(limits.PICKLE_BYTES)
def a_large_dcp_index(tmp):
    with (tmp / ".metadata").open("wb") as sparse:
        sparse.write(b"\x80\x04")
        sparse.truncate(3 << 30)
    return tmp


@over(limits.REPEATED_BYTES)
def a_stride_of_zero(tmp):
    torch.save({"weight": torch.ones(1).expand(10**6, 10**6)}, tmp / "x.pt")
    return tmp / "x.pt"


@over(limits.ELEMENTS)
def an_empty_tensor_with_endless_axes(tmp):
    return safetensors_file(
        tmp / "x.safetensors", {"w": {"dtype": "F32", "shape": [0, 10**30], "data_offsets": [0, 0]}}
    )


@over(limits.DIMENSIONS)
def many_dimensions(tmp):
    header = {"w": {"dtype": "U8", "shape": [1] * 100_000, "data_offsets": [0, 1]}}
    return safetensors_file(tmp / "x.safetensors", header, b"1")


@over(limits.NESTING)
def a_deep_safetensors_header(tmp):
    return safetensors_file(tmp / "x.safetensors", b'{"w":' + b"[" * 1_000_000 + b"]" * 1_000_000 + b"}")


@over(limits.HEADER_BYTES)
def a_large_safetensors_header(tmp):
    return safetensors_file(tmp / "x.safetensors", b"{}".ljust(limits.HEADER_BYTES.most + 8))


@over(limits.ZIP_ENTRIES)
def many_zip_records(tmp):
    count = 20_000_000
    with (tmp / "x.pt").open("wb") as sparse:
        sparse.write(zip_structs.LOCAL_MAGIC)
        sparse.seek(4 + (size := count * zip_structs.CENTRAL.size))
        sparse.write(zip_structs.end_records(count, size, 4))
    return tmp / "x.pt"


@over(limits.ZIP_DIRECTORY_BYTES)
def a_large_zip_directory(tmp):
    with (tmp / "x.pt").open("wb") as sparse:
        sparse.write(zip_structs.LOCAL_MAGIC)
        sparse.seek(4 + (5 << 30))
        sparse.write(zip_structs.end_records(1, 5 << 30, 4))
    return tmp / "x.pt"


def claiming(path, size, count):
    """A zip whose first `count` records each claim to decompress to `size` bytes."""
    marker = bytes(12345)
    torch_zip(path, marker, zipfile.ZIP_DEFLATED, **{f"data/{n}": marker for n in range(count - 1)})
    path.write_bytes(path.read_bytes().replace(struct.pack("<I", len(marker)), struct.pack("<I", size)))
    return path


@over(limits.INFLATED_PICKLE)
def a_deflated_pickle(tmp):
    return claiming(tmp / "x.pt", 900 << 20, 1)


@over(limits.INFLATED_BYTES)
def deflated_storages(tmp):
    return claiming(tmp / "x.pt", 4_000_000_000, 20)


def zstd_zeros(size):
    """Blocks of 128 KiB that each repeat one byte."""
    block, last = ((1 << 17 << 3 | 0b10 | is_last).to_bytes(3, "little") + b"\0" for is_last in (0, 1))
    return zstandard.FRAME_HEADER + b"\x00\x58" + block * ((size >> 17) - 1) + last


@over(limits.INFLATED_SURPLUS)
def a_zstd_item(tmp):
    root = case("dcp/zstd-dp2").copy(tmp)
    key = next(key for key in pickle.loads((root / ".metadata").read_bytes()).state_dict_metadata if "weight" in key)
    replace_item(root, key, zstd_zeros(100 << 30), ["stream.zstd/1"])
    return root


@over(limits.ENCODINGS)
def zstd_many_times(tmp):
    root = case("dcp/zstd-dp2").copy(tmp)
    key = next(iter(pickle.loads((root / ".metadata").read_bytes()).state_dict_metadata))
    replace_item(root, key, b"x", ["stream.zstd/1"] * 1000)
    return root


@over(limits.CORNERS)
def chunks_cut_along_every_axis(tmp):
    header = {
        "__metadata__": {"DCP_SHARDING_INFO": '{"w": {"saved_offsets": %s}}' % ([1] * 30)},
        "w": {"dtype": "U8", "shape": [1] * 30, "data_offsets": [0, 1]},
    }
    safetensors_file(tmp / "shard-00001-model-00001-of-00001.safetensors", header, b"1")
    return tmp


@over(limits.REPEATED_BYTES)
def an_hdf5_dataset_that_was_never_written(tmp):
    with h5py.File(tmp / "x.h5", "w") as file:
        file.create_dataset("w", (HUGE,), "f4")
    return tmp / "x.h5"


@over(limits.INFLATED_BYTES)
def a_compressed_hdf5_dataset(tmp):
    with h5py.File(tmp / "x.h5", "w") as file:
        file.create_dataset("w", (HUGE,), "f4", chunks=(1 << 20,), compression="gzip")
    return tmp / "x.h5"


@over(limits.CHUNK_BYTES)
def a_large_hdf5_chunk(tmp):
    with h5py.File(tmp / "x.h5", "w") as file:
        file.create_dataset("w", (4,), "u1", maxshape=(None,), chunks=(3 << 30,), compression="gzip")
    return tmp / "x.h5"


@over(limits.NESTING)
def deep_hdf5_groups(tmp):
    with h5py.File(tmp / "x.h5", "w") as file:
        file["/".join("g" * 300)] = np.ones(1)
    return tmp / "x.h5"


def document(name, file, text):
    def make(tmp):
        root = case(name).copy(tmp)
        (root / file).write_text(text)
        return root

    return make


def aliases(form):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {form.replace('*', f'*a{n}')}\n" for n in range(60))


for name, (limit, *where) in {
    "deep_json": (limits.NESTING, "hf/qwen3", "config.json", '{"a":' * 100_000 + "1" + "}" * 100_000),
    "json_just_too_deep": (limits.NESTING, "hf/qwen3", "config.json", '{"a":' * 101 + "1" + "}" * 101),
    "a_deep_seal": (limits.NESTING, "hf/qwen3", "ckpttool-seal.json", "[" * 100_000),
    "deep_yaml": (limits.NESTING, "nanotron/v12-tp1", "config.yaml", "a: " + "[" * 500_000 + "]" * 500_000),
    "yaml_aliases": (limits.REPEATED_VALUES, "nanotron/v12-tp1", "config.yaml", aliases("[*, *]")),
    "yaml_merges": (limits.REPEATED_VALUES, "nanotron/v12-tp1", "config.yaml", aliases("{<<: [*, *]}")),
    "a_yaml_integer": (limits.INTEGER_BYTES, "nanotron/v12-tp1", "config.yaml", "a: 1" + ":1" * 1_000_000),
}.items():
    CASES[name] = (limit, document(*where), ("verify", None))


def grown(name, file, size):
    def make(tmp):
        root = case(name).copy(tmp)
        with (root / file).open("ab") as sparse:
            sparse.truncate(size)
        return root

    return make


CASES["large_json"] = (limits.TEXT_BYTES, grown("hf/qwen3", "config.json", 5 << 30), ("verify", None))
CASES["large_yaml"] = (limits.YAML_BYTES, grown("nanotron/v12-tp1", "config.yaml", 1 << 28), ("verify", None))


def renamed(name, pattern, old, new):
    def make(tmp):
        root = case(name).copy(tmp)
        for path in list(root.rglob(pattern)):
            shutil.move(path, path.with_name(path.name.replace(old, new)))
        return root

    return make


for name, (limit, *how) in {
    "a_dcp_rank": (limits.RANKS, "dcp/per-rank-metadata-dp2", "__1.metadata", "1", str(HUGE)),
    "nanotron_ranks": (limits.RANKS, "nanotron/v12-tp2-pp2", "optimizer_pp*", "of-2_exp", f"of-{HUGE}_exp"),
    "a_deepspeed_layer": (limits.LAYERS, "deepspeed/pipe_pp2_dp2_bf16", "layer_01*", "01", str(HUGE)),
}.items():
    CASES[name] = (limit, renamed(*how), ("verify", None))


@over(limits.RANKS)
def fsdp_ranks(tmp):
    (tmp / f"model_world_size_{HUGE}_rank_0.pt").write_bytes(b"x")
    return tmp


@over(limits.FILES)
def parts_of_a_sharded_model(tmp):
    (tmp / "shard-99999-model-00001-of-99999.safetensors").write_bytes(b"x")
    return tmp


@over(limits.RANKS)
def deepspeed_ranks(tmp):
    root = case("deepspeed/zero2_bf16_dp2").copy(tmp)
    edit_pickle(root / "global_step3/mp_rank_00_model_states.pt", lambda saved: saved.update(dp_world_size=HUGE))
    return root


@over(limits.EXPERTS)
def deepspeed_experts(tmp):
    root = case("deepspeed/moe_top2_ep2_zero0").copy(tmp)
    edit_pickle(next(root.rglob("mp_rank_00_model_states.pt")), lambda saved: saved.update(num_experts=[HUGE]))
    return root


def megatron_arguments(tmp, **changes):
    root = case("megatron/v021-legacy-tp2-pp2").copy(tmp)
    for path in root.rglob("model_optim_rng.pt"):
        edit_pickle(path, lambda saved: saved["args"].state.update(changes))
    for path in root.rglob("run_config.yaml"):
        path.unlink()
    return root


@over(limits.RANKS)
def megatron_ranks(tmp):
    return megatron_arguments(tmp, tensor_model_parallel_size=10**5, pipeline_model_parallel_size=10**5)


@over(limits.LAYERS)
def a_megatron_layout(tmp):
    return megatron_arguments(tmp, pipeline_model_parallel_layout="E(t*60000|)*60000L")


@over(limits.LAYERS)
def megatron_layers(tmp):
    def change(metadata):
        entries = metadata.state["state_dict_metadata"]
        entry = next(entry for key, entry in entries.items() if re.match(r"decoder\.layers\..*weight$", key))
        entry.state["size"] = Size((10**9, *entry.state["size"][1:]))

    root = case("megatron/v021-llama-tp2-pp2").copy(tmp)
    edit_pickle(next(root.rglob(".metadata")), change)
    return root


@over(limits.LAYERS)
def nanotron_layers(tmp):
    root = case("nanotron/v12-tp1").copy(tmp)
    edit_json(root / "model_config.json", lambda config: config.update(num_hidden_layers=HUGE))
    return root


@over(limits.SLICES)
def nanotron_slices(tmp):
    def change(header):
        header["__metadata__"]["local_global_slices_pairs"] = ";".join(["0,0,None#0,0,None"] * 100_000)

    root = case("nanotron/v12-tp2-pp2").copy(tmp)
    edit_header(next(root.rglob("*tp-rank-0*")), change)
    return root


@over(limits.LAYERS, "convert", None, "{tmp}/out", "--to", "megatron")
def a_layer_number_in_a_name(tmp):
    def change(header):
        for name in [name for name in header if ".layers.1." in name]:
            header[name.replace(".layers.1.", f".layers.{HUGE}.")] = header.pop(name)

    root = case("hf/qwen3").copy(tmp)
    edit_header(root / "model.safetensors", change)
    return root


@over(limits.WAYS_TO_A_FOLDER)
def links_that_double(tmp):
    root = case("nanotron/v12-tp1").copy(tmp)
    for level in range(30):
        (tmp / str(level)).mkdir()
        for name in "ab":
            (tmp / str(level) / name).symlink_to(f"../{level + 1}")
    (root / "model" / "more").symlink_to(tmp / "0")
    return root


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_past_a_limit_the_command_exits_2_and_names_it(name, tmp_path):
    limit, make, command = CASES[name]
    path = make(tmp_path)
    done = capped(*(path if word is None else word.format(tmp=tmp_path) for word in command))
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stdout + done.stderr[:1000]
    assert f"over the limit of {limit.most:,} {limit.what}" in done.stderr


@pytest.mark.parametrize(
    ("name", "module", "fixture"),
    [
        ("TENSORS", "discovery.locate", "hf/qwen3"),
        ("TENSORS", "formats.common.dcp_store.index", "dcp/fsdp2-dp3"),
        ("PIECES", "formats.common.dcp_store.chunks", "dcp/fsdp2-dp3"),
    ],
)
def test_counts_that_only_a_large_file_can_pass_are_checked(name, module, fixture, run):
    with mock.patch(f"ckpttool.{module}.{name}", limits.Limit("of them", 2)):
        done = run("inspect", case(fixture).checkpoint)
    assert done.exit_code == 2
    assert "over the limit of 2 of them" in done.stderr


def test_every_limit_is_tested_and_documented():
    assert {limit for limit, _, _ in CASES.values()} | {limits.TENSORS, limits.PIECES} == set(LIMITS)
    rows = re.findall(r"^\| ([\d,]+) \| ([^|]+?) \|", (ROOT / "docs/limits.md").read_text("utf-8"), re.MULTILINE)
    assert rows == [(f"{limit.most:,}", limit.what) for limit in LIMITS]


def test_the_limits_lie_above_405b_on_16384_ranks():
    assert limits.RANKS.most > 16_384
    assert limits.FILES.most > 2 * 16_384  # ZeRO-3 has a model file and an optimizer file for each
    assert limits.PICKLE_BYTES.most > 460_000_000
    assert limits.PIECES.most > 16_384 * 126  # a tensor whose layers are stacked, cut by every rank
    assert limits.CORNERS.most > 16_384 * 126 * 2**4
    assert limits.INFLATED_BYTES.most > 128_256 * 16_384 * 4


def test_values_just_within_the_limits_are_read_compared_and_written(tmp_path):
    deep = None
    for level in range(limits.NESTING.most - 2):
        deep = ((deep,), [deep], {"inner": deep})[level % 3]
    client = {"deep": deep, "rng": tuple(range(625)), "same": [[0] * 50] * 50, "keys": {(1, (2, "x")): None}}
    root = case("deepspeed/zero0_fp32_dp2").copy(tmp_path)
    edit_pickle(next(root.rglob("*model_states.pt")), lambda saved: saved.update(client))
    ckpttool.reshard(root, tmp_path / "out", dp=1)
    assert ckpttool.diff(root, tmp_path / "out").equal
    written = read_torch(entry_at(str(next((tmp_path / "out").rglob("*model_states.pt")))))
    assert {key: written.value[key] for key in client} == client


@pytest.mark.slow
@pytest.mark.parametrize("command", [("verify",), ("inspect", "--stats"), ("convert", "{tmp}/x.h5", "--to", "hdf5")])
def test_chunks_that_their_items_cannot_hold_are_damage(command, tmp_path):
    def change(metadata):
        entry = metadata.state["state_dict_metadata"]["weight"].state
        entry["size"] = entry["chunks"][0].state["sizes"] = Size((HUGE,))

    torch.distributed.checkpoint.save({"weight": torch.ones(2)}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    edit_pickle(tmp_path / "dcp/.metadata", change)
    done = capped(command[0], tmp_path / "dcp", *(word.format(tmp=tmp_path) for word in command[1:]))
    assert done.returncode == 1
    assert "far larger than their items" in done.stdout + done.stderr


@pytest.mark.slow
def test_calls_that_would_allocate_are_not_made(tmp_path):
    calls = [b"__builtin__\nbytearray", b"__builtin__\nbytes", b"__builtin__\nrange", b"numpy\nndarray"]
    with_value(tmp_path / "x.pt", b"(" + b"".join(b"c%s\n%s\x85R" % (call, opcodes_of(HUGE)) for call in calls) + b"l")
    assert capped("convert", tmp_path / "x.pt", tmp_path / "dcp", "--to", "dcp").returncode == 0


@pytest.mark.slow
def test_a_pickle_that_outgrows_the_memory_is_no_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    torch_zip(tmp_path / "x.pt", b"\x80\x04" + b"\x8f" * 10_000_000 + b".")  # empty sets
    done = capped("verify", tmp_path / "x.pt", gib=1)
    assert done.returncode == 2
    assert "does not fit in the memory" in done.stderr


@pytest.mark.slow
def test_a_huge_batch_is_not_counted_up_to(tmp_path):
    root = case("deepspeed/zero0_bf16_dp2").copy(tmp_path)
    batch = {"train_micro_batch_size_per_gpu": HUGE}
    edit_pickle(next(root.rglob("*model_states.pt")), lambda saved: saved["ds_config"].update(batch))
    assert capped("reshard", root, tmp_path / "out", "--dp", "1", "--dry-run").returncode == 0


def test_zip_records_that_share_bytes_are_damage(tmp_path):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(None))
        archive.writestr("archive/data/0", bytes(1000))
        archive.filelist += archive.filelist[-1:] * 100
    (tmp_path / "x.pt").write_bytes(out.getvalue())
    assert "records that overlap" in ckpttool.verify(tmp_path / "x.pt").findings[0].message


@pytest.mark.parametrize(("error", "told"), [(KeyError("x"), "unexpected KeyError"), (MemoryError(), "out of memory")])
def test_any_other_exception_is_one_line_and_exit_2(error, told, run):
    with mock.patch("ckpttool.operations.inspect.report.identity", side_effect=error):
        done = run("inspect", case("hf/qwen3").checkpoint)
    assert (done.exit_code, done.stderr.count("\n")) == (2, 1)
    assert told in done.stderr


@pytest.mark.slow
def test_a_compressed_hdf5_file_within_the_limits_is_read_and_closed(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("w", data=np.arange(1000, dtype="f4"), chunks=(100,), compression="gzip")
    done = capped("inspect", tmp_path / "x.h5", "--stats")
    assert done.returncode == 0
    assert "max 999" in done.stdout


@pytest.mark.parametrize("degrees", [("--dp", 99_999_999), ("--dp", 100_000, "--tp", 2)])
def test_nothing_is_written_for_more_ranks_than_can_be_read(degrees, tmp_path, run):
    result = run("convert", case("hf/qwen3").checkpoint, tmp_path / "out", "--to", "megatron", "--dry-run", *degrees)
    assert (result.exit_code, "limit of 131,072 ranks" in result.stderr) == (2, True)
