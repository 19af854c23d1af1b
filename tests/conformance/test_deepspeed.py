"""Real DeepSpeed resumes what ckpttool wrote: the state bit for bit, and the next losses within its tolerance.

With `--same-files` it also saves again at once, and its files, keys and shapes must equal ours.
"""

import json
import shlex
import sys

import pytest

import ckpttool
from tests import damage
from tests.corpus import config_file
from tests.formats.deepspeed.files import saved
from tests.judges import judge

UNIFORM, UNIVERSAL = {"partition_method": "uniform"}, {"universal": True}
ROUND_ROBIN = {"round_robin_gradients": True}

# The case, what ckpttool is asked for, and further arguments of the judge. The layout is passed on to it.
RESHARDS = {
    "ZeRO-2 dp 2 to 3": ("zero2_bf16_dp2", {"dp": 3}, "--same-files"),
    "ZeRO-3 dp 3 to 2": ("zero3_bf16_dp3", {"dp": 2}, "--same-files"),
    "sub-groups, tied and frozen": ("zero3_bf16_dp3_tied_frozen", {"dp": 2}, "--same-files"),
    "stage 3 to 2, with round robin": (
        "zero3_bf16_dp3_tied_frozen",
        {"dp": 2, "zero_stage": 2, "settings": ROUND_ROBIN},
        f"--same-files --zero '{json.dumps(ROUND_ROBIN)}'",
    ),
    "round robin and alignment": ("zero2_bf16_dp3_roundrobin_aligned", {"dp": 2}, "--same-files"),
    "fp16, stage 1 to 3": ("zero1_fp16_dp4", {"dp": 2, "zero_stage": 3}, "--same-files"),
    "BF16_Optimizer to stage 0": ("bf16opt_dp3", {"dp": 1, "zero_stage": 0}, "--same-files --no-fp32-grads"),
    "stage 0 to 2, fp32": ("zero0_fp32_dp2", {"dp": 1, "zero_stage": 2}, "--same-files"),
    "an old release": ("v0.14.4_zero2_bf16_dp3", {"dp": 1, "zero_stage": 3}, ""),
    "TP 1 to 2": ("zero3_bf16_dp3", {"dp": 1, "tp": 2, "zero_stage": 2}, "--same-files"),
    "TP 1 to 2, tied": ("zero0_bf16_tied_frozen", {"tp": 2, "zero_stage": 3}, "--same-files"),
    "TP 2 to 1": ("autotp_tp2_dp2_zero3_tied", {"dp": 1, "tp": 1}, "--same-files"),
    "PP 2 to 3, tied": ("pipe_pp2_dp2_bf16", {"dp": 1, "pp": 3}, "--same-files"),
    "PP 2 to 3, by parameters": ("pipe_pp2_parameters_frozen", {"pp": 3}, "--same-files"),
    "listed stages": ("pipe_pp2_parameters_frozen", {"pp_layout": [2, 5]}, "--same-files --partition 2,5"),
    "PP 3 to 2, stage 0": ("pipe_pp3_zero0_fp16", {"pp": 2, "settings": UNIFORM}, "--same-files"),
    "into a pipeline": ("bf16opt_dp3", {"dp": 1, "pp": 2, "settings": UNIFORM}, "--same-files"),
    "out of a pipeline": (
        "pipe_pp2_dp2_bf16",
        {"dp": 1, "pp": 1, "zero_stage": 3, "settings": {"pipeline": False}},
        "--same-files --no-pipeline --no-fp32-grads",
    ),
    "EP 2 to 4": ("moe_ep2_dp4_zero2", {"ep": 4}, "--same-files"),
    "EP 2 to 1": ("moe_ep2_dp4_zero2", {"dp": 2, "ep": 1}, "--same-files"),
    "MoE to stage 0": ("moe_ep2_dp4_zero2", {"dp": 2, "zero_stage": 0}, "--same-files"),
    "from universal": ("universal_from_zero3", {"dp": 2}, "--same-files"),
    "to universal": ("zero3_bf16_dp3", {"tp": 2, "settings": UNIVERSAL}, "--universal --stage 2 --dp 1"),
    "Trainer dp 2 to 3": ("hf_trainer_zero3_dp2", {"dp": 3, "zero_stage": 2}, "--trainer"),
    "Trainer dp 2 to 1": ("hf_trainer_zero3_dp2", {"dp": 1}, "--trainer"),
    "weights only": ("zero3_bf16_dp3", {"dp": 2, "zero_stage": 2, "weights_only": True}, "--module-only"),
}
# By way of DCP, which keeps nothing of the job but its tensors, hyperparameters and counters.
CONVERSIONS = {
    "converted, stage 3": ("zero2_bf16_dp2", {"dp": 2, "zero_stage": 3}, "--foreign"),
    "converted, pipeline": ("pipe_pp2_dp2_bf16", {"dp": 1, "pp": 2, "settings": UNIFORM}, "--foreign"),
    "converted, MoE": ("moe_top2_ep2_zero0", {"dp": 2, "ep": 2, "zero_stage": 2}, "--foreign"),
    "converted, Trainer": (
        "hf_trainer_zero3_dp2",
        {"dp": 2, "like": saved("hf_trainer_zero3_dp2").checkpoint},
        "--trainer --foreign",
    ),
    "converted, weights only": (
        "zero2_bf16_dp2",
        {"dp": 2, "zero_stage": 3, "weights_only": True, "dtype": "bf16"},
        "--module-only",
    ),
}


def command(out, name, options, arguments):
    flags = {"dp": "--dp", "tp": "--tp", "pp": "--pp", "ep": "--ep", "zero_stage": "--stage"}
    layout = [word for key, flag in flags.items() if key in options for word in (flag, str(options[key]))]
    return ["resume", str(out), "--case", str(saved(name).folder), *layout, *shlex.split(arguments)]


def controls(scratch):
    """Outputs that the judge has to reject."""
    ckpttool.reshard(saved("zero2_bf16_dp2").checkpoint, out := scratch / "moment", dp=1)
    damage.flip((spot := damage.spots(out, "exp_avg_sq", "lm_head")[0]).path, spot.offset)
    yield "exp_avg_sq/lm_head.weight", command(out, "zero2_bf16_dp2", {"dp": 1}, "")
    ckpttool.reshard(saved("hf_trainer_zero3_dp2").checkpoint, out := scratch / "rng", dp=1)
    (out / "rng_state.pth").unlink()
    yield "did not get the saved RNG state", command(out, "hf_trainer_zero3_dp2", {"dp": 1}, "--trainer")
    ckpttool.reshard(saved("zero2_bf16_dp2").checkpoint, out := scratch / "stage", dp=1, zero_stage=1)
    yield "where DeepSpeed saves", command(out, "zero2_bf16_dp2", {"dp": 1}, "--same-files")


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    scratch, commands = tmp_path_factory.mktemp("deepspeed"), {}
    for index, (label, (name, options, arguments)) in enumerate((RESHARDS | CONVERSIONS).items()):
        source, out, given = saved(name).checkpoint, scratch / str(index), {}
        if label in CONVERSIONS:
            given = {"config": config_file(saved(name), scratch)}
            ckpttool.convert(source, source := scratch / f"{index}-dcp", "dcp", settings={"trainer": False}, **given)
        ckpttool.convert(source, out, "deepspeed", **options, **given)
        commands[label] = command(out, name, options, arguments)
    commands.update(controls(scratch))
    (scratch / "commands.json").write_text(json.dumps(commands))
    judge("deepspeed", "deepspeed/batch.py", scratch / "commands.json")
    return json.loads((scratch / "commands.json.results").read_text())


@pytest.mark.parametrize("label", RESHARDS | CONVERSIONS)
def test_deepspeed_resumes(label, judged):
    assert judged[label]["status"] == 0, judged[label]["log"]


@pytest.mark.parametrize(
    "told", ["exp_avg_sq/lm_head.weight", "did not get the saved RNG state", "where DeepSpeed saves"]
)
def test_the_judge_can_fail(told, judged):
    assert judged[told]["status"] == 1 and told in judged[told]["log"], judged[told]["log"]


def test_autotp_resumes_models_that_only_the_table_of_classes_can_cut(tmp_path):
    judge("deepspeed", "deepspeed/autotp_classes.py", tmp_path, sys.executable)


def test_zero_3_starts_from_the_files_of_models_whose_order_only_the_table_of_classes_has(tmp_path):
    judge("deepspeed", "deepspeed/start_classes.py", tmp_path, sys.executable)
