"""Exports give their source's logits under transformers 4 too, which many servers are built on."""

import json
import shutil
from pathlib import Path

import ckpttool
from tests.corpus import case, hf_config
from tests.judges import judge

SCALED = "dcp/torchtitan-0.2-pp2-dp2"
CASES = (SCALED, "hf/qwen3", "hf/mixtral", "hf/qwen3-moe-fused", "megatron/v021-llama-tp2-pp2")


def as_transformers_5_writes(config):
    rope = {"rope_type": "default", **(config.pop("rope_scaling", None) or {})}
    return {"rope_parameters": rope | {"rope_theta": config.pop("rope_theta", None)}, **config}


def test_transformers_4_gives_the_logits(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(as_transformers_5_writes(hf_config(case(SCALED)))))
    folders = {}
    for name in CASES:
        config = tmp_path / "config.json" if name == SCALED else None
        folders[ckpttool.convert(case(name).checkpoint, tmp_path / name, "hf", config=config).destination] = name

    # A control: with the spelling of transformers 5 alone, the logits must be off.
    control = shutil.copytree(tmp_path / SCALED, tmp_path / "control")
    written = json.loads((control / "config.json").read_text())
    (control / "config.json").write_text(json.dumps(as_transformers_5_writes(written)))

    pairs = [part for folder, name in {**folders, control: SCALED}.items() for part in (folder, case(name).folder)]
    verdict = json.loads(judge("transformers-4", "field/check_logits.py", *pairs).splitlines()[-1])
    print(verdict)
    assert verdict["version"] == 4
    for folder in folders:
        is_float32 = json.loads(Path(folder, "config.json").read_text())["dtype"] == "float32"
        assert verdict["errors"][folder] <= (1e-4 if is_float32 else 0.1), folder
    assert verdict["errors"][str(control)] > 10 * verdict["errors"][str(tmp_path / SCALED)] + 1e-3
