"""Megatron Bridge: the provider of a `run_config.yaml` builds the model, and Bridge's own trainer loads and saves it.

Bridge's packages import every model and data loader that it has, so here they are entered without running that.
"""

import functools
import importlib
import sys
import types
from pathlib import Path
from unittest import mock

import megatron.core
import torch
import yaml
from megatron.core import process_groups_config
from megatron.core.num_microbatches_calculator import init_num_microbatches_calculator

_BRIDGE = Path(megatron.core.__file__).parents[3] / "megatron-bridge" / "megatron" / "bridge"
_UNUSED = """modelopt modelopt.torch modelopt.torch.opt modelopt.torch.opt.plugins ~data.builders.direct_hf_sft
~data.builders.dpo ~data.builders.energon ~data.builders.gpt_sft ~data.builders.mock_vlm_sft ~data.sources.hf
~models.megatron_mimo.megatron_mimo_provider ~peft.lora torch.utils.tensorboard torch.utils.tensorboard.writer"""
KERNELS = """apply_rope_fusion gradient_accumulation_fusion masked_softmax_fusion bias_activation_fusion
bias_dropout_fusion persist_layer_norm moe_permute_fusion moe_grouped_gemm cross_entropy_loss_fusion"""
ON_CPU = dict.fromkeys(KERNELS.split(), False) | {"gdn_kernel_backend": "torch", "use_cpu_initialization": True}
ON_CPU |= {"moe_token_dispatcher_type": "alltoall", "moe_router_load_balancing_type": "none"}
BATCH = 4


@functools.cache
def import_bridge():
    for folder in sorted(path.parent for path in _BRIDGE.rglob("__init__.py")):
        name = ".".join(("megatron", *folder.relative_to(_BRIDGE.parent).parts))
        if not name.endswith("models.common"):
            sys.modules[name] = package = types.ModuleType(name)
            package.__path__ = [str(folder)]
    for module in ("gemma_vl.gemma3_vl_provider", "qwen_vl.qwen35_vl_provider", "qwen_vl.qwen3_vl_provider"):
        importlib.import_module(f"megatron.bridge.models.{module}")
    sys.modules |= {name.replace("~", "megatron.bridge."): mock.MagicMock() for name in _UNUSED.split()}
    models = sys.modules["megatron.bridge.models"]
    models.GPTModelProvider = models.T5ModelProvider = models.gpt_provider.GPTModelProvider
    importlib.import_module("megatron.bridge.training.checkpointing")
    process_groups_config.warn_process_group_deprecation = lambda *_, **__: None  # it needs Python 3.12
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None


def set_up(run_folder, changes):
    """Returns the trainer's state, and the model's chunks, the optimizer and the scheduler."""
    from megatron.bridge.training import config, optim, state
    from megatron.bridge.utils.instantiate_utils import InstantiationMode, instantiate

    saved = yaml.safe_load(next(Path(run_folder).glob("*/run_config.yaml")).read_text())
    # A file that Bridge began has keys that Bridge itself passes over. One that we began may have none.
    mode = InstantiationMode.LENIENT if "_target_" in saved else InstantiationMode.STRICT
    provider = instantiate(saved["model"], mode=mode)
    vars(provider).update(ON_CPU | changes)
    precision = {"bf16": provider.bf16, "params_dtype": provider.params_dtype}
    rates = {"lr": 0.01, "min_lr": 0.001, "weight_decay": 0.1}
    whole = config.ConfigContainer(
        model=provider,
        train=config.TrainingConfig(global_batch_size=BATCH, micro_batch_size=1, train_iters=20),
        optimizer=config.OptimizerConfig(**rates, **precision, use_distributed_optimizer=True),
        ddp=config.DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True),
        scheduler=config.SchedulerConfig(
            lr_decay_style="cosine", lr_warmup_iters=1, start_weight_decay=0.1, end_weight_decay=0.1
        ),
        checkpoint=config.CheckpointConfig(load=run_folder),
        logger=config.LoggerConfig(),
        tokenizer=config.TokenizerConfig(),
        dataset=None,
    )
    for section in (provider, whole.optimizer, whole.ddp, whole.scheduler):
        section.finalize()
    whole._calculate_scheduler_steps()
    (trainer := state.GlobalState()).cfg = whole
    chunks = provider.provide_distributed_model(ddp_config=whole.ddp)
    init_num_microbatches_calculator(0, None, BATCH, 1, provider._pg_collection.dp.size())
    return trainer, (chunks, *optim.setup_optimizer(whole.optimizer, whole.scheduler, chunks, True))


def load(trainer, parts, weights_only):
    """Returns the iteration."""
    from megatron.bridge.training import checkpointing

    trainer.cfg.checkpoint.finetune = weights_only
    return checkpointing.load_checkpoint(trainer, *parts)[0]


def save(trainer, parts, run_folder, iteration):
    from megatron.bridge.training import checkpointing

    trainer.cfg.checkpoint.save = run_folder
    trainer.train_state.step, trainer.train_state.consumed_train_samples = iteration, iteration * BATCH
    checkpointing.save_checkpoint(trainer, *parts, 0)
