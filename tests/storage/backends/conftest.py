import itertools

import pytest

from ckpttool.storage.backends import object_store as stores
from tests.storage.backends.emulators import Azure, Gcs
from tests.storage.backends.s3_server import Server, point_at

_NUMBERS = itertools.count()


@pytest.fixture(scope="session")
def _server():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = Server()
    yield server
    server.stop()


@pytest.fixture
def s3(_server, monkeypatch, tmp_path):
    """The server, with the URL of an empty bucket as its `url`."""
    point_at(_server.endpoint, monkeypatch, tmp_path / "no-such-file")
    monkeypatch.setattr(stores, "_FIRST_PAUSE", 0.001)
    _server.client.create_bucket(Bucket=(bucket := f"bucket-{next(_NUMBERS)}"))
    _server.url = f"s3://{bucket}"
    return _server


@pytest.fixture(scope="session")
def _gcs():
    with Gcs.running() as emulator:
        yield emulator


@pytest.fixture(scope="session")
def _azure():
    with Azure.running() as emulator:
        yield emulator


@pytest.fixture
def gcs(_gcs, monkeypatch):
    return _with_empty_bucket(_gcs, monkeypatch)


@pytest.fixture
def azure(_azure, monkeypatch):
    return _with_empty_bucket(_azure, monkeypatch)


def _with_empty_bucket(emulator, monkeypatch):
    emulator.point_at(monkeypatch)
    emulator.create(bucket := f"bucket-{next(_NUMBERS)}")
    emulator.url = f"{emulator.scheme}://{bucket}"
    return emulator
