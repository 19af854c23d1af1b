"""What is special to S3: its limits, its failures, and what a request costs."""

import itertools
import socket
import sys

import numpy as np
import pytest
import safetensors.numpy

import ckpttool
from ckpttool.core.arrays.boxes import Box
from ckpttool.core.arrays.dtypes import FLOAT32
from ckpttool.core.arrays.lazy import Stored
from ckpttool.core.arrays.records import Record, read_bytes
from ckpttool.engine.fetch import fetch
from ckpttool.storage.files import entry_at
from tests import damage
from tests.corpus import case, raw_tensors, snapshot
from tests.storage.backends.s3_server import point_at, split
from tests.storage.backends.test_storage import interrupt

pytestmark = pytest.mark.slow
ZERO = case("deepspeed/zero2_bf16_dp2")
MIB = 1 << 20


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """24 MiB in six tensors."""
    path, random = tmp_path_factory.mktemp("large") / "model.safetensors", np.random.default_rng(0)
    safetensors.numpy.save_file({f"{n}.weight": random.random((64, 16384), np.float32) for n in range(6)}, path)
    return path


def every(period, *faults):
    """Each request meets at most one fault, so that none runs out of attempts."""
    count, kinds, hit = itertools.count(1), itertools.cycle(faults), set()

    def fault(request):
        if next(count) % period == 0 and (key := (request.method, request.path, request.query)) not in hit:
            hit.add(key)
            return next(kinds)
        return None

    return fault


def test_a_large_file_takes_few_requests_and_its_index_few_bytes(s3, large, tmp_path):
    with s3.watching() as requests:
        ckpttool.convert(large, url := f"{s3.url}/model.pt", "torch")
    *parts, last = [r.received for r in sorted(requests, key=lambda r: r.query[-1:]) if "partNumber" in r.query]
    assert (parts, last < MIB) == ([8 * MIB] * 3, True)
    assert len(requests) <= 20
    for command in (ckpttool.inspect, lambda url: ckpttool.verify(url, quick=True)):
        with s3.watching() as requests:
            command(url)
        assert len(requests) <= 16
        assert sum(request.sent for request in requests) < 256 << 10
    with s3.watching() as requests:
        assert ckpttool.verify(url).checks[ckpttool.Check.CHECKSUMS].status == "ok"
    assert len(requests) <= 36
    assert 24 * MIB < sum(request.sent for request in requests) < 25 * MIB


def test_a_hundred_small_items_take_a_few_requests_a_file(s3):
    local = case("dcp/fsdp2-dp2-tp2").checkpoint
    url, checkpoint = s3.upload(local, f"{s3.url}/run"), damage.read(local)
    with s3.watching() as requests:
        assert ckpttool.verify(url).ok
    assert sum(len(tensor.array.starts) for tensor in checkpoint.tensors.values()) > 100
    assert len(requests) <= 3 * len(checkpoint.files)


def test_the_rows_of_a_column_slice_are_fetched_together(s3):
    values = np.arange(64 * 65536, dtype=np.float32).reshape(64, 65536)
    s3.client.put_object(Bucket=split(s3.url)[0], Key="matrix", Body=values.tobytes())
    matrix = Stored(FLOAT32, values.shape, Record(entry_at(f"{s3.url}/matrix"), 0, values.nbytes))
    with s3.watching() as requests:
        assert np.array_equal(fetch(matrix, Box((0, 100), (64, 1000))), values[:, 100:1100])
    assert len(requests) <= 16


@pytest.mark.parametrize("size", [1, 80_000 * MIB, 80_000 * MIB + 1, 5 << 40])
def test_parts_stay_within_the_limits(size):
    from ckpttool.storage.backends.s3 import part_size

    assert 5 * MIB <= part_size(size) <= 5 << 30
    assert part_size(size) * 10_000 >= size


def test_a_listing_of_over_a_thousand_keys_is_paged(s3):
    from moto.s3.models import s3_backends

    url = s3.upload(ZERO.checkpoint, f"{s3.url}/run")
    for number in range(1100):  # they sort before the checkpoint's own files
        s3_backends["123456789012"]["aws"].put_object(split(url)[0], f"run/global_step3/a{number}.log", b"x")
    with s3.watching() as requests:
        report = ckpttool.verify(url)
    assert (report.ok, len(report.findings)) == (True, 1100)
    assert any("continuation-token" in request.query for request in requests)
    assert len(requests) <= 30


def test_throttling_and_cut_connections_change_nothing(s3, large, tmp_path):
    source = s3.upload(ZERO.checkpoint, f"{s3.url}/source")
    with s3.watching(every(2, 503, "cut", "lost", 500)):
        ckpttool.reshard(source, f"{s3.url}/out", dp=3)
        assert ckpttool.verify(f"{s3.url}/out").ok
    ckpttool.reshard(ZERO.checkpoint, tmp_path / "out", dp=3)
    assert s3.snapshot(f"{s3.url}/out") == snapshot(tmp_path / "out")


@pytest.mark.parametrize("fault", [503, "cut", "lost"])
def test_each_step_of_a_multipart_upload_survives_a_fault(fault, s3, large, tmp_path):
    with s3.watching(every(1, fault)):
        ckpttool.convert(large, url := f"{s3.url}/model.pt", "torch")
        ckpttool.convert(url, tmp_path / "back", "safetensors")
    assert sorted(raw_tensors(tmp_path / "back").values()) == sorted(raw_tensors(large).values())
    assert s3.open_uploads(url) == []


@pytest.mark.parametrize("status", [403, 503])
def test_a_failed_upload_is_aborted(status, s3, large, run):
    with s3.watching(lambda request: status if "partNumber=2" in request.query else None):
        result = run("convert", large, f"{s3.url}/model.pt", "--to", "torch")
    assert (result.exit_code, "cannot write" in result.stderr) == (2, True)
    assert (s3.open_uploads(s3.url), s3.snapshot(s3.url)) == ([], {})


def test_a_rerun_aborts_the_uploads_of_a_killed_run_and_no_others(s3, monkeypatch):
    interrupt(monkeypatch, ZERO.checkpoint, out := f"{s3.url}/out", dp=3)
    for key in ("out/global_step3/mp_rank_00_model_states.pt", "out-of-someone-else"):
        s3.client.create_multipart_upload(Bucket=split(out)[0], Key=key)
    ckpttool.reshard(ZERO.checkpoint, out, dp=3)
    assert [upload["Key"] for upload in s3.open_uploads(out)] == ["out-of-someone-else"]


@pytest.mark.parametrize(
    ("name", "last"),
    [
        ("deepspeed/zero2_bf16_dp2", ["mp_rank_00_model_states.pt", "latest"]),
        ("megatron/v016-tied-tp2-dp2", [".metadata", "metadata.json", "latest_checkpointed_iteration.txt"]),
    ],
)
def test_markers_go_last_and_never_after_damage(name, last, s3, tmp_path, run):
    def written(requests):
        return [r.path.rpartition("/")[2] for r in requests if r.method == "PUT" and "-partial/" not in r.path]

    with s3.watching() as requests:
        ckpttool.reshard(root := case(name).copy(tmp_path), f"{s3.url}/out", dp=4)
    assert written(requests)[-len(last) - 1 :] == ["ckpttool-seal.json", *last]
    damage.flip((spot := damage.spots(root, "exp_avg")[0]).path, spot.offset)
    with s3.watching() as requests:
        assert run("reshard", root, f"{s3.url}/bad", "--dp", 4).exit_code == 1
    assert not set(written(requests)) & set(last)


def test_a_second_writer_is_noticed(s3, run):
    from moto.s3.models import s3_backends

    def meddle(request):
        if request.path.endswith(".receipt") and request.method == "PUT":
            key = "out/global_step3/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"
            s3_backends["123456789012"]["aws"].put_object(split(s3.url)[0], key, b"theirs")

    with s3.watching(meddle):
        result = run("reshard", ZERO.checkpoint, f"{s3.url}/out", "--dp", 3)
    assert (result.exit_code, "another ckpttool" in result.stderr) == (2, True)
    assert "latest" not in s3.snapshot(f"{s3.url}/out")


def test_an_object_that_is_replaced_is_not_read_as_damage(s3):
    s3.client.put_object(Bucket=split(s3.url)[0], Key="file", Body=b"first")
    file = entry_at(f"{s3.url}/file")
    s3.client.put_object(Bucket=split(s3.url)[0], Key="file", Body=b"other")
    with pytest.raises(ckpttool.StorageError, match="changed while"):
        read_bytes(file)


def test_a_store_that_fails_at_any_request_is_never_damage(s3, run, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    url = s3.upload(ZERO.checkpoint, f"{s3.url}/run")
    with s3.watching() as requests:
        assert run("verify", url, "--workers", 1).exit_code == 0
    for first in range(len(requests)):
        with s3.watching(lambda request, first=first: 500 if len(s3.requests) > first else None):
            result = run("verify", url, "--workers", 1)
        assert (result.exit_code, "ckpttool: cannot" in result.stderr) == (2, True)


def test_a_role_that_may_list_only_its_own_prefix_suffices(s3):
    url = s3.upload(ZERO.checkpoint / "global_step3", f"{s3.url}/team/global_step3")
    with s3.watching(lambda request: 403 if request.is_listing and "global_step3" not in request.query else None):
        assert ckpttool.verify(url).ok


def test_what_is_missing_is_named(s3, run, monkeypatch, tmp_path):
    def complaint(*arguments):
        result = run(*arguments)
        assert result.exit_code == 2
        return result.stderr

    assert "no rename" in complaint("reshard", ZERO.checkpoint, f"{s3.url}/out", "--force")
    assert "bucket does not exist" in complaint("reshard", ZERO.checkpoint, "s3://no-such-bucket/out")
    assert "Protocol not known" in complaint("verify", "nonsense://bucket/run")
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "ckpttool.storage.backends.s3")
        patch.setitem(sys.modules, "s3fs", None)
        assert "`s3` extra" in complaint("verify", "s3://not-used-before/run")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "no credentials were found; set AWS_ACCESS_KEY_ID" in complaint("verify", f"{s3.url}/run")
    with socket.socket() as ours:  # bound and not listening, so it refuses
        ours.bind(("127.0.0.1", 0))
        point_at(f"http://127.0.0.1:{ours.getsockname()[1]}", monkeypatch, tmp_path / "no-such-file")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
        assert "AWS_ENDPOINT_URL" in complaint("verify", "s3://bucket/run")
