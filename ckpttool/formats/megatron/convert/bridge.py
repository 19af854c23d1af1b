"""Makes the `run_config.yaml` from which Megatron Bridge builds a converted model."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT16, DType
from ckpttool.formats.megatron.convert.arguments import TANH_GELU
from ckpttool.formats.megatron.layout.grid import FIRST, LAST, LAYOUT
from ckpttool.formats.megatron.layout.parameters import MODULES
from ckpttool.formats.megatron.layout.settings import DEGREES, Settings
from ckpttool.formats.megatron.layout.switches import ARGUMENTS, arguments_of

_FIELD_NAMES = {name: field for field, name in ARGUMENTS["of_fields"].items()} | {"norm_epsilon": "layernorm_epsilon"}
_YARN_FIELDS = {name: f"yarn_{name}" for name in ("rotary_scaling_factor", "mscale", "mscale_all_dim")}
_USUAL = {"rotary_percent": 1.0, "layernorm_zero_centered_gamma": False}
_FUNCTIONS = {
    "swiglu": "torch.nn.functional.silu",
    "squared_relu": "megatron.core.activations.squared_relu",
    "quick_geglu": "megatron.core.fusions.fused_bias_geglu.quick_gelu",
    "activation_func": TANH_GELU,
    "bias_gelu_fusion": TANH_GELU,
}


def provider_of(features: Collection[str]) -> Mapping[str, Any]:
    """Returns the entry of the class that builds a model with these blocks."""
    return next(dict(entry) for entry in ARGUMENTS["providers"] if set(entry["for"]) <= set(features))


def bridge_config(args: Settings, dtype: DType, features: Collection[str], stated: Collection[str]) -> dict[str, Any]:
    """Describes a job on one rank. The writer sets the topology and the vocabulary's rows, as in any such file."""
    names = [
        *ARGUMENTS["of_bridge"],
        *(n for n in arguments_of() if n in stated and n not in ARGUMENTS["without_field"]),
    ]
    arguments = {name: args[name] for name in names if args.get(name) is not None}
    arguments |= {name: 1 for axis, name in DEGREES.items() if axis != "dp"} | dict.fromkeys((FIRST, LAST, LAYOUT))
    fields = _FIELD_NAMES | (_YARN_FIELDS if args["position_embedding_type"] == "yarn" else {})
    # The provider has no setting for the number of learned positions but this.
    is_learned = args["position_embedding_type"] == "learned_absolute"
    length, provider = None if is_learned else args.get("seq_length"), provider_of(features)
    function = next((path for flag, path in _FUNCTIONS.items() if args.get(flag)), "torch.nn.functional.gelu")
    model = {
        "_target_": f"megatron.bridge.models.{provider['class']}",
        **{fields.get(name, name): list(v) if isinstance(v, tuple) else v for name, v in arguments.items()},
        "seq_length": length or args.get("max_position_embeddings"),
        "should_pad_vocab": False,
        "share_embeddings_and_output_weights": not args["untie_embeddings_and_output_weights"],
        "gated_linear_unit": "ungated" not in features,
        "activation_func": _named(function),
        "sequence_parallel": False,
        "bf16": dtype is BFLOAT16,
        "fp16": dtype is FLOAT16,
        "params_dtype": _named(f"torch.{dtype.name}"),
        "pipeline_dtype": _named(f"torch.{dtype.name}"),
    }
    # A provider that was made for one family has that family's values as its defaults.
    model |= {name: model.get(name, usual) for name, usual in _USUAL.items() if provider.get("alone")}
    model |= {"q_lora_rank": None} if "direct_queries" in features else {}
    if "vision_config" in provider:
        model["vision_config"] = {"_target_": f"transformers.{provider['vision_config']}", **args["vision_config"]}
    if "spec" in provider:
        model["transformer_layer_spec"] = provider["spec"]
    return {"model": model, "checkpoint": {"save_optim": True, "save_rng": False, "fully_parallel_save": True}}


def frozen_parts(trained: Collection[str]) -> dict[str, bool]:
    """Says which parts of a model that sees have no trained parameter. Some providers freeze most by default."""
    patterns = MODULES["freezers"]
    thawed = {next(key for key, pattern in patterns.items() if re.search(pattern, name)) for name in trained}
    return {key: key not in thawed for key in patterns}


def _named(target: str) -> dict[str, Any]:
    """Names an object that Bridge imports and does not call."""
    return {"_call_": False, "_target_": target}
