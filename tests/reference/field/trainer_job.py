"""A real transformers Trainer on a CPU: alone, under DDP, ZeRO or FSDP2. Only checks of the hardware are shimmed.

    python trainer_job.py 'out=a mode=z2 dp=2' 'out=b mode=z2 dp=1 resume=a/checkpoint-4'

Each argument is one job, with the fields of `Job`, and they run in turn. A job trains 8 steps at a global batch of 12,
and writes each step's loss to `<out>.losses.json`.
"""

import datetime
import importlib
import json
import multiprocessing
import os
import socket
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 64}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
VISION |= {"image_size": 16, "patch_size": 4, "vision_use_head": False}
CONFIGS = {
    "llama": SIZES,
    # The low-bit optimizers quantise the state of this one's embedding and MLP.
    "mistral": SIZES | {"vocab_size": 256, "intermediate_size": 256, "num_hidden_layers": 1},
    "qwen3_moe": SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    # No batch has an image, so the vision tower never gets a gradient.
    "gemma3": {"text_config": SIZES, "vision_config": VISION, "mm_tokens_per_image": 4, "image_token_index": 95},
}
GLOBAL_BATCH, ACCUMULATION = 12, 2
TIMEOUT = datetime.timedelta(minutes=5)


@dataclass(frozen=True)
class Job:
    out: str
    mode: str = "single"
    """`single`, `ddp`, `z1`, `z2`, `z3` or `fsdp`."""
    dp: str = "1"
    resume: str = ""
    model_type: str = "llama"
    lora: str = ""
    tied: str = ""
    state_dict: str = "SHARDED_STATE_DICT"
    save: str = "4"
    optim: str = "adamw_torch"
    lr: str = "0.01"


def model_for(job):
    """A resumed job starts from other weights, so that a checkpoint which is not loaded shows. LoRA needs its base."""
    torch.manual_seed(int(bool(job.resume and not job.lora)))
    config = AutoConfig.for_model(job.model_type, **CONFIGS[job.model_type], tie_word_embeddings=bool(job.tied))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    if job.model_type == "gemma3":
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)  # it starts as zeros
    adapter = peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, adapter) if job.lora else model


def with_zero(job):
    deepspeed = importlib.import_module("deepspeed")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist_backend="gloo", auto_mpi_discovery=False)
    zero = {"stage": int(job.mode[1]), "reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    zero |= {"stage3_gather_16bit_weights_on_model_save": True} if job.mode == "z3" else {}
    auto = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    config = {"zero_optimization": zero, "bf16": {"enabled": "auto"}, "zero_allow_untested_optimizer": True}
    return {"deepspeed": config | dict.fromkeys(auto, "auto")}


def with_fsdp(job):
    start = AcceleratorState.__init__

    def on_a_cpu(self, *args, **options):  # accelerate picks FSDP only on accelerators
        start(self, *args, **options)
        if options.get("fsdp_plugin") is not None:
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            self.fsdp_plugin = options["fsdp_plugin"]

    AcceleratorState.__init__ = on_a_cpu
    config = {"version": 2, "state_dict_type": job.state_dict, "cpu_ram_efficient_loading": False}
    return {"fsdp": True, "fsdp_config": config}


def train(job):
    if job.optim.startswith("adamw_torch_"):  # torchao's compiles its step
        torch.compiler.set_stance("force_eager")
    if job.mode != "single":
        PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
    back_end = with_zero(job) if job.mode[0] == "z" else with_fsdp(job) if job.mode == "fsdp" else {"use_cpu": True}
    model = model_for(job)
    settings = TrainingArguments(
        output_dir=job.out,
        per_device_train_batch_size=GLOBAL_BATCH // int(job.dp) // ACCUMULATION,
        gradient_accumulation_steps=ACCUMULATION,
        optim=job.optim,
        learning_rate=float(job.lr),
        weight_decay=0.1,
        warmup_steps=3,
        lr_scheduler_type="cosine",
        max_steps=8,
        save_steps=int(job.save),
        logging_steps=1,
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **back_end,
    )
    generator = torch.Generator().manual_seed(0)
    starts, strides = (torch.randint(*span, (240, 1), generator=generator) for span in ((0, 90), (1, 3)))
    text_only = {"token_type_ids": torch.zeros(12, dtype=torch.long)} if job.model_type == "gemma3" else {}
    data = [{"input_ids": row, "labels": row, **text_only} for row in (starts + torch.arange(12) * strides) % 90]
    trainer = Trainer(model=model, args=settings, train_dataset=data)
    trainer.train(resume_from_checkpoint=job.resume or None)
    if trainer.is_world_process_zero():
        losses = {entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry}
        Path(f"{job.out}.losses.json").write_text(json.dumps(losses))


def as_rank(job, rank, listener):
    status = 1
    try:
        if job.mode != "single":
            port, world = listener.getsockname()[1], int(job.dp)
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_PORT=str(port))
            os.environ.update(WORLD_SIZE=job.dp, LOCAL_SIZE=job.dp, LOCAL_WORLD_SIZE=job.dp)
            descriptor = listener.detach() if rank == 0 else None
            store = dist.TCPStore("127.0.0.1", port, world, rank == 0, TIMEOUT, master_listen_fd=descriptor)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=TIMEOUT)
        train(job)
        if dist.is_initialized():
            dist.barrier()
        status = 0
    except Exception:
        traceback.print_exc()
    sys.stderr.flush()
    os._exit(status)


def run(job):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=as_rank, args=(job, rank, listener)) for rank in range(int(job.dp))]
        for rank in ranks:
            rank.start()
        while any(rank.is_alive() for rank in ranks) and not any(rank.exitcode for rank in ranks):
            time.sleep(0.1)
        for rank in ranks:
            rank.join(2)
            rank.kill()
    return all(rank.exitcode == 0 for rank in ranks)


if __name__ == "__main__":
    os.environ.update(HF_HUB_OFFLINE="1", TORCHDYNAMO_DISABLE="1")
    jobs = [Job(**dict(word.split("=", 1) for word in text.split())) for text in sys.argv[1:]]
    if any(job.mode[0] == "z" for job in jobs):  # once, and not in every rank
        for module in ("deepspeed", "deepspeed.runtime.zero.muon.muon_optimizer", "setuptools", "distutils.ccompiler"):
            importlib.import_module(module)
    sys.exit(not all(map(run, jobs)))
