"""Every command under an IAM role that is limited to a prefix, and what such a role truly may not do."""

import json

import pytest

import ckpttool
from ckpttool.core.arrays.records import read_bytes
from ckpttool.storage.files import DeniedError, ensure_all_unchanged, entry_at
from tests.corpus import case, snapshot
from tests.storage.backends.s3_server import Role, split
from tests.storage.backends.test_storage import ZERO, four_saves, interrupt

pytestmark = pytest.mark.slow


def test_a_run_is_looked_after(s3, tmp_path):
    run = s3.upload(four_saves(tmp_path), f"{s3.url}/team/run")
    with s3.watching(Role(s3, "team/run/*")):
        assert ckpttool.latest(run, set_pointer=True).path == f"{run}/global_step5"
        assert ckpttool.verify(run, seal=True).ok
        assert ckpttool.verify(f"{run}/global_step5").checks[ckpttool.Check.SEAL].status == "ok"
        ckpttool.prune(run, keep=1, yes=True)
    assert {path.partition("/")[0] for path in s3.snapshot(run)} == {"latest", "global_step5", "global_step6"}


def test_the_source_and_the_destination_may_be_the_prefixes_themselves(s3, tmp_path, monkeypatch):
    source, out = s3.upload(ZERO.checkpoint, f"{s3.url}/in"), f"{s3.url}/out"
    with s3.watching(Role(s3, "in/*", "out/*")):
        interrupt(monkeypatch, source, out, dp=3)
        assert ckpttool.reshard(source, out, dp=3).kept_files
    ckpttool.reshard(ZERO.checkpoint, tmp_path / "out", dp=3)
    assert s3.snapshot(out) == snapshot(tmp_path / "out")


def test_one_file_is_exported_and_sealed(s3):
    with s3.watching(Role(s3, "team/*")):
        ckpttool.convert(ZERO.checkpoint, url := f"{s3.url}/team/model.pt", "torch")
        ckpttool.verify(url, seal=True)
        assert ckpttool.verify(url).checks[ckpttool.Check.SEAL].status == "ok"


@pytest.mark.parametrize("lists", [(), ("*",)], ids=["unlisted", "listed"])
@pytest.mark.parametrize("name", ["deepspeed/zero2_bf16_dp2", "megatron/v016-tied-tp2-dp2"])
def test_one_save_is_verified_though_those_beside_it_are_closed(name, lists, s3):
    (step,) = (path for path in case(name).checkpoint.iterdir() if path.is_dir())
    s3.upload(case(name).checkpoint, f"{s3.url}/run")
    s3.upload(step, f"{s3.url}/run/{step.name[:-1]}0")
    with s3.watching(Role(s3, f"run/{step.name}/*", lists=lists)):
        assert ckpttool.verify(f"{s3.url}/run/{step.name}", quick=True).ok


def test_files_under_two_prefixes_are_looked_at_again_without_listing_what_is_above(s3):
    for key in ("a/file", "b/file"):
        s3.client.put_object(Bucket=split(s3.url)[0], Key=key, Body=b"first")
    with s3.watching(Role(s3, "a/*", "b/*")):
        ensure_all_unchanged(files := [entry_at(f"{s3.url}/{top}/file") for top in "ab"])
        s3.client.delete_object(Bucket=split(s3.url)[0], Key="b/file")
        for look in (lambda: ensure_all_unchanged(files), lambda: read_bytes(files[1])):
            with pytest.raises(ckpttool.StorageError, match="changed while"):
                look()


def test_a_true_denial_is_neither_absence_nor_damage(s3, tmp_path, run):
    url = s3.upload(four_saves(tmp_path), f"{s3.url}/team/run")
    before, closed = s3.snapshot(url), "team/run/global_step5/mp_rank_00_model_states.pt"
    with s3.watching(Role(s3, "team/*", denies=[closed])):
        with pytest.raises(DeniedError):
            entry_at(f"{s3.url}/{closed}")
        for command in (
            ("verify", f"{url}/global_step5"),
            ("verify", f"{s3.url}/theirs/run"),
            ("prune", url, "--keep", 1, "--yes"),
            ("reshard", ZERO.checkpoint, f"{s3.url}/theirs/out", "--dp", 3),
        ):
            result = run(*command)
            assert (result.exit_code, "refuses these credentials" in result.stderr) == (2, True)
        result = run("latest", url, "--json")
        assert (result.exit_code, json.loads(result.stdout)["passed_over"][-1]["denied"]) == (2, True)
        assert "no such file or folder" in run("verify", f"{s3.url}/team/nothing").stderr
    assert s3.snapshot(url) == before
