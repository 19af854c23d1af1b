"""A converted model starts from the printed command line alone, and from `run_config.yaml` alone."""

import json

import pytest

import ckpttool
from tests.corpus import case
from tests.judges import judge

JOBS = [
    ("hf/qwen3-moe", "local"),
    ("hf/qwen3-moe", "engine"),
    ("hf/qwen3-moe", "bridge"),
    ("hf/llama-sharded", "engine"),
    ("hf/gpt2", "local"),
    ("hf/gpt2", "bridge"),
    ("nanotron/v12-tied-tp2-pp2", "engine"),
]


def job_of(source, out, way, **options):
    line = ckpttool.convert(source.checkpoint, out, to="megatron", **options).launch["command_line"]
    truth = str(source.folder / "truth.safetensors")
    # GPT-2 has dropout of its own.
    return {"checkpoint": str(out), "truth": truth, "line": line, "way": way, "train": "gpt2" not in source.name}


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    root = tmp_path_factory.mktemp("started")
    jobs = {f"{name} {way}": job_of(case(name), root / str(i), way) for i, (name, way) in enumerate(JOBS)}
    jobs["control"] = job_of(case("hf/qwen3"), root / "control", "engine", settings={"transformer_impl": "local"})
    (root / "jobs.json").write_text(json.dumps(jobs))
    return json.loads(judge("megatron-0.21", "megatron/start_job.py", root / "jobs.json").splitlines()[-1])


@pytest.mark.parametrize(("name", "way"), JOBS)
def test_the_model_gives_the_sources_logits(verdicts, name, way):
    code, output = verdicts[f"{name} {way}"]
    assert code == 0 and "logits" in output, output


def test_an_output_for_local_layers_alone_would_be_noticed(verdicts):
    code, output = verdicts["control"]
    assert code == 1 and "_extra_state" in output, output
