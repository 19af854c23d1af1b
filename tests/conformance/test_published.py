"""Published weights pass through every framework's format unchanged, and then say the same."""

import json
import shutil

import pytest

import ckpttool
from tests.corpus import raw_tensors
from tests.judges import judge, run_reference

SCRIPT = "megatron/published.py"
ROUTES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": [
        {"to": "megatron", "tp": 3, "pp": 2},
        {"to": "nanotron", "tp": 3},
        {"to": "dcp", "dp": 4},
        {"to": "deepspeed"},
    ],
    "distilbert/distilgpt2": [{"to": "megatron", "tp": 3, "pp": 2}],
}


@pytest.mark.parametrize("repository", ROUTES)
def test_there_and_back(repository, tmp_path):
    original, back = tmp_path / "original", tmp_path / "back"
    fetched = run_reference("torch", SCRIPT, "fetch", repository, original)
    if fetched.returncode == 3:
        pytest.skip(f"the Hugging Face hub cannot be reached: {fetched.stdout.strip()}")
    assert fetched.returncode == 0, fetched.stderr

    source = original
    for hop in [*ROUTES[repository], {"to": "hf"}]:
        # Megatron and nanotron record the model. DCP and DeepSpeed do not, and need to be told.
        config = original if source.name in ("dcp", "deepspeed") else None
        destination = back if hop["to"] == "hf" else tmp_path / hop["to"]
        ckpttool.convert(source, destination, config=config, **hop)
        if source != original:
            shutil.rmtree(source)
        source = destination

    before, after = (raw_tensors(folder / "model.safetensors") for folder in (original, back))
    # GPT-2's causal masks are buffers that the model computes by itself.
    assert [name for name in before | after if before.get(name) != after.get(name) and ".attn.bias" not in name] == []
    first, second = json.loads(judge("torch", SCRIPT, "generate", original, back).splitlines()[-1])
    assert first == second and len(first.split()) > 8
    shutil.rmtree(tmp_path)
