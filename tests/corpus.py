"""The cases in `fixtures/`, and comparisons with their truth that use the safetensors library, not our reader."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors

import ckpttool

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "fixtures"
# No released package writes nanotron 1.5, so those cases are not in the repository.
OUTSIDE = ROOT.parent / "shared" / "corpus"
READ_FORMATS = ("dcp", "deepspeed", "fsdp_ranks", "hf", "megatron", "nanotron")
DAMAGED = "megatron/v016-fully-reshardable-damaged"


@dataclass(frozen=True)
class Case:
    folder: Path

    @property
    def name(self):
        return f"{self.folder.parent.name}/{self.folder.name}"

    @property
    def checkpoint(self):
        return self.folder / "checkpoint"

    @property
    def facts(self):
        return json.loads((self.folder / "case.json").read_text("utf-8"))

    def truth(self):
        """{key: (dtype, shape, bytes)}, without the probe."""
        tensors = raw_tensors(self.folder / "truth.safetensors")
        return {key: tensor for key, tensor in tensors.items() if not key.startswith(("probe/", "merged/"))}

    def copy(self, into):
        """A writable copy of the checkpoint."""
        return writable_copy(self.checkpoint, into / "checkpoint")


def writable_copy(source, target):
    shutil.copytree(source, target)
    for path in [target, *target.rglob("*")]:
        path.chmod(0o755 if path.is_dir() else 0o644)
    return target


def case(name):
    if name.startswith("nanotron/v15-"):
        if not (OUTSIDE / name).is_dir():
            pytest.skip("the nanotron 1.5 cases are not in the repository")
        return Case(OUTSIDE / name)
    return Case(FIXTURES / name)


def healthy_cases(*formats):
    folders = [path.parent for name in formats or READ_FORMATS for path in (FIXTURES / name).glob("*/case.json")]
    if not formats or "nanotron" in formats:
        folders += (OUTSIDE / "nanotron").glob("v15-*")
    return [found for found in map(Case, sorted(folders)) if found.name != DAMAGED]


def each(cases):
    """Parametrise a test's `case` argument."""
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def raw_tensors(path):
    return {
        key: (entry["dtype"], entry["shape"], bytes(entry["data"]))
        for key, entry in safetensors.deserialize(Path(path).read_bytes())
    }


def exported(checkpoint, scratch, **options):
    """A checkpoint's tensors by way of a safetensors export, in the form of `Case.truth`."""
    ckpttool.convert(checkpoint, scratch / "export.safetensors", to="safetensors", force=True, **options)
    return raw_tensors(scratch / "export.safetensors")


def differing(got, expected):
    """Keys that are on one side only, or whose dtype, shape or bits differ."""
    return sorted(key for key in got.keys() | expected.keys() if got.get(key) != expected.get(key))


def hf_config(case):
    """The `config.json` that a user would give for a DCP or DeepSpeed case, which records no model."""
    facts = case.facts
    return {"model_type": "llama"} | (facts.get("model_config") or facts["model"])


def config_file(case, folder):
    (folder / "given-config.json").write_text(json.dumps(hf_config(case)))
    return folder / "given-config.json"


def snapshot(folder):
    """Every file below a folder, with its bytes."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
