"""Runs of the real frameworks for `diagnose`: healthy ones, and ones with a fault made in live memory."""

import json
from dataclasses import dataclass

import ckpttool
from tests.judges import judge

LAUNCHERS = {"dcp": "torch", "deepspeed": "deepspeed", "megatron": "megatron-0.21"}
SLOTS = ("weight", "exp_avg", "exp_avg_sq")
CONFIG = {"model_type": "llama", "vocab_size": 64, "hidden_size": 16, "intermediate_size": 28, "num_hidden_layers": 2}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64, "rms_norm_eps": 1e-5}
SLOW_BETAS = {"betas": [0.9, 0.999]}

FAULTS = {
    "A rank's state is stale": ({"kind": "stale"}, "shards-stale"),
    "A rank's moments are stale": ({"kind": "stale", "slot": "exp_avg"}, "shards-stale"),
    "Two ranks' state is swapped": ({"kind": "swap"}, "shards-swapped"),
    "Two ranks' second moments are swapped": ({"kind": "swap", "slot": "exp_avg_sq"}, "shards-swapped"),
    "A rank's weights are zero": ({"kind": "zero", "slot": "weight"}, "shards-zero"),
    "A rank's first moments are zero": ({"kind": "zero", "slot": "exp_avg"}, "shards-zero"),
    "A rank's second moments are zero": ({"kind": "zero", "slot": "exp_avg_sq"}, "shards-zero"),
    "A resume lost the optimizer": ({"kind": "lose optimizer", "delay": 10}, "optimizer-lost"),
    "A resume lost the moments, and kept the count": ({"kind": "lose moments", "delay": 3}, "optimizer-lost"),
    "The save repeats the one before": ({"kind": "repeat", "delay": 10}, "save-repeated"),
    "The learning rate was 1,000 times too high for 3 steps": ({"kind": "diverge", "delay": 3}, "diverged"),
    "A parameter got no gradient": ({"kind": "stop", "delay": 10}, "parameter-stopped"),
}
"""Each with the finding that names it."""


def faults_in(framework):
    """ZeRO's and Megatron's flat buffers update every parameter at every step."""
    return {label: own for label, own in FAULTS.items() if framework == "dcp" or own[0]["kind"] != "stop"}


def _run(ranks=1, every=10, saves=4, **options):
    return {"ranks": ranks, "every": every, "saves": saves, "options": options}


HEALTHY = {
    "dcp": [
        _run(2, precision="bf16"),
        _run(precision="fp16", every=1, saves=8),
        _run(model="mixtral", settings=SLOW_BETAS, lr=1e-2),
        _run(unfreeze="in place"),
        _run(unfreeze="new optimizer"),
        _run(schedule="by hand", every=20, saves=2, lr=1e-2),
        _run(schedule="one-cycle", settings=SLOW_BETAS, every=3, saves=6),
        _run(unfreeze="from rate 0"),
        _run(2),
        _run(3, model="qwen3_moe", clip=None),
        _run(2, precision="autocast", settings=SLOW_BETAS),
        _run(precision="fp16", settings=SLOW_BETAS),
        _run(precision="bf16", lr=1e-5, settings=SLOW_BETAS),
        _run(precision="bf16", lr=1e-2, every=1, saves=8, settings=SLOW_BETAS),
        _run(precision="bf16", every=60, model="mixtral"),
        _run(every=250, lr=3e-3),
        _run(every=1, saves=10, lr=3e-2, clip=None),
        _run(every=30, lr=3e-2, clip=None, schedule="constant"),
        _run(lr=1e-7),
        _run(schedule="by hand", every=5, saves=8, settings=SLOW_BETAS),
        _run(settings={"betas": [0.99, 0.999], "weight_decay": 1.0}),
        _run(settings={"betas": [0.5, 0.9], "eps": 1e-15}),
        _run(settings={"amsgrad": True}),
        _run(settings={"fused": True}, precision="bf16"),
        _run(optimizer="Adam", settings={"weight_decay": 0.01}),
        *(_run(optimizer=name, settings={}, every=2) for name in ("NAdam", "RAdam", "Adagrad", "RMSprop", "Adamax")),
        _run(optimizer="SGD", settings={"momentum": 0.9}, lr=0.1),
        _run(optimizer="Adafactor", settings={}, lr=1e-2),
    ],
    "deepspeed": [
        _run(2, 2, 6, stage=2, precision="fp16"),
        _run(2, stage=3, **SLOW_BETAS),
        *(_run(2, stage=stage) for stage in (0, 1, 2)),
        *(_run(2, stage=stage, precision="fp16") for stage in (0, 1, 3)),
        *(_run(2, stage=stage, precision="fp32", lr=1e-2) for stage in (0, 2)),
        _run(3, 1, 6, stage=2, lr=1e-2, **SLOW_BETAS),
        _run(2, stage=2, model="mixtral"),
    ],
    "megatron": [
        _run(
            2,
            3,
            3,
            topology={"dp": 2, "ep": 2},
            model={"experts": 4, "precision": "fp16"},
            flags="--initial-loss-scale 4194304",
        ),
        _run(2, 5, topology={"tp": 2}, model={"tied": True, "vocab": 60}),
        _run(2, 5, topology={"pp": 2}, storage={"sharding": "fully_reshardable"}, flags="--adam-beta2 0.999"),
        _run(1, 5, model={"arch": "gpt2"}, storage={"sharding": "none"}),
        _run(1, 1, 6, model={"precision": "fp32"}, flags="--lr 1e-2"),
        _run(2, 5, model={"frozen": "layers.0"}),
        _run(2, 5, storage={"format": "torch"}),
    ],
}
"""The most telling come first, as the tests take only those."""


@dataclass(frozen=True)
class Trial:
    """A run of two ranks with healthy saves at steps 10 and 20, and one for each fault at step 30."""

    folder: object

    def diagnosed(self, number):
        return ckpttool.diagnose([self.folder / "run", self.folder / ("last" if number is None else f"fault-{number}")])


def train(framework, folder, healthy, faults):
    """Returns the healthy runs' folders, and the trial."""
    folder.mkdir(parents=True, exist_ok=True)
    courses = [{"out": str(folder / f"healthy-{number}"), **course} for number, course in enumerate(healthy)]
    courses += [{"out": str(folder / "trial"), "faults": faults, "options": _TRIAL.get(framework, {})}] * bool(faults)
    (folder / "courses.json").write_text(json.dumps(courses))
    judge(LAUNCHERS[framework], f"faults/run_{framework}.py", folder / "courses.json")
    return [folder / f"healthy-{number}/run" for number in range(len(healthy))], Trial(folder / "trial")


_TRIAL = {"dcp": {"schedule": "constant"}}

_MOVES = {
    "dcp": [
        ("dcp", {"dp": 3}),
        ("deepspeed", {"dp": 3}),
        ("megatron", {"tp": 2, "settings": {"global_batch_size": 12}}),
    ],
    "deepspeed": [("deepspeed", {"dp": 3, "zero_stage": 3}), ("dcp", {"dp": 3})],
    "megatron": [("megatron", {"tp": 2, "dp": 1}), ("dcp", {"dp": 3}), ("deepspeed", {"dp": 3})],
}


def moved_runs(framework, trial, folder, save="last"):
    """Returns the trial's run once for each other topology and framework that its last save is moved to."""
    folder.mkdir()
    (config := folder / "config.json").write_text(json.dumps(CONFIG))
    runs = []
    for number, (to, options) in enumerate(_MOVES[framework]):
        needs = {"config": config} if to == "megatron" != framework else {}
        ckpttool.convert(trial / save, folder / f"moved-{number}", to, allow_loss="all", **options, **needs)
        runs.append([trial / "run", folder / f"moved-{number}"])
    return runs
