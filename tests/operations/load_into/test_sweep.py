"""What real frameworks saved, on three ranks and so in uneven shards, against the truth from their memory."""

import pytest

from tests.operations.load_into.launch import results_of

pytestmark = pytest.mark.slow
CASES = [
    *map("dcp/{}".format, ["fsdp2-dp2-tp2", "hf-writer-shards-dp2-tp2", "per-rank-metadata-dp2"]),
    *map("deepspeed/{}".format, ["autotp_tp2_dp2_zero2", "moe_ep2_dp4_zero2", "pipe_pp2_parameters_frozen"]),
    *map("deepspeed/{}".format, ["universal_from_zero3", "zero0_bf16_dp2", "zero3_bf16_dp3_tied_frozen"]),
    *("fsdp_ranks/hsdp-2x2-tied", "hf/llama-sharded", "hf/mixtral", "further/nemo/one-file"),
]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return results_of("sweep", tmp_path_factory.mktemp("sweep"), *CASES)


@pytest.mark.parametrize("name", CASES)
def test_rows_columns_and_replicas_get_the_truth_from_one_read(ranks, name):
    for found in (found for own in ranks(name) for found in own.values()):
        assert found["wrong"] == []
        assert 0.85 <= found["share"] <= 1.1  # tied and frozen weights may take less
