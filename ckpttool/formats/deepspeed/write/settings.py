"""The `--set` keys of the DeepSpeed writer. Where DeepSpeed has a word for a setting, that is its key."""

from __future__ import annotations

from typing import Any

from ckpttool.formats.plan import Setting, boolean, count, one_of

SUB_GROUP_SIZE = Setting("sub_group_size", count)
ROUND_ROBIN = Setting("round_robin_gradients", boolean)
ALIGNMENT = Setting("parameter_alignment", boolean)
BF16_OPTIMIZER = Setting("bf16_optimizer", boolean)
FUSED_ADAM = Setting("fused_adam", boolean)
CLIPPING = Setting("gradient_clipping", float)
UNIVERSAL = Setting("universal", boolean)
KV_HEADS = Setting("num_key_value_heads", count)
VOCABULARY_PARALLEL = Setting("vocab_parallel_embedding", boolean)
PIPELINE = Setting("pipeline", boolean)
PARTITION_METHOD = Setting("partition_method", one_of("uniform", "parameters"))
PIPELINE_LAYERS = Setting("pipeline_layers", count)
MAX_GROUP_SIZE = Setting("max_group_size", count)
GLOBAL_BATCH = Setting("train_batch_size", count)
MOE = Setting("moe", boolean)

FROM_OTHER_FORMATS: tuple[Setting[Any], ...] = (GLOBAL_BATCH, MOE)
OPTIONS = ("tp", "pp", "dp", "ep", "pp_layout", "zero_stage")
ALL: tuple[Setting[Any], ...] = (
    SUB_GROUP_SIZE,
    ROUND_ROBIN,
    ALIGNMENT,
    BF16_OPTIMIZER,
    FUSED_ADAM,
    CLIPPING,
    UNIVERSAL,
    KV_HEADS,
    VOCABULARY_PARALLEL,
    PIPELINE,
    PARTITION_METHOD,
    PIPELINE_LAYERS,
    MAX_GROUP_SIZE,
)
