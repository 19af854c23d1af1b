"""Real torchrun, with three ranks on loopback. One process is the judge of what they write and find."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import ckpttool
from ckpttool.checks.suite import scan_checkpoint
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Topology
from ckpttool.engine.distributed.launch import first_host, launch_of
from ckpttool.engine.distributed.team import Team, bytes_by_rank, deal
from ckpttool.engine.workers import Workers
from ckpttool.formats.plan import Plan
from ckpttool.operations.write.commit import owners_of
from ckpttool.storage.backends.local import LocalFile
from tests import damage
from tests.corpus import case, snapshot
from tests.engine.distributed.test_parts import on_nodes
from tests.operations.runs.test_prepare import crashed

ZERO = case("deepspeed/zero2_bf16_dp2")
AS_RANK = str(Path(__file__).with_name("as_rank.py"))
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
HANG = 300
PARITY = ["--dp", 40, "--parity", 2, "--ranks-per-node", 1]
WRITES = {
    "dcp/zstd-dp2": ["reshard", "--dp", "5"],
    "deepspeed/zero3_bf16_dp3": ["reshard", "--dp", "4", "--zero-stage", "2"],
    "megatron/v016-tied-tp2-dp2": ["reshard", "--pp", "2", "--dp", "3"],
    "megatron/v021-llama-tp2-pp2": ["convert", "--to", "hf"],
    "nanotron/v12-tp2-dp2-zero1": ["reshard", "--tp", "1", "--dp", "3"],
    "deepspeed/zero2_bf16_dp2": ["convert", "--to", "hdf5"],
}
FAULTS = {
    "flipped": lambda root: damage.flip((spot := damage.spots(root, "exp_avg")[-1]).path, spot.offset),
    "wrong master": lambda root: damage.save_instead(damage.spots(root, "master")[-1], lambda value: value + 1),
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def torchrun(*arguments):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=3", "--master-addr=127.0.0.1"]
    command = [sys.executable, *launcher, f"--master-port={free_port()}", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=HANG)


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """Each job's results by rank, and the folder that all were run in."""
    top, jobs = tmp_path_factory.mktemp("ranks"), {}

    def job(name, *arguments, nodes=None, **more):
        folders = [nodes[0].parent, nodes[1].parent, nodes[1].parent] if nodes else [top] * 3
        jobs[name] = {"arguments": [*map(str, arguments), "--json"], "folders": list(map(str, folders)), **more}

    for name, (command, *options) in WRITES.items():
        job(f"write {name}", command, case(name).checkpoint, f"out/{name}", *options)
        job(f"verify {name}", "verify", case(name).checkpoint)
    for name, fault in FAULTS.items():
        fault(root := ZERO.copy(top / name))
        job(f"verify {name}", "verify", root)
        job(f"write {name}", "reshard", root, top / name / "out", "--dp", 5)
        job(f"nodes {name}", "verify", "run", nodes=on_nodes(root, top / f"nodes {name}"))
    job("diff", "diff", ZERO.checkpoint, top / "wrong master/checkpoint")
    job("diff damaged", "diff", ZERO.checkpoint, top / "flipped/checkpoint")
    job("taken", "reshard", ZERO.checkpoint, "flipped")
    job("prepare", "prepare", crashed(ZERO.name, top / "crashed"), "work", "--dp", 5)
    job("prepare again", "prepare", top / "crashed/checkpoint", "work", "--dp", 5)
    job("prepare as it is", "prepare", top / "crashed/checkpoint", "work")
    job("prepare flipped", "prepare", top / "flipped/checkpoint", "work", "--dp", 5)
    job("parity", "reshard", case("dcp/fsdp2-dp3").checkpoint, "with parity", *PARITY)
    job("child", "verify", ZERO.checkpoint, child=True)

    nodes = on_nodes(ZERO.checkpoint, top / "nodes")
    job("nodes", "verify", "run", "--seal", nodes=nodes)
    job("nodes sealed", "verify", "run", nodes=nodes)
    job("nodes write", "reshard", "run", top / "from nodes", "--dp", 5, nodes=nodes)
    job("nodes unshared", "reshard", "run", "out", "--dp", 5, nodes=nodes)
    job("nodes dcp", "verify", "run", nodes=on_nodes(case("dcp/fsdp2-dp3").checkpoint, top / "dcp"))
    job("nodes lacking", "verify", "run", nodes=on_nodes(case("dcp/fsdp2-dp3").checkpoint, top / "lacking", 3))
    nodes = on_nodes(ZERO.checkpoint, top / "disagreeing")
    damage.flip(nodes[1] / "global_step3/mp_rank_00_model_states.pt", 5000)
    job("nodes disagreeing", "verify", "run", nodes=nodes)

    (top / "jobs").write_text(json.dumps(jobs))
    done = torchrun(AS_RANK, "batch", top / "jobs")
    assert done.returncode == 0, done.stderr
    by_rank = [json.loads((top / f"jobs.{rank}").read_text()) for rank in range(3)]
    return {name: [results[name] for results in by_rank] for name in jobs}, top


def outcome(results):
    """The exit code, which all ranks share, and rank 0's report."""
    (code,) = {result["exit"] for result in results}
    return code, json.loads(results[0]["stdout"])


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITES)
def test_three_ranks_write_the_bytes_and_find_the_facts_that_one_does(name, ran, run, tmp_path):
    (results, top), (command, *options) = ran, WRITES[name]
    alone = tmp_path / "out"
    assert run(command, case(name).checkpoint, alone, *options).exit_code == 0
    code, report = outcome(results[f"write {name}"])
    assert (code, sum(report["bytes_by_rank"])) == (0, report["bytes"])
    if alone.is_file():
        assert (top / "out" / name).read_bytes() == alone.read_bytes()
    else:
        assert snapshot(top / "out" / name) == snapshot(alone)
        assert all(report["bytes_by_rank"]) or command == "convert"
    assert outcome(results[f"verify {name}"]) == (0, ckpttool.verify(case(name).checkpoint).to_json())


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_damage_on_any_rank_is_reported_by_rank_0_and_stops_a_write(name, ran):
    results, top = ran
    alone = ckpttool.verify(top / name / "checkpoint").to_json()
    assert outcome(results[f"verify {name}"]) == (1, alone)
    for job in ("write", "nodes"):
        code, report = outcome(results[f"{job} {name}"])
        assert (code, [f["code"] for f in report["findings"]]) == (1, [f["code"] for f in alone["findings"]])
    assert os.listdir(top / name) == ["checkpoint"]


@pytest.mark.slow
def test_ranks_share_the_groups_of_parity(ran, run, tmp_path):
    (results, top), alone = ran, tmp_path / "out"
    assert run("reshard", case("dcp/fsdp2-dp3").checkpoint, alone, *PARITY).exit_code == 0
    code, report = outcome(results["parity"])
    assert (code, len(report["parity_written"]), snapshot(top / "with parity")) == (0, 6, snapshot(alone))


@pytest.mark.slow
def test_diff_and_errors_are_those_of_one_process(ran):
    results, top = ran
    for job, name in (("diff", "wrong master"), ("diff damaged", "flipped")):
        assert outcome(results[job]) == (1, ckpttool.diff(ZERO.checkpoint, top / name / "checkpoint").to_json())
    assert outcome(results["taken"])[0] == 2
    assert ["already exists" in result["stderr"] for result in results["taken"]] == [True, False, False]


@pytest.mark.slow
def test_ranks_prepare_what_one_process_does(ran, tmp_path):
    results, top = ran
    first, again, linked = (outcome(results[f"prepare{job}"]) for job in ("", " again", " as it is"))
    actions = [(code, report["action"]) for code, report in (first, again, linked)]
    assert actions == [(0, "resharded"), (0, "reused"), (0, "unchanged")]
    alone = ckpttool.prepare(top / "crashed/checkpoint", tmp_path, dp=5)
    assert snapshot(top / first[1]["path"] / "global_step3") == snapshot(Path(alone.path, "global_step3"))
    assert outcome(results["prepare flipped"])[0] == 2
    assert [bool(result["stderr"]) for result in results["prepare flipped"]] == [True, False, False]


@pytest.mark.slow
def test_nodes_prove_the_whole_together(ran, tmp_path):
    results, top = ran
    for job, whole in (("nodes", ZERO), ("nodes dcp", case("dcp/fsdp2-dp3"))):
        code, report = outcome(results[job])
        assert (code, report["checks"]) == (0, ckpttool.verify(whole.checkpoint).to_json()["checks"])
    first, *second = (result["scanned"] for result in results["nodes dcp"])
    assert (first, sorted(second)) == (["__0_0.distcp", "__2_0.distcp"], [[], ["__1_0.distcp"]])
    assert outcome(results["nodes sealed"])[1]["checks"]["seal"]["status"] == "ok"
    assert ckpttool.verify(top / "nodes/node0/run", parts=top / "nodes/node1/run").findings == ()
    ckpttool.reshard(ZERO.checkpoint, tmp_path / "out", dp=5)
    assert snapshot(top / "from nodes") == snapshot(tmp_path / "out")


@pytest.mark.slow
def test_what_is_wrong_with_the_nodes_is_named(ran):
    results, top = ran
    expected = {
        "nodes lacking": (1, "__2_0.distcp"),
        "nodes disagreeing": (1, "differs on the node of rank 1"),
        "nodes unshared": (2, "not every rank sees the same out"),
    }
    for job, (code, words) in expected.items():
        assert (outcome(results[job])[0], words in results[job][0]["stdout"]) == (code, True)
    assert [os.listdir(node) for node in (top / "nodes").iterdir()] == [["run"], ["run"]]


@pytest.mark.slow
def test_a_command_that_a_rank_starts_runs_alone(ran):
    assert outcome(ran[0]["child"][:1]) == (0, ckpttool.verify(ZERO.checkpoint).to_json())


@pytest.mark.slow
def test_a_killed_rank_fails_the_job_and_a_rerun_continues_it(tmp_path):
    arguments = ("reshard", ZERO.checkpoint, tmp_path / "job/out", "--dp", 8, "--workers", 1, "--json")
    assert torchrun(AS_RANK, "die", *arguments).returncode
    assert os.listdir(tmp_path / "job") == [".out.ckpttool-partial"]
    done = torchrun("-m", "ckpttool", *arguments)
    assert done.returncode == 0, done.stderr
    assert 0 < len(json.loads(done.stdout)["kept_files"]) <= 3
    ckpttool.reshard(ZERO.checkpoint, tmp_path / "alone/out", dp=8)
    assert snapshot(tmp_path / "job") == snapshot(tmp_path / "alone")


@pytest.mark.slow
def test_ranks_write_from_a_store_to_a_store(s3, tmp_path):
    source = s3.upload(ZERO.checkpoint, f"{s3.url}/source")
    done = torchrun("-m", "ckpttool", "reshard", source, f"{s3.url}/out", "--dp", 5)
    assert (done.returncode, done.stdout.count("Shared by 3 ranks")) == (0, 1), done.stderr
    ckpttool.reshard(ZERO.checkpoint, tmp_path / "out", dp=5)
    assert s3.snapshot(f"{s3.url}/out") == snapshot(tmp_path / "out")


@pytest.mark.slow
def test_with_slurm_s_variables_the_survivors_stop_by_themselves(tmp_path):
    """No launcher ends them here, and their work would never end."""
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "CKPTTOOL_PORT": free_port()}
    step |= {"SLURM_STEP_NODELIST": "127.0.0.[1-2]", **LOOPBACK}
    as_a_task = ["sh", "-c", 'SLURM_TASK_PID=$$ exec "$@"', "-", sys.executable, AS_RANK, "die"]
    command = [*as_a_task, "reshard", ZERO.checkpoint, tmp_path / "out", "--dp", "8", "--workers", "1"]
    environments = (os.environ | step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01")
    tasks = [subprocess.Popen(command, env=environment, stderr=subprocess.PIPE) for environment in environments]
    try:
        assert b"another rank has died" in tasks[0].communicate(timeout=HANG)[1]
        assert [task.wait() for task in tasks] == [2, -9]
    finally:
        for task in tasks:
            task.kill()
    assert ckpttool.reshard(ZERO.checkpoint, tmp_path / "out", dp=8).kept_files
    assert ckpttool.verify(tmp_path / "out").ok


def test_inherited_variables_are_not_a_launch():
    torch = {"RANK": "1", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "TORCHELASTIC_RUN_ID": "x"}
    torch |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    slurm = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "8", "SLURM_TASK_PID": str(os.getppid())}
    batch_script = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_TASK_PID": str(os.getpid())}
    assert [launch_of(variables) for variables in (torch, slurm, torch | slurm, batch_script)] == [None] * 4
    assert launch_of(torch | {"CKPTTOOL_RANKS": "join"}).rank == 1
    with pytest.raises(ckpttool.UsageError, match="WORLD_SIZE"):
        launch_of({"RANK": "0", "CKPTTOOL_RANKS": "join"})


def test_slurm_s_host_lists():
    lists = ("gpu[017-020,031],x1", "a,b", "r[1-2]n[05,7]", "x1,gpu[1-2]")
    assert list(map(first_host, lists)) == ["gpu017", "a", "r1n05", "x1"]


def test_work_is_dealt_by_bytes_among_those_who_hold_it():
    sizes = [1, 9, 5, 4, 8]
    assert bytes_by_rank(sizes, deal(sizes, 3), 3) == (9, 9, 9)
    assert deal([9, 9, 1], 3, [None, (0,), (0, 2)]) == [1, 0, 2]


@pytest.mark.parametrize(("ranks", "together"), [(2, True), (4, True), (8, False), (3, False)])
def test_a_rank_gets_all_files_of_a_column_split_where_that_is_fair(ranks, together):
    files = [OutputFile.of(f"rank{at}", [bytes(6400 + at)]) for at in range(16)]
    plan = Plan([OutputFile.of("config", [b"{}"]), *files], Topology(tp=4))
    _, *owners = owners_of(plan, "out", ranks)
    assert max(map(owners.count, range(ranks))) <= 16 / ranks * 1.2
    assert all(len(set(owners[at : at + 4])) == 1 for at in range(0, 16, 4)) is together


def test_a_rank_opens_no_chunk_in_another_s_file(monkeypatch):
    class Second(Team):
        rank, size = 1, 3

    checkpoint, read = damage.read(case("dcp/fsdp2-dp3").checkpoint), []
    monkeypatch.setattr(
        LocalFile, "_read", lambda file, *a, real=LocalFile._read: (read.append(file.name), real(file, *a))
    )
    scan_checkpoint(checkpoint, {}, Workers.within(team=Second()))
    assert len(set(read)) == 1
