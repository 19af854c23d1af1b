"""Tiny transformers models of the families that list their blocks.

    family_models.py make FOLDER [NAME ...]    saves each as FOLDER/NAME/model, with its logits and module order
    family_models.py check JOBS.json           loads each {"checkpoint", "truth"} strictly, and compares its logits

transformers builds no MTP layers. They are made here from one of its decoder layers, as DeepSeek-V3's paper has them,
and added to the files under the names of the published models.
"""

import copy
import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

TEXT = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "head_dim": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "pad_token_id": None,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8, "rope_theta": 100.0}
SIGMOID = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 6, "routed_scaling_factor": 2.5}
LATENT = {
    **{key: value for key, value in TEXT.items() if key != "head_dim"},
    **SIGMOID,
    "num_key_value_heads": 4,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 5,
    "first_k_dense_replace": 1,
    "n_group": 2,
    "topk_group": 1,
}
DELTA = {
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 4,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 6,
    "layer_types": ["linear_attention", "full_attention"],
    "partial_rotary_factor": 0.75,
}
SOFTMAX = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 6,
    "shared_expert_intermediate_size": 10,
}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
VISION = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_heads": 4,
    "patch_size": 2,
    "out_hidden_size": 16,
    "num_position_embeddings": 9,
}
TOKENS = {"image_token_id": 60, "video_token_id": 61, "vision_start_token_id": 62, "vision_end_token_id": 63}
EAGER = {"experts_implementation": "eager"}  # the grouped kernel takes only aligned widths


def seeing(text, sections, **vision):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    return {"text_config": {**text, "rope_parameters": rope}, "vision_config": VISION | vision, **TOKENS}


GEMMA = TEXT | WINDOWS | {"query_pre_attn_scalar": 5, "rope_theta": 300.0, "rope_local_base_freq": 20.0}
GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
SIGLIP = {"hidden_size": 12, "intermediate_size": 10, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP |= {"image_size": 8, "patch_size": 2, "vision_use_head": False}
GEMMA_TOKENS = {"image_token_index": 60, "boi_token_index": 62, "eoi_token_index": 63, "mm_tokens_per_image": 4}

# By name: the model type, its config, and where its files keep an MTP layer.
MODELS = {
    "deepseek-v3": (
        "deepseek_v3",
        LATENT | {"q_lora_rank": 10, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.8}},
        "after",
    ),
    "deepseek-v3-direct": ("deepseek_v3", LATENT | {"q_lora_rank": None, "n_group": 1, "n_shared_experts": 2}, None),
    "glm4-moe": ("glm4_moe", TEXT | SIGMOID | {"use_qk_norm": True, "attention_bias": True}, "after"),
    "gpt-oss": (
        "gpt_oss",
        TEXT
        | WINDOWS
        | {"intermediate_size": 6, "num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 0.7}
        | {"rope_parameters": YARN | {"truncate": False}},
        None,
    ),
    "qwen3-next": ("qwen3_next", TEXT | DELTA | SOFTMAX, "apart"),
    "qwen3.5": ("qwen3_5_text", TEXT | DELTA | {"tie_word_embeddings": True}, None),
    "qwen3.5-moe": ("qwen3_5_moe_text", TEXT | DELTA | SOFTMAX, None),
    "qwen3.5-vl": ("qwen3_5", seeing(TEXT | DELTA, [1, 1, 1]), None),
    "qwen3.5-moe-vl": ("qwen3_5_moe", seeing(TEXT | DELTA | SOFTMAX, [1, 1, 1]), "apart"),
    "nemotron-h": (
        "nemotron_h",
        TEXT
        | SIGMOID
        | {"num_hidden_layers": 4, "hybrid_override_pattern": "M-*E", "moe_shared_expert_intermediate_size": 10}
        | {"mamba_num_heads": 4, "mamba_head_dim": 6, "n_groups": 2, "ssm_state_size": 5},
        None,
    ),
    "gemma3": ("gemma3_text", GEMMA, None),
    "gemma3-vl": ("gemma3", {"text_config": GEMMA, "vision_config": SIGLIP, **GEMMA_TOKENS}, None),
    "qwen3-vl-moe": ("qwen3_vl_moe", seeing(TEXT | SOFTMAX, [2, 1, 1], deepstack_visual_indexes=[1]), None),
    "qwen3-vl": ("qwen3_vl", seeing(TEXT, [2, 1, 1], deepstack_visual_indexes=[0, 1]), None),
}
MTP_NAMES = {
    "after": (
        "model.layers.2.enorm",
        "model.layers.2.hnorm",
        "model.layers.2.eh_proj",
        "model.layers.2.shared_head.norm",
    ),
    "apart": ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"),
}


def auto_class(config):
    sees = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def randomized(module):
    """Every value matters: no norm is at its start, and no bias is zero."""
    for name, tensor in module.state_dict().items():
        is_plain_norm = "norm" in name and bool((tensor == 1).all())
        tensor.copy_(0.3 * torch.randn_like(tensor) + is_plain_norm)
    return module.eval()


def probe(model):
    inputs = {"input_ids": torch.randint(60, (1, 16))}
    if model.config.model_type == "gemma3":
        inputs["input_ids"][0, 2:8] = torch.tensor([62, *[60] * 4, 63])
        inputs["pixel_values"] = torch.randn(1, 3, 8, 8)
    elif hasattr(model.config, "vision_config"):
        inputs["input_ids"][0, 2:10] = torch.tensor([62, *[60] * 6, 63])
        inputs |= {"pixel_values": torch.randn(24, 24), "image_grid_thw": torch.tensor([[1, 4, 6]])}
    return inputs


def logits_of(model, inputs):
    key = "mm_token_type_ids" if "image_grid_thw" in inputs else "token_type_ids"
    kinds = {key: (inputs["input_ids"] == 60).int()} if "pixel_values" in inputs else {}
    return model(**inputs, **kinds, use_cache=False).logits


def with_mtp(model, folder, place, tokens):
    """Adds a layer to the files, and returns its logits for all but the last position."""
    first, config = model.get_decoder(), copy.deepcopy(model.config.get_text_config())
    deeper = transformers.AutoModelForCausalLM.from_config(config, **EAGER)
    norms = [randomized(torch.nn.ModuleDict({"norm": copy.deepcopy(deeper.model.norm)})).norm for _ in range(2)]
    projection, deeper = 0.3 * torch.randn(16, 32), randomized(deeper)
    # The last layer of a second model serves as the MTP layer, and its final norm as that of the MTP block.
    deeper.model.layers[0].forward = lambda hidden, *_, **__: hidden
    hidden, following = first(tokens).last_hidden_state, first.embed_tokens(tokens.roll(-1, 1))
    mixed = torch.cat([norms[0](following), norms[1](hidden)], -1) @ projection.T
    logits = model.lm_head(deeper.model(inputs_embeds=mixed, use_cache=False).last_hidden_state)

    with tempfile.TemporaryDirectory() as scratch:
        deeper.save_pretrained(scratch)
        saved = load_file(f"{scratch}/model.safetensors")
    prefix = "model.layers.2." if place == "after" else "mtp.layers.0."
    tensors = load_file(folder / "model.safetensors")
    tensors |= {prefix + name.partition("layers.1.")[2]: t for name, t in saved.items() if "layers.1." in name}
    own = (norms[0].weight, norms[1].weight, projection, deeper.model.norm.weight)
    tensors |= {f"{name}.weight": tensor for name, tensor in zip(MTP_NAMES[place], own, strict=True)}
    if place == "after":
        tensors[f"{prefix}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        tensors[f"{prefix}shared_head.head.weight"] = tensors["lm_head.weight"]
    save_file({name: t.detach().clone() for name, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    return logits[:, :-1].contiguous()


def make(root, name):
    model_type, settings, mtp = MODELS[name]
    torch.manual_seed(0)
    config, folder = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings)), root / name / "model"
    model = randomized(auto_class(config).from_config(config, **EAGER))
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    inputs = probe(model)
    truth = {**inputs, "logits": logits_of(model, inputs)}
    if mtp:
        truth["mtp_logits"] = with_mtp(model, folder, mtp, inputs["input_ids"])
    order = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    save_file(
        {f"probe/{key}": t for key, t in truth.items()}, root / name / "truth.safetensors", {"order": json.dumps(order)}
    )


def check(job):
    kind = auto_class(transformers.AutoConfig.from_pretrained(job["checkpoint"]))
    model, report = kind.from_pretrained(job["checkpoint"], output_loading_info=True, dtype=torch.float32, **EAGER)
    truth = {key[6:]: t for key, t in load_file(job["truth"]).items() if key.startswith("probe/") and "mtp" not in key}
    expected = truth.pop("logits")[..., : model.lm_head.out_features]
    error = (logits_of(model.eval(), truth) - expected).abs().mean() / expected.abs().mean()
    faults = sorted(str(key) for keys in report.values() for key in keys if not str(key).startswith("model.layers.2."))
    return {"class": type(model).__name__, "faults": faults, "error": float(error)}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    mode, path, *names = sys.argv[1:]
    if mode == "make":
        for name in names or MODELS:
            make(Path(path), name)
    else:
        print(json.dumps({name: check(job) for name, job in json.loads(Path(path).read_text()).items()}))
