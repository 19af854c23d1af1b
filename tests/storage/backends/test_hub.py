"""`hf://` paths, through the real huggingface_hub against a stand-in for the Hub on loopback."""

import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save

import ckpttool
from ckpttool.storage.backends import object_store, objects
from tests import manual
from tests.corpus import case

LLAMA = case("hf/llama-sharded").checkpoint
FIRST, SECOND = "1" * 40, "2" * 40


class Hub(ThreadingHTTPServer):
    """It has one repository, `org/model`. As on the Hub, a file's link leads on to where it is stored."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {FIRST: {file.name: file.read_bytes() for file in LLAMA.iterdir()}}
        self.branches, self.sent, self.failures, self.ranges = {"main": FIRST, "v1": FIRST}, 0, [], True


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if match := re.fullmatch(r"/api/models/org/model(?:/revision/(.+))?", path):
            if (commit := hub.branches.get(match[1] or "main")) is None:
                return self.answer(404, X_Error_Code="RevisionNotFound")
            return self.answer(200, json.dumps({"id": "org/model", "sha": commit}).encode())
        if match := re.fullmatch(r"/api/models/org/model/tree/(\w+)", path):
            files = hub.commits[match[1]].items()
            tree = [{"type": "file", "oid": FIRST, "path": name, "size": len(data)} for name, data in files]
            return self.answer(200, json.dumps(tree).encode())
        if path.startswith("/org/model/resolve/"):
            if hub.failures:
                return self.answer(status := hub.failures.pop(), X_Error_Code="GatedRepo" * (status == 403))
            return self.answer(302, Location=self.path.replace("/org/model/resolve/", "/stored/"))
        if match := re.fullmatch(r"/stored/(\w+)/(.+)", path):
            data, (first, last) = hub.commits[match[1]][match[2]], map(int, re.findall(r"\d+", self.headers["Range"]))
            hub.sent += last + 1 - first
            return self.answer(206, data[first : last + 1]) if hub.ranges else self.answer(200, data)
        return self.answer(404, X_Error_Code="RepoNotFound")


@pytest.fixture
def hub(monkeypatch):
    def only_loopback(host, *others, resolve=socket.getaddrinfo, **options):
        if host != "127.0.0.1":
            pytest.fail(f"a request was about to go to {host}")
        return resolve(host, *others, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(object_store, "_FIRST_PAUSE", 0)
        objects._store.cache_clear()
        yield server
        server.shutdown()
    objects._store.cache_clear()


def push(hub, files):
    hub.commits[SECOND], hub.branches["main"] = files, SECOND


def test_a_model_on_the_hub_is_verified_compared_and_converted(hub, tmp_path):
    assert ckpttool.verify("hf://org/model").ok
    assert ckpttool.diff("hf://org/model", LLAMA).equal
    ckpttool.convert("hf://org/model@v1", tmp_path / "out", "dcp", dp=2, config="hf://org/model")
    assert ckpttool.diff(tmp_path / "out", LLAMA).equal


def test_inspect_and_a_diff_of_one_tensor_fetch_little(hub, tmp_path):
    weights = save({"large.weight": np.ones((4096, 2048), np.float32), "small.weight": np.ones((4, 4), np.float32)})
    push(hub, {"model.safetensors": weights})
    (tmp_path / "model.safetensors").write_bytes(weights)
    assert ckpttool.inspect("hf://org/model/model.safetensors").parameters == 4096 * 2048 + 16
    assert ckpttool.diff("hf://org/model/model.safetensors", tmp_path / "model.safetensors", tensors="small.*").equal
    assert hub.sent < len(weights) / 100


def test_the_commands_of_the_manual(hub, examples, run):
    push(hub, {file.name: file.read_bytes() for file in (examples / "llama").iterdir()})
    manual.follow(manual.section("docs/object-stores.md", "The Hugging Face Hub"), run)
    assert hub.sent


def test_a_push_does_not_change_what_is_open(hub):
    with ckpttool.open("hf://org/model") as checkpoint:
        push(hub, {"config.json": b"{}"})
        expected = ckpttool.open(LLAMA)["model/lm_head.weight"].numpy()
        assert checkpoint["model/lm_head.weight"].numpy().tobytes() == expected.tobytes()


def test_a_busy_hub_is_asked_again(hub):
    hub.failures = [503, 429]
    assert ckpttool.inspect("hf://org/model").format == "hf"


@pytest.mark.parametrize(
    ("words", "state", "said"),
    [
        ("inspect hf://org/other", {}, "no such repository"),
        ("inspect hf://org/model@v9", {}, "no revision v9"),
        ("inspect hf://org/model/nowhere", {}, "no such file"),
        ("inspect hf://org", {}, "no such file"),
        ("verify hf://org/model", {"failures": [403] * 99}, "accept the model's terms"),
        ("verify hf://org/model", {"failures": [500] * 99}, "attempts: 8"),
        ("verify hf://org/model --seal", {}, "the Hub is only read"),
        (f"convert {LLAMA} hf://org/model/new --to hf", {}, "the Hub is only read"),
    ],
)
def test_what_goes_wrong_there_is_no_damage(words, state, said, hub, run):
    vars(hub).update(state)
    result = run(*words.split())
    assert (result.exit_code, said in result.stderr) == (2, True), result.output


def test_a_mirror_that_ignores_ranges_is_not_downloaded(hub):
    push(hub, {"model.safetensors": save({"a.weight": np.ones((512, 512), np.float32)})})
    hub.ranges = False
    with pytest.raises(ckpttool.StorageError, match="whole files only"):
        ckpttool.inspect("hf://org/model/model.safetensors")
