"""torchtitan's own debug flavours, made tiny, and for each the Hugging Face config of the same model."""

from __future__ import annotations

import ast
import dataclasses
import importlib
import inspect
import sys
from typing import Any
from unittest.mock import MagicMock

import titan

HIDDEN, VOCAB = 16, 40
SIZES = {
    "dim": HIDDEN, "vocab_size": VOCAB, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "head_dim": 8, "hidden_dim": 24,
    "dense_hidden_dim": 24, "moe_hidden_dim": 12, "num_experts": 3, "top_k": 2, "router_top_k": 2,
}  # fmt: skip
LATENT = {"q_lora_rank": 10, "kv_lora_rank": 12, "qk_nope_head_dim": 6, "v_head_dim": 6}
DELTA_NET = {"n_layers": 4, "rotary_dim": 4, "mrope_section": [1, 1, 0], "key_head_dim": 4, "value_head_dim": 6}
TOWER = {"ffn_dim": 20, "num_layers": 1, "num_heads": 2, "patch_size": 2}
NAVIT = {"latent_dim": 24, "num_heads": 2, "mlp_hidden_dim": 20, "output_dim": 12, "adapter_dim": 12}

TEXT = {
    "hidden_size": HIDDEN, "vocab_size": VOCAB, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 24, "max_position_embeddings": 64,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None, "tie_word_embeddings": False,
}  # fmt: skip
MOE = TEXT | {"moe_intermediate_size": 12, "num_experts_per_tok": 2}
QWEN3_MOE = MOE | {"num_experts": 3, "norm_topk_prob": True}
GPT_OSS = TEXT | {"num_local_experts": 3, "num_experts_per_tok": 2}
DEEPSEEK = MOE | LATENT | {
    "num_key_value_heads": 4, "qk_rope_head_dim": 8, "n_routed_experts": 3, "n_shared_experts": 2, "n_group": 1,
    "topk_group": 1, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0,
}  # fmt: skip
QWEN3_5 = TEXT | {
    "num_hidden_layers": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 4,
    "linear_value_head_dim": 6,
}  # fmt: skip
QWEN3_5_MOE = QWEN3_5 | {
    "moe_intermediate_size": 12, "shared_expert_intermediate_size": 10, "num_experts": 3, "num_experts_per_tok": 2,
}  # fmt: skip
QWEN_TOWER = {
    "depth": 1, "hidden_size": HIDDEN, "intermediate_size": 20, "num_heads": 2, "patch_size": 2,
    "out_hidden_size": HIDDEN, "num_position_embeddings": 16,
}  # fmt: skip
MOON_TOWER = {
    "num_hidden_layers": 1, "hidden_size": HIDDEN, "intermediate_size": 20, "num_attention_heads": 2, "patch_size": 2,
    "pos_emb_height": 3, "pos_emb_width": 3,
}  # fmt: skip
NAVIT_TOWER = {
    "num_hidden_layers": 2, "hidden_size": 24, "intermediate_size": 20, "num_attention_heads": 2, "pos_emb_height": 2,
    "pos_emb_width": 2,
}  # fmt: skip
AUDIO = {"patch_sizes": [2, 2], "hidden_sizes": [4, 6], "depths": [2, 2], "num_hidden_layers": 2}
AUDIO |= {"out_hidden_size": HIDDEN}
MUSE = {"vision_config": NAVIT_TOWER, "out_hidden_size": 96, "projector_hidden_size": 12}
FLUX = {
    "_class_name": "FluxTransformer2DModel", "attention_head_dim": 8, "num_attention_heads": 2, "num_layers": 1,
    "num_single_layers": 1, "in_channels": 64, "joint_attention_dim": 12, "pooled_projection_dim": 10,
    "guidance_embeds": False, "axes_dims_rope": [2, 2, 4], "patch_size": 1,
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Flavour:
    package: str
    flavor: str
    config: dict[str, Any]
    """Its Hugging Face config, less what transformers fills in."""
    sizes: dict[str, Any] = dataclasses.field(default_factory=dict)
    """For 0.4, constants of the flavour's source by name, or as `callee.keyword`. For 0.2, its arguments."""
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    has_tower: bool = True


_WIDE = {"intermediate_size": 48}
_GPT_OSS_SIZES = {"num_embeddings": VOCAB, "out_features": VOCAB, "Config.dim": 8}
_DEEPSEEK_SIZES = LATENT | {"rope_dim": 8}
_QWEN3_5_SIZES = DELTA_NET | TOWER | {"out_hidden_size": HIDDEN, "num_position_embeddings": 16}
_QWEN3_5_SIZES |= {"shared_expert_hidden_dim": 10}
_MOON_SIZES = TOWER | {"init_pos_emb_height": 3, "init_pos_emb_width": 3}
_FLUX_SIZES = {"hidden_size": HIDDEN, "num_heads": 2, "vec_in_dim": 10, "context_in_dim": 12, "depth": 1}
_FLUX_SIZES |= {"depth_single_blocks": 1, "axes_dim": (2, 2, 4)}
NEW = {
    "qwen3": Flavour("qwen3", "debugmodel", TEXT | {"model_type": "qwen3", "tie_word_embeddings": True}),
    "qwen3_moe": Flavour("qwen3", "debugmodel_moe", QWEN3_MOE | {"model_type": "qwen3_moe"}),
    "deepseek_v3": Flavour(
        "deepseek_v3", "debugmodel", DEEPSEEK | {"model_type": "deepseek_v3", "num_nextn_predict_layers": 1},
        _DEEPSEEK_SIZES, {"num_mtp_layers": 1},
    ),
    "gpt_oss": Flavour("gpt_oss", "debugmodel", GPT_OSS | {"model_type": "gpt_oss"}, _GPT_OSS_SIZES),
    "qwen3_5": Flavour(
        "qwen3_5", "debugmodel", {"model_type": "qwen3_5", "text_config": QWEN3_5, "vision_config": QWEN_TOWER},
        _QWEN3_5_SIZES,
    ),
    "qwen3_5_text": Flavour(
        "qwen3_5", "debugmodel", QWEN3_5 | {"model_type": "qwen3_5_text"}, _QWEN3_5_SIZES, has_tower=False
    ),
    "qwen3_5_moe": Flavour(
        "qwen3_5", "debugmodel_moe",
        {"model_type": "qwen3_5_moe", "text_config": QWEN3_5_MOE, "vision_config": QWEN_TOWER}, _QWEN3_5_SIZES,
    ),
    "kimi_k25": Flavour(
        "kimi_k2_7", "debugmodel",
        {"model_type": "kimi_k25", "text_config": DEEPSEEK, "vision_config": MOON_TOWER,
         "projection_hidden_size": HIDDEN, "tie_word_embeddings": False},
        _DEEPSEEK_SIZES | _MOON_SIZES,
    ),
    "kimi_k3": Flavour(
        "kimi_k3", "debugmodel",
        {"model_type": "kimi_k3", "vision_config": MOON_TOWER,
         "text_config": MOE | LATENT | {"linear_attn_config": {"num_heads": 4, "head_dim": 128}}},
        LATENT | _MOON_SIZES | {
            "_kimi_k3_config.num_layers": 2, "_kimi_k3_config.num_heads": 4, "full_attention_layers": {1},
            "qk_rope_head_dim": 8, "latent_dim": 10, "expert_hidden_dim": 12, "qkv_dim": 24,
        },
    ),
    "deepseek_v4": Flavour(
        "deepseek_v4", "debugmodel",
        MOE | {
            "model_type": "deepseek_v4", "num_hidden_layers": 3, "num_key_value_heads": 1, "q_lora_rank": 10,
            "n_routed_experts": 3, "o_groups": 2, "o_lora_rank": 6, "index_n_heads": 2, "index_head_dim": 8,
            "partial_rotary_factor": 0.5, "compress_ratios": [0, 4, 128], "num_hash_layers": 1,
            "intermediate_size": 12,
        },
        {
            "n_layers": 3, "compress_ratios": (0, 4, 128), "n_hash_layers": 1, "rope_head_dim": 4, "q_lora_rank": 10,
            "o_lora_rank": 6, "index_n_heads": 2, "index_head_dim": 8, "moe_inter_dim": 12,
        },
        {"n_mtp_layers": 1},
    ),
    "muse_glimmer": Flavour(
        "muse_glimmer", "debugmodel_mm", MUSE | {"model_type": "muse_glimmer", "text_config": TEXT | _WIDE},
        NAVIT | {"num_layers": 2, "window_pattern": [128, 0]},
    ),
    "muse_spark": Flavour(
        "muse_spark", "debugmodel_mm",
        MUSE | {
            "model_type": "muse_spark", "text_config": MOE | {"num_local_experts": 3, "moe_hidden_size": 10},
            "audio_config": AUDIO,
        },
        NAVIT | {
            "_DEBUG_MODEL_DIM": HIDDEN, "num_layers": 2, "_muse_spark_config.num_heads": 4, "num_kv_heads": 2,
            "global_attention_layers": {1}, "compressed_dim": 10, "expert_hidden_dim": 12, "hidden_sizes": (4, 6),
        },
    ),
    "flux": Flavour("flux", "flux-debug", FLUX, _FLUX_SIZES | {"Config.dim": 8}),
}  # fmt: skip

_EXPERTS = {"num_experts": 3, "top_k": 2}
_LLAMA4 = {"num_local_experts": 3, "intermediate_size": 24, "intermediate_size_mlp": 48, "head_dim": 4}
_LLAMA4 |= {"interleave_moe_layer_step": 2}
_DENSE_LLAMA4 = {
    f"language_model.model.layers.{{}}.feed_forward.{hf}_proj.weight": f"layers.{{}}.feed_forward.{own}.weight"
    for own, hf in (("w1", "gate"), ("w2", "down"), ("w3", "up"))
}
"""The adapter drops the dense layers' MLPs. These rows are the ones that it has for the shared expert."""
OLD = {
    "qwen3": Flavour("qwen3", "debugmodel", NEW["qwen3"].config),
    "qwen3_moe": Flavour("qwen3", "debugmodel_moe", NEW["qwen3_moe"].config, {"moe_inter_dim": 12}),
    "deepseek_v3": Flavour(
        "deepseek_v3", "debugmodel", DEEPSEEK | {"model_type": "deepseek_v3", "q_lora_rank": None},
        LATENT | {"q_lora_rank": 0, "inter_dim": 24, "moe_inter_dim": 12, "qk_rope_head_dim": 8},
    ),
    "gpt_oss": Flavour("gpt_oss", "debugmodel", NEW["gpt_oss"].config, {"moe_inter_dim": 24}),
    "llama4": Flavour(
        "llama4", "debugmodel", {"model_type": "llama4", "text_config": TEXT | _LLAMA4}, {"multiple_of": 24},
    ),
    "flux": Flavour("flux", "flux-debug", FLUX, _FLUX_SIZES),
}  # fmt: skip
FLAVOURS = NEW if titan.FUSED else OLD


def _shrink(module: Any, sizes: dict[str, Any]) -> None:
    """Runs a module's source again, with other values for the constants that it assigns, passes or has as defaults."""

    def changed(name: str, value: ast.expr | None, callee: str = "") -> ast.expr | None:
        key = next((key for key in (f"{callee}.{name}", name) if key in sizes), None)
        is_literal = isinstance(value, ast.Constant | ast.Tuple | ast.List | ast.Set)
        return ast.parse(repr(sizes[key]), mode="eval").body if key and is_literal else value

    tree = ast.parse(inspect.getsource(module))
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            node.value = changed(ast.unparse(node.targets[0]), node.value)
        elif isinstance(node, ast.Call):
            for keyword in node.keywords:
                keyword.value = changed(keyword.arg, keyword.value, ast.unparse(node.func).rpartition(".")[2])
        elif isinstance(node, ast.arguments):
            node.kw_defaults = [changed(a.arg, v) for a, v in zip(node.kwonlyargs, node.kw_defaults, strict=True)]
    exec(compile(ast.unparse(tree), module.__file__, "exec"), vars(module))


def build(flavour: Flavour) -> tuple[Any, Any]:
    """Returns the model and its adapter."""
    package, sizes = f"torchtitan.models.{flavour.package}", SIZES | flavour.sizes
    if not titan.FUSED:
        spec = importlib.import_module(package).get_train_spec()
        arguments = spec.model_args[flavour.flavor]
        own = {key: value for key, value in sizes.items() if hasattr(arguments, key)}
        if hasattr(arguments, "moe_args"):
            own["moe_args"] = dataclasses.replace(arguments.moe_args, **_EXPERTS)
        arguments = dataclasses.replace(arguments, **own, **{"max_seq_len": 64} if "dim" in own else {})
        arguments.moe_impl = "standard"  # 0.2.2 reads it for DeepSeek, and does not define it
        model = spec.model_cls(arguments).float()
        if getattr(arguments, "enable_weight_tying", False):  # as its parallelize function does
            model.output.weight = model.tok_embeddings.weight
        adapter = spec.state_dict_adapter(arguments, None)
        if flavour.package == "llama4":
            adapter.from_hf_map |= _DENSE_LLAMA4
        return model, adapter
    sys.modules.update({f"attn_gym.linear.short_conv{inner}": MagicMock() for inner in ("", ".cute")})
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models.common import attn_gym

    attn_gym.require_attn_gym = lambda *_: None  # the kernels of linear attention, which need a GPU, are never called
    _shrink(flavors := importlib.import_module(f"{package}.flavors"), sizes)
    offered = {"parallelism": ParallelismConfig(), "seq_len": 64, "attn_backend": "flex"}
    taken = inspect.signature(flavors.build_model_config).parameters
    config = flavors.build_model_config(
        flavour.flavor, **{k: v for k, v in offered.items() if k in taken}, **flavour.options
    )
    if not flavour.has_tower:
        config.vision_encoder = None
    model = config.build()
    return model, model.state_dict_adapter_cls(config, None)
