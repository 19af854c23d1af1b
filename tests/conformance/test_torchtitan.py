"""Every model that torchtitan ships with a Hugging Face adapter, to and from its real checkpoints, with moments."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ckpttool
from ckpttool.engine.fetch import fetch
from ckpttool.mapping.architecture import Model
from ckpttool.mapping.catalog import builtin
from ckpttool.mapping.torchtitan.translate import adapter_of, to_hf
from tests.damage import read
from tests.judges import judge

SCRIPT = "dcp/titan_models.py"
MODELS = {
    "0.4": [
        *("qwen3", "qwen3_moe", "deepseek_v3", "gpt_oss", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "kimi_k25"),
        *("kimi_k3", "deepseek_v4", "muse_glimmer", "muse_spark", "flux"),
    ],
    "0.2": ["qwen3", "qwen3_moe", "deepseek_v3", "gpt_oss", "llama4", "flux"],
}
CASES = [f"{version}/{name}" for version, names in MODELS.items() for name in names]
WITHOUT_CLASS = "0.4/kimi_k3"
"""transformers has none for it."""
each_model = pytest.mark.parametrize("case", CASES)


def verdicts(framework, *command, jobs, at):
    at.write_text(json.dumps(jobs, default=str))
    lines = judge(framework, *command, at).splitlines()
    return dict(json.loads(line[3:]) for line in lines if line.startswith("## "))


def publish(case, out, change=dict, **settings):
    """Writes the weights as torchtitan's adapter gives them."""
    out.mkdir(parents=True)
    config, saved = json.loads((case / "config.json").read_text()), load_file(case / "hf.safetensors")
    (out / "config.json").write_text(json.dumps(config | settings))
    weights = {key.removeprefix("model/"): value for key, value in saved.items() if key.startswith("model/")}
    stem = "diffusion_pytorch_model" if case.name == "flux" else "model"
    save_file(change(weights), out / f"{stem}.safetensors", {"format": "pt"})
    return out


def without(word):
    return lambda weights: {name: value for name, value in weights.items() if word not in name}


def convert(case, source, out, to, **options):
    ckpttool.convert(source, out, to, **{"config": case / "config.json", "allow_loss": "all"} | options)
    return out


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("titan")
    for version, names in MODELS.items():
        judge(f"torchtitan-{version}", SCRIPT, "save", root / version)
        assert sorted(path.name for path in (root / version).iterdir()) == sorted(names)
    for case in CASES:
        publish(root / case, root / case / "published")
    return root


@pytest.fixture(scope="module")
def loaded(root):
    """What torchtitan finds wrong with each way into it. A run goes by way of a job that uses transformers."""
    found = {}
    for version, names in MODELS.items():
        jobs, titan = {}, {"dp": 2, "settings": {"version": version}}
        for name, case in ((name, root / version / name) for name in names):
            between = convert(case, case / "checkpoint", case / "between", "dcp", dp=2)
            jobs[f"{version}/{name} run"] = name, convert(case, between, case / "run", "torchtitan", **titan)
            ckpttool.convert(case / "published", case / "weights", "torchtitan", **titan)
            jobs[f"{version}/{name} weights"] = name, case / "weights"
        name, case = "qwen3_moe", root / version / "qwen3_moe"
        like = convert(case, case / "between", case / "like", "torchtitan", like=case / "checkpoint")
        swapped = publish(case, case / "swapped", lambda w: {swap_gate_and_up(n): value for n, value in w.items()})
        control = convert(case, swapped, case / "control", "torchtitan", **titan)
        jobs |= {f"{version} like": (name, like), f"{version} control": (name, control)}
        name, case, mesh = "deepseek_v3", root / version / "deepseek_v3", {"dp": 3, "pp": 2, "ep": 3}
        converted = convert(case, case / "between", case / "meshed", "torchtitan", **titan | mesh)
        ckpttool.reshard(case / "checkpoint", case / "resharded", tp=3, allow_loss="data", **mesh)
        jobs |= {f"{version} converted": (name, converted), f"{version} resharded": (name, case / "resharded")}
        found |= verdicts(f"torchtitan-{version}", SCRIPT, "load", root / version, jobs=jobs, at=root / "jobs.json")
    return found


def swap_gate_and_up(name):
    return name.replace("gate_proj", "up_proj") if "gate_proj" in name else name.replace("up_proj", "gate_proj")


@pytest.fixture(scope="module")
def exported(root):
    """How transformers finds each export to differ from the adapter's."""
    jobs = {
        case: [convert(root / case, root / case / "checkpoint", root / case / "hf", "hf"), root / case / "published"]
        for case in CASES
    }
    del jobs[WITHOUT_CLASS]
    # The adapter names the language model as part of a model whose vision tower it lacks.
    ours, llama4 = jobs["0.2/llama4"][0], root / "0.2/llama4"
    text = publish(llama4, llama4 / "text", lambda w: {n.removeprefix("language_model."): v for n, v in w.items()})
    shutil.copyfile(ours / "config.json", text / "config.json")
    return verdicts("torch", "dcp/same_model.py", jobs=jobs | {"0.2/llama4": [ours, text]}, at=root / "jobs.json")


@each_model
def test_weights_and_moments_are_read_as_the_adapter_reads_them(root, case):
    source, config = read(root / case / "checkpoint"), json.loads((root / case / "config.json").read_text())
    adapter = adapter_of([tensor.name for tensor in source.tensors.values()], config)
    ours = to_hf(Model(source.tensors, source.state.parameters), adapter, config).tensors
    truth = load_file(root / case / "hf.safetensors")
    assert {key for key in truth if key.startswith("model/")} <= ours.keys()
    assert {tensor.role for tensor in ours.values()} == {"model", "exp_avg", "exp_avg_sq"}
    assert [key for key, t in ours.items() if not (t.alias_of or np.array_equal(fetch(t.array), truth[key]))] == []


@each_model
def test_an_export_is_the_model_that_the_adapter_exports(root, exported, case):
    if case == WITHOUT_CLASS:
        ours, theirs = (load_file(root / case / folder / "model.safetensors") for folder in ("hf", "published"))
        np.testing.assert_equal(ours, theirs)
    else:
        assert exported[case] == []


@each_model
def test_torchtitan_resumes_a_run_and_takes_the_same_next_step(loaded, case):
    assert loaded[f"{case} run"] == []


@each_model
def test_a_run_has_the_tensors_of_torchtitans_own_save_and_no_others(root, loaded, case):
    ours, theirs = (read(root / case / folder).tensors for folder in ("run", "checkpoint"))
    assert {key for key in ours.keys() ^ theirs.keys() if not key.startswith("extra/")} == set()


@each_model
def test_torchtitan_starts_from_published_weights(loaded, case):
    assert loaded[f"{case} weights"] == []


@pytest.mark.parametrize("case", [case for case in CASES if case.partition("/")[2] in builtin().families])
def test_a_run_comes_back_from_megatron(root, tmp_path, case):
    version, case = case.partition("/")[0], root / case
    settings = {"global_batch_size": 4, "lr": 0.01, "lr_decay_style": "constant"}
    megatron = convert(case, case / "checkpoint", tmp_path / "megatron", "megatron", settings=settings)
    ckpttool.convert(megatron, tmp_path / "back", "torchtitan", settings={"version": version}, allow_loss="all")
    ours = read(tmp_path / "back").tensors
    for key, value in load_file(case / "truth.safetensors").items():
        is_only_for_balance = key.endswith("expert_bias") and case.name != "deepseek_v3"
        # Megatron holds the delta net's norm as `weight - 1`.
        is_shifted = key.startswith("model/") and key.endswith(".attention.norm.weight")
        np.testing.assert_allclose(
            fetch(ours[key].array), value * (not is_only_for_balance), 0, 3e-7 * is_shifted, err_msg=key
        )


def test_an_export_can_leave_the_mtp_layer_out(root, tmp_path):
    case = root / "0.4/deepseek_v3"
    out = convert(case, case / "checkpoint", tmp_path / "out", "hf", settings={"mtp": False})
    published = load_file(case / "published/model.safetensors")
    assert "model.layers.2.eh_proj.weight" in published
    np.testing.assert_equal(load_file(out / "model.safetensors"), without("layers.2.")(published))


@pytest.mark.parametrize("version", MODELS)
def test_like_gives_the_version(loaded, version):
    assert loaded[f"{version} like"] == []


@pytest.mark.parametrize("way", ["converted", "resharded"])
@pytest.mark.parametrize("version", MODELS)
def test_output_for_pp_tp_and_ep_loads(loaded, version, way):
    assert loaded[f"{version} {way}"] == []


def test_ep_is_checked_and_printed(root, tmp_path):
    def launch(name="qwen3_moe", **mesh):
        source = root / "0.4" / name / "published"
        return ckpttool.convert(source, tmp_path / "out", "torchtitan", dry_run=True, **mesh).launch

    assert launch(dp=6, ep=3)["parallelism.expert_parallel_degree"] == 3
    assert launch(tp=3)["parallelism.expert_parallel_degree"] == 3
    for said, mesh in {
        "3 experts do not divide by EP 2": {"dp": 2, "ep": 2},
        "2 ranks of FSDP and TP do not divide by EP 3": {"dp": 2, "ep": 3},
        "at least TP 3": {"tp": 3, "ep": 1},
        "without experts": {"name": "qwen3", "dp": 2, "ep": 2},
    }.items():
        with pytest.raises(ckpttool.UsageError, match=said):
            launch(**mesh)


@pytest.mark.parametrize("version", MODELS)
def test_the_judge_notices_experts_whose_gate_and_up_changed_places(loaded, version):
    assert loaded[f"{version} control"]
    assert all("experts" in fault for fault in loaded[f"{version} control"])


@pytest.mark.parametrize(
    ("case", "change", "settings", "said"),
    [
        ("0.4/qwen3_moe", without("experts.1.up_proj"), {}, "lacks"),
        ("0.4/qwen3", lambda weights: weights | {"model.gain": np.ones(2, "f")}, {}, "model.gain"),
        ("0.4/deepseek_v3", dict, {"rope_interleave": False}, "rope_interleave"),
        ("0.4/kimi_k3", dict, {"model_type": "made_up"}, "torchtitan has no model of the type made_up"),
    ],
)
def test_a_model_that_torchtitan_cannot_hold_is_refused(root, tmp_path, case, change, settings, said):
    source = publish(root / case, tmp_path / "source", change, **settings)
    with pytest.raises(ckpttool.CkpttoolError, match=said):
        ckpttool.convert(source, tmp_path / "out", "torchtitan")
    assert not (tmp_path / "out").exists()


def test_a_release_that_lacks_the_model_is_refused(root, tmp_path):
    with pytest.raises(ckpttool.UsageError, match=r"torchtitan 0\.2 has no qwen3_5; use --set version=0\.4"):
        ckpttool.convert(root / "0.4/qwen3_5/published", tmp_path / "out", "torchtitan", settings={"version": "0.2"})


@pytest.mark.parametrize("settings", [{"num_hidden_layers": 3}, {"num_key_value_heads": 3}])
def test_another_models_config_is_refused(root, tmp_path, settings):
    case = root / "0.4/qwen3_moe"
    other = publish(case, tmp_path / "other", **settings)
    with pytest.raises(ckpttool.UsageError, match="config"):
        convert(other, case / "checkpoint", tmp_path / "out", "hf")


def test_a_bias_that_transformers_has_no_place_for_is_named(root, tmp_path):
    case = root / "0.2/gpt_oss"
    report = ckpttool.convert(case / "checkpoint", tmp_path / "out", "hf", config=case / "config.json")
    assert any("expert_bias" in line and "routing changes" in line for line in report.assumptions)
