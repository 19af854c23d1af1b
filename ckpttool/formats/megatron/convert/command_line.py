"""A job's arguments as Megatron-LM's parser takes them."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

# Switches that are on unless a flag turns them off.
_OFF_FLAGS = {
    "add_bias_linear": "--disable-bias-linear",
    "add_position_embedding": "--no-position-embedding",
    "bias_gelu_fusion": "--no-bias-gelu-fusion",
    "moe_grouped_gemm": "--no-moe-grouped-gemm",
    "accumulate_allreduce_grads_in_fp32": "--grad-reduce-in-bf16",
}
_WITHOUT_ON_FLAG = ("add_bias_linear", "add_position_embedding", "bias_gelu_fusion")
# The launcher sets this.
_NO_FLAG = ("world_size",)


def command_line(arguments: Mapping[str, Any]) -> str:
    return shlex.join(word for name, value in arguments.items() for word in _words(name, value))


def _words(name: str, value: Any) -> Iterator[str]:
    flag = "--" + name.replace("_", "-")
    if value is None or name in _NO_FLAG:
        return
    if isinstance(value, bool):
        if value and name not in _WITHOUT_ON_FLAG:
            yield flag
        elif not value and name in _OFF_FLAGS:
            yield _OFF_FLAGS[name]
        return
    yield flag
    if isinstance(value, list | tuple):
        numbers = ",".join(map(str, value))
        yield numbers if isinstance(value, tuple) else f"[{numbers}]"
    else:
        yield str(value)
