"""transformers judges `--tower` and `--resize-vocab`, and its Trainer resumes a save whose state was edited."""

import json

import pytest

from tests.judges import OUR_PATHS, judge

TOWERS = {
    "Gemma3ForConditionalGeneration": ("Gemma3ForCausalLM", "SiglipVisionModel"),
    "LlavaForConditionalGeneration": ("LlamaForCausalLM", "CLIPVisionModel"),
    "CLIPModel": ("CLIPTextModel", "CLIPVisionModel"),
    "SiglipModel": ("SiglipTextModel", "SiglipVisionModel"),
    "VisionTextDualEncoderModel": ("BertModel", "ViTModel"),
    "Qwen3VLForConditionalGeneration": ("Qwen3VLTextModel", "Qwen3VLVisionModel"),
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return json.loads(judge("torch", "field/chores.py", tmp_path_factory.mktemp("chores"), OUR_PATHS).splitlines()[-1])


@pytest.mark.parametrize("form", ["", "-dcp"])
@pytest.mark.parametrize("model", TOWERS)
def test_a_tower_computes_alone_what_it_did_in_its_model(found, model, form):
    assert [found["towers"][f"{model}{form} {tower}"] for tower in ("text", "vision")] == [
        [kind, True] for kind in TOWERS[model]
    ]


def test_a_vocabulary_is_resized_as_transformers_does_it(found):
    assert len(found["vocabularies"]) == 14
    assert {case: differing for case, differing in found["vocabularies"].items() if differing} == {}


def test_a_trainer_resumes_at_the_edited_step_and_rate(found):
    whole, again, findings = found["trainer"].values()
    assert (list(again), findings) == (["1", "2", "5", "6", "7", "8"], [])
    assert again["5"] == pytest.approx(0.4 * whole["3"])  # the rate that was saved
    assert [again[step] for step in "678"] == pytest.approx([0.4 * whole[step] for step in "678"])
