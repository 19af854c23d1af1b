"""Real FSDP2 and torchtitan jobs resume what `reshard` and `convert` wrote."""

import pytest

import ckpttool
from tests import damage
from tests.conformance.batches import assert_exit, run_batch
from tests.corpus import case, config_file
from tests.formats.dcp.test_dcp import chunk_table
from tests.judges import OUR_PATHS

LOAD_INTO = ["load_into.py", OUR_PATHS]
FSDP = {
    "dp3-to-dp2-tp2": ("fsdp2-dp3", {"dp": 2, "tp": 2}),
    "dp2-tp2-to-dp3": ("fsdp2-dp2-tp2", {"dp": 3}),
    "dp3-to-hsdp": ("fsdp2-dp3", {"dp": 4, "replicate": 2}),
    "tied-hsdp-to-dp1": ("hsdp-async-threads", {"dp": 1}),
    "accelerate-to-dp3": ("accelerate-dp2", {"dp": 3}),
    "lightning-to-dp1": ("lightning-dp2", {"dp": 1}),
    "per-rank-to-dp3": ("per-rank-metadata-dp2", {"dp": 3}),
    "safetensors-to-tp2": ("safetensors-format-dp2", {"dp": 1, "tp": 2}),
    "zstd-to-dp1": ("zstd-dp2", {"dp": 1}),
    "hf-shards-to-dp3": ("hf-writer-shards-dp2-tp2", {"dp": 3}),
}
TITAN = {
    "0.2": {"pp2-to-pp1-tp2": {"dp": 1, "tp": 2}, "dp2-to-dp3": {"dp": 3}, "dp2-to-dp1-pp2": {"dp": 1, "pp": 2}},
    "0.4": {"dp2-to-dp4": {"dp": 4}, "dp2-to-dp1": {"dp": 1}},
}
TITAN_CASES = {"0.2": case("dcp/torchtitan-0.2-pp2-dp2"), "0.4": case("dcp/torchtitan-0.4-dp2")}


def flags(topology):
    return [word for axis, size in topology.items() for word in (f"--{axis}", size)]


def resharded(source, out, topology):
    degrees = {axis: size for axis, size in topology.items() if axis != "replicate"}
    ckpttool.reshard(source, out, **degrees, settings={"replicate": topology.get("replicate", 1)}, allow_loss="data")
    return out


@pytest.fixture(scope="module")
def fsdp(tmp_path_factory):
    scratch, commands = tmp_path_factory.mktemp("fsdp"), {}
    for label, (name, topology) in FSDP.items():
        source = case(f"dcp/{name}")
        out = resharded(source.checkpoint, scratch / label, topology)
        commands[label] = ["resume.py", out, "--case", source.folder, *flags(topology)]

    # Through torchtitan's names and back into the shape of the job's own checkpoints.
    for label in ("fsdp2-dp2-tp2", "accelerate-dp2"):
        source, titan = case(f"dcp/{label}"), scratch / f"{label}-titan"
        config = config_file(source, scratch)
        ckpttool.convert(source.checkpoint, titan, "torchtitan", config=config, allow_loss="all")
        ckpttool.convert(titan, scratch / label, "dcp", config=config, like=source.checkpoint, dp=2)
        commands[label] = ["resume.py", scratch / label, "--case", source.folder, "--dp", 2]

    source = case("dcp/fsdp2-dp3")
    commands["load_into"] = [*LOAD_INTO, "resume.py", source.checkpoint, "--case", source.folder, "--dp", 2, "--tp", 2]
    spot = damage.spots(resharded(source.checkpoint, scratch / "control", {"dp": 1}), "exp_avg_sq")[0]
    damage.flip(spot.path, spot.offset)
    commands["control"] = ["resume.py", scratch / "control", "--case", source.folder]
    shape = ["--hidden", 24, "--intermediate", 36, "--no-truth", "--steps", 1]
    commands["native"] = ["save.py", scratch / "native", "--dp", 4, "--replicate", 2, "--tp", 2, *shape]
    return scratch, run_batch("torch", commands, scratch)


@pytest.mark.parametrize("label", [*FSDP, "load_into", "fsdp2-dp2-tp2", "accelerate-dp2"])
def test_fsdp2_resumes(fsdp, label):
    assert_exit(fsdp[1], label)


def test_the_judge_fails_on_one_flipped_bit(fsdp):
    assert_exit(fsdp[1], "control", 1)


def test_chunks_equal_those_of_a_real_hsdp_and_tp_job(fsdp):
    scratch, results = fsdp
    assert_exit(results, "native")
    ours = resharded(case("dcp/fsdp2-dp2-tp2").checkpoint, scratch / "ours", {"dp": 4, "replicate": 2, "tp": 2})
    assert chunk_table(ours) == chunk_table(scratch / "native/checkpoint")


@pytest.fixture(scope="module", params=list(TITAN))
def titan(request, tmp_path_factory):
    version, scratch, commands = request.param, tmp_path_factory.mktemp("titan"), {}
    source = TITAN_CASES[version]
    for label, topology in TITAN[version].items():
        out = resharded(source.checkpoint, scratch / label, topology)
        commands[label] = ["titan.py", out, "--case", source.folder, *flags(topology)]
    if version == "0.2":
        grown = resharded(scratch / "dp2-to-dp3", scratch / "pp1-to-pp2", {"dp": 2, "pp": 2})
        commands["pp1-to-pp2"] = ["titan.py", grown, "--case", source.folder, "--dp", 2, "--pp", 2]
    mesh = flags({"pp": 2, "tp": 2} if version == "0.2" else {"dp": 4})
    commands["load_into"] = [*LOAD_INTO, "titan.py", source.checkpoint, "--case", source.folder, *mesh]

    config, plain = config_file(source, scratch), scratch / "plain"
    ckpttool.convert(source.checkpoint, plain, "dcp", config=config, allow_loss="data")
    ckpttool.convert(plain, scratch / "converted", "torchtitan", config=config, settings={"version": version}, dp=2)
    commands["converted"] = ["titan.py", scratch / "converted", "--case", source.folder, "--dp", 2, "--ntokens-seen", 0]
    return commands, run_batch(f"torchtitan-{version}", commands, scratch)


def test_torchtitan_resumes(titan):
    commands, results = titan
    for label in commands:
        assert_exit(results, label)
