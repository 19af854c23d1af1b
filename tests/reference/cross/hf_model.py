"""The shared models as transformers classes, for the frameworks that train one."""

from __future__ import annotations

import recipe
import torch
from recipe import ALL, EXPERTS, FFN
from transformers import AutoConfig, AutoModelForCausalLM


def rows_of(name: str) -> recipe.Rows:
    """transformers trains a layer's experts as two tensors."""
    experts, _, leaf = name.rpartition(".")
    if not experts.endswith(".experts"):
        return {name: ALL}
    parts = {"gate_proj": slice(FFN), "up_proj": slice(FFN, None)} if leaf == "gate_up_proj" else {"down_proj": ALL}
    return {f"{experts}.{e}.{part}.weight": (e, rows) for e in range(EXPERTS) for part, rows in parts.items()}


def build(moe: bool) -> torch.nn.Module:
    config = AutoConfig.for_model(**(recipe.MOE if moe else recipe.MODEL))
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")


@torch.no_grad()
def seeded(model: torch.nn.Module, seed: int, rows_of=rows_of) -> torch.nn.Module:
    for name, parameter in model.named_parameters():
        parameter.copy_(recipe.starting_weight(parameter.shape, rows_of(name), seed))
    return model


def groups_of(model: torch.nn.Module, job: recipe.Job) -> list[dict]:
    matrices, vectors = ([p for p in model.parameters() if (p.ndim > 1) == kind] for kind in (True, False))
    decay = {"name": "decay", "params": matrices, "weight_decay": recipe.WEIGHT_DECAY}
    no_decay = {"name": "no_decay", "params": vectors, "weight_decay": 0.0}
    return [no_decay, decay] if job.no_decay_first else [decay, no_decay]


def adamw(groups: list[dict]) -> torch.optim.AdamW:
    return torch.optim.AdamW(groups, recipe.LR, recipe.BETAS, recipe.EPS)
