"""The shared model as a transformers class, for the frameworks that train one."""

from __future__ import annotations

import recipe
import torch
from transformers import LlamaConfig, LlamaForCausalLM


@torch.no_grad()
def build(seed: int) -> LlamaForCausalLM:
    model = LlamaForCausalLM(LlamaConfig(**recipe.MODEL, attn_implementation="eager"))
    for name, parameter in model.named_parameters():
        parameter.copy_(recipe.starting_weight(parameter.shape, {name: recipe.ALL}, seed))
    return model


def adamw(model: torch.nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), recipe.LR, recipe.BETAS, recipe.EPS, recipe.WEIGHT_DECAY)
