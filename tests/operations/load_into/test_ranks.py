"""`load_into` on four gloo ranks, from what the real `dcp.save` wrote."""

import pytest

from tests.operations.load_into.launch import results_of

pytestmark = pytest.mark.slow
NEEDED = 4 * 512 * 1024 * 4


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return results_of("ranks", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("scenario", ["any_layout", "zero", "meta"])
def test_each_rank_gets_its_own_part_bit_for_bit(ranks, scenario):
    assert ranks(scenario) == [[]] * 4


@pytest.mark.parametrize(
    "way", [*map("rows to {}".format, ["rows", "columns", "replicas", "hybrid", "grid"]), "grid to rows"]
)
def test_the_job_reads_each_byte_once_in_even_shares(ranks, way):
    found = ranks("reads", way)
    assert [own["wrong"] for own in found] == [[]] * 4
    assert NEEDED == sum(own["told"] for own in found) <= sum(own["read"] for own in found) <= 1.1 * NEEDED
    assert max(own["read"] for own in found) <= 1.2 * NEEDED / 4
    assert sum(own["in runs"] for own in found) == NEEDED  # of half a block or more, whatever the split


@pytest.mark.parametrize("source", ["flat.pt", "sealed"])
def test_one_file_or_a_seal_costs_no_second_read(ranks, source):
    found = ranks("reads_of_other_formats", source)
    assert [own["wrong"] for own in found] == [[]] * 4
    assert NEEDED <= sum(own["read"] for own in found) <= 1.1 * NEEDED


@pytest.mark.parametrize(
    ("kind", "said"), [("bit", "CRC-32"), ("header", ".distcp"), ("short", "__2_0.distcp"), ("lost", "is missing")]
)
def test_damage_raises_on_every_rank(ranks, kind, said):
    (error,) = set(ranks("damage", kind))
    assert error.startswith("DamagedError")
    assert said in error


def test_trouble_on_one_rank_stops_all_and_leaves_the_group_usable(ranks):
    assert set(ranks("trouble_on_one_rank", "disk")) == {"StorageError: cannot read: Input/output error"}
    assert set(ranks("trouble_on_one_rank", "memory")) == {"its own", "CkpttoolError: rank 2 failed: MemoryError()"}
    assert all(error.startswith("NotACheckpointError") for error in ranks("trouble_on_one_rank", "path"))
    assert all("ranks 0 and 1 disagree" in error for error in ranks("trouble_on_one_rank", "other save"))
    assert ranks("trouble_on_one_rank", "then") == ["loaded"] * 4


@pytest.mark.parametrize(
    ("kind", "said"),
    [("seal", "seals"), ("settings", "the arguments"), ("allow_loss", "the arguments"), ("way", "different ways")],
)
def test_ranks_that_disagree_all_stop_and_leave_the_group_usable(ranks, kind, said):
    (error,) = set(ranks("disagreement", kind))
    assert error.startswith("UsageError: ranks 0 and 1") and said in error
    assert ranks("disagreement", "then") == ["loaded"] * 4


def test_keys_are_judged_over_all_stages_before_anything_is_read(ranks):
    (error,) = set(ranks("pipeline", "refused"))
    assert "the source has nothing for model.bias;" in error
    assert "the job has no key for model.layers.3.weight;" in error
    assert max(ranks("pipeline", "read")) < 20_000
    assert ranks("pipeline", "touched") == [False] * 4
    assert ranks("pipeline", "equal") == [True] * 4


def test_a_group_of_some_ranks(ranks):
    assert ranks("subgroup") == ["UsageError: this rank is not in the process group that was given", "equal"] * 2


@pytest.mark.parametrize("source", ["deepspeed", "megatron"])
def test_a_run_of_another_framework_is_read_once_too(ranks, source):
    found = ranks("reads_of_runs", source)
    assert [own["wrong"] for own in found] == [[]] * 4
    assert 1 <= sum(own["share"] for own in found) <= 1.1


@pytest.mark.parametrize("layout", ["rows", "columns", "replicas", "hybrid", "grid"])
@pytest.mark.parametrize("source", ["fp8", "mxfp4"])
def test_computed_values_are_read_once_too(ranks, source, layout):
    found = ranks("reads_of_computed_values", f"{source} to {layout}")
    assert [own["wrong"] for own in found] == [[]] * 4
    assert 1 <= round(sum(own["told"] for own in found), 6) <= sum(own["share"] for own in found) <= 1.1


def test_tied_weights_are_compared_by_their_checksums(ranks):
    found = ranks("ties", "same")
    assert [(own["said"], own["wrong"]) for own in found] == [("loaded", [])] * 4
    assert sum(own["copies"] for own in found) <= 1.1
    assert all("in the source they differ" in own["said"] for own in ranks("ties", "other"))


def test_rounds_overlap_in_bounded_memory(ranks):
    """Each rank takes 128 blocks. It holds two rounds of three, and two buffers of two, each with a block to spare."""
    for found in ranks("rounds"):
        assert found["memory"] <= 14 * 64 << 10
        assert len(found["ahead"]) > 8 and set(found["ahead"]) == {1}
