"""The real Megatron saves with Megatron-FSDP, and resumes what ckpttool makes of that, with FSDP and without."""

import json
import subprocess
from pathlib import Path

import pytest

import ckpttool
from tests.corpus import differing, raw_tensors
from tests.formats.megatron.files import frontier_case, stored_keys
from tests.judges import ORACLES, REFERENCE

DENSE = frontier_case("megatron-fsdp-dp1")
TO_FSDP = {"ckpt_format": "fsdp_dtensor"}
PLAIN = "dist --grad-reduce-in-bf16 --init-method-std 0.3"
MODELS = {"experts": "mla moe v3 mtp", "hybrid": "gqa mamba gdn --hybrid-layer-pattern MG*-"}


@pytest.fixture(scope="module")
def job():
    command = [ORACLES / "megatron-0.21", REFERENCE / "megatron/fsdp_job.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run(out, flags, **order):
            print(json.dumps({"out": out, "flags": f"{PLAIN} {flags}", **order}, default=str), file=process.stdin)
            process.stdin.flush()
            printed = []
            for line in process.stdout:
                printed.append(line)
                if line.startswith("exit "):
                    break
            assert printed[-1:] == ["exit 0\n"], "".join(printed)
            return Path(out)

        yield run


def assert_goes_on(resumed, saved, within=0.0):
    """On one rank the job's masters and moments are compared too."""
    got, expected = (json.loads((folder / "case.json").read_text()) for folder in (resumed, saved))
    assert (got["step"], got["groups"]) == (3, expected["groups"])
    assert got["next_losses"] == pytest.approx(expected["next_losses"], abs=within, rel=0)
    if all((folder / "truth.safetensors").exists() for folder in (resumed, saved)):
        assert differing(*(raw_tensors(folder / "truth.safetensors") for folder in (resumed, saved))) == []


@pytest.mark.parametrize("model", MODELS)
def test_to_torch_dist_and_back(model, job, tmp_path):
    saved = job(tmp_path / "saved", f"fsdp {MODELS[model]}")
    assert ckpttool.verify(saved / "checkpoint", resumable=True).findings == ()
    ckpttool.convert(saved / "checkpoint", tmp_path / "dist", "megatron")
    assert_goes_on(job(tmp_path / "plain", MODELS[model], load=tmp_path / "dist"), saved, within=0.01)
    ckpttool.reshard(tmp_path / "dist", tmp_path / "back", settings=TO_FSDP)
    assert ckpttool.diff(saved / "checkpoint", tmp_path / "back").equal
    assert stored_keys(saved / "checkpoint") <= stored_keys(tmp_path / "back")


def test_a_run_comes_back_from_another_framework(job, tmp_path):
    ckpttool.convert(DENSE.checkpoint, tmp_path / "hf", "hf")
    ckpttool.convert(DENSE.checkpoint, tmp_path / "zero", "deepspeed", dp=2)
    schedule = {"lr": 0.01, "min_lr": 0.001, "lr_decay_style": "cosine", "lr_warmup_iters": 2, "lr_decay_iters": 20}
    options = {"dp": 1, "settings": TO_FSDP | schedule, "config": tmp_path / "hf/config.json"}
    printed = ckpttool.convert(tmp_path / "zero", tmp_path / "back", "megatron", **options).launch["command_line"]
    needed = " ".join(flag for flag in printed.split() if flag.startswith(("--no-load-", "--use-checkpoint-")))
    assert_goes_on(job(tmp_path / "again", f"fsdp gqa {needed}", load=tmp_path / "back"), DENSE.folder)


def test_from_two_tensor_ranks_to_two_data_ranks(job, tmp_path):
    saved = job(tmp_path / "saved", "fsdp gqa --tensor-model-parallel-size 2", ranks=2)
    ckpttool.reshard(saved / "checkpoint", tmp_path / "out", tp=1, dp=2)
    assert_goes_on(job(tmp_path / "again", "fsdp gqa", ranks=2, load=tmp_path / "out"), saved, within=0.01)
