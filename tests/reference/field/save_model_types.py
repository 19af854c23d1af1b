"""Save a tiny model of each type as a single-process Trainer does, with moments that tell which weight is theirs.

    python save_model_types.py OUT llama gemma3_text llama+dora ...

Each first moment is a copy of its weight. `OUT/<type>.safetensors` has the trained parameters as the model holds them.
A type that this version of transformers does not have is left out.
"""

import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 16}  # many shapes are alike
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Every optional parameter is switched on. A model ignores what it does not know.
SIZES |= {"attention_bias": True, "mlp_bias": True, "use_qk_norm": True, "q_lora_rank": 16, "kv_lora_rank": 16}
SIZES |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 11)  # 10 sorts before 2 as text
SIZES |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "first_k_dense_replace": 1}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 4, "vision_use_head": False}
OWN = {
    "gemma3": {"text_config": SIZES, "vision_config": VISION, "mm_tokens_per_image": 4},
    "gpt2": {"n_inner": 16},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
}
ADAPTERS = {
    "dora": {"target_modules": "all-linear", "use_dora": True},
    "head": {"target_modules": "all-linear", "modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]},
    "embedding": {"target_modules": ["embed_tokens", "q_proj", "v_proj"]},
    "bias": {"target_modules": ["q_proj", "v_proj"], "bias": "lora_only"},
}


def build(model_type, adapter):
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **OWN.get(model_type, {}))
    model = transformers.AutoModelForCausalLM.from_config(config)
    if not adapter:
        return model
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM", **ADAPTERS[adapter]))


def save(model, folder):
    trained = {name: weight.data.normal_() for name, weight in model.named_parameters() if weight.requires_grad}
    save_file(trained, f"{folder}.safetensors")
    settings = transformers.TrainingArguments(folder, use_cpu=True, weight_decay=0.1, report_to="none")
    trainer = transformers.Trainer(model, settings)
    trainer.create_optimizer_and_scheduler(2)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        moments = {"exp_avg": weight.detach().clone(), "exp_avg_sq": weight.detach().square()}
        trainer.optimizer.state[weight] = {"step": torch.tensor(1.0), **moments}
    trainer.state.global_step = trainer.lr_scheduler.last_epoch = 1
    trainer.save_model()
    trainer.save_state()
    trainer._save_optimizer_and_scheduler(folder)


if __name__ == "__main__":
    torch.manual_seed(0)
    for kind in sys.argv[2:]:
        model_type, _, adapter = kind.partition("+")
        if model_type in transformers.CONFIG_MAPPING:
            save(build(model_type, adapter), str(Path(sys.argv[1]) / kind))
