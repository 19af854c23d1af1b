"""Models of no family train on one rank, are resharded to TP 2, and go on under AutoTP.

    autotp_classes.py OUT PYTHON

PYTHON runs ckpttool. It fails unless each model's next losses are those of the run that was not interrupted.
"""

import json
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

SIZES = {"vocab_size": 37, "hidden_size": 18, "intermediate_size": 27, "num_hidden_layers": 1, "head_dim": 4}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
OWN = {
    "gemma2": {},  # AutoTP leaves its scaled embedding whole
    "gemma3_text": {},  # and cuts this one
    "starcoder2": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
}


def train(config, folder, tp):
    torch.manual_seed(tp)  # a load that does nothing shows
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    settings = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 1}}
    settings |= {"tensor_parallel": {"autotp_size": tp}} if tp > 1 else {}
    engine, *_ = deepspeed.initialize(model=model, config=settings, optimizer=partial(torch.optim.AdamW, lr=0.03))

    def step():
        tokens = torch.randint(37, (4, 8), generator=torch.Generator().manual_seed(engine.global_steps))
        engine.backward(loss := engine(input_ids=tokens, labels=tokens, use_cache=False).loss)
        engine.step()
        return loss.item()

    if tp == 1:
        step(), step()
        engine.save_checkpoint(folder / "saved")
        (folder / "losses.json").write_text(json.dumps([step() for _ in range(3)]))
        return True
    engine.load_checkpoint(folder / "resharded")
    gap = max(abs(step() - loss) for loss in json.loads((folder / "losses.json").read_text()))
    say(f"{config.model_type}: the next losses are off by {gap:.2g}")
    return gap < 1e-3


def resumes(out, python, model_type):
    config, folder = transformers.AutoConfig.for_model(model_type, **SIZES, **OWN[model_type]), out / model_type
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.save_pretrained(folder)
    assert launch(partial(train, config, folder, 1), 1)
    reshard = ["reshard", folder / "saved", folder / "resharded", "--tp", "2", "--config", folder / "config.json"]
    plain = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([python, "-m", "ckpttool", *reshard], cwd=Path(__file__).parents[3], env=plain, check=True)
    return launch(partial(train, config, folder, 2), 2)


if __name__ == "__main__":
    sys.exit(not all(resumes(Path(sys.argv[1]), sys.argv[2], model_type) for model_type in OWN))
