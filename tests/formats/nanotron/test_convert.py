"""nanotron to and from other formats. `conformance/test_cross.py` has the real frameworks judge the same paths."""

import json

import numpy as np
import pytest
import yaml

import ckpttool
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.discovery.locate import locate
from ckpttool.formats.base import ReadOptions
from ckpttool.formats.nanotron.convert import translator as neutral
from ckpttool.training.schedules import Schedule
from tests.corpus import case, differing, each, exported, healthy_cases, raw_tensors
from tests.formats.nanotron.files import described, edit

pytestmark = pytest.mark.slow

PIPELINED, TIED = case("nanotron/v12-tp2-pp2"), case("nanotron/v12-tied-tp2-pp2")
LLAMA, MEGATRON, DCP = (
    case("hf/llama-sharded"),
    case("megatron/v021-tied-pp2-dp2-fully-reshardable"),
    case("dcp/fsdp2-dp3"),
)
OLD = {"version": "1.2"}


def json_of(path):
    return json.loads(path.read_text())


@pytest.fixture
def dcp_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DCP.facts["model"] | {"model_type": "llama"}))
    return tmp_path / "config.json"


def test_interleaved_q_and_k_rows_are_exported_in_halves(tmp_path):
    ckpttool.convert(PIPELINED.checkpoint, tmp_path / "hf", to="hf")
    got = raw_tensors(tmp_path / "hf/model.safetensors")
    fused = np.frombuffer(PIPELINED.truth()["model/model.decoder.1.pp_block.attn.qkv_proj.weight"][2], np.uint16)
    heads = fused.reshape(8, 6, 24)
    halves = heads[:, [0, 2, 4, 1, 3, 5]]
    for part, rows in (("q", halves[:4]), ("k", halves[4:6]), ("v", heads[6:])):
        assert got[f"model.layers.1.self_attn.{part}_proj.weight"][2] == rows.tobytes()
    assert json_of(tmp_path / "hf/config.json")["rope_theta"] == 10000


@each(healthy_cases("nanotron"))
def test_weights_by_way_of_hugging_face_give_the_files_that_nanotron_wrote(case, tmp_path):
    topology = {axis: case.facts["topology"][axis] for axis in ("tp", "pp", "dp")}
    ckpttool.convert(case.checkpoint, tmp_path / "hf", to="hf")
    result = ckpttool.convert(tmp_path / "hf", tmp_path / "back", to="nanotron", like=case.checkpoint, **topology)
    assert "model.init_method.path" in result.launch
    got, native = described(tmp_path / "back"), described(case.checkpoint)
    assert not [path for path in differing(got, native) if path.startswith("model")]
    assert not ckpttool.verify(tmp_path / "back").findings


@each(healthy_cases("nanotron"))
def test_a_whole_run_by_way_of_the_neutral_form_gives_the_same_optimizer_and_scheduler(case, tmp_path):
    topology = {axis: case.facts["topology"][axis] for axis in ("tp", "pp", "dp")}
    ckpttool.convert(case.checkpoint, tmp_path / "all.safetensors", to="safetensors")
    options = {"like": case.checkpoint, "zero_stage": case.facts["settings"]["zero"], **topology}
    ckpttool.convert(tmp_path / "all.safetensors", tmp_path / "back", to="nanotron", **options)
    got, native = described(tmp_path / "back/4"), described(case.checkpoint)
    assert not [path for path in differing(got, native) if path.startswith(("model", "optimizer", "lr_scheduler"))]
    assert got["checkpoint_metadata.json"]["metas"]["consumed_train_samples"] == 96


@pytest.mark.parametrize("name", ["llama-sharded", "llama-tied-bin", "qwen2-tied-bf16"])
def test_hugging_face_and_back(name, tmp_path):
    source = case(f"hf/{name}")
    ckpttool.convert(source.checkpoint, tmp_path / "nanotron", to="nanotron", pp=2)
    config = json_of(tmp_path / "nanotron/model_config.json")
    assert config["is_qwen2_config" if "qwen2" in name else "is_llama_config"] and not config["rope_interleaved"]
    assert json_of(tmp_path / "nanotron/checkpoint_metadata.json")["version"] == "1.5"
    ckpttool.convert(tmp_path / "nanotron", tmp_path / "back", to="hf")
    assert not differing(exported(tmp_path / "back", tmp_path), source.truth())


@pytest.mark.parametrize(
    ("name", "word"), [("gpt2", "rotary"), ("qwen3", "q_norm|k_norm|head_dim"), ("mixtral", "routing")]
)
def test_families_that_nanotron_lacks(name, word, tmp_path):
    with pytest.raises(UnsupportedError, match=word):
        ckpttool.convert(case(f"hf/{name}").checkpoint, tmp_path / "out", to="nanotron")


def test_rope_scaling_is_refused_since_nanotron_would_ignore_it(tmp_path):
    source = LLAMA.copy(tmp_path)
    edit(source / "config.json", lambda config: config["rope_parameters"].update(rope_type="linear", factor=2.0))
    with pytest.raises(UnsupportedError, match="rope_scaling"):
        ckpttool.convert(source, tmp_path / "out", to="nanotron")


def test_a_stored_rope_scaling_is_not_exported(tmp_path):
    source = PIPELINED.copy(tmp_path)
    edit(source / "model_config.json", lambda config: config.update(rope_scaling={"type": "linear", "factor": 2.0}))
    ckpttool.convert(source, tmp_path / "hf", to="hf")
    assert "linear" not in (tmp_path / "hf/config.json").read_text()


def test_the_schedule_in_neutral_terms():
    cosine, level_at_first = (neutral.counters_of(locate(c.checkpoint).read(ReadOptions())) for c in (TIED, PIPELINED))
    assert cosine.schedule == Schedule(4, 0.02, 0.002, 2, 10, "cosine", cosine.schedule.torch_state)
    assert (cosine.consumed_samples, cosine.global_batch, cosine.sequence_length) == (96, 24, 16)
    assert (level_at_first.schedule.position, level_at_first.schedule.decay) == (4, None)


def test_a_megatron_run_keeps_its_counters_decays_and_schedule(tmp_path):
    result = ckpttool.convert(MEGATRON.checkpoint, tmp_path / "out", to="nanotron", tp=2, dp=3)
    assert not ckpttool.verify(tmp_path / "out", resumable=True).findings
    state = ckpttool.open(tmp_path / "out").state
    assert (state.step, state.consumed_samples, state.scheduler["last_epoch"]) == (3, 36, 3)
    decays = {("norm" in name, own.settings["weight_decay"], own.step) for name, own in state.parameters.items()}
    assert decays == {(True, 0.0, 3), (False, 0.1, 3)}
    config = yaml.safe_load((tmp_path / "out/3/config.yaml").read_text())
    assert config["optimizer"]["learning_rate_scheduler"] == {
        "learning_rate": 0.01,
        "min_decay_lr": 0.001,
        "lr_warmup_steps": 2,
        "lr_warmup_style": "linear",
        "lr_decay_steps": 18,
        "lr_decay_style": "cosine",
    }
    assert result.launch["tokens.micro_batch_size"] * result.launch["tokens.batch_accumulation_per_replica"] == 4


def test_1_2_needs_one_weight_decay(tmp_path):
    with pytest.raises(UsageError, match="--set weight_decay"):
        ckpttool.convert(MEGATRON.checkpoint, tmp_path / "out", to="nanotron", settings=OLD)
    result = ckpttool.convert(
        MEGATRON.checkpoint, tmp_path / "out", to="nanotron", settings=OLD | {"weight_decay": 0.1}
    )
    assert any("all parameters decay by 0.1" in note for note in result.assumptions)


def test_float32_weights_become_the_masters(dcp_config, tmp_path):
    settings = {"global_batch_size": 12}
    ckpttool.convert(DCP.checkpoint, tmp_path / "out", to="nanotron", config=dcp_config, settings=settings)
    got, name = exported(tmp_path / "out", tmp_path), "model.decoder.1.pp_block.mlp.down_proj.weight"
    assert got[f"master/{name}"] == DCP.truth()["model/model.layers.1.mlp.down_proj.weight"]
    assert got[f"model/{name}"][0] == "BF16"
    assert ckpttool.open(tmp_path / "out").state.consumed_samples == 36


def test_like_must_hold_the_same_model(dcp_config, tmp_path):
    with pytest.raises(UsageError, match="another model"):
        ckpttool.convert(DCP.checkpoint, tmp_path / "out", to="nanotron", config=dcp_config, like=PIPELINED.checkpoint)
