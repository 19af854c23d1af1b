"""Holds ckpttool's towers and resized vocabularies against transformers, and has a Trainer resume an edited save.

    chores.py OUT PATHS

ckpttool is imported from PATHS. It prints what it has found, as JSON.
"""

import json
import os
import sys
from pathlib import Path

import torch
import trainer_job
import transformers
from transformers import AutoConfig

TEXT = trainer_job.SIZES
VISION = {key: trainer_job.VISION[key] for key in trainer_job.VISION if key != "vision_use_head"}
QWEN = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 4, "out_hidden_size": 32, "patch_size": 4}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
WITH_TOWERS = {
    "Gemma3ForConditionalGeneration": trainer_job.CONFIGS["gemma3"],
    "LlavaForConditionalGeneration": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": VISION | {"model_type": "clip_vision_model"},
    },
    "CLIPModel": {"text_config": VISION | {"vocab_size": 96, "eos_token_id": 5}, "vision_config": VISION},
    "SiglipModel": {"text_config": VISION | {"vocab_size": 96}, "vision_config": VISION},
    "VisionTextDualEncoderModel": {
        "text_config": VISION | {"model_type": "bert", "vocab_size": 96},
        "vision_config": VISION | {"model_type": "vit"},
    },
    "Qwen3VLForConditionalGeneration": {
        "text_config": TEXT | ROPE,
        "vision_config": QWEN | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
    },
}
SMALL = {"vocab_size": 96, "d_model": 16, "num_heads": 2, "d_kv": 8, "d_ff": 24, "num_layers": 1}
BART = {"vocab_size": 96, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "max_position_embeddings": 94}
RESIZED = {
    "LlamaForCausalLM": TEXT,
    "Qwen3MoeForCausalLM": trainer_job.CONFIGS["qwen3_moe"] | {"tie_word_embeddings": True},
    "GPT2LMHeadModel": {"vocab_size": 96, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 96},
    "BertForMaskedLM": VISION | {"vocab_size": 96},
    "T5ForConditionalGeneration": SMALL,
    "BartForConditionalGeneration": BART | {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24},
    "Gemma3ForConditionalGeneration": trainer_job.CONFIGS["gemma3"],
}
IDS, PIXELS = torch.arange(6)[None], torch.linspace(-1, 1, 768).view(1, 3, 16, 16)


def saved(name, settings, folder):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**settings)).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(0.1, 0.2)
    model.save_pretrained(folder)
    return model


def loaded(folder):
    kind = getattr(transformers, AutoConfig.from_pretrained(folder).architectures[0])
    model, told = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(told.values()), (folder, told)
    return model


def output_of(module, tower):
    if tower == "text":
        return module(input_ids=IDS)[0]
    if "Qwen" in type(module).__name__:
        return module(PIXELS.view(8, -1), torch.tensor([[2, 2, 2]]))[0]
    return module(pixel_values=PIXELS)[0]


def towers(out):
    """Each tower computes by itself what it did in the whole model."""
    for name, settings in WITH_TOWERS.items():
        whole = saved(name, settings, out / name)
        inner = getattr(whole, "model", whole)
        ckpttool.convert(out / name, out / f"{name}-dcp", "dcp", dp=2)
        for tower, places in {
            "text": "language_model text_model",
            "vision": "vision_tower vision_model visual",
        }.items():
            module = next(getattr(inner, place) for place in places.split() if hasattr(inner, place))
            for source, config in (name, None), (f"{name}-dcp", out / name):
                ckpttool.convert(out / source, folder := out / f"{source}-{tower}", "hf", tower=tower, config=config)
                own, expected = loaded(folder), output_of(module, tower)
                expected = whole.lm_head(expected) if hasattr(own, "lm_head") else expected
                yield f"{source} {tower}", [type(own).__name__, torch.equal(output_of(own, tower), expected)]


def vocabularies(out):
    """transformers draws new rows from a very narrow distribution around the mean."""
    for name, settings in RESIZED.items():
        model = saved(name, settings, source := out / f"{name}-96")
        ckpttool.convert(source, out / f"{name}-101", "hf", resize_vocab=101)
        ckpttool.convert(source, out / f"{name}-90", "hf", resize_vocab=90, allow_loss="vocab")
        for tokens in 101, 90:
            model.resize_token_embeddings(tokens)
            ours, theirs = loaded(out / f"{name}-{tokens}").state_dict(), model.state_dict()
            assert ours.keys() == theirs.keys()
            for bias in (theirs[key] for key in theirs if key.endswith("bias") and theirs[key].shape[-1] == 101):
                bias[..., 96:] = bias[..., :96].mean()  # it pads these in its own way, and we take the mean
            yield f"{name} {tokens}", [k for k in ours if not torch.allclose(ours[k], theirs[k], rtol=0, atol=1e-4)]


def trainer(out):
    """The job's own learning rate stays as it was, so only the checkpoint can lower it."""
    assert trainer_job.run(trainer_job.Job(str(out / "run"), tied="1", save="2"))
    ckpttool.convert(out / "run/checkpoint-2", out / "edited", "trainer", lr=0.004, step=4, resize_vocab=101)
    trainer_job.SIZES["vocab_size"] = 101
    assert trainer_job.run(trainer_job.Job(str(out / "again"), tied="1", resume=str(out / "edited")))
    for run in "run", "again":
        history = json.loads((out / run / "checkpoint-8/trainer_state.json").read_text())["log_history"]
        yield run, {entry["step"]: entry["learning_rate"] for entry in history}
    yield "findings", list(map(str, ckpttool.verify(out / "again/checkpoint-8", resumable=True).findings))
    trainer_job.SIZES["vocab_size"] = 96


if __name__ == "__main__":
    sys.path += sys.argv[2].split(os.pathsep)
    import ckpttool

    found = {"trainer": dict(trainer(Path(sys.argv[1])))}
    with torch.no_grad():
        torch.manual_seed(0)
        found |= {judged.__name__: dict(judged(Path(sys.argv[1]))) for judged in (towers, vocabularies)}
    print(json.dumps(found))
