"""Adapters beyond plain LoRA, made and judged by peft in one process.

adapter_kinds.py save OUT       a folder for each kind: base, adapter, the job's state dict, and its logits
adapter_kinds.py check OUT      prints how far each KIND/merged-* and KIND/extracted is from those logits, as JSON
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import bitsandbytes
import peft
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

LLAMA = tiny.config("llama", {})
TEXT = {key: value for key, value in LLAMA.items() if key not in ("model_type", "rope_theta", "tie_word_embeddings")}
VISION = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA = {
    "model_type": "gemma3",
    "text_config": TEXT | {"head_dim": 8},
    "vision_config": VISION | {"image_size": 8, "patch_size": 4},
    "mm_tokens_per_image": 4,
}
GPT_OSS = TEXT | {"model_type": "gpt_oss", "head_dim": 8, "intermediate_size": 16, "num_local_experts": 4}
WIDE = LLAMA | {"hidden_size": 64, "intermediate_size": 320, "num_hidden_layers": 1}  # two blocks of scales
ALL, DORA = {"target_modules": "all-linear"}, {"use_dora": True}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}
DOWN = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
NF4 = {"bnb_4bit_quant_type": "nf4"}

KINDS: dict[str, tuple[dict[str, Any], dict[str, Any], dict[str, Any] | None]] = {
    "dora": (LLAMA, DORA | {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "use_rslora": True}, None),
    "dora-gpt2": (tiny.config("gpt2", {}), ALL | DORA, None),
    "qwen3-moe": (tiny.config("qwen3_moe", {}), ALL, None),
    "mixtral": (tiny.config("mixtral", {"intermediate_size": 16}), ALL | {"use_rslora": True}, None),
    "mixtral-square": (tiny.config("mixtral", {"intermediate_size": 16}), DOWN, None),
    "gpt-oss": (GPT_OSS, EXPERTS, None),
    "gpt-oss-square": (GPT_OSS, DOWN, None),
    "gemma3": (GEMMA, ALL | DORA, None),
    "gemma3-head": (GEMMA, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, None),
    "nf4": (LLAMA, ALL, NF4),
    "nf4-double": (WIDE, ALL | DORA, NF4 | {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "float32"}),
    "nf4-gpt2": (tiny.config("gpt2", dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)), ALL, NF4),
    "fp4": (LLAMA, ALL, {"bnb_4bit_quant_type": "fp4"}),
}


def load(path: Path) -> Any:
    model, found = AutoModelForCausalLM.from_pretrained(path, dtype="float32", output_loading_info=True)
    assert not any(found.values()), found
    return model


def logits(model: Any) -> torch.Tensor:
    """In eval mode, bitsandbytes may take a kernel that rounds to bfloat16."""
    model.train(getattr(model, "is_loaded_in_4bit", False))
    return tiny.probe(model, 37)["probe/logits"]


def save(out: Path, fields: dict[str, Any], options: dict[str, Any], bits: dict[str, Any] | None) -> None:
    tiny.build(fields, "float32", 0).save_pretrained(out / ("plain" if bits else "base"))
    if bits:
        config = BitsAndBytesConfig(load_in_4bit=True, **bits)
        quantised = AutoModelForCausalLM.from_pretrained(out / "plain", dtype="float32", quantization_config=config)
        quantised.save_pretrained(out / "base")
    base = load(out / "base")
    packed = {name: p for name, p in base.named_parameters() if getattr(p, "quant_state", None)}
    unpacked = {name: bitsandbytes.functional.dequantize_4bit(p.data, p.quant_state) for name, p in packed.items()}
    model = peft.get_peft_model(base, peft.LoraConfig(r=3, lora_alpha=5, **options))
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(out / "adapter")
    save_file({name: t.clone().contiguous() for name, t in model.state_dict().items()}, out / "job.safetensors")
    save_file({"logits": logits(model), **unpacked}, out / "truth.safetensors")


def gaps(out: Path) -> dict[str, float]:
    models = {path.name: load(path) for path in out.glob("merged-*")} | {"base": load(out / "base")}
    if (out / "extracted").exists():
        models["extracted"] = peft.PeftModel.from_pretrained(load(out / "base"), out / "extracted")
    expected = load_file(out / "truth.safetensors")["logits"]
    return {name: (logits(model) - expected).abs().max().item() for name, model in models.items()}


def main() -> None:
    command, out = sys.argv[1], Path(sys.argv[2])
    if command == "save":
        for name, kind in KINDS.items():
            save(out / name, *kind)
    else:
        print(json.dumps({name: gaps(out / name) for name in KINDS}))


if __name__ == "__main__":
    main()
