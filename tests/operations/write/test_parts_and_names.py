"""`--include`, `--exclude`, `--rename` and `--plain`, and the ways to look at one tensor."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpttool
from tests.corpus import FIXTURES, case, exported

ZERO = case("deepspeed/zero2_bf16_dp2")


@pytest.mark.parametrize("name", [ZERO.name, "dcp/fsdp2-dp3", "megatron/v021-llama-tp2-pp2", "hf/llama-sharded"])
def test_masters_and_moments_follow_their_weight(name, tmp_path):
    truth = exported(case(name).checkpoint, tmp_path)
    edits = {"include": "*layers.1.*", "exclude": ["*norm*", "*mlp*"], "rename": r"^\w+\.layers\.(\d)=block\1"}
    kept = {key: own for key, own in truth.items() if ".layers.1." in key and not ("norm" in key or "mlp" in key)}
    expected = {f"{key.partition('/')[0]}/block1{key.partition('.layers.1')[2]}": own for key, own in kept.items()}
    assert exported(case(name).checkpoint, tmp_path, **edits) == expected


@pytest.mark.parametrize("to", ["dcp", "deepspeed"])
def test_a_part_is_a_run_of_its_own(to, tmp_path):
    ckpttool.convert(ZERO.checkpoint, tmp_path / "out", to, dp=2, include="lm_head.*", rename="lm_head=out")
    assert ckpttool.verify(tmp_path / "out", resumable=True).ok
    got, truth = exported(tmp_path / "out", tmp_path), ZERO.truth()
    assert {key.partition("/")[2] for key in got} == {"out.weight"}
    assert got["exp_avg_sq/out.weight"] == truth["exp_avg_sq/lm_head.weight"]


def test_a_tied_weight_inherits_the_state_of_an_owner_that_is_left_out(tmp_path):
    source = case("deepspeed/zero0_bf16_tied_frozen")
    got, truth = exported(source.checkpoint, tmp_path, include="lm_head.weight"), source.truth()
    (owner,) = (key.partition("/")[2] for key in truth if key.startswith("exp_avg/") and "embed" in key)
    assert got == {f"{key.partition('/')[0]}/lm_head.weight": own for key, own in truth.items() if key.endswith(owner)}


def test_a_model_folder_takes_a_part_under_a_config_that_fits(tmp_path):
    llama, config = case("hf/llama-sharded").checkpoint, tmp_path / "config.json"
    config.write_text(json.dumps(json.loads((llama / "config.json").read_text()) | {"num_hidden_layers": 1}))
    ckpttool.convert(llama, tmp_path / "out", "hf", exclude="*.layers.1.*", config=config)
    assert len(load_file(tmp_path / "out/model.safetensors")) == 12 and ckpttool.verify(tmp_path / "out").ok


def test_a_part_keeps_the_topology_and_is_not_called_kept(tmp_path):
    report = ckpttool.convert(ZERO.checkpoint, tmp_path / "out", "deepspeed", rename="lm_head=out")
    assert (str(report.topology), report.resume[ckpttool.Part.OPTIMIZER].note) == ("ZeRO-2, DP 2", "edited")
    assert "renamed: lm_head.weight to out.weight" in report.assumptions


def test_a_quantised_weight_does_not_go_without_its_scale(tmp_path):
    weights = {"a.weight": torch.ones(4, 4).to(torch.float8_e4m3fn), "a.weight_scale": torch.tensor(0.5)}
    save_file(weights | {"b.weight": torch.ones(4)}, source := tmp_path / "fp8.safetensors")
    with pytest.raises(ckpttool.UsageError, match=r"lose their scales, a\.weight_scale"):
        ckpttool.convert(source, tmp_path / "out", "safetensors", include="a.weight")
    ckpttool.convert(source, tmp_path / "out", "safetensors", include="a.weight", dtype="bf16", plain=True)
    assert {name: own.tolist() for name, own in load_file(tmp_path / "out").items()} == {"a.weight": [[0.5] * 4] * 4}


def test_a_part_of_a_trainers_save_verifies(tmp_path):
    ckpttool.convert(FIXTURES / "trainers/trainer/run", tmp_path / "out", "trainer", exclude="*.layers.1.*")
    assert ckpttool.verify(tmp_path / "out", resumable=True).ok


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--rename", r"layers\.\d=layers.0"], "one name"),
        (["--rename", "nowhere=x"], "changes no name"),
        (["--rename", "(=x"], "--rename (=x: missing )"),
        (["--rename", "lm_head"], "PATTERN=REPLACEMENT"),
        (["--include", "lm_head"], "matches no weight"),
        (["--exclude", "*"], "leaves no tensor"),
        (["--plain"], "applies to one file"),
    ],
)
def test_a_slip_is_refused(words, said, tmp_path, run):
    result = run("convert", ZERO.checkpoint, tmp_path / "out", "--to", "dcp", *words)
    assert (result.exit_code, said in result.stderr, (tmp_path / "out").exists()) == (2, True, False), result.output


@pytest.mark.parametrize(("to", "load"), [("torch", torch.load), ("safetensors", load_file)])
def test_torch_loads_a_plain_state_dict(to, load, tmp_path):
    def model():
        tied = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 5))
        tied[2].weight = tied[0].weight
        return tied

    saved, loaded = model(), model()
    torch.save({"model": {f"_orig_mod.{n}": w for n, w in saved.state_dict().items()}, "step": 3}, tmp_path / "run.pt")
    ckpttool.convert(tmp_path / "run.pt", tmp_path / "plain", to, plain=True)
    for state in load(tmp_path / "plain"), ckpttool.open(tmp_path / "run.pt").state_dict():
        (loaded := model()).load_state_dict(state)
        assert all(map(torch.equal, loaded.state_dict().values(), saved.state_dict().values()))
    assert ckpttool.verify(tmp_path / "plain").ok


def test_inspect_shows_a_corner_or_a_value(run):
    weight = ckpttool.open(ZERO.checkpoint)["model/lm_head.weight"].numpy().astype(np.float64)
    shown = json.loads(run("inspect", ZERO.checkpoint, "--show", "lm_head.weight", "--json").stdout)["shown"]
    assert (shown["value"], shown["stats"]["max"]) == (weight[:6, :6].tolist(), weight.max())
    assert len(run("inspect", ZERO.checkpoint, "--show", "exp_avg/model.norm.weight").stdout.splitlines()) == 2
    assert run("inspect", ZERO.checkpoint, "--show", "step").stdout == "3\n"
    assert run("inspect", ZERO.checkpoint, "--show", "parameters.lm_head.weight.betas").stdout == "[0.9, 0.95]\n"
    assert "model/lm_head.weight" in run("inspect", ZERO.checkpoint, "--show", "model/lm_haed.weight").stderr
    assert "try parameters.model.embed_tokens.weight.lr" in run("inspect", ZERO.checkpoint, "--show", "lr").stderr


def test_diff_says_how_far_the_chosen_tensors_have_moved():
    saves = FIXTURES / "spoiled/global_step10", FIXTURES / "spoiled/global_step20"
    report = ckpttool.diff(*saves, tensors="master/lm_head.*")
    a, b = (ckpttool.open(save)["master/lm_head.weight"].numpy().astype(np.float64).ravel() for save in saves)
    ((change,), norm) = report.tensors, np.linalg.norm
    assert (change.relative_l2, change.cosine) == pytest.approx((norm(a - b) / norm(a), a @ b / norm(a) / norm(b)))
    assert report.state == ()
    with pytest.raises(ckpttool.UsageError, match="matches nothing"):
        ckpttool.diff(*saves, tensors="nowhere")


def two_of_a_kind(folder):
    """Writes an encoder and a decoder of one class, and returns the weights of each."""
    ckpttool.convert(case("hf/llama-sharded").checkpoint, folder / "one", "hf")
    config, weights = json.loads((folder / "one/config.json").read_text()), load_file(folder / "one/model.safetensors")
    towers = {"encoder": weights, "decoder": {name: own * 2 for name, own in weights.items()}}
    (pair := folder / "pair").mkdir()
    (pair / "config.json").write_text(json.dumps({"model_type": "encoder-decoder"} | dict.fromkeys(towers, config)))
    both = {f"{tower}.{name}": own for tower, held in towers.items() for name, own in held.items()}
    save_file(both, pair / "model.safetensors", {"format": "pt"})
    return towers


@pytest.mark.parametrize("tower", ["encoder", "decoder"])
def test_a_tower_is_not_taken_for_another_of_its_class(tower, tmp_path):
    expected = two_of_a_kind(tmp_path)[tower]
    ckpttool.convert(tmp_path / "pair", tmp_path / "out", "hf", tower=tower)
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), expected, rtol=0, atol=0)


def test_an_encoder_and_a_decoder_both_state_the_new_vocabulary(tmp_path):
    two_of_a_kind(tmp_path)
    ckpttool.convert(tmp_path / "pair", tmp_path / "out", "hf", resize_vocab=300)
    config, weights = (
        json.loads((tmp_path / "out/config.json").read_text()),
        load_file(tmp_path / "out/model.safetensors"),
    )
    for tower in "encoder", "decoder":
        assert config[tower]["vocab_size"] == len(weights[f"{tower}.model.embed_tokens.weight"]) == 300


def test_a_tower_keeps_its_video_projection_and_names_the_buffers_that_it_lacks(tmp_path):
    (source := tmp_path / "omni").mkdir()
    config = {"model_type": "nemotron_h_omni", "vision_config": {"model_type": "radio"}}
    (source / "config.json").write_text(json.dumps(config))
    names = ["pos_embed", "cls_token.token", "embedder.weight", "video_embedder.weight"]
    names = ["radio_model.summary_idxs", *(f"radio_model.model.patch_generator.{name}" for name in names)]
    tower = {name: torch.full((2, 2), float(at)) for at, name in enumerate(names)}
    save_file({f"vision_model.{name}": own for name, own in tower.items()}, source / "model.safetensors")
    report = ckpttool.convert(source, tmp_path / "out", "hf", tower="vision")
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), tower, rtol=0, atol=0)
    (note,) = (text for text in report.assumptions if "has no" in text)
    assert "input_conditioner.norm_mean, input_conditioner.norm_std;" in note


def test_a_weight_that_every_layer_of_a_tower_lacks_is_named(tmp_path):
    two_of_a_kind(tmp_path)
    weights = load_file(file := tmp_path / "pair/model.safetensors")
    save_file({name.replace("input_layernorm.", "input_layernorm.dense."): own for name, own in weights.items()}, file)
    report = ckpttool.convert(tmp_path / "pair", tmp_path / "out.safetensors", "safetensors", tower="encoder")
    assert any("has no model.layers.#.input_layernorm.weight;" in text for text in report.assumptions)


def test_a_tower_without_a_head_gets_the_bare_class(tmp_path):
    expected = two_of_a_kind(tmp_path)["encoder"]
    weights = load_file(file := tmp_path / "pair/model.safetensors")
    del weights["encoder.lm_head.weight"], expected["lm_head.weight"]
    save_file(weights, file, {"format": "pt"})
    ckpttool.convert(tmp_path / "pair", tmp_path / "out", "hf", tower="encoder")
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == ["LlamaModel"]
    expected = {name.removeprefix("model."): weight for name, weight in expected.items()}
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), expected, rtol=0, atol=0)
