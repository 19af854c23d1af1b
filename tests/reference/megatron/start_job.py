"""Start a model from a converted checkpoint, and hold its logits against the source's. Prints one verdict a job.

    start_job.py JOBS.json

Each job is {"checkpoint", "truth", "line", "way", "train"}. The ways are:

- `local`: Megatron's parser and trainer build the model from the printed command line, with local layers.
- `engine`: the same, with layers that have the state-dict keys of Transformer Engine's, which needs a GPU.
- `bridge`: the model is built from `run_config.yaml` alone, as the source of Bridge's `GPTModelProvider` does it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import io
import json
import pickle
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import Any

from spec import launch, prepare_environment

# What a CPU needs, and what a user adds. None of it describes the model.
ON_CPU = """--distributed-backend gloo --transformer-impl local --no-persist-layer-norm --no-rope-fusion
--no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-bias-swiglu-fusion --no-bias-dropout-fusion
--no-one-logger --mock-data --eval-iters 0 --eval-interval 1000 --train-iters 100"""
# The provider's own fields. All others are those of Megatron's `TransformerConfig`.
OF_THE_MODEL = """share_embeddings_and_output_weights position_embedding_type rotary_base rope_scaling
rope_scaling_factor seq_len_interpolation_factor vocab_size"""
OF_THE_PROVIDER = ("_target_", "seq_length", "should_pad_vocab", "make_vocab_size_divisible_by")


def imitate_engine() -> None:
    """Give norms and attention an extra state, read it as strictly as any release, and keep the MoE norm's name."""
    import torch
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.transformer_layer import TransformerLayer
    from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

    def get_extra_state(_: Any) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(_: Any, state: Any) -> None:
        assert pickle.loads(state.numpy().tobytes()) is None

    def keep_extra_state(module: torch.nn.Module) -> None:
        methods = {"get_extra_state": get_extra_state, "set_extra_state": set_extra_state}
        module.__class__ = type(type(module).__name__, (type(module),), methods)

    def attention_state(module: Any, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        group = metadata["dp_cp_group"]
        return make_sharded_tensors_for_checkpoint(module.state_dict(), prefix, {}, sharded_offsets, dp_cp_group=group)

    DotProductAttention.sharded_state_dict = attention_state
    build = GPTModel.__init__

    def build_like_engine(model: Any, *args: Any, **kwargs: Any) -> None:
        build(model, *args, **kwargs)
        for name, module in model.named_modules():
            is_norm = name.endswith(("final_layernorm", "q_layernorm", "k_layernorm")) and list(module.parameters())
            if is_norm or name.endswith(("core_attention", "linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")):
                keep_extra_state(module)
            elif isinstance(module, TransformerLayer) and hasattr(module.mlp, "router"):
                keep_extra_state(module.pre_mlp_layernorm)
                renames = module.submodules_config.sharded_state_dict_keys_map
                kept = {old: new for old, new in renames.items() if not old.startswith("pre_mlp_layernorm")}
                module.submodules_config = dataclasses.replace(
                    module.submodules_config, sharded_state_dict_keys_map=kept
                )

    GPTModel.__init__ = build_like_engine


def from_command_line(job: dict[str, str]) -> Any:
    from training_run import load, set_up

    rate = [] if "--lr " in job["line"] else ["--lr", "0.001"]
    chunks, *_ = parts = set_up([*shlex.split(job["line"]), *ON_CPU.split(), *rate])
    load(parts, job["checkpoint"])
    return chunks[0]


def from_run_config(job: dict[str, str]) -> Any:
    import yaml
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import TransformerConfig

    def instantiated(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        module, _, name = value["_target_"].rpartition(".")
        return getattr(importlib.import_module(module), name)

    file = next(Path(job["checkpoint"]).glob("*/run_config.yaml"))
    fields = {name: instantiated(value) for name, value in yaml.safe_load(file.read_text())["model"].items()}
    own = {name: fields.pop(name) for name in OF_THE_PROVIDER}
    of_model = {name: fields.pop(name) for name in OF_THE_MODEL.split() if name in fields}
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(**fields)
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization=config.normalization)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    model = GPTModel(config, spec, max_sequence_length=own["seq_length"], pg_collection=groups, **of_model)
    model.to(config.params_dtype)
    model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), str(file.parent)), strict=False)
    return model


def work(job: dict[str, str]) -> bool:
    import torch
    from run import report
    from safetensors.torch import load_file

    if job["way"] == "engine":
        imitate_engine()
    model = from_run_config(job) if job["way"] == "bridge" else from_command_line(job)
    truth = load_file(job["truth"])
    tokens, expected = truth["probe/input_ids"], truth["probe/logits"]
    length = tokens.shape[1]
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    # In training mode, so that dropout which the source did not have would show.
    with torch.no_grad():
        logits = model.train(job.get("train", True))(tokens, torch.arange(length).expand_as(tokens), mask)
    error = (logits[..., : expected.shape[-1]].float() - expected).abs().mean() / expected.abs().mean()
    report(f"logits: relative mean error {error:.3g}")
    return bool(error < (1e-4 if next(model.parameters()).dtype is torch.float32 else 0.03))


def main(jobs: Path) -> None:
    prepare_environment()
    import cpu_shim
    import training_run  # noqa: F401  (imported once, before the forks)

    cpu_shim.use_group_step_adam()
    results = {}
    for name, job in json.loads(jobs.read_text()).items():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            results[name] = [launch(partial(work, job), 1), output.getvalue()]
    print(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
