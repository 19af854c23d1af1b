"""Orbax: finding a tree, its database, and zarr as tensorstore writes it."""

import json
import shutil
import sys

import numpy as np
import pytest
import tensorstore

import ckpttool
from ckpttool.containers.zarr import read_zarr
from ckpttool.core.arrays.records import Record, read_bytes
from ckpttool.engine.fetch import fetch
from ckpttool.formats.orbax.ocdbt import read_database
from ckpttool.storage.files import folder_at
from tests.checks.test_faults import assert_fails_naming
from tests.corpus import case, differing, exported

MANAGER, PLAIN = case("further/orbax/manager"), case("further/orbax/plain-files")
ZSTD = {"name": "zstd"}


@pytest.mark.parametrize("path", ["", "3", "3/state", "3/state/_METADATA", "3/state/ocdbt.process_0/manifest.ocdbt"])
def test_any_path_finds_the_tree(path):
    report = ckpttool.inspect(MANAGER.checkpoint / path)
    assert (report.format, report.step) == ("orbax", 3)


def test_a_database_of_several_levels_is_listed_as_tensorstore_reads_it(tmp_path):
    config = {"max_decoded_node_bytes": 200, "max_inline_value_bytes": 8}
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{tmp_path}/", "config": config}).result()
    values = {f"params.layers.{n // 20}.kernel/{n % 20}.0": bytes([n]) * (n % 17) for n in range(200)}
    with tensorstore.Transaction(atomic=True) as together:
        for key, value in values.items():
            store.with_transaction(together)[key] = value
    assert tensorstore.ocdbt.dump(store.base).result()["versions"][-1]["root_height"] > 1
    listed = read_database(folder_at(str(tmp_path)))
    assert {key: read_bytes(r.source, r.offset, r.length) for key, r in listed.items()} == values


@pytest.mark.parametrize(
    ("driver", "metadata"),
    [
        ("zarr", {"compressor": None, "order": "F", "chunks": [4, 6]}),
        ("zarr", {"compressor": {"id": "zstd"}, "dimension_separator": "/", "chunks": [4, 6]}),
        ("zarr3", {"codecs": [ZSTD]}),
        (
            "zarr3",
            {"codecs": [{"name": "sharding_indexed", "configuration": {"chunk_shape": [2, 3], "codecs": [ZSTD]}}]},
        ),
    ],
)
def test_zarr_with_short_edges_and_chunks_of_zeros(driver, metadata, tmp_path):
    values = np.random.default_rng(0).random((9, 14), np.float32)
    values[:4, :9] = 0
    if driver == "zarr3":
        metadata |= {"chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [4, 6]}}}
    spec = {"driver": driver, "kvstore": f"file://{tmp_path}/", "metadata": metadata}
    array = tensorstore.open(spec, create=True, dtype="float32", shape=values.shape, fill_value=0).result()
    array[...] = values
    stored = {name: Record(file, 0, file.size) for name, file in folder_at(str(tmp_path)).walk()}
    assert np.array_equal(fetch(read_zarr("x", stored, str, is_sparse=True).array), values)
    assert [fault.code for fault in read_zarr("x", stored, str).faults] == ["file-missing"]


def test_a_missing_chunk_fails(tmp_path):
    (PLAIN.copy(tmp_path) / "params.layers.0.kernel/1.0").unlink()
    assert_fails_naming(tmp_path / "checkpoint", ["params.layers.0.kernel/1.0"])


@pytest.mark.parametrize("name", ["params.layers.0.bias", "opt_state.0.nu.layers.0.bias"])
def test_nan_fails(name, tmp_path):
    root = PLAIN.copy(tmp_path)
    tensorstore.open({"driver": "zarr", "kvstore": f"file://{root}/{name}/"}).result()[5] = np.nan
    assert_fails_naming(root, [name])


def test_a_save_that_was_not_committed_fails(tmp_path):
    file = MANAGER.copy(tmp_path) / "3/_CHECKPOINT_METADATA"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"commit_timestamp_nsecs": None}))
    assert_fails_naming(file.parent, ["not committed"])


def test_a_run_with_a_save_in_progress_gives_its_last_whole_one(tmp_path):
    root = MANAGER.copy(tmp_path)
    shutil.copytree(root / "3", root / "4.orbax-checkpoint-tmp")
    assert ckpttool.latest(root).path == str(root / "3")


def test_several_trees_are_named_by_their_items_and_none_may_be_lost(tmp_path):
    step = MANAGER.copy(tmp_path) / "3"
    shutil.copytree(step / "state", step / "teacher")
    assert {"model/state.params.embed.embedding", "extra/teacher.seen"} < ckpttool.open(step).keys()
    shutil.rmtree(step / "state")
    assert_fails_naming(step, ["state"])


def test_only_the_weights_go_to_another_framework(tmp_path):
    with pytest.raises(ckpttool.UnsupportedError, match="--weights-only"):
        ckpttool.convert(MANAGER.checkpoint, tmp_path / "out", "dcp")
    ckpttool.convert(MANAGER.checkpoint, tmp_path / "out", "dcp", weights_only=True)
    weights = {key: tensor for key, tensor in MANAGER.truth().items() if key.startswith("model/")}
    assert differing(exported(tmp_path / "out", tmp_path), weights) == []


def test_it_is_not_written(tmp_path):
    with pytest.raises(ckpttool.UsageError, match="read, and not written"):
        ckpttool.convert(case("hf/gpt2").checkpoint, tmp_path / "out", "orbax")
    with pytest.raises(ckpttool.CkpttoolError, match="read, and not written"):
        ckpttool.reshard(MANAGER.checkpoint, tmp_path / "out", dp=2)


def test_without_tensorstore_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(ckpttool.UnsupportedError, match=r"ckpttool\[orbax\]"):
        ckpttool.verify(MANAGER.checkpoint)
    assert ckpttool.verify(PLAIN.checkpoint).ok
