"""What the reader does not understand is listed, checked and compared, and is never called kept."""

import numpy as np
import pytest

import ckpttool
from ckpttool.core.arrays.lazy import constant
from tests.corpus import differing, each, exported, healthy_cases
from tests.damage import read
from tests.formats.megatron.files import edit, megatron_case, rewrite_store, step_of

STORE, OBJECTS = "v016-tied-tp2-dp2", "v016-tied-pp2-dp2-gather-scatter"
LEGACY, BY_POSITION = "v021-legacy-tp2-pp2", "v021-mixtral-legacy-ep2"
RANK_0 = "optimizer.distributed.dp_group_idx_0."
NORM = "decoder.final_layernorm.weight"


def in_store(key, wrap=lambda values: values):
    return lambda run, values: rewrite_store(run, lambda content: content.update({key: wrap(values)}))


def in_object(key):
    return in_store(key, lambda values: [{"own": constant(values)}])


def in_file(pattern, place):
    def add(run, values):
        edit(max(step_of(run).glob(pattern)), lambda saved: place(saved).update(own=constant(values)))

    return add


def in_param_state(run, values):
    def add(content):
        next(iter(content[f"{RANK_0}param_state/shard_0_1"][0][0].values()))["own"] = constant(values)

    rewrite_store(run, add)


RANK_FILE = "*/model_optim_rng.pt"
COPIED = {
    "a tensor beside the model": (STORE, in_store("curriculum.scores")),
    "an average of a weight": (STORE, in_store(f"ema.{NORM}")),
    "a single object": (STORE, in_object("sampler/shard_0_1")),
    "in common.pt": (STORE, in_file("common.pt", lambda saved: saved)),
}
REFUSED = {
    "a role": (STORE, in_store(f"optimizer.state.preconditioner.{NORM}")),
    "a chained optimizer's": (STORE, in_store("chained_2.optimizer.statistics")),
    "beside the buckets": (STORE, in_store(f"{RANK_0}error_feedback")),
    "a bucket's role": (STORE, in_store(f"{RANK_0}gbuf_idx_0.dtype_x.bucket_idx_0.residual")),
    "an optimizer's object": (STORE, in_object(f"{RANK_0}scales/shard_0_1")),
    "an object of ranks": (STORE, in_object("sampler/shard_1_2")),
    "no sharded object": (STORE, in_object("notes")),
    "in common.pt's optimizer": (STORE, in_file("common.pt", lambda saved: saved["optimizer"])),
    "in param_state": (OBJECTS, in_param_state),
    "in a rank's file": (LEGACY, in_file(RANK_FILE, lambda saved: saved)),
    "in a rank's model": (LEGACY, in_file(RANK_FILE, lambda saved: saved["model"])),
    "in a rank's optimizer": (LEGACY, in_file(RANK_FILE, lambda saved: saved["optimizer"])),
    "in distrib_optim.pt": (LEGACY, in_file("*/distrib_optim.pt", lambda saved: saved)),
    "beside its buffers": (LEGACY, in_file("*/distrib_optim.pt", lambda saved: next(iter(saved[0].values())))),
    "by position": (BY_POSITION, in_file(RANK_FILE, lambda saved: saved["optimizer"][1]["optimizer"]["state"][0])),
}
KINDS = COPIED | REFUSED


def with_unknown(kind, folder, last=15.0):
    name, add = KINDS[kind]
    run = megatron_case(name).copy(folder)
    add(run, np.float32([*range(15), last]))
    return run


@each(healthy_cases("megatron"))
def test_nothing_is_left_over_of_an_ordinary_save(case):
    assert read(case.checkpoint).opaque == ()


@pytest.mark.parametrize("kind", KINDS)
def test_an_unknown_tensor_is_declared_checked_and_compared(kind, tmp_path):
    run, other = with_unknown(kind, tmp_path / "a"), with_unknown(kind, tmp_path / "b", last=np.nan)
    checkpoint = read(run)
    (key,) = (key for key in checkpoint.tensors if key.startswith("extra/"))
    assert key in {key for state in checkpoint.opaque for key in state.keys}
    report = ckpttool.verify(run)
    assert report.ok and report.not_understood == (key,)
    (nan,) = (f for f in ckpttool.verify(other).findings if f.code.value.startswith("value-nonfinite"))
    assert nan.tensors == (key,) and (nan.failed or checkpoint.opaque[0].part is None)
    assert [change.key for change in ckpttool.diff(run, other).tensors] == [key]


@pytest.mark.parametrize("kind", COPIED)
def test_what_belongs_to_no_rank_is_copied_within_the_format_alone(kind, tmp_path):
    run = with_unknown(kind, tmp_path)
    report = ckpttool.reshard(run, tmp_path / "out", pp=2, dp=1)
    assert any("copied as it is" in text for text in report.assumptions)
    assert ckpttool.diff(run, tmp_path / "out").equal
    with pytest.raises(ckpttool.UnsupportedError, match=r"no place for extra/.*--allow-loss all"):
        ckpttool.convert(run, tmp_path / "dcp", to="dcp")


@pytest.mark.parametrize("kind", [kind for kind in REFUSED if kind != "in a rank's model"])
def test_anything_else_stops_a_reshard_and_not_the_weights(kind, tmp_path):
    run = with_unknown(kind, tmp_path)
    with pytest.raises(ckpttool.UnsupportedError, match="not understood"):
        ckpttool.reshard(run, tmp_path / "out", dp=4)
    ckpttool.convert(run, tmp_path / "weights", to="megatron", weights_only=True)
    truth = megatron_case(KINDS[kind][0]).truth()
    assert differing(exported(tmp_path / "weights", tmp_path), {k: truth[k] for k in truth if "model/" in k}) == []


@pytest.mark.parametrize("to", ["megatron", "hf"])
def test_a_weight_that_cannot_be_joined_is_never_left_out_of_a_model(to, tmp_path):
    with pytest.raises(ckpttool.UnsupportedError, match="how tensor parallelism divides own"):
        ckpttool.convert(with_unknown("in a rank's model", tmp_path), tmp_path / "out", to=to, weights_only=True)


def test_a_value_that_differs_by_rank_is_not_copied_from_the_first(tmp_path):
    run = megatron_case(LEGACY).copy(tmp_path)
    for rank, path in enumerate(step_of(run).glob(RANK_FILE)):
        edit(path, lambda saved, rank=rank: saved.update(stream={"offset": rank}, recipe="same"))
    with pytest.raises(ckpttool.UnsupportedError, match="each rank saves its own stream"):
        ckpttool.reshard(run, tmp_path / "out", tp=1)
    assert len(read(run).opaque) == 1


def in_no_order(folder, poisoned=slice(0)):
    """Flat buffers that no order fills, since a norm has grown. In the first bucket, 16 to 64 is a gap."""
    run = megatron_case(STORE).copy(folder)

    def change(content):
        content[NORM] = np.resize(content[NORM], 80)
        content[next(key for key in content if key.endswith("exp_avg"))][poisoned] = np.nan

    rewrite_store(run, change)
    return run


def test_buffers_in_no_known_order_are_checked_and_compared_without_their_gaps(tmp_path):
    run = in_no_order(tmp_path / "a")
    (state,) = read(run).opaque
    assert "--param-order" in state.reason and state.part.value == "optimizer"
    gaps = in_no_order(tmp_path / "b", slice(16, 64))
    assert ckpttool.verify(gaps, resumable=True).ok and ckpttool.diff(run, gaps).equal
    for at in (15, 64):
        poisoned = in_no_order(tmp_path / str(at), slice(at, at + 1))
        assert [f.code.value for f in ckpttool.verify(poisoned).findings if f.failed] == ["value-nonfinite"]
        (change,) = ckpttool.diff(run, poisoned).tensors
        assert change.key.endswith("exp_avg") and change.elements == 1


def test_buffers_in_no_known_order_stop_a_reshard_and_not_the_weights(tmp_path):
    run = in_no_order(tmp_path)
    with pytest.raises(ckpttool.UnsupportedError, match="--param-order"):
        ckpttool.reshard(run, tmp_path / "out", tp=1)
    weights = {key: tensor for key, tensor in megatron_case(STORE).truth().items() if key.startswith("model/")}
    assert differing(exported(run, tmp_path, weights_only=True), weights) == [f"model/{NORM}"]
