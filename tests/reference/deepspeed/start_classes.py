"""Models of no family are saved by transformers in several files, converted to ZeRO-3, and loaded by DeepSpeed.

    start_classes.py OUT PYTHON

PYTHON runs ckpttool. It fails unless each engine then has the weights that were saved.
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from ds_launch import launch, say

# isort: split
import deepspeed
import torch
import transformers

SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "head_dim": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
OWN = {
    "gemma2": {},  # a tied head
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},  # parameters that are not named as weights are
}


def built(config, seed):
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


def loads(config, checkpoint):
    saved, model = built(config, 0).state_dict(), built(config, 1)
    settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    groups = [{"params": [p for p in model.parameters() if (p.ndim > 1) == is_matrix]} for is_matrix in (True, False)]
    engine, *_ = deepspeed.initialize(model=model, config=settings, optimizer=torch.optim.AdamW(groups))
    engine.load_checkpoint(checkpoint, load_module_only=True)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        wrong = [name for name, parameter in model.named_parameters() if not parameter.equal(saved[name])]
    say(f"{config.model_type}: {len(wrong)} weights differ {wrong[:3]}")
    return not wrong


def starts(out, python, model_type):
    config, folder = transformers.AutoConfig.for_model(model_type, **SIZES, **OWN[model_type]), out / model_type
    built(config, 0).save_pretrained(folder / "hf", max_shard_size="8KB")
    convert = ["convert", folder / "hf", folder / "zero", "--to", "deepspeed", "--zero-stage", "3", "--dp", "2"]
    plain = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([python, "-m", "ckpttool", *convert], cwd=Path(__file__).parents[3], env=plain, check=True)
    return launch(partial(loads, config, folder / "zero"), 2)


if __name__ == "__main__":
    sys.exit(not all(starts(Path(sys.argv[1]), sys.argv[2], model_type) for model_type in OWN))
