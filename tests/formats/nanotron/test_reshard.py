"""Resharding nanotron, against files that nanotron wrote. Real resumes are in `conformance/test_nanotron.py`."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
import yaml

import ckpttool
from ckpttool.core.errors import DamagedError, UnsupportedError, UsageError
from ckpttool.formats.nanotron.layout.architecture import architecture_of
from tests.corpus import case, differing, each, exported, healthy_cases
from tests.formats.nanotron.files import EMBEDDING, described, edit

pytestmark = pytest.mark.slow

NATIVE = [found for found in healthy_cases("nanotron") if "written_by" not in found.facts]
PIPELINED, TIED, ZERO = (case(f"nanotron/v12-{name}") for name in ("tp2-pp2", "tied-tp2-pp2", "tp2-dp2-zero1"))
NEW = case("nanotron/converted-v15-tied-tp2-pp2-dp2-zero1")
HEAD = "model.lm_head.pp_block.weight"


def own_topology(case):
    facts = case.facts
    return {axis: facts["topology"][axis] for axis in ("tp", "pp", "dp")} | {"zero_stage": facts["settings"]["zero"]}


def config_of(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def rows(tensor):
    _, shape, data = tensor
    return np.frombuffer(data, np.uint8).reshape(shape[0], -1)


@each(NATIVE)
def test_there_and_back_gives_the_files_that_nanotron_wrote(case, tmp_path):
    home = own_topology(case)
    away = {"tp": 2, "pp": 3 - home["pp"], "dp": 3, "zero_stage": 1 - home["zero_stage"]}
    ckpttool.reshard(case.checkpoint, tmp_path / "away", **away)
    ckpttool.reshard(tmp_path / "away", tmp_path / "back", **home)
    got, native = described(tmp_path / "back"), described(case.checkpoint)
    assert not differing(got, native)


def test_version_1_5_by_way_of_1_2_gives_the_files_that_nanotron_wrote(tmp_path):
    source = case("nanotron/v15-tied-pp2-dp2-zero1")
    ckpttool.reshard(source.checkpoint, tmp_path / "old", tp=2, pp=1, zero_stage=0, settings={"version": "1.2"})
    ckpttool.reshard(tmp_path / "old", tmp_path / "new", **own_topology(source), settings={"version": "1.5"})
    got, native = described(tmp_path / "new"), described(source.checkpoint)
    # Two data stages became one.
    assert differing(got, native) == ["checkpoint_metadata.json", "config.yaml"]
    assert differing(got["config.yaml"], native["config.yaml"]) == ["data_stages"]
    ours, theirs = got["checkpoint_metadata.json"], native["checkpoint_metadata.json"]
    assert differing(ours, theirs) == ["metas"]
    assert differing(ours["metas"], theirs["metas"]) == ["data_stages", "last_stage_idx"]
    assert ours["metas"]["data_stages"][0].keys() == theirs["metas"]["data_stages"][0].keys()
    assert got["config.yaml"]["data_stages"][0].keys() == native["config.yaml"]["data_stages"][0].keys()


def test_version_1_2_by_way_of_1_5_gives_the_files_that_nanotron_wrote(tmp_path):
    ckpttool.reshard(NEW.checkpoint, tmp_path / "old", **own_topology(TIED), settings={"version": "1.2"})
    assert not differing(described(tmp_path / "old"), described(TIED.checkpoint))


@each(healthy_cases("nanotron"))
def test_random_chains_of_topologies_change_nothing(case, tmp_path):
    chance, facts, current = random.Random(case.name), case.facts, case.checkpoint
    for hop in range(3):
        topology = {"tp": chance.choice([1, 2]), "pp": chance.choice([1, 2]), "dp": chance.choice([1, 2, 3, 4])}
        version = {"version": chance.choice(["1.2", "1.5"])} if facts["version"] == "0.4" else {}
        output = tmp_path / str(hop)
        ckpttool.reshard(current, output, **topology, zero_stage=chance.choice([0, 1]), settings=version)
        assert not ckpttool.verify(output).findings
        assert ckpttool.diff(case.checkpoint, output).equal
        tokens, current = config_of(output)["tokens"], output
        assert tokens["micro_batch_size"] * tokens["batch_accumulation_per_replica"] * topology["dp"] == 24
    assert not differing(exported(current, tmp_path), case.truth())


def test_stages_follow_cost_and_the_crossing_block_stays_behind():
    def layers_by_stage(layers, pp):
        model = architecture_of(PIPELINED.facts["model_config"] | {"num_hidden_layers": layers})
        return [sum("qkv_proj" in parameter.name for parameter in stage) for stage in model.stages(pp)]

    assert layers_by_stage(4, 2) == [3, 1]
    assert layers_by_stage(11, 3) == [4, 4, 3]


def test_a_rank_with_an_empty_run_leaves_the_parameter_out(tmp_path):
    ckpttool.reshard(ZERO.checkpoint, tmp_path / "out", tp=1, dp=24, settings={"version": "1.5"})
    last = torch.load(tmp_path / "out/optimizer/optimizer_pp-0-of-1_dp-23-of-24_tp-0-of-1_exp-0-of-1.pt")
    assert list(last["names"].values()) == [name for name in ZERO.facts["adam"] if "norm" not in name]  # 16 < 24
    assert [group["params"] for group in last["param_groups"][:5]] == [[0], [], [1], [2], []]
    assert not ckpttool.verify(tmp_path / "out").findings
    assert not differing(exported(tmp_path / "out", tmp_path), ZERO.truth())


def test_weights_only_in_another_dtype(tmp_path):
    result = ckpttool.convert(ZERO.checkpoint, tmp_path / "out", to="nanotron", tp=1, weights_only=True, dtype="fp32")
    masters = {key.replace("master/", "model/"): t for key, t in ZERO.truth().items() if key.startswith("master/")}
    assert not differing(exported(tmp_path / "out", tmp_path), masters)
    assert [path.name for path in (tmp_path / "out").iterdir() if path.is_dir()] == ["model"]
    assert config_of(tmp_path / "out")["model"]["dtype"] == "float32"
    assert "model.init_method.path" in result.launch


def test_a_run_folder_stays_one(tmp_path):
    (tmp_path / "run").mkdir()
    ZERO.copy(tmp_path / "run").rename(tmp_path / "run/4")
    (tmp_path / "run/latest.txt").write_text("4\n")
    ckpttool.reshard(tmp_path / "run", tmp_path / "out", dp=3)
    assert (tmp_path / "out/latest.txt").read_text() == "4"
    assert len(list(tmp_path.glob("out/4/optimizer/*.pt"))) == 6
    assert not ckpttool.verify(tmp_path / "out").findings


def test_launch_settings_are_those_of_the_new_config(tmp_path):
    result = ckpttool.reshard(TIED.checkpoint, tmp_path / "out", tp=1, dp=8, zero_stage=1)
    assert result.launch == {
        "parallelism.tp": 1,
        "parallelism.pp": 2,
        "parallelism.dp": 8,
        "parallelism.tp_mode": "ALL_REDUCE",
        "parallelism.tp_linear_async_communication": False,
        "optimizer.zero_stage": 1,
        "tokens.micro_batch_size": 1,
        "tokens.batch_accumulation_per_replica": 3,
        "model.model_config.vocab_size": 68,  # the job asked for 67, and would build 67 rows at TP 1
        "model.make_vocab_size_divisible_by": 1,
    }
    for path, value in result.launch.items():
        found = config_of(tmp_path / "out")
        for key in path.split("."):
            found = found[key]
        assert found == value


def test_the_1f1b_engine_gets_enough_micro_batches(tmp_path):
    source = PIPELINED.copy(tmp_path)
    edit(source / "config.yaml", lambda config: config["parallelism"].update(pp_engine="1f1b"))
    launch = ckpttool.reshard(source, tmp_path / "out", pp=3, dp=12).launch
    assert (launch["tokens.micro_batch_size"], launch["tokens.batch_accumulation_per_replica"]) == (1, 2)


def test_another_global_batch_on_request_keeps_the_counters(tmp_path):
    result = ckpttool.reshard(ZERO.checkpoint, tmp_path / "out", dp=5, settings={"global_batch_size": "30"})
    assert result.launch["tokens.batch_accumulation_per_replica"] == 3
    assert ckpttool.diff(ZERO.checkpoint, tmp_path / "out").equal


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 4}, "2 KV heads do not divide by TP 4; use 1 or 2"),
        ({"pp": 5}, "PP 5 without parameters; use 1, 2, 3 or 4"),
        ({"dp": 5}, "batch of 24 does not divide by DP 5; use 2, 3, 4 or 6"),
        ({"zero_stage": 2}, "use 0 or 1"),
        ({"ep": 2}, "--ep does not apply"),
        ({"settings": {"micro_batch_size": "5"}}, "does not divide the 24 samples"),
        ({"settings": {"rope_interleaved": "false"}}, "always interleaved"),
        ({"tp": 1, "settings": {"vocab_size": "39"}}, "make_vocab_size_divisible_by=2 keeps them, or --allow-loss"),
    ],
)
def test_impossible_requests(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        ckpttool.reshard(PIPELINED.checkpoint, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        ("model_config.json", lambda config: config.update(rope_theta=5e5), "rope_theta 500000"),
        ("model_config.json", lambda config: config.update(z_loss_enabled=True), "z_loss_enabled"),
        ("optimizer/*.pt", lambda saved: saved["param_groups"][1].update(weight_decay=0.0), "one weight_decay"),
        ("config.yaml", lambda c: c["optimizer"]["learning_rate_scheduler"].update(lr_decay_style="1-sqrt"), "1-sqrt"),
    ],
)
def test_what_1_2_cannot_express_is_refused(tmp_path, path, change, message):
    ckpttool.reshard(PIPELINED.checkpoint, tmp_path / "new", settings={"version": "1.5"})
    for seal in tmp_path.glob("new/*ckpttool*"):
        seal.unlink()
    for file in (tmp_path / "new").glob(path):
        edit(file, change)
    with pytest.raises(UsageError, match=message):
        ckpttool.reshard(tmp_path / "new", tmp_path / "old", settings={"version": "1.2"})


def test_qwen2_cannot_become_1_2(tmp_path):
    with pytest.raises(UsageError, match="no Qwen2"):
        ckpttool.reshard(case("nanotron/v15-qwen2-tp2-dp2").checkpoint, tmp_path / "out", settings={"version": "1.2"})


def test_1_5_needs_the_sequence_length(tmp_path):
    source = ZERO.copy(tmp_path)
    (source / "config.yaml").unlink()
    with pytest.raises(UsageError, match="--set sequence_length"):
        ckpttool.reshard(source, tmp_path / "out", settings={"version": "1.5"})
    ckpttool.reshard(source, tmp_path / "out", settings={"version": "1.5", "sequence_length": "10"})
    assert json.loads((tmp_path / "out/checkpoint_metadata.json").read_text())["metas"]["consumed_tokens_total"] == 960


def test_rope_order_moves_q_and_k_rows_of_every_role(tmp_path):
    ckpttool.reshard(PIPELINED.checkpoint, tmp_path / "new", settings={"version": "1.5", "rope_interleaved": "false"})
    assert config_of(tmp_path / "new")["model"]["model_config"]["rope_interleaved"] is False
    got, truth = exported(tmp_path / "new", tmp_path), PIPELINED.truth()
    moved = [key for key in truth if "qkv_proj" in key]
    assert differing(got, truth) == sorted(moved)
    order = [6 * head + row for head in range(4 + 2) for row in (0, 2, 4, 1, 3, 5)] + list(range(36, 48))
    assert all((rows(got[key]) == rows(truth[key])[order]).all() for key in moved)

    ckpttool.reshard(tmp_path / "new", tmp_path / "old", settings={"version": "1.2"})
    assert not differing(described(tmp_path / "old"), described(PIPELINED.checkpoint))


def test_vocabulary_grows_by_zero_rows_and_is_cut_only_on_request(tmp_path):
    result = ckpttool.reshard(PIPELINED.checkpoint, tmp_path / "wide", settings={"make_vocab_size_divisible_by": "8"})
    assert any("48 vocabulary rows" in note for note in result.assumptions)
    got, truth = exported(tmp_path / "wide", tmp_path), PIPELINED.truth()
    tables = [key for key in truth if key.endswith((EMBEDDING, HEAD))]
    assert differing(got, truth) == sorted(tables)
    assert all((rows(got[key])[:40] == rows(truth[key])).all() and not rows(got[key])[40:].any() for key in tables)

    narrow = {"vocab_size": "40", "make_vocab_size_divisible_by": "1"}
    ckpttool.reshard(tmp_path / "wide", tmp_path / "back", settings=narrow, allow_loss=["vocab"])
    assert not differing(described(tmp_path / "back"), described(PIPELINED.checkpoint))


def test_an_unknown_model_changes_only_dp_and_zero(tmp_path):
    source = TIED.copy(tmp_path)
    edit(source / "model_config.json", lambda config: config.pop("is_llama_config"))
    with pytest.raises(UnsupportedError, match="cannot change TP or PP"):
        ckpttool.reshard(source, tmp_path / "out", pp=1)
    ckpttool.reshard(source, tmp_path / "out", dp=3, zero_stage=1)
    ckpttool.reshard(TIED.checkpoint, tmp_path / "known", dp=3, zero_stage=1)
    assert differing(described(tmp_path / "out"), described(tmp_path / "known")) == ["config.yaml", "model_config.json"]


def test_published_weights_reshard(tmp_path):
    source = PIPELINED.copy(tmp_path)
    for part in ("optimizer", "lr_scheduler", "random"):
        shutil.rmtree(source / part)
    ckpttool.reshard(source, tmp_path / "out", tp=1, pp=3)
    weights = {key: tensor for key, tensor in PIPELINED.truth().items() if key.startswith("model/")}
    assert not differing(exported(tmp_path / "out", tmp_path), weights)
    assert not (tmp_path / "out/optimizer").exists()


@pytest.mark.parametrize("masters", [True, False])
def test_a_save_from_before_the_first_step(tmp_path, masters):
    def forget(saved):
        saved.update(state={}, names={})
        if not masters:
            del saved["gradient_accumulator"]

    source = ZERO.copy(tmp_path)
    for path in source.glob("optimizer/*.pt"):
        edit(path, forget)
    assert ckpttool.verify(source).ok
    assert list(ckpttool.open(source).state.parameters) == list(ZERO.facts["adam"])
    ckpttool.reshard(source, tmp_path / "away", tp=1, pp=2, zero_stage=0)
    ckpttool.reshard(tmp_path / "away", tmp_path / "back", **own_topology(ZERO))
    assert not differing(described(tmp_path / "back"), described(source))


def test_a_damaged_random_state_is_not_copied(tmp_path):
    path = next(PIPELINED.copy(tmp_path).glob("random/*"))
    content = bytearray(path.read_bytes())
    content[content.index(b"/data/0") + 200] ^= 1
    path.write_bytes(content)
    with pytest.raises(DamagedError, match=path.name):
        ckpttool.reshard(path.parents[1], tmp_path / "out", dp=2)
    assert not (tmp_path / "out").exists()
