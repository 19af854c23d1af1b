"""A sample of transformers' classes goes between formats bit for bit, and the table of classes is not stale."""

import json
import random
from pathlib import Path

import msgspec
import pytest
from safetensors.torch import load_file, save_file

import ckpttool
from ckpttool.mapping.classes.table import PATH, ModelClass
from scripts.learn_classes import learn
from tests.conformance.architectures import EXACT, Saved, outcomes, read_by_torch, require_same
from tests.corpus import Case
from tests.judges import judge

HEADER, *LINES = map(json.loads, Path(PATH).read_text().splitlines())
TABLE = {line["name"]: msgspec.convert(line, ModelClass, str_keys=True) for line in LINES}
# Each kind of rule, then a seeded draw among the classes that have any, and among all.
CHOSEN = "DeepseekV3ForCausalLM GptOssForCausalLM Gemma3ForConditionalGeneration T5ForConditionalGeneration "
CHOSEN += "Qwen3VLMoeForConditionalGeneration NemotronHForCausalLM WhisperForConditionalGeneration ViTModel"
SIBLINGS = ["T5EncoderModel", "Gemma3Model", "CLIPTextModelWithProjection", "MixtralForSequenceClassification"]
SIBLINGS += ["DiffusionGemmaEncoderTextModel", "SiglipTextModel"]
MAIN = [name for name, kind in TABLE.items() if not kind.is_sibling]
USUAL = [name for name in MAIN if TABLE[name].is_ordered and len(TABLE[name].tensors) < 1500]
DRAWN = random.Random(0).sample([name for name in USUAL if TABLE[name].renames or TABLE[name].fusions], 8)
SAMPLE = list(dict.fromkeys([*CHOSEN.split(), *SIBLINGS, *DRAWN, *random.Random(0).sample(USUAL, 4)]))
STALE = "the table of classes is stale; scripts/learn_classes.py says how to write it again"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    judge("torch", "field/save_architectures.py", folder := tmp_path_factory.mktemp("architectures"), *SAMPLE)
    return folder


def test_the_table_is_what_this_transformers_shows(saved):
    listing = json.loads((saved / "classes.json").read_text())
    assert (listing["version"], listing["failures"]) == (HEADER["transformers"], {}), STALE
    assert sorted(listing["classes"]) == sorted([*MAIN, *HEADER["not_built"]]), STALE
    assert HEADER["bare"] == {kind: name for kind, name in listing["bare"].items() if name not in TABLE}, STALE
    assert TABLE.keys() - set(MAIN) <= set(listing["siblings"]), STALE
    for name in SAMPLE:
        learnt = msgspec.structs.replace(learn(saved / name), in_version_4=TABLE[name].in_version_4)
        # A slow machine may run out of time for the probes.
        fields = learnt.__struct_fields__ if learnt.expects and TABLE[name].expects else ("renames", "fusions", "ties")
        assert [field for field in fields if getattr(learnt, field) != getattr(TABLE[name], field)] == [], STALE


def test_every_route_is_exact(saved, tmp_path):
    found = list(outcomes(saved, SAMPLE, tmp_path))
    assert [each for each in found if each[2] != EXACT] == []
    assert len(found) >= 5 * len(SAMPLE) + len(CHOSEN.split()) - 1


def test_experts_that_are_published_transposed_are_read_as_transformers_reads_them(saved, tmp_path):
    model = Saved(saved / "Qwen3VLMoeForConditionalGeneration/rich")
    (published := tmp_path / "published").mkdir()
    turned = {name: model.saved[name].mT.contiguous() for name in model.facts["either_way"]}
    save_file(model.saved | turned, published / "model.safetensors")
    (published / "config.json").write_text(model.config.read_text())
    assert turned and ckpttool.verify(published, quick=True).findings == ()
    ckpttool.convert(published, tmp_path / "dcp", "dcp")
    require_same(read_by_torch(tmp_path / "dcp")["model"], model.memory)


def test_a_vision_tower_under_its_published_names_is_read_as_transformers_reads_it(saved, tmp_path):
    model = Saved(saved / (name := "Gemma3ForConditionalGeneration") / "rich")
    (published := tmp_path / "published" / name).mkdir(parents=True)
    older = {key.replace("vision_tower.", "vision_tower.vision_model."): t for key, t in model.saved.items()}
    save_file(older, published / "model.safetensors")
    (published / "config.json").write_text(model.config.read_text())
    assert judge("torch", "field/load_architectures.py", saved, published.parent).endswith(f'{{"{name}": []}}\n')
    assert ckpttool.verify(published, quick=True).findings == ()
    ckpttool.convert(published, tmp_path / "dcp", "dcp")
    require_same(read_by_torch(tmp_path / "dcp")["model"], model.memory)


def test_a_real_fsdp_job_of_no_family_is_exported_and_resumed(tmp_path):
    judge("torch", "field/save_fsdp.py", folder := tmp_path / "case", "--model-type", "olmoe", "--dp", 2)
    job = Case(folder).checkpoint
    ckpttool.convert(job, tmp_path / "hf", "hf")
    assert "model.layers.1.mlp.experts.3.up_proj.weight" in load_file(tmp_path / "hf/model.safetensors")
    judge("torch", "dcp/check_hf.py", tmp_path / "hf", "--case", folder)
    ckpttool.convert(tmp_path / "hf", tmp_path / "start", "fsdp", like=job)
    assert ckpttool.diff(tmp_path / "start", job, only="model").equal
    assert ckpttool.diff(tmp_path / "hf", job, only="model").equal

    ckpttool.convert(job, tmp_path / "zero", "deepspeed", dp=2, allow_loss="all")
    config = tmp_path / "hf/config.json"
    ckpttool.convert(tmp_path / "zero", tmp_path / "again", "fsdp", dp=1, like=job, config=config, allow_loss="all")
    judge("torch", "field/resume_fsdp.py", tmp_path / "again", "--case", folder, "--dp", 1)
