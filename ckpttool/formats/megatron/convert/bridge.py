"""Makes the `run_config.yaml` from which Megatron Bridge builds a converted model."""

from __future__ import annotations

from typing import Any

from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT16, DType
from ckpttool.formats.megatron.layout.grid import FIRST, LAST, LAYOUT
from ckpttool.formats.megatron.layout.settings import DEGREES, Settings
from ckpttool.formats.megatron.layout.switches import ARGUMENTS

_PROVIDER = "megatron.bridge.models.gpt_provider.GPTModelProvider"
_FIELD_NAMES = {name: field for field, name in ARGUMENTS["of_fields"].items()} | {"norm_epsilon": "layernorm_epsilon"}


def bridge_config(args: Settings, dtype: DType) -> dict[str, Any]:
    """For a job on one rank. The writer sets the topology and the vocabulary's rows, as it does in any such file."""
    arguments = {name: args[name] for name in ARGUMENTS["of_bridge"] if args.get(name) is not None}
    arguments |= {name: 1 for axis, name in DEGREES.items() if axis != "dp"} | dict.fromkeys((FIRST, LAST, LAYOUT))
    # The provider has no setting for the number of learned positions but this.
    is_learned = args["position_embedding_type"] == "learned_absolute"
    length = None if is_learned else args.get("seq_length")
    model = {
        "_target_": _PROVIDER,
        **{_FIELD_NAMES.get(name, name): list(v) if isinstance(v, tuple) else v for name, v in arguments.items()},
        "seq_length": length or args.get("max_position_embeddings"),
        "should_pad_vocab": False,
        "share_embeddings_and_output_weights": not args["untie_embeddings_and_output_weights"],
        "gated_linear_unit": args["swiglu"],
        "activation_func": _named(_activation(args)),
        "sequence_parallel": False,
        "bf16": dtype is BFLOAT16,
        "fp16": dtype is FLOAT16,
        "params_dtype": _named(f"torch.{dtype.name}"),
        "pipeline_dtype": _named(f"torch.{dtype.name}"),
    }
    return {"model": model, "checkpoint": {"save_optim": True, "save_rng": False, "fully_parallel_save": True}}


def _activation(args: Settings) -> str:
    if args["swiglu"]:
        return "torch.nn.functional.silu"
    if args.get("squared_relu"):
        return "megatron.core.activations.squared_relu"
    return "megatron.core.activations.fast_gelu" if args.get("bias_gelu_fusion") else "torch.nn.functional.gelu"


def _named(target: str) -> dict[str, Any]:
    """An object that Bridge imports and does not call."""
    return {"_call_": False, "_target_": target}
