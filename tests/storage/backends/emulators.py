"""Emulators of Google Cloud Storage and Azure Blob Storage on loopback, and settings that keep their clients there."""

import json
import os
import re
import shutil
import socket
import subprocess
import urllib.request
from contextlib import contextmanager
from urllib.parse import quote

import fsspec.config
import pytest

_AZURE_ACCOUNT, _AZURE_KEY = "dummy", "ZHVtbXk="


class Gcs:
    """gcp-storage-emulator, in this process."""

    scheme = "gs"

    def __init__(self, endpoint):
        self._endpoint = endpoint

    @classmethod
    @contextmanager
    def running(cls):
        server = pytest.importorskip("gcp_storage_emulator.server")
        delete = server.RequestHandler.do_DELETE

        def cancel_or_delete(handler):
            """The emulator cannot cancel an upload. The service answers that with 499."""
            return handler.send_error(499) if handler.path.startswith("/upload/") else delete(handler)

        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        with pytest.MonkeyPatch.context() as patch, server.create_server("127.0.0.1", port, in_memory=True):
            patch.setattr(server.RequestHandler, "do_DELETE", cancel_or_delete)
            yield cls(f"http://127.0.0.1:{port}")

    def point_at(self, monkeypatch):
        _without_proxies(monkeypatch)
        # No telemetry, no look at the metadata server, and none of the gRPC calls that the emulator lacks.
        settings = {"DO_NOT_TRACK": "1", "NO_GCE_CHECK": "true", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
        for name, value in {**settings, "STORAGE_EMULATOR_HOST": self._endpoint}.items():
            monkeypatch.setenv(name, value)
        for scheme in ("gs", "gcs"):
            monkeypatch.setitem(fsspec.config.conf, scheme, {"token": "anon", "endpoint_url": self._endpoint})
        pytest.importorskip("gcsfs")

    def create(self, bucket):
        self._ask("storage/v1/b", json.dumps({"name": bucket}).encode())

    def snapshot(self, url):
        bucket, prefix = _split(url)
        listed = json.loads(self._ask(f"storage/v1/b/{bucket}/o?prefix={quote(prefix)}")).get("items", ())
        objects = f"download/storage/v1/b/{bucket}/o"
        names = [entry["name"] for entry in listed]
        return {name[len(prefix) + 1 :]: self._ask(f"{objects}/{quote(name, safe='')}?alt=media") for name in names}

    def _ask(self, path, data=None):
        request = urllib.request.Request(f"{self._endpoint}/{path}", data, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return answer.read()


class Azure:
    """Microsoft's Azurite."""

    scheme = "az"

    def __init__(self, endpoint):
        self._endpoint = endpoint

    @classmethod
    @contextmanager
    def running(cls):
        pytest.importorskip("adlfs")
        if not (program := shutil.which("azurite-blob")):
            pytest.skip("Azurite is not installed")
        flags = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
        command = [program, "--blobHost", "127.0.0.1", "--blobPort", "0", *flags]
        settings = os.environ | {"AZURITE_ACCOUNTS": f"{_AZURE_ACCOUNT}:{_AZURE_KEY}"}
        with subprocess.Popen(command, env=settings, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield cls(next(line.split()[-1] for line in process.stdout if "listens on" in line))
            finally:
                process.kill()

    def connection(self, key=_AZURE_KEY):
        account = f"AccountName={_AZURE_ACCOUNT};AccountKey={key}"
        return f"DefaultEndpointsProtocol=http;{account};BlobEndpoint={self._endpoint}/{_AZURE_ACCOUNT};"

    def point_at(self, monkeypatch):
        _without_proxies(monkeypatch)
        for name in [name for name in os.environ if name.startswith("AZURE_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", self.connection())

    def create(self, bucket):
        with self._container(bucket) as container:
            container.create_container()

    def snapshot(self, url):
        bucket, prefix = _split(url)
        with self._container(bucket) as container:
            names = container.list_blob_names(name_starts_with=prefix)
            return {name[len(prefix) + 1 :]: container.download_blob(name).readall() for name in names}

    def _container(self, name):
        from azure.storage.blob import ContainerClient

        return ContainerClient.from_connection_string(self.connection(), name)


def _split(url):
    return re.fullmatch(r"\w+://([^/]+)/?(.*)", url).groups()


def _without_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
