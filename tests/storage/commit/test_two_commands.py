"""Two commands at one destination, real signals, and destinations that would cost the source."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import uuid

import fsspec
import pytest

import ckpttool
from ckpttool.storage.backends.object_store import Store
from tests.corpus import case, snapshot
from tests.operations.runs.folders import DEEPSPEED
from tests.storage.system import System, in_child, tiny_model, tree, visible

ZERO = case("deepspeed/zero0_bf16_tied_frozen")
(TORCH_FILE,) = case("dcp/torch-save-zip").checkpoint.iterdir()
TRIAL_RENAMES, TRIAL_CHANGES = 2, 8
"""Those by which a command first finds out whether it can rename a folder."""

PAUSING = """
import os, signal, sys
from ckpttool.cli import main
name, left = sys.argv.pop(1), int(sys.argv.pop(1))
call = getattr(os, name)
def pausing(*arguments, **options):
    global left
    result = call(*arguments, **options)
    if not (left := left - 1):
        print("paused", flush=True)
        sys.stdin.read()
    return result
setattr(os, name, pausing)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a test runner may have been started with it ignored
main()
"""


def signalled(number, after, *words):
    """Run the real program, and signal it when it has made a certain call."""
    command = [sys.executable, "-c", PAUSING, *map(str, (*after, *words, "--workers", 1))]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        assert process.stdout.readline() == "paused\n"
        process.send_signal(number)
        _, errors = process.communicate()
    assert "Traceback" not in errors
    return process.returncode


@pytest.mark.slow
@pytest.mark.parametrize("after", [("fsync", 2), ("rename", TRIAL_RENAMES + 1)], ids=["writing", "committing"])
@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_real_signals(number, status, after, tmp_path, run):
    source, out = case("deepspeed/zero2_bf16_dp2").copy(tmp_path), tmp_path / "out"
    if after[0] == "fsync":
        ckpttool.reshard(source, out, dp=1)
    words, before = ("reshard", source, out, "--dp", 9, "--force"), tree(tmp_path)
    assert signalled(number, after, *words) == status
    left = tree(tmp_path)
    if (number, after[0]) == (signal.SIGKILL, "rename"):
        assert ckpttool.verify(out).ok
    else:
        assert (left if number == signal.SIGINT else visible(left)) == before
    assert run(*words).exit_code == 0
    assert ckpttool.diff(source, out, only="model,master,exp_avg,exp_avg_sq").equal
    assert sorted(os.listdir(tmp_path)) == ["checkpoint", "out"]


def test_a_real_limit_on_the_size_of_files(tmp_path, run):
    (tmp_path / "out").write_bytes(b"old")

    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        result = run("convert", ZERO.checkpoint, tmp_path / "out", "--to", "hdf5", "--force")
        return result.exit_code, "File too large" in result.stderr

    assert in_child(limited) == (2, True)
    assert tree(tmp_path) == {"out": b"old"}


def interleaved(run, root, first, second, step, **system):
    """Run `second` from start to end just before a change that `first` makes. None if it makes no more."""
    results, left = [], [step]

    def before(number, call):
        left[0] -= call.changes
        if call.changes and left[0] == -1:
            results.append(run(*second, "--workers", 1))

    with System(root, before, **system).installed():
        result = run(*first, "--workers", 1)
    return (result, *results) if results else None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("locks", "exchanges", "force", "same"),
    [(1, 1, 0, 0), (1, 0, 1, 0), (0, 1, 1, 0), (0, 0, 1, 0), (0, 0, 0, 0), (0, 0, 0, 1)],
)
def test_two_writers_never_mix(locks, exchanges, force, same, tmp_path, run):
    """With one's every change in turn held up until the other is done; also without locks, as on many clusters."""
    root, out, model = tmp_path / "root", tmp_path / "root/out", tiny_model(tmp_path / "model")
    commands = [["convert", model, out, "--to", "dcp", "--weights-only", "--dp", dp] for dp in (2, 2 if same else 3)]
    whole = []
    for command in commands:
        run(*command)
        whole.append(tree(root))
        shutil.rmtree(out)
    first, second = ([*command, *["--force"] * force] for command in commands)
    refused = 0
    for step in range(1000):
        if force:
            (out / "old").mkdir(parents=True)
        if not (results := interleaved(run, root, first, second, step, locks=locks, exchanges=exchanges)):
            break
        winners = [content for content, result in zip(whole, results, strict=True) if result.exit_code == 0]
        assert tree(root) in winners, (step, [result.output for result in results])
        assert force or len(winners) == 1
        for result in (result for result in results if result.exit_code):
            assert result.exit_code == 2
            assert "another ckpttool" in result.stderr or "already exists" in result.stderr, step
            refused += 1
        shutil.rmtree(out)
    assert refused > 10


def test_two_writers_in_an_object_store(tmp_path, monkeypatch):
    url, put = f"memory://{uuid.uuid4().hex}/out", Store.put

    def overtaken(store, path, data):
        version = put(store, path, data)
        if path.endswith(".receipt"):
            monkeypatch.setattr(Store, "put", put)
            ckpttool.convert(TORCH_FILE, url, "dcp", dp=2, weights_only=True)
        return version

    monkeypatch.setattr(Store, "put", overtaken)
    with pytest.raises(ckpttool.StorageError, match="another ckpttool"):
        ckpttool.convert(TORCH_FILE, url, "dcp", dp=3, weights_only=True, workers=1)
    ckpttool.convert(TORCH_FILE, tmp_path / "out", "dcp", dp=2, weights_only=True)
    assert dict(fsspec.get_mapper(url)) == snapshot(tmp_path / "out")


@pytest.mark.parametrize("locks", [True, False])
def test_two_seals(locks, tmp_path, run):
    root, step = case("hf/qwen2-tied-bf16").copy(tmp_path), 0
    words = ["verify", root, "--seal"]
    while results := interleaved(run, root, words, [*words, "--hash", "sha256"], step := step + 1, locks=locks):
        assert {result.exit_code for result in results} in ({0}, {0, 2})
        assert ckpttool.verify(root).checks[ckpttool.Check.SEAL].status == "ok"
        assert tree(root) == visible(tree(root))
    assert step > 5


@pytest.mark.parametrize("victim", ["reshard", "seal", "prune"])
def test_prune_against_a_running_command(victim, tmp_path, run):
    folder, saves = DEEPSPEED.run(tmp_path, 1, 2)
    prune = ["prune", folder, "--keep", 1, "--yes"]
    words = {"reshard": ["reshard", saves[1], tmp_path / "out"], "seal": ["verify", saves[1], "--seal"], "prune": prune}
    kept = tree(saves[2])
    first, second = interleaved(run, tmp_path, words[victim], prune, TRIAL_CHANGES + 3 if victim == "prune" else 0)
    assert (first.exit_code, second.exit_code) == ((0, 2) if victim == "prune" else (2, 0))
    assert "another ckpttool" in first.stderr + second.stderr or "while it was being read" in first.stderr
    assert (os.listdir(tmp_path), sorted(os.listdir(folder))) == (["run"], ["global_step2", "latest"])
    assert tree(saves[2]) == kept


@pytest.mark.parametrize(
    ("destination", "cause"),
    [
        ("checkpoint/global_step3/", "is the source"),
        ("link", "is the source"),
        ("link/../global_step3", "is the source"),
        ("absent/../checkpoint/global_step3", "is the source"),
        ("link/mp_rank_00_model_states.pt", "inside the source"),
        ("link/new/deeper", "inside the source"),
        ("checkpoint/latest", "holds the source"),
        ("link/..", "holds the source"),
        (".", "holds the source"),
        ("..", "holds the source"),
        ("", "empty path"),
    ],
)
@pytest.mark.parametrize("to", ["deepspeed", "safetensors"])
def test_force_never_reaches_the_source(destination, cause, to, tmp_path, run, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    (home / "link").symlink_to(ZERO.copy(home) / "global_step3")
    before = tree(tmp_path)
    result = run("convert", "checkpoint", destination, "--to", to, "--force")
    assert (result.exit_code, tree(tmp_path)) == (2, before)
    assert cause in result.stderr


def test_force_spares_what_a_source_links_to(tmp_path, run):
    """As in a Hugging Face cache."""
    root = case("hf/qwen3").copy(tmp_path)
    (tmp_path / "blobs").mkdir()
    (root / "model.safetensors").symlink_to((root / "model.safetensors").rename(tmp_path / "blobs/4d7a"))
    before = tree(tmp_path)
    for destination in ("blobs", "blobs/4d7a"):
        assert run("convert", root, tmp_path / destination, "--to", "torch", "--force").exit_code == 2
    assert tree(tmp_path) == before


@pytest.mark.parametrize("typed", ["mine/", "mine/.", "absent/../mine", "link", "link/"])
def test_no_spelling_replaces_a_file_without_force(typed, tmp_path, run):
    (tmp_path / "mine").write_text("mine")
    (tmp_path / "link").symlink_to("mine")
    result = run("convert", TORCH_FILE, f"{tmp_path}/{typed}", "--to", "safetensors")
    assert (result.exit_code, "already exists" in result.stderr) == (2, True)
    assert tree(tmp_path) == {"mine": b"mine", "link": "mine"}


def test_force_spares_a_pipe_and_the_current_folder(tmp_path, run, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    for destination, cause in {"pipe": "neither a file nor a folder", ".": "the current folder"}.items():
        result = run("convert", TORCH_FILE, destination, "--to", "safetensors", "--force")
        assert (result.exit_code, cause in result.stderr) == (2, True)
    assert (tmp_path / "pipe").is_fifo()


def test_a_seal_and_a_pointer_replace_a_link_and_keep_a_mode(tmp_path):
    folder, saves = DEEPSPEED.run(tmp_path, 3)
    (saves[3] / "ckpttool-seal.json").symlink_to(tmp_path / "elsewhere")
    (folder / "latest").write_text("global_step4")
    (folder / "latest").chmod(0o660)
    ckpttool.verify(saves[3], seal=True)
    ckpttool.latest(folder, set_pointer=True)
    assert os.listdir(tmp_path) == ["run"]
    assert ((folder / "latest").read_text(), (folder / "latest").stat().st_mode & 0o777) == ("global_step3", 0o660)
