"""Real torchtitan resumes what ckpttool wrote for its own checkpointer."""

import ckpttool
from tests.conformance.batches import assert_exit, run_batch
from tests.corpus import case, config_file


def test_torchtitan_resumes(tmp_path):
    own, dcp = case("further/torch_checkpointing/dp2"), case("dcp/torchtitan-0.4-dp2")
    ckpttool.reshard(own.checkpoint, tmp_path / "dp4", dp=4)
    ckpttool.reshard(own.checkpoint, tmp_path / "hsdp", dp=2, settings={"replicate": 2})
    ckpttool.convert(dcp.checkpoint, tmp_path / "converted", "torch_checkpointing", config=config_file(dcp, tmp_path))
    jobs = {
        "dp4": ["--case", own.folder, "--dp", 4],
        "hsdp": ["--case", own.folder, "--dp", 2, "--replicate", 2],
        "converted": ["--case", dcp.folder, "--ntokens-seen", 0],
    }
    commands = {label: ["titan.py", tmp_path / label, "--own-checkpointer", *job] for label, job in jobs.items()}
    results = run_batch("torchtitan-0.4", commands, tmp_path)
    for label in jobs:
        assert_exit(results, label)
