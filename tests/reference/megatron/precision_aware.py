"""A stand-in for Transformer Engine's `FusedAdam` as the precision-aware optimizer, which needs a GPU.

It keeps its state in the types that Transformer Engine 2.20 does, and is as strict about those that it is handed.
As there, a float32 parameter is updated in place and its stored master never is. State in fp16 or FP8 is left out.
Megatron's side of the optimizer, with the saving and the loading, stays Megatron's own.
"""

from __future__ import annotations

import sys
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from cpu_shim import GroupStepAdam

MASTER = "master_param"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def split(master: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight and the remainder: the master's upper half, plus 1 if its lower half is negative, and that half."""
    low, high = master.contiguous().view(-1).view(torch.int16).view(-1, 2).unbind(1)
    return (high + (low < 0)).view(torch.bfloat16).view(master.shape), low.reshape(master.shape)


def joined(weight: torch.Tensor, remainder: torch.Tensor) -> torch.Tensor:
    high = weight.detach().view(torch.int16) - (remainder < 0).short()
    return torch.stack([remainder, high], -1).view(torch.float32).squeeze(-1)


class FusedAdam(GroupStepAdam):
    def __init__(
        self,
        params: Any,
        *,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        **settings: Any,
    ) -> None:
        assert master_weight_dtype is torch.float32 and {exp_avg_dtype, exp_avg_sq_dtype} <= set(DTYPES.values())
        super().__init__(params, **settings)
        self.moments = {"exp_avg": exp_avg_dtype, "exp_avg_sq": exp_avg_sq_dtype}
        self.master_weights, self.remainders = master_weights, store_param_remainders and master_weights
        self.gradient = "decoupled_grad" if use_decoupled_grad else "grad"

    def _outer_dtype(self, param: torch.Tensor, name: str) -> torch.dtype:
        """Outside the optimizer, all state but a remainder is float32."""
        return torch.int16 if self.remainders and name == MASTER and param.dtype is torch.bfloat16 else torch.float32

    def get_unscaled_state(self, param: torch.Tensor, name: str) -> torch.Tensor:
        return self.state[param][name].to(self._outer_dtype(param, name))

    def set_scaled_state(self, param: torch.Tensor, name: str, value: torch.Tensor) -> None:
        assert value.dtype is self._outer_dtype(param, name), f"{name} is {value.dtype}"
        self.state[param][name] = torch.empty_like(param, dtype=self.moments.get(name, value.dtype)).copy_(value)

    def whole_state(self, param: torch.Tensor) -> dict[str, torch.Tensor]:
        """The master and the moments in float32, as the kernel computes with them."""
        master = param.detach() if param.dtype is torch.float32 else self.state[param][MASTER]
        master = joined(param, master) if master.dtype is torch.int16 else master
        return {"master": master, **{name: self.get_unscaled_state(param, name) for name in self.moments}}

    def _numbered(self) -> list[torch.Tensor]:
        return list(chain.from_iterable(group["params"] for group in self.param_groups))

    def state_dict(self) -> dict[str, Any]:
        saved, params = super().state_dict(), self._numbered()
        state = {n: {name: self.get_unscaled_state(params[n], name) for name in s} for n, s in saved["state"].items()}
        return saved | {"state": state}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved | {"state": {}})
        params = self._numbered()
        for number, state in saved["state"].items():
            for name, value in state.items():
                is_remainder = self._outer_dtype(params[number], name) is torch.int16
                self.set_scaled_state(params[number], name, value if is_remainder else value.float())

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1  # also in an empty group
            for param in group["params"]:
                if not self.state[param]:
                    self._start(param)
                if (gradient := getattr(param, self.gradient, None)) is None:
                    continue
                state = self.whole_state(param)
                master = state.pop("master")
                self.update(master, gradient.float(), state, group)
                for name, value in state.items():
                    self.set_scaled_state(param, name, value)
                if param.dtype is not torch.float32:
                    self._keep(param, master)

    def _start(self, param: torch.Tensor) -> None:
        for name in self.moments:
            self.set_scaled_state(param, name, torch.zeros(param.shape))
        if self.master_weights:
            self._keep(param, param.float())

    def _keep(self, param: torch.Tensor, master: torch.Tensor) -> None:
        weight, rest = split(master) if self._outer_dtype(param, MASTER) is torch.int16 else (master, master)
        param.copy_(weight)
        self.set_scaled_state(param, MASTER, rest)


def install(has_remainders: bool = True) -> None:
    """Let Megatron find this optimizer where it looks for Transformer Engine's. Remainders came with 2.1."""
    sys.modules["transformer_engine.pytorch.optimizers"] = SimpleNamespace(FusedAdam=FusedAdam)
    core = "megatron.core.optimizer"
    for module in (core, f"{core}.optimizer_config"):
        sys.modules[module].is_te_min_version = lambda version: has_remainders
    vars(sys.modules[core]).update(Adam=FusedAdam)
    vars(sys.modules[f"{core}.distrib_optimizer"]).update(
        Adam=FusedAdam, USING_TE_OPTIMIZER=True, USING_APEX_OPTIMIZER=False
    )
