"""`average`, against a mean that NumPy takes of the tensors."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ckpttool
from tests import damage
from tests.corpus import FIXTURES, case, config_file, raw_tensors, writable_copy
from tests.small_runs import SmallRun

RUN = FIXTURES / "spoiled"
SAVES = [RUN / "global_step10", RUN / "global_step20"]


def masters(path):
    tensors = ckpttool.open(path)
    return {key.replace("master/", "model/"): tensors[key].numpy() for key in tensors if key.startswith("master/")}


def mean(saves, shares):
    own = list(map(masters, saves))
    total = {key: sum(s * one[key].astype(np.float64) for s, one in zip(shares, own, strict=True)) for key in own[0]}
    return {key: (value / sum(shares)).astype(np.float32) for key, value in total.items()}


def same(path, expected):
    got = {key if "/" in key else f"model/{key}": value for key, value in load_file(path).items()}
    return got.keys() == expected.keys() and all(np.array_equal(got[key], expected[key]) for key in got)


@pytest.mark.parametrize(
    ("words", "shares"), [([], [1, 1]), (["--weights", "1,3"], [1, 3]), (["--ema", 0.75], [0.75, 0.25])]
)
def test_the_mean_is_that_of_the_masters_in_float64(words, shares, tmp_path, run):
    result = run("average", *SAVES, tmp_path / "out", "--to", "safetensors", "--dtype", "fp32", "--json", *words)
    assert same(tmp_path / "out", mean(SAVES, shares))
    recorded = json.loads((tmp_path / "out.ckpttool-average.json").read_text())["sources"]
    assert recorded == json.loads(result.stdout)["averaged"]
    assert [(own["step"], own["weight"]) for own in recorded] == [
        (10, shares[0] / sum(shares)),
        (20, shares[1] / sum(shares)),
    ]


def test_a_run_stands_for_its_last_saves_at_any_topologies(tmp_path):
    for step, source, dp in (1, SAVES[1], 1), (2, SAVES[0], 3), (10, SAVES[1], 4):
        ckpttool.reshard(source, tmp_path / f"made{step}", dp=dp)
        (found,) = (tmp_path / f"made{step}").rglob("mp_rank_00_model_states.pt")
        writable_copy(found.parent, tmp_path / f"run/global_step{step}")
    ckpttool.average(tmp_path / "run", tmp_path / "out", "safetensors", last=2, dtype="fp32")
    assert same(tmp_path / "out", mean(SAVES, [1, 1]))


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("megatron/v021-llama-tp2-pp2", "dcp"),
        ("nanotron/v12-tp2-dp2-zero1", "megatron"),
        ("deepspeed/zero2_bf16_dp2", "dcp"),
    ],
)
def test_a_save_and_its_conversion_average_to_itself(name, other, tmp_path):
    source, copy = case(name).checkpoint, tmp_path / "copy"
    config = {"config": config_file(case(name), tmp_path)} if name.startswith("deepspeed") else {}
    ckpttool.convert(source, copy, other, weights_only=True, dtype="fp32", allow_loss="vocab", **config)
    ckpttool.convert(source, tmp_path / "plain", "hf", dtype="fp32", **config)
    ckpttool.average([copy, source], tmp_path / "mean", "hf", dtype="fp32", **config)
    assert raw_tensors(tmp_path / "mean/model.safetensors") == raw_tensors(tmp_path / "plain/model.safetensors")
    assert not ckpttool.verify(tmp_path / "mean").findings


@pytest.mark.parametrize(
    "name", ["dcp/fsdp2-dp3", "deepspeed/zero3_bf16_dp3", "megatron/v016-tied-tp2-dp2", "nanotron/v12-tp2-pp2"]
)
def test_each_framework_gets_a_save_of_its_own(name, tmp_path):
    """One element of the first source is larger by 8, and that of the last is as it was."""
    source, other, to = case(name).checkpoint, tmp_path / "other", name.partition("/")[0]
    for out in other, tmp_path / "last":
        ckpttool.convert(source, out, to, weights_only=True)
    for seal in other.rglob("ckpttool-seal.json"):
        seal.unlink()
    spots = damage.spots(other, "master", "mlp.") or damage.spots(other, "model", "mlp.")
    damage.save_instead(spots[0], lambda value: value + 8)
    ckpttool.average([other, tmp_path / "last"], tmp_path / "mean", to)
    assert ckpttool.verify(tmp_path / "mean").ok
    (change,) = ckpttool.diff(tmp_path / "mean", source, only="model").tensors
    assert (change.elements, change.max_abs) == (1, pytest.approx(4, abs=0.05))


def test_float64_keeps_what_a_float32_sum_would_lose_and_integers_are_the_last_ones(tmp_path):
    for at, value in enumerate([2.0**25, 1.0, 1.0, -(2.0**25)]):
        save_file({"a.weight": np.full(4, value, np.float32), "count": np.array([at])}, tmp_path / f"{at}.safetensors")
    ckpttool.average(sorted(tmp_path.iterdir()), tmp_path / "out", "safetensors")
    assert same(tmp_path / "out", {"model/a.weight": np.full(4, 0.5), "model/count": np.array([3])})


@pytest.mark.parametrize("which", [0, 1])
def test_damage_in_any_source_stops_it(which, tmp_path, run):
    saves = [writable_copy(save, tmp_path / "run" / save.name) for save in SAVES]
    damage.flip((spot := damage.spots(saves[which], "master")[0]).path, spot.offset)
    assert run("average", *saves, tmp_path / "out", "--to", "safetensors").exit_code == 1
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([SAVES[0]], "two saves or more"),
        ([SAVES[0], SAVES[0]], "named twice"),
        ([*SAVES, "--weights", "1"], "needs 2 numbers"),
        ([*SAVES, "--weights", "1,-1"], "none negative"),
        ([*SAVES, "--ema", 1], "between 0 and 1"),
        ([RUN, "--last", 9], "only 3 saves"),
        ([case("hf/qwen3").checkpoint, case("hf/llama-sharded").checkpoint], "only one of"),
    ],
)
def test_what_has_no_mean_is_refused(words, said, tmp_path, run):
    result = run("average", *words, tmp_path / "out", "--to", "safetensors")
    assert (result.exit_code, said in result.stderr) == (2, True), result.output


def test_a_copy_named_best_does_not_count_as_one_of_the_last(tmp_path):
    job = SmallRun(tmp_path / "run").saves(3)
    writable_copy(job.folder / "step-10", job.folder / "best")
    report = ckpttool.average(job.folder, tmp_path / "mean.safetensors", "safetensors", last=3)
    assert [save.step for save in report.averaged] == [5, 10, 15]
