"""What real frameworks saved, on three ranks and so in uneven shards, against the truth from their memory."""

import json
import subprocess
import sys

import pytest

from tests.corpus import ROOT

pytestmark = pytest.mark.slow
CASES = [
    *map("dcp/{}".format, ["fsdp2-dp2-tp2", "hf-writer-shards-dp2-tp2", "per-rank-metadata-dp2"]),
    *map("deepspeed/{}".format, ["autotp_tp2_dp2_zero2", "moe_ep2_dp4_zero2", "pipe_pp2_parameters_frozen"]),
    *map("deepspeed/{}".format, ["universal_from_zero3", "zero0_bf16_dp2", "zero3_bf16_dp3_tied_frozen"]),
    *("fsdp_ranks/hsdp-2x2-tied", "hf/llama-sharded", "hf/mixtral", "further/nemo/one-file"),
]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("sweep")
    command = [sys.executable, "-m", "tests.operations.load_into.sweep", scratch, *CASES]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads((scratch / f"{rank}.json").read_text()) for rank in range(3)]


@pytest.mark.parametrize("name", CASES)
def test_rows_columns_and_replicas_get_the_truth_from_one_read(ranks, name):
    for found in (found for own in ranks for found in own[name].values()):
        assert found["wrong"] == []
        assert 0.85 <= found["share"] <= 1.1  # tied and frozen weights may take less
