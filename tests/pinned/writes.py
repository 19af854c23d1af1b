"""The writes whose output is pinned, and the digests that stand for each.

A refactoring must not change one byte of what the writers make. `python -m tests.pinned` pins again after a deliberate
change; with `PART` it pins only the fixtures whose names contain that.
"""

import hashlib
import json
import shutil
from pathlib import Path

import ckpttool
from tests.corpus import FIXTURES, Case, config_file

DIGESTS = Path(__file__).with_name("digests.txt")
SOURCES = {
    str(path.relative_to(FIXTURES)).removesuffix("/checkpoint"): path
    for pattern in ("*/*/checkpoint", "trainers/*/run", "opaque/*", "stored/export-*")
    for path in sorted(FIXTURES.glob(pattern))
}
BATCH = {"global_batch_size": 12, "lr_decay_style": "constant"}
RESHARDS = {"dp2": {"dp": 2}, "tp2-pp2": {"tp": 2, "pp": 2}, "zero3": {"dp": 4, "zero_stage": 3}}
EXPORTS = {
    "safetensors": {"to": "safetensors"},
    "torch-bf16": {"to": "torch", "dtype": "bf16"},
    "hdf5-weights": {"to": "hdf5", "weights_only": True},
    "peft": {"to": "peft"},
}
TRANSLATIONS = {
    "hf": {"to": "hf", "dtype": "fp32"},
    "dcp": {"to": "dcp", "dp": 2},
    "torchtitan": {"to": "torchtitan", "dp": 2},
    "deepspeed": {"to": "deepspeed", "dp": 2, "zero_stage": 2},
    "megatron": {"to": "megatron", "dp": 2},
    "nanotron": {"to": "nanotron", "tp": 2},
    "trainer": {"to": "trainer"},
    "dcp-weights": {"to": "dcp", "weights_only": True, "dtype": "bf16"},
}
LIKES = {
    "dcp/fsdp2-dp3": ["dcp/fsdp2-dp3", "dcp/accelerate-dp2"],
    "fsdp_ranks/fsdp1-dp3-tied": ["fsdp_ranks/fsdp1-dp3-tied", "fsdp_ranks/hsdp-2x2-tied"],
    "deepspeed/zero2_bf16_dp2": ["deepspeed/zero3_bf16_dp3", "deepspeed/zero2_bf16_dp2_fusedadam"],
    "megatron/v021-llama-tp2-pp2": ["megatron/v021-llama-single-torch-adam", "megatron/v021-te-order-tp2-dp2-buckets"],
}
"""For a source, the saves that stand for a target job."""


def writes_of(name, scratch):
    """{label: options}. Those with `to` are conversions."""
    folder = SOURCES[name].parent
    told = {"allow_loss": "all"}
    if name.startswith(("dcp/", "deepspeed/", "fsdp_ranks/")) and {"model", "model_config"} & Case(folder).facts.keys():
        told["config"] = config_file(Case(folder), scratch)
    writes = RESHARDS | EXPORTS | {label: options | told for label, options in TRANSLATIONS.items()}
    if not name.startswith(("megatron/", "frontier/", "hf/")):
        writes["megatron"] |= {"settings": BATCH}
    for like in LIKES.get(name, ()):
        to = like.partition("/")[0].removesuffix("_ranks")
        writes[f"like:{like}"] = {"to": to, "like": SOURCES[like]} | ({} if name.startswith(to) else told)
    if (folder / "base").is_dir():
        writes["merged"] = {"to": "hf", "merge_lora": True, "base": folder / "base"}
    return writes


def digests_of(name, scratch):
    """{label: the number of files, their digest and that of the report; or the class of the refusal}"""
    return {label: _written(SOURCES[name], scratch, options) for label, options in writes_of(name, scratch).items()}


def _written(source, scratch, options):
    (output := scratch / "output").mkdir()
    write = ckpttool.convert if "to" in options else ckpttool.reshard
    try:
        report = write(source, output / "written", workers=1, **options).to_json()
        files = {str(p.relative_to(output)): _digest(p.read_bytes()) for p in output.rglob("*") if p.is_file()}
    except ckpttool.CkpttoolError as error:
        return type(error).__name__
    finally:
        shutil.rmtree(output)
    told = {key: report[key] for key in ("format", "topology", "resume", "assumptions", "launch")}
    texts = (json.dumps(value, sort_keys=True).replace(str(FIXTURES), "") for value in (files, told))
    return " ".join([str(len(files)), *(_digest(text.encode()) for text in texts)])


def _digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def pinned():
    found = {}
    for line in DIGESTS.read_text().splitlines():
        name, label, digests = line.split(" ", 2)
        found.setdefault(name, {})[label] = digests
    return found
