"""Gives a job's settings under the names of Megatron-LM's `args`, wherever the checkpoint keeps them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from ckpttool.containers.pickle.plain import plain
from ckpttool.containers.text import as_number
from ckpttool.containers.typed import typed
from ckpttool.core.errors import UnsupportedError
from ckpttool.formats.megatron.layout.switches import ARGUMENTS, arguments_of, unmatched
from ckpttool.training.vocabulary import padded_rows

Settings = Mapping[str, Any]

DEGREES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "dp": "data_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
}
_SECTIONS = ("rng", "train", "optimizer", "ddp", "tokenizer", "checkpoint", "model")
_Size = Annotated[int, msgspec.Meta(ge=0)] | None
ParallelSizes = msgspec.defstruct("ParallelSizes", [(axis, _Size, None) for axis in DEGREES], rename=DEGREES)


class BatchSizes(Struct, frozen=True):
    global_batch_size: _Size = None
    micro_batch_size: _Size = None
    seq_length: _Size = None

    @staticmethod
    def of(settings: Settings) -> BatchSizes:
        return typed(settings, BatchSizes, lambda why: UnsupportedError(f"in Megatron's saved arguments, {why}"), False)


def merged_settings(args: Settings, run_config: Settings | None) -> dict[str, Any]:
    """`args` where a checkpoint has them. Megatron Bridge and NeMo write only a YAML file."""
    settings = {**_from_config(run_config or {}), **args}
    if "layernorm_epsilon" in settings:
        settings["norm_epsilon"] = args.get("norm_epsilon", settings["layernorm_epsilon"])
    # Without this flag `num_query_groups` holds a default that means nothing.
    if not args.get("group_query_attention", True) or not settings.get("num_query_groups"):
        settings["num_query_groups"] = settings.get("num_attention_heads")
    return settings


def _from_config(config: Settings) -> dict[str, Any]:
    sections = [config.get(name) for name in _SECTIONS]
    if isinstance(nemo := config.get("config"), dict):
        # NeMo records the model before its strategy sets the parallel sizes.
        sections.append({name: value for name, value in nemo.items() if not name.endswith("_parallel_size")})
    sections += [section.get("transformer") for section in sections if isinstance(section, dict)]
    settings = {
        ARGUMENTS["of_fields"].get(name, str(name)): value.get("_target_", value) if isinstance(value, dict) else value
        for section in sections
        if isinstance(section, dict)
        for name, value in section.items()
    }
    if isinstance(model := config.get("model"), dict) and isinstance(model.get("vision_config"), dict):
        settings["vision_config"] = model["vision_config"]
    settings |= {n: as_number(settings[n]) for n in (*ARGUMENTS["model"], "layernorm_epsilon") if n in settings}
    if isinstance(tokenizer := config.get("tokenizer"), dict) and tokenizer.get("vocab_size"):
        settings["vocab_size"] = tokenizer["vocab_size"]  # the model's may include its padding
    if config.get("peft"):
        settings["peft"] = True
    if "should_pad_vocab" in settings:
        settings.setdefault("pad_vocab_size", settings["should_pad_vocab"])
    if "share_embeddings_and_output_weights" in settings:
        settings["untie_embeddings_and_output_weights"] = not settings["share_embeddings_and_output_weights"]
    if settings.get("scale_factor") and "old_context_len" in settings:
        # The Llama 3.1 classes of NeMo and Bridge rescale RoPE themselves, and leave Megatron's own switch off.
        settings |= {"use_rope_scaling": True, "rope_scaling_factor": settings["scale_factor"]}
    if "activation_func" in settings:
        settings["swiglu"] = bool(settings.get("gated_linear_unit")) and "silu" in str(settings["activation_func"])
    return settings


def model_config(settings: Settings, rows: int | None) -> dict[str, Any] | None:
    """Its `vocab_size` is the real vocabulary of an embedding with these rows, and absent if that is not known.

    It has every setting that goes beyond a Llama's, so that an export converts or is refused as its source would be.
    """
    settings = {**settings, "vocab_size": rows and true_vocabulary(settings, rows)}
    beyond = unmatched(settings)
    names = dict.fromkeys((*ARGUMENTS["model"], *beyond, *(arguments_of() if beyond else ())))
    return {name: plain(settings[name]) for name in names if settings.get(name) is not None} or None


def keeps_quantized_weights(settings: Settings) -> bool:
    """Whether the layers' matrices live in FP8 or FP4, and are widened only to be saved."""
    return any(settings.get(name) for name in ("fp8_param_gather", "fp4_param_gather", "fp8_param", "fp4_param"))


def true_vocabulary(settings: Settings, rows: int) -> int | None:
    """The rows that are not padding. Most tokenizers know their own size, and the checkpoint then does not."""
    size, tokenizer = settings.get("vocab_size"), settings.get("tokenizer_type")
    if not isinstance(size, int) or settings.get("vocab_extra_ids"):
        return None
    if tokenizer == "NullTokenizer":
        # Until Megatron-LM let the end-of-document token be chosen, it added one for it.
        size += "vocab_extra_ids" in settings and "null_tokenizer_eod_id" not in settings
    elif tokenizer is not None:
        multiple, tp = settings.get("make_vocab_size_divisible_by"), settings.get("tensor_model_parallel_size")
        if rows not in (size, padded_rows(size, multiple or 1, tp or 1)):
            return None
    return size if 0 < size <= rows else None
