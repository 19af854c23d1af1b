"""Models of no family: those in the table of classes, those that it lacks, and those with code of their own."""

import json
import random
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ckpttool
from ckpttool.mapping.classes.braces import braced, expanded
from ckpttool.mapping.classes.expectations import Expected
from ckpttool.mapping.classes.table import class_of, classes_with
from tests.corpus import FIXTURES, case

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

# Qwen3-MoE's tensors are also those of a Mellum, which is of no family.
SOURCE = case("hf/qwen3-moe").checkpoint
CONFIG = json.loads((SOURCE / "config.json").read_text()) | {"model_type": "mellum", "architectures": None}
FUSED = "model.layers.0.mlp.experts.gate_up_proj"


def weights_of(folder):
    return {name: weight for file in folder.glob("*.safetensors") for name, weight in load_file(file).items()}


SAVED, HELD = weights_of(SOURCE), weights_of(case("hf/qwen3-moe-fused").checkpoint)


def folder(path, weights=None, **settings):
    path.mkdir()
    (path / "config.json").write_text(json.dumps(CONFIG | settings))
    if weights:
        save_file(weights, path / "model.safetensors")
    return path


def export(tmp_path, weights=HELD, **settings):
    dcp.save({"model": weights}, checkpoint_id=tmp_path / "job", no_dist=True)
    described = tmp_path / "config" if (tmp_path / "config").exists() else folder(tmp_path / "config", **settings)
    report = ckpttool.convert(tmp_path / "job", tmp_path / "out", "hf", config=described / "config.json")
    return weights_of(tmp_path / "out"), " ".join(report.assumptions)


def test_braces_give_back_any_names():
    draw = random.Random(0)
    for _ in range(200):
        names = sorted({".".join(draw.choices("ab#", k=3)) for _ in range(draw.randrange(12))})
        assert expanded(braced(names)) == names


def test_at_least_95_percent_of_the_classes_convert():
    refusals = [kind.refusal for kind in classes_with([])]
    assert sum(map(bool, refusals)) < 0.05 * len(refusals)


def test_a_job_within_a_module_of_its_own_is_saved_as_its_class_is(tmp_path):
    made, told = export(tmp_path, {f"net._orig_mod.{name}": weight for name, weight in HELD.items()})
    assert made.keys() == SAVED.keys() and "as transformers saves a MellumForCausalLM" in told
    assert made["model.layers.0.mlp.experts.1.up_proj.weight"].equal(HELD[FUSED][1].chunk(2)[1])


def test_a_type_that_the_table_lacks_keeps_its_names(tmp_path):
    made, told = export(tmp_path, model_type="of_tomorrow")
    assert made.keys() == HELD.keys() and told.count("lacks this of_tomorrow, so tensors keep their names") == 1


def test_a_class_with_another_head_is_saved_as_its_type_is(tmp_path):
    weights = {name.replace("lm_head", "score"): weight for name, weight in HELD.items()}
    made, told = export(tmp_path, weights, architectures=["MellumForSequenceClassification"])
    assert made.keys() ^ SAVED.keys() == {"score.weight", "lm_head.weight"} and "lacks this MellumForSequence" in told


def test_the_names_of_older_releases_are_read(tmp_path):
    """Published files may also leave out the outermost module."""
    source = folder(
        tmp_path / "in",
        {f"embeddings.{end}": torch.ones(4) for end in ("LayerNorm.gamma", "word_embeddings.weight")},
        model_type="bert",
    )
    ckpttool.convert(source, tmp_path / "out", "dcp")
    assert (
        "model.bert.embeddings.LayerNorm.weight"
        in dcp.FileSystemReader(tmp_path / "out").read_metadata().state_dict_metadata
    )


def test_any_one_of_the_tied_weights_is_enough():
    kind, names = class_of({"model_type": "bart", "architectures": ["BartForConditionalGeneration"]}), {}
    for name in (template.replace("#", "0") for template in kind.templates):
        if not name.endswith(("shared.weight", "encoder.embed_tokens.weight", "lm_head.weight")):
            names[name] = None
    assert list(Expected(kind, {}, names).lacking()) == []
    del names["model.decoder.embed_tokens.weight"]
    assert "model.encoder.embed_tokens.weight" in Expected(kind, {}, names).lacking()


@pytest.mark.parametrize("model_type", ["levit", "of_tomorrow"])
def test_a_module_of_the_model_is_not_taken_for_a_wrapper(model_type, tmp_path):
    names = [f"encoder.stages.0.layers.0.{inner}attention_biases" for inner in ("", "module.")]
    made, _ = export(tmp_path, {f"module._orig_mod.{name}": torch.ones(2) for name in names}, model_type=model_type)
    assert sorted(made) == names


def test_a_model_with_its_own_code_keeps_its_names_and_its_code(tmp_path):
    own = folder(tmp_path / "config", auto_map={"AutoModelForCausalLM": "net.Net"})
    (own / "net.py").write_text("from .layers import Block\n")
    (own / "layers.py").write_text("class Block: ...\n")
    made, told = export(tmp_path)
    assert made.keys() == HELD.keys() and "code of its own" in told
    ckpttool.convert(tmp_path / "out", tmp_path / "again", "hf", dtype="bf16")
    assert {file.name for file in (tmp_path / "again").glob("*.py")} == {"net.py", "layers.py"}


@pytest.mark.parametrize(
    ("lost", "settings", "cause"),
    [
        ("", {"model_type": "t5"}, "T5ForConditionalGeneration, which has no"),
        ("", {"num_hidden_layers": 3}, "3 of model.layers, and the source has 2"),
        ("", {"moe_intermediate_size": 8}, "whose model.layers.0.mlp.experts"),
        ("", {"model_type": "zamba2"}, "Zamba2ForCausalLM"),
        ("lm_head.weight", {}, "lacks its lm_head.weight"),
        ("model.layers.1.self_attn.k_proj.weight", {}, "lacks its model.layers.1.self_attn.k_proj.weight"),
    ],
)
def test_a_config_of_another_model_is_refused(lost, settings, cause, tmp_path):
    with pytest.raises(ckpttool.CkpttoolError, match=cause):
        export(tmp_path, {name: weight for name, weight in HELD.items() if name != lost}, **settings)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("is_equal", [True, False])
def test_a_tied_head_is_left_out_only_if_it_equals_the_embedding(is_equal, tmp_path):
    head = {"lm_head.weight": HELD["model.embed_tokens.weight"].clone()} if is_equal else {}
    made, _ = export(tmp_path, HELD | head, tie_word_embeddings=True)
    assert ("lm_head.weight" in made) != is_equal


def test_a_class_without_rules_is_refused_by_name_but_for_a_copy(tmp_path):
    source = folder(tmp_path / "in", SAVED, model_type="zamba2", num_hidden_layers=None)
    with pytest.raises(ckpttool.UnsupportedError, match="Zamba2ForCausalLM cannot be converted"):
        ckpttool.convert(source, tmp_path / "out", "dcp")
    ckpttool.convert(source, tmp_path / "out", "hf")
    assert weights_of(tmp_path / "out").keys() == SAVED.keys()


def test_an_expert_that_is_lost_is_named(tmp_path):
    lost = "model.layers.0.mlp.experts.1.up_proj.weight"
    source = folder(tmp_path / "in", {name: weight for name, weight in SAVED.items() if name != lost})
    with pytest.raises(ckpttool.CkpttoolError, match=lost):
        ckpttool.convert(source, tmp_path / "out", "dcp")


def test_like_shows_that_a_job_holds_its_experts_apart(tmp_path):
    source = folder(tmp_path / "in", SAVED)
    dcp.save(
        {"model": {n: torch.zeros_like(w) for n, w in SAVED.items()}}, checkpoint_id=tmp_path / "job", no_dist=True
    )
    ckpttool.convert(source, tmp_path / "out", "dcp", like=tmp_path / "job")
    dcp.load(state := {"model": {n: torch.zeros_like(w) for n, w in SAVED.items()}}, checkpoint_id=tmp_path / "out")
    assert all(weight.equal(SAVED[name]) for name, weight in state["model"].items())


def test_diff_relates_the_files_to_the_state_dict(tmp_path):
    ckpttool.convert(source := folder(tmp_path / "in", SAVED), tmp_path / "out", "dcp")
    assert ckpttool.diff(source, tmp_path / "out", only="model").equal


@pytest.mark.parametrize(
    ("model_type", "block", "ends"),
    [
        ("gpt_neox", "gpt_neox.layers.0.attention", ("query_key_value", "dense")),
        ("deepseek_v3", "model.layers.0.self_attn", ("q_b_proj", "o_proj")),
    ],
)
def test_tp_follows_the_plan_of_the_class(model_type, block, ends, tmp_path):
    """BERT has no plan."""
    names = [f"{block}.{end}.weight" for end in ends]
    source = folder(tmp_path / "in", {name: torch.ones(8, 8) for name in names}, model_type=model_type)
    ckpttool.convert(source, tmp_path / "out", "dcp", tp=2)
    index = dcp.FileSystemReader(tmp_path / "out").read_metadata().state_dict_metadata
    assert [tuple(index[f"model.{name}"].chunks[0].sizes) for name in names] == [(4, 8), (8, 4)]
    other = folder(tmp_path / "bert", {"bert.pooler.dense.weight": torch.ones(8, 8)}, model_type="bert")
    with pytest.raises(ckpttool.UsageError, match="whose class has a plan"):
        ckpttool.convert(other, tmp_path / "refused", "dcp", tp=2)


def test_autotp_is_refused_a_class_whose_plan_it_rejects(tmp_path):
    weights = {"model.layers.0.self_attn.qkv_proj.weight": torch.ones(12, 4)}
    source = folder(tmp_path / "in", weights, model_type="phi3")
    with pytest.raises(ckpttool.UnsupportedError, match="rejects the tp_plan of Phi3ForCausalLM"):
        ckpttool.convert(source, tmp_path / "out", "deepspeed", tp=2)


def test_autotp_gets_the_plan_of_the_class_from_a_model_folder(tmp_path):
    ckpttool.convert(SOURCE, tmp_path / "out", "deepspeed", tp=2)
    saved = torch.load(next((tmp_path / "out").glob("*/mp_rank_01_model_states.pt")), weights_only=False)["module"]
    rows, columns = HELD[queries := "model.layers.0.self_attn.q_proj.weight"].shape
    assert (saved[queries].shape, saved[FUSED].shape) == ((rows // 2, columns), HELD[FUSED].shape)


def sharded_folder(path, weights):
    """Each file lists its tensors alphabetically, and the whole is in no order."""
    folder(path)
    names = sorted(weights)
    files = {"a.safetensors": names[1::2], "b.safetensors": names[::2]}
    for file, own in files.items():
        save_file({name: weights[name] for name in own}, path / file)
    weight_map = {name: file for file, own in files.items() for name in own}
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return path


@pytest.mark.parametrize("name", ["gemma3", "gpt-oss", "nemotron-h"])
def test_zero_3_gets_the_parameters_of_the_class_in_its_order(name, tmp_path):
    model = FIXTURES / "families" / name / "model"
    source = sharded_folder(tmp_path / "in", weights_of(model))
    shutil.copy(model / "config.json", source)
    ckpttool.convert(source, tmp_path / "out", "deepspeed", zero_stage=3, settings={"param_groups": "one"})
    saved = torch.load(next((tmp_path / "out").glob("*/*model_states.pt")), weights_only=False)
    order = json.loads(safe_open(model.with_name("truth.safetensors"), "pt").metadata()["order"])
    assert [list(group) for group in saved["param_shapes"]] == [list(order)]


def test_zero_3_is_refused_an_order_that_the_class_contradicts(tmp_path):
    source = sharded_folder(tmp_path / "in", HELD | {"value_head.weight": torch.ones(1, 4)})
    with pytest.raises(ckpttool.UsageError, match="in another order than its class"):
        ckpttool.convert(source, tmp_path / "out", "deepspeed", zero_stage=3)


@pytest.mark.parametrize(("said", "is_healthy"), [({}, True), ({"tie_word_embeddings": False}, False)])
def test_t5_ties_its_head_unless_the_config_says_otherwise(said, is_healthy, tmp_path):
    config = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "vocab_size": 8}
    save_file({"shared.weight": torch.rand(8, 4)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config | said))
    named = {key for finding in ckpttool.verify(tmp_path, quick=True).findings for key in finding.tensors}
    assert ("model/lm_head.weight" not in named) == is_healthy


def plain(source, tmp_path):
    assert ckpttool.verify(source).findings == ()
    ckpttool.convert(source, tmp_path / "plain.pt", "torch", plain=True)
    return torch.load(tmp_path / "plain.pt")


def only_a_type(path, model_type, name, weights, **settings):
    (folder(path, weights) / "config.json").write_text(
        json.dumps({"model_type": model_type, "architectures": [name], **settings})
    )
    return path


def tensors_of(model_type, name):
    templates = expanded(class_of({"model_type": model_type, "architectures": [name]}).tensors)
    return {template.replace("#", "0"): torch.rand(4, 4) for template in templates}


@pytest.mark.parametrize(
    ("model_type", "whole", "part"),
    [("deberta-v2", "DebertaV2ForMaskedLM", "DebertaV2Model"), ("xlm", "XLMWithLMHeadModel", "XLMModel")],
)
def test_a_model_without_a_head_is_not_asked_for_one(model_type, whole, part, tmp_path):
    prefix, held = f"{class_of({'model_type': model_type}).prefix}.", tensors_of(model_type, whole)
    bare = {name.removeprefix(prefix): weight for name, weight in held.items() if name.startswith(prefix)}
    assert plain(only_a_type(tmp_path / "bare", model_type, part, bare), tmp_path).keys() == bare.keys()


def test_a_family_gives_no_head_to_a_model_without_one(tmp_path):
    whole = case("hf/gpt2").checkpoint
    bare = {name.removeprefix("transformer."): weight for name, weight in weights_of(whole).items()}
    settings = json.loads((whole / "config.json").read_text()) | {"architectures": ["GPT2Model"]}
    source = only_a_type(tmp_path / "bare", name="GPT2Model", weights=bare, **settings)
    torch.testing.assert_close(plain(source, tmp_path), bare, rtol=0, atol=0)


def test_a_head_is_tied_to_the_decoder_where_the_encoder_has_its_own_embedding(tmp_path):
    saved = tensors_of("marian", "MarianMTModel") | {"model.decoder.embed_tokens.weight": torch.rand(6, 4)}
    del saved["lm_head.weight"], saved["model.shared.weight"]
    source = only_a_type(tmp_path / "mt", "marian", "MarianMTModel", saved, share_encoder_decoder_embeddings=False)
    held = saved | {"lm_head.weight": saved["model.decoder.embed_tokens.weight"]}
    torch.testing.assert_close(plain(source, tmp_path), held, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["BartModel", "BartForConditionalGeneration"])
def test_a_job_may_keep_the_config_of_the_model_that_it_put_a_head_on(name):
    assert class_of({"model_type": "bart", "architectures": ["BartModel"]}, tensors_of("bart", name)).name == name


def test_a_class_that_the_table_lacks_is_named_and_its_layers_are_still_judged(tmp_path):
    weights = {name.replace("lm_head", "value"): weight for name, weight in SAVED.items()}
    source = folder(tmp_path / "own", weights, architectures=["MyCritic"])
    report = ckpttool.convert(source, tmp_path / "dcp", "dcp")
    assert "lacks this MyCritic, so it follows a MellumForCausalLM's rules" in " ".join(report.assumptions)
    save_file({name: own for name, own in weights.items() if "k_proj" not in name}, source / "model.safetensors")
    assert [finding.code for finding in ckpttool.verify(source).findings] == [ckpttool.Code.CONFIG_TENSOR_MISSING]
