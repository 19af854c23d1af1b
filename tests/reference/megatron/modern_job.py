"""Megatron-Core 0.21 on CPU, with any Megatron flags.

modern_job.py save   CASE            --ranks 2 [--preset P ...] -- <Megatron flags>
modern_job.py resume CASE --from DIR --ranks 2 [--preset P ...] -- <Megatron flags>
"""

import argparse
import faulthandler
import json
import os
import sys
from pathlib import Path

from spec import launch, prepare_environment

BASE = """--distributed-backend gloo --num-layers 2 --hidden-size 16 --ffn-hidden-size 24
--num-attention-heads 4 --seq-length 16 --max-position-embeddings 16 --tokenizer-type NullTokenizer
--vocab-size 64 --make-vocab-size-divisible-by 8 --micro-batch-size 1 --global-batch-size 4 --seed 1234
--train-iters 20 --lr-warmup-iters 2 --lr 0.01 --min-lr 0.001 --lr-decay-style cosine --weight-decay 0.1
--adam-beta2 0.95 --clip-grad 1.0 --bf16 --hidden-dropout 0 --attention-dropout 0 --transformer-impl local
--no-persist-layer-norm --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-rope-fusion
--no-bias-swiglu-fusion --no-bias-gelu-fusion --no-bias-dropout-fusion --no-one-logger --mock-data
--eval-iters 0 --eval-interval 1000 --save checkpoint --save-interval 1000 --normalization RMSNorm --swiglu
--disable-bias-linear --position-embedding-type rope --untie-embeddings-and-output-weights"""
PRESETS = {
    "dist": "--use-distributed-optimizer",
    "gqa": "--group-query-attention --num-query-groups 2",
    "mla": """--multi-latent-attention --q-lora-rank 8 --kv-lora-rank 12 --qk-head-dim 6
        --qk-pos-emb-head-dim 4 --v-head-dim 6 --qk-layernorm --rope-type rope""",
    "moe": """--num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 8
        --moe-token-dispatcher-type alltoall --moe-router-load-balancing-type none""",
    "v3": """--moe-shared-expert-intermediate-size 8 --moe-layer-freq [0,1] --moe-router-score-function sigmoid
        --moe-router-enable-expert-bias --moe-router-bias-update-rate 0.01 --moe-router-dtype fp32
        --moe-router-topk-scaling-factor 2.5""",
    "mtp": "--mtp-num-layers 1",
    "mamba": """--num-layers 4 --hybrid-layer-pattern M*M- --spec modern_shims STACK --mamba-state-dim 4
        --mamba-head-dim 4 --mamba-num-groups 2""",
    "gdn": """--num-layers 4 --hybrid-layer-pattern G-*- --spec modern_shims STACK --gdn-kernel-backend torch
        --linear-key-head-dim 4 --linear-value-head-dim 4 --linear-num-key-heads 2 --linear-num-value-heads 4""",
}


def work():
    faulthandler.dump_traceback_later(25)  # shows where a rank hangs
    os.chdir(options.case)
    job, forward = Job(flags), not options.no_forward
    if options.mode == "save":
        truth = {}
        if not (options.no_truth or options.keep_init):
            job.randomize(0)
        losses = [job.step(forward) for _ in range(3)]
        if not options.no_truth:
            truth = job.gather()
        if options.probe:
            rows = torch.randint(64, (2, 17), generator=torch.Generator().manual_seed(999))
            job.chunks[0].eval()
            with torch.no_grad():
                truth |= {
                    "probe/logits": torch.cat(job.run(rows, False)).float(),
                    "probe/input_ids": rows[:, :-1].contiguous(),
                }
            job.chunks[0].train()
        groups = job.groups()
        training_run.save(job.parts, job.iteration, job.iteration * 4)
        if options.verbose:
            report(f"module order: {[name for name, _ in unwrap_model(job.chunks)[0].named_parameters()]}")
        after = [job.step(forward) for _ in range(3)]
        if torch.distributed.get_rank() == 0:
            save_file(truth, "truth.safetensors")
            Path("case.json").write_text(
                json.dumps({"command": command, "next_losses": after, "groups": groups}, indent=1)
            )
        report(f"saved; losses {[round(x, 4) for x in losses + after]}")
        return True
    case, truth = json.loads(Path("case.json").read_text()), load_file("truth.safetensors")
    if not options.no_truth:
        job.randomize(77)
    job.iteration = training_run.load(job.parts, source, options.finetune)
    live = {} if options.no_truth else job.gather()
    keys = [
        k
        for k in live.keys() | truth.keys()
        if k.startswith("model/" if options.finetune else "") and not k.startswith("probe/")
    ]
    wrong = sorted(k for k in keys if k not in live or k not in truth or not same_bits(live[k], truth[k]))
    report(f"iteration {job.iteration}; {len(keys)} tensors, {len(wrong)} differ {wrong[:6]}")
    groups = job.groups()
    if groups != case["groups"]:
        report(f"groups are {groups}, were {case['groups']}")
    losses = [job.step(forward) for _ in range(3)]
    gap = max(abs(a - b) for a, b in zip(losses, case["next_losses"], strict=True))
    report(f"next losses {[round(x, 4) for x in losses]} off by {gap:.2g}")
    passed = not wrong and (options.finetune or (gap < 0.01 and groups == case["groups"]))
    report("PASS" if passed else "FAIL")
    return passed


if __name__ == "__main__":
    command = sys.argv[1:]
    cut = command.index("--") if "--" in command else len(command)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=("save", "resume"))
    parser.add_argument("case", type=Path)
    parser.add_argument("--from", dest="source", type=Path)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--preset", nargs="*", default=[], choices=PRESETS)
    parser.add_argument("--shim", nargs="*", default=[], help="functions of modern_shims.py to call")
    for switch in ("keep-init", "no-forward", "no-truth", "finetune", "probe", "verbose"):
        parser.add_argument(f"--{switch}", action="store_true")
    options = parser.parse_args(command[:cut])
    flags = " ".join([BASE, *(PRESETS[p] for p in options.preset)]).split() + command[cut + 1 :]
    source = str((options.source or options.case / "checkpoint").resolve())
    options.case.mkdir(exist_ok=True)
    prepare_environment()
    import modern_shims

    for shim in options.shim:
        getattr(modern_shims, f"before_import_{shim}", lambda: None)()
    import cpu_shim
    import torch
    import training_run
    from any_job import Job
    from megatron.core.utils import unwrap_model
    from run import report, same_bits
    from safetensors.torch import load_file, save_file

    cpu_shim.use_group_step_adam()
    for shim in options.shim:
        getattr(modern_shims, shim, lambda: None)()
    sys.exit(launch(work, options.ranks, options.verbose))
