"""One suite for S3, Google Cloud Storage and Azure: each real client against an emulator, with few requests."""

import ast
import errno
import inspect

import pytest

import ckpttool
from ckpttool.core.arrays.records import read_bytes
from ckpttool.storage.backends.object_store import Store
from ckpttool.storage.backends.objects import store_at
from ckpttool.storage.commit.staging import remove_file, replace_file
from ckpttool.storage.files import DeniedError, entry_at
from tests import damage
from tests.corpus import raw_tensors, snapshot
from tests.storage.backends import test_storage
from tests.storage.backends.test_storage import ZERO, Storage, interrupt
from tests.storage.system import fail, tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture(params=["s3", "gcs", "azure"])
def storage(request):
    service = request.getfixturevalue(request.param)
    return Storage(f"{service.url}/a b", service.snapshot)


def test_files_are_listed_read_replaced_and_removed(storage):
    test_storage.test_files_are_listed_read_replaced_and_removed(storage)


def test_a_large_file_appears_whole_or_not_at_all(storage):
    test_storage.test_a_file_appears_whole_or_not_at_all(9 << 20, storage)


@pytest.mark.parametrize("now", [b"other", b"o", None])
def test_an_object_that_changes_is_not_read_as_damage(now, storage):
    replace_file(url := f"{storage.root}/file", b"first")
    file = entry_at(url)
    replace_file(url, now) if now else remove_file(url)
    with pytest.raises(ckpttool.StorageError, match="changed while"):
        read_bytes(file)


def test_an_interrupted_write_is_finished_and_equals_that_on_a_disk(storage, tmp_path, monkeypatch):
    interrupt(monkeypatch, ZERO.checkpoint, out := f"{storage.root}/out", dp=2)
    assert "latest" not in storage.snapshot(out)
    assert ckpttool.reshard(ZERO.checkpoint, out, dp=2).kept_files
    ckpttool.reshard(ZERO.checkpoint, tmp_path / "out", dp=2)
    assert storage.snapshot(out) == snapshot(tmp_path / "out")
    assert ckpttool.verify(out).checks[ckpttool.Check.SEAL].status == "ok"
    with pytest.raises(ckpttool.UsageError, match="already exists"):
        ckpttool.reshard(ZERO.checkpoint, out, dp=3)


def test_damage_leaves_no_output(storage, tmp_path):
    damage.flip((spot := damage.spots(root := ZERO.copy(tmp_path), "exp_avg")[0]).path, spot.offset)
    with pytest.raises(ckpttool.DamagedError):
        ckpttool.reshard(root, f"{storage.root}/out", dp=1)
    assert storage.snapshot(storage.root) == {}


def test_a_run_is_pruned_sealed_and_exported(storage, tmp_path):
    model, run = tiny_model(tmp_path / "model.safetensors"), f"{storage.root}/run"
    for step in (1, 10):  # one name begins with the other
        replace_file(f"{run}/step_{step}/model.safetensors", model.read_bytes())
    ckpttool.prune(run, keep=1, yes=True)
    ckpttool.verify(newest := ckpttool.latest(run).path, seal=True)
    assert sorted(storage.snapshot(run)) == [f"step_10/model.safetensors{end}" for end in ("", ".ckpttool-seal.json")]
    ckpttool.convert(newest, tmp_path / "back", "safetensors")
    assert list(raw_tensors(tmp_path / "back").values()) == list(raw_tensors(model).values())


def test_an_etag_is_the_same_with_and_without_quotes():
    """Azure quotes it in a header and not in a listing, and adlfs evens that out only in its later versions."""

    class Adlfs:
        invalidate_cache, _strip_protocol = staticmethod(lambda: None), staticmethod(lambda url: url[len("az://") :])

        def info(self, path):
            return {"name": path, "type": "file", "size": 1, "etag": '"0x8D"'}

        def ls(self, path, detail):
            return [self.info(f"{path}/file") | {"etag": "0x8D"}]

    assert Store(Adlfs()).stat("az://top/file") == Store(Adlfs()).listing("az://top")["file"]


def test_azure_s_refusal_is_a_denial(azure, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azure.connection(key="d3Jvbmc="))
    with pytest.raises(DeniedError):
        ckpttool.verify(f"{azure.url}/run")


@pytest.mark.parametrize("status", [401, 403])
def test_gcs_s_refusal_is_a_denial(status, gcs, monkeypatch):
    """The emulator lets everyone in, so gcsfs is handed the answer."""
    from gcsfs import GCSFileSystem, retry

    monkeypatch.setattr(GCSFileSystem, "info", lambda _, path: retry.validate_response(status, b"no", path))
    with pytest.raises(DeniedError):
        ckpttool.verify(f"{gcs.url}/run")


def test_an_upload_that_cannot_be_cancelled_is_not_published_when_it_is_collected(gcs, monkeypatch):
    from gcsfs.core import GCSFile

    files = []
    monkeypatch.setattr(GCSFile, "discard", lambda file: files.append(file) or fail(errno.ECONNRESET))
    (upload := store_at(gcs.url).upload(f"{gcs.url}/out/file", 9 << 20)).write(memoryview(b"a part"))
    upload.abort()
    files[0].close()
    assert gcs.snapshot(f"{gcs.url}/out") == {}


def test_only_the_public_names_of_s3fs_are_used():
    from ckpttool.storage.backends import s3

    names = [node for node in ast.walk(ast.parse(inspect.getsource(s3))) if isinstance(node, ast.Attribute)]
    used = {node.attr for node in names if ast.unparse(node.value).endswith(("system", "s3fs"))}
    assert "call_s3" in used and not [name for name in used if name.startswith("_")]
