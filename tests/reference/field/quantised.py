"""Make tiny FP8 and MXFP4 models, and decode such folders as transformers does.

    python quantised.py save OUT            # OUT/<type> is quantised; OUT/<type>.tuned is a DCP with other weights
    python quantised.py load FOLDER ...     # FOLDER.safetensors gets the state dict, in bfloat16

The FP8 weights come from transformers' own quantiser. Its MXFP4 quantiser needs a GPU, so those codes are random.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "head_dim": 16}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 2}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
OWN = {
    "qwen3_moe": {"num_experts": 4},
    "deepseek_v3": LATENT | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    "gpt_oss": {"num_local_experts": 4},
}


def in_fp8(tensors):
    scheme = transformers.FineGrainedFP8Config(weight_block_size=(16, 16))
    matrices = {name: tensor for name, tensor in tensors.items() if "_proj" in name}
    return tensors | Fp8Quantize(SimpleNamespace(quantization_config=scheme)).convert(matrices), scheme.to_dict()


def in_mxfp4(tensors):
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, length, rows = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, rows, length // 32, 16)).byte()
        tensors[f"{name}_scales"] = torch.randint(115, 125, (experts, rows, length // 32)).byte()
    return tensors, {"quant_method": "mxfp4"}


def save(model_type, folder):
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **OWN[model_type])
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tuned = transformers.AutoModelForCausalLM.from_config(config)
    dcp.save({"model": tuned.state_dict()}, checkpoint_id=f"{folder}.tuned", no_dist=True)
    tensors, scheme = (in_mxfp4 if model_type == "gpt_oss" else in_fp8)(load_file(folder / "model.safetensors"))
    tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items() if name.endswith("gate.weight")}
    save_file(tensors, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": scheme}))


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    if hasattr(config, "quantization_config"):
        config.quantization_config["dequantize"] = True
    options = {"config": config, "dtype": torch.bfloat16, "output_loading_info": True}
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    assert not any(info.values()), info
    save_file({name: tensor.contiguous() for name, tensor in model.state_dict().items()}, f"{folder}.safetensors")


if __name__ == "__main__":
    torch.manual_seed(0)
    if sys.argv[1] == "save":
        for name in OWN:
            save(name, Path(sys.argv[2]) / name)
    else:
        for path in sys.argv[2:]:
            load(path)
