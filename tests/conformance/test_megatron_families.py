"""The families that list their blocks go to Megatron and back, judged by Megatron, Megatron Bridge and transformers."""

import json

import pytest

import ckpttool
from tests.corpus import FIXTURES
from tests.judges import judge

FAMILIES = FIXTURES / "families"
TP, PP, EP = {"tp": 2}, {"pp": 2}, {"dp": 2, "ep": 2}
# The topology at which a model starts, that at which it comes back from DCP, and that which its save is resharded to.
# The last differs from the first in every axis that the model has.
OF_MEGATRON = {
    "deepseek-v3": (EP, PP, TP | PP),
    "glm4-moe": (TP, {}, PP | EP),
    "gpt-oss": (TP, {}, PP | EP),
    "qwen3-next": (EP, TP, TP | PP),
    "qwen3.5": (TP, {}, PP),
    "nemotron-h": (TP, TP, PP | EP),
}
OF_BRIDGE = {
    "gemma3": (TP, {}, PP),
    "gemma3-vl": (TP, {}, PP),
    "qwen3-vl": ({}, {}, TP),  # its first stage must have both layers
    "qwen3-vl-moe": (EP, {}, TP | PP),
    "qwen3.5-moe-vl": (TP, TP, PP | EP),
}
TRAINED = OF_MEGATRON | OF_BRIDGE
ALSO_OF_BRIDGE = {name: {} for name in ("deepseek-v3-direct", "qwen3.5-moe", "qwen3.5-vl", "gpt-oss", "qwen3-next")}
ALSO_OF_BRIDGE |= {"nemotron-h": {}, "deepseek-v3": TP}
# A resume must take this from our `run_config.yaml`, since the provider's default is the opposite.
# Under TP it would let the copies of a merger's bias drift apart, if that were trained.
FROZEN = {"qwen3-vl-moe": {"freeze_vision_projection": True, "freeze_language_model": False}}
LOCAL_LAYERS = {"glm4-moe"}
FLAT_BUFFERS = {"deepseek-v3", "qwen3-next", "nemotron-h", "gemma3-vl", "qwen3-vl", "qwen3.5-moe-vl"}
IN_BF16 = {"qwen3.5", "gemma3-vl", "qwen3-vl"}
WITH_MTP = {"deepseek-v3", "glm4-moe", "qwen3-next", "qwen3.5-moe-vl"}
SCHEDULE = {"global_batch_size": 4, "lr": 0.01, "min_lr": 0.001, "lr_warmup_iters": 1, "lr_decay_iters": 20}
SCHEDULE |= {"lr_decay_style": "cosine"}


def model_type_of(name):
    return json.loads((FAMILIES / name / "model" / "config.json").read_text())["model_type"]


def run(root, launcher, *script, jobs):
    (root / "jobs.json").write_text(json.dumps(jobs, default=str))
    return json.loads(judge(launcher, *script, root / "jobs.json").splitlines()[-1])


def job(way, name, checkpoint, launch, truth, **more):
    layers = "local" if name in LOCAL_LAYERS else None
    where = {
        "checkpoint": checkpoint,
        "truth": truth,
        "line": launch.get("command_line"),
        "ranks": launch["world_size"],
    }
    return {"way": way, "layers": layers, "bridge": name in OF_BRIDGE, **where, **more}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("families")


@pytest.fixture(scope="module")
def started(root):
    jobs = {}
    for way, topologies in {"start": {name: own[0] for name, own in TRAINED.items()}, "bridge": ALSO_OF_BRIDGE}.items():
        for name, topology in topologies.items():
            out, truth = root / f"{way}-{name}", FAMILIES / name / "truth.safetensors"
            launch = ckpttool.convert(FAMILIES / name / "model", out, to="megatron", **topology).launch
            jobs[out.name] = job("start", name, out, launch, truth, save=root / f"saved-{out.name}")
            jobs[out.name] |= {"bridge": True} if way == "bridge" else {"provider": FROZEN.get(name, {})}
    wrong = jobs["start-gpt-oss"]["line"].replace("--window-attn-skip-freq '[1,0]'", "--window-attn-skip-freq '[0,1]'")
    jobs["control"] = jobs["start-gpt-oss"] | {"line": wrong, "save": root / "control"}
    jobs["local"] = jobs["start-deepseek-v3"] | {"layers": "local", "save": root / "local"}
    return run(root, "megatron-0.21", "megatron/family_job.py", jobs=jobs)


@pytest.fixture(scope="module")
def exported(root, started):
    """The config is made from what the job saved. Only a text-only Qwen3.5 MoE needs one: it is also a Qwen3-Next."""
    jobs = {}
    for name in started.keys() - {"control", "local"}:
        config = FAMILIES / "qwen3.5-moe" / "model" / "config.json" if name == "bridge-qwen3.5-moe" else None
        ckpttool.convert(root / f"saved-{name}", root / f"hf-{name}", to="hf", config=config)
        jobs[name] = {"checkpoint": root / f"hf-{name}", "truth": root / f"saved-{name}.safetensors"}
    return run(root, "torch", "megatron/family_models.py", "check", jobs=jobs)


@pytest.fixture(scope="module")
def resumed(root, started):
    jobs = {}
    for name, (_, back, other) in TRAINED.items():
        save, truth = root / f"saved-start-{name}", root / f"saved-start-{name}.safetensors"
        # A state dict of transformers has no MTP layers, so such a run goes on without their loss.
        config, has_mtp = FAMILIES / name / "model" / "config.json", name in WITH_MTP
        dcp, out = root / f"dcp-{name}", root / f"back-{name}"
        ckpttool.convert(save, dcp, to="dcp", dp=2, config=config, settings={"mtp": False}, allow_loss=["all"])
        settings = SCHEDULE | {"params_dtype": "bf16" if name in IN_BF16 else "fp32"}
        settings |= {"optimizer_format": "dp_reshardable"} if name in FLAT_BUFFERS else {}
        launch = ckpttool.convert(dcp, out, to="megatron", config=config, settings=settings, **back).launch
        # The recorded losses are those of a float32 run that had its MTP layer.
        tolerance = 0.1 if has_mtp else 0.03 if name in IN_BF16 else 0.01
        jobs[out.name] = job(
            "resume", name, out, launch, truth, mtp=False, shifted="out_norm.weight", tolerance=tolerance
        )
        out = root / f"resharded-{name}"
        ckpttool.reshard(save, out, **{"tp": 1, "pp": 1, "dp": 1, "ep": 1} | other)
        launch = ckpttool.convert(FAMILIES / name / "model", root / "-", to="megatron", dry_run=True, **other).launch
        launch["command_line"] = launch.get("command_line", "").replace(" --finetune", "")
        jobs[out.name] = job("resume", name, out, launch, truth, tolerance=0.01)
    return run(root, "megatron-0.21", "megatron/family_job.py", jobs=jobs)


@pytest.mark.parametrize("name", TRAINED)
def test_the_printed_command_line_or_bridges_config_gives_transformers_logits(started, name):
    code, output = started[f"start-{name}"]
    assert code == 0 and ("mtp_logits" in output) == (name in WITH_MTP & OF_MEGATRON.keys()), output


def test_the_same_output_loads_into_local_layers_whose_norms_have_other_names(started):
    code, output = started["local"]
    assert code == 0 and "mtp_logits" in output, output


def test_a_wrong_argument_would_be_noticed(started):
    code, output = started["control"]
    assert code == 1 and "relative mean error" in output, output


@pytest.mark.parametrize("name", ALSO_OF_BRIDGE)
def test_bridges_provider_gives_transformers_logits(started, name):
    code, output = started[f"bridge-{name}"]
    assert code == 0 and "logits" in output, output


@pytest.mark.parametrize(
    "name", [*(f"start-{name}" for name in TRAINED), *(f"bridge-{name}" for name in ALSO_OF_BRIDGE)]
)
def test_transformers_loads_the_export_of_a_real_save_and_gives_its_logits(exported, name):
    config = json.loads((FAMILIES / name.partition("-")[2] / "model" / "config.json").read_text())
    assert ([exported[name]["class"]], exported[name]["faults"]) == (config["architectures"], [])
    assert exported[name]["error"] < 1e-4


@pytest.mark.parametrize("name", TRAINED)
def test_a_run_resumes_after_a_trip_through_dcp(resumed, name):
    code, output = resumed[f"back-{name}"]
    assert code == 0 and " 0 differ" in output, output


@pytest.mark.parametrize("name", TRAINED)
def test_a_run_resumes_at_another_topology(resumed, name):
    code, output = resumed[f"resharded-{name}"]
    assert code == 0 and " 0 differ" in output, output
