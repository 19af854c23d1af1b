import contextlib
import json
import os
import pty
import subprocess
import sys

import pytest
import torch

from ckpttool.cli import COMMANDS, load_command
from tests import damage
from tests.corpus import case, snapshot, writable_copy

ZERO = case("deepspeed/zero2_bf16_dp2")
PROGRAM = [sys.executable, "-m", "ckpttool"]


def test_verify_exits_by_what_it_finds(run, tmp_path):
    root = ZERO.copy(tmp_path)
    assert run("verify", root).exit_code == 0
    spot = damage.spots(root, "exp_avg", "layers.1.mlp.up_proj")[0]
    damage.flip(spot.path, spot.offset)
    result = run("verify", root)
    assert result.exit_code == 1
    assert f"FAILED          {spot.path.name}" in result.stdout
    assert f"one flipped bit at byte {spot.offset}, in {spot.key}" in result.stdout
    assert run("verify", root, "--quick").exit_code == 0
    report = json.loads(run("verify", root, "--json").stdout)
    assert (report["ok"], report["checks"]["checksums"]["status"]) == (False, "failed")
    assert (report["findings"][0]["code"], report["findings"][0]["tensors"][0]) == ("checksum-mismatch", spot.key)


@pytest.mark.parametrize("command", [["verify"], ["inspect"], ["reshard", "out"], ["convert", "out", "--to", "torch"]])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent", "no such file"),
        ("empty", "it is empty"),
        ("notes.txt", "not a checkpoint"),
        (".", "not a checkpoint"),
    ],
)
def test_what_is_no_checkpoint_exits_2(command, name, cause, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("hello")
    result = run(command[0], name, *command[1:])
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
    assert json.loads(run(command[0], name, *command[1:], "--json").stdout)["exit_code"] == 2
    assert sorted(os.listdir()) == ["empty", "notes.txt"]


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("deepspeed/zero2_bf16_dp2", ["", "global_step3/", "latest", "global_step3/mp_rank_00_model_states.pt"]),
        ("deepspeed/hf_trainer_zero3_dp2", ["", "model.safetensors", "trainer_state.json"]),
        ("megatron/v021-legacy-tp2-pp2", ["", "iter_0000003", "iter_0000003/mp_rank_01_001/model_optim_rng.pt"]),
        ("nanotron/v12-tp1", ["", "model/model/final_layer_norm/pp_block/model_weight.safetensors"]),
        ("dcp/torchtitan-0.4-dp2", ["", "step-3", "step-3/.metadata", "step-3/__1_0.distcp", "step-3/../step-3"]),
        ("hf/llama-sharded", ["", "config.json", "model-00002-of-00004.safetensors"]),
    ],
)
def test_any_path_into_a_checkpoint_finds_it(name, typed, run, tmp_path):
    root = writable_copy(case(name).checkpoint, tmp_path / "my [run] é")
    for path in typed:
        report = json.loads(run("inspect", f"{root}/{path}", "--json").stdout)
        assert (report["format"], report["tensor_count"]) == (name.split("/")[0], len(case(name).truth())), path


def test_a_run_without_a_pointer_means_its_highest_step(run, tmp_path):
    for step in (9, 10):
        writable_copy(case("dcp/torchtitan-0.4-dp2").checkpoint / "step-3", tmp_path / f"step-{step}")
    assert json.loads(run("inspect", tmp_path, "--json").stdout)["path"] == str(tmp_path / "step-10")
    writable_copy(tmp_path / "step-9", tmp_path / "other-run-11")
    assert "holds several checkpoints" in run("inspect", tmp_path).stderr


def test_a_destination_is_never_lost_or_mixed_with_the_source(run, tmp_path):
    root = ZERO.copy(tmp_path)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/keep").write_text("mine")
    (tmp_path / "link").symlink_to(root / "global_step3")
    before = snapshot(tmp_path)
    refusals = {
        ("taken",): "already exists",
        ("checkpoint/global_step3", "--force"): "is the source",
        ("link/inner",): "inside the source",
        ("checkpoint", "--force"): "holds the source",
        (".", "--force"): "holds the source",
    }
    for (name, *flags), cause in refusals.items():
        result = run("reshard", root, tmp_path / name, "--dp", 3, *flags)
        assert result.exit_code == 2
        assert cause in result.stderr
    damage.flip((spot := damage.spots(root, "exp_avg")[0]).path, spot.offset)
    assert run("reshard", root, tmp_path / "taken", "--dp", 3, "--force").exit_code == 1
    damage.flip(spot.path, spot.offset)
    assert snapshot(tmp_path) == before
    assert run("reshard", root, tmp_path / "taken", "--dp", 3, "--force").exit_code == 0
    assert sorted(os.listdir(tmp_path / "taken")) == ["global_step3", "latest"]
    assert sorted(os.listdir(tmp_path)) == ["checkpoint", "link", "taken"]


def test_a_dry_run_lists_what_the_real_one_writes(run, tmp_path):
    arguments = ("reshard", ZERO.checkpoint, tmp_path / "out", "--dp", 3, "--max-memory", "100M", "--json")
    planned = json.loads(run(*arguments, "--dry-run").stdout)
    assert list(tmp_path.iterdir()) == []
    assert planned["free_bytes"] > 0
    assert planned["memory_bytes"] <= 100 << 20
    run(*arguments)
    written = {path: len(data) for path, data in snapshot(tmp_path / "out").items() if "ckpttool-seal" not in path}
    assert {file["path"]: file["bytes"] for file in planned["files"]} == written


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--dp", "0"], "at least 1"),
        (["--vpp", "2"], "does not apply"),
        (["--set", "colour=red"], "does not apply"),
        (["--set", "colour"], "KEY=VALUE"),
        (["--allow-loss", "everything"], "use one of"),
        (["--max-memory", "1M"], "must be at least"),
        (["--max-memory", "lots"], "not a size"),
        (["--config", "nowhere.json"], "no such file"),
    ],
)
def test_bad_options_exit_2(options, cause, run, tmp_path):
    result = run("reshard", ZERO.checkpoint, tmp_path / "out", *options)
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert cause in result.stderr


def test_names_cannot_drive_the_terminal(run, tmp_path):
    torch.save({"evil\x1b[2J\nname": torch.ones(1)}, tmp_path / "x.pt")
    assert r"model/evil\x1b[2J\nname" in run("inspect", tmp_path / "x.pt", "--tensors").stdout


def test_no_command_imports_torch(tmp_path):
    commands = [
        ["convert", str(ZERO.checkpoint), str(tmp_path / to), "--to", to] for to in ("torch", "hdf5", "safetensors")
    ]
    for name in ("dcp/zstd-dp2", "deepspeed/zero3_bf16_dp3", "megatron/v016-tied-tp2-dp2", "nanotron/v12-tp1"):
        source, out = str(case(name).checkpoint), str(tmp_path / name)
        commands += [
            ["reshard", source, out, "--dp", "2"],
            ["verify", out],
            ["inspect", out, "--stats"],
            ["diff", source, out],
        ]
    script = f"""import sys; from ckpttool.cli import cli
assert not any(cli(command, standalone_mode=False) for command in {commands})
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_the_list_of_commands_imports_none_of_them():
    script = """import atexit, sys; from ckpttool.__main__ import main
atexit.register(lambda: print("imported:", [m for m in sys.modules if m.startswith(("numpy", "ckpttool.cli."))]))
main()"""
    shown = subprocess.run([sys.executable, "-c", script, "--help"], check=True, capture_output=True, text=True).stdout
    assert shown.endswith("imported: []\n")
    for name in COMMANDS:
        assert load_command(name).help.splitlines()[0] in shown


def test_progress_shows_on_a_terminal_only():
    command = [*PROGRAM, "verify", ZERO.checkpoint]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "cols", "80", "rows", "24"], stdin=theirs, check=True)
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    os.close(theirs)
    with contextlib.closing(os.fdopen(ours, "rb", 0)) as terminal:
        assert b"verify:" in terminal.read(4096)


@pytest.mark.slow
def test_memory_stays_fixed_when_one_tensor_is_larger_than_it(tmp_path):
    weights = {"model.layers.0.mlp.down_proj.weight": torch.ones(8192, 12288)}  # 384 MiB
    torch.save(weights, tmp_path / "in.pt")
    commands = [["convert", "in.pt", "dcp", "--to", "dcp", "--tp", "4"], ["reshard", "dcp", "out", "--dp", "3"]]
    script = f"""from ckpttool.cli import cli
assert not any(cli([*command, "--max-memory", "100M"], standalone_mode=False) for command in {commands})
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])"""
    done = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, cwd=tmp_path)
    assert int(done.stdout.split()[-1]) < 100 << 10
