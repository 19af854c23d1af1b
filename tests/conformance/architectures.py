"""Takes the models of `reference/field/save_architectures.py` between formats, and holds each result to transformers'.

python -m tests.conformance.architectures SAVED [CLASS ...]     # prints the figures of docs/models.md
"""

import json
import os
import shutil
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import _EmptyStateDictLoadPlanner, _load_state_dict

import ckpttool
from tests.judges import judge

EXACT, REFUSED, WRONG = "exact", "refused", "wrong"


class Saved:
    """What transformers held in memory, and the files that it made of that."""

    def __init__(self, folder):
        self.files, self.facts = folder / "files", json.loads((folder / "facts.json").read_text())
        self.memory, self.saved = load_file(folder / "memory.safetensors"), load_file(self.files / "model.safetensors")
        self.config = self.files / "config.json"
        held = {code(tensor) for tensor in self.saved.values()}
        suspects = self.memory.keys() & self.facts.get("misloaded", self.memory)
        self.computed = {name for name in suspects if code(self.memory[name]) not in held}

    def require_files(self, folder):
        """A tied tensor may be there a second time."""
        made, tied = load_file(folder / "model.safetensors"), {code(self.memory[name]) for name in self.facts["ties"]}
        spare = tied | {code(self.memory[name]) for name in self.computed}
        require_same({name: t for name, t in made.items() if name in self.saved or code(t) not in spare}, self.saved)

    def require_memory(self, made, report):
        """What the class computes and does not save may be absent, if the user is told."""
        is_told = any("does not save" in line for line in report.assumptions)
        require_same(made, {n: t for n, t in self.memory.items() if n in made or not (is_told and n in self.computed)})


def code(tensor):
    return tensor.flatten()[:1].numpy().tobytes()


def require_same(made, wanted):
    def is_same(name):
        return (
            name in made
            and name in wanted
            and made[name].dtype == wanted[name].dtype
            and made[name].equal(wanted[name])
        )

    differing = [name for name in made | wanted if not is_same(name)]
    assert not differing, f"{len(differing)} tensors differ, such as {differing[:3]}"


def read_by_torch(folder):
    state = {}
    _load_state_dict(state, dcp.FileSystemReader(folder), planner=_EmptyStateDictLoadPlanner(), no_dist=True)
    return state


def job_to_files(model, scratch):
    dcp.save({"model": model.memory}, checkpoint_id=scratch / "job", no_dist=True)
    ckpttool.convert(scratch / "job", scratch / "export", "hf", config=model.config)
    model.require_files(scratch / "export")


def files_to_dcp(model, scratch):
    report = ckpttool.convert(model.files, scratch / "dcp", "dcp")
    model.require_memory(read_by_torch(scratch / "dcp")["model"], report)


def through_deepspeed(model, scratch):
    report = ckpttool.convert(model.files, scratch / "zero", "deepspeed")
    state = torch.load(next((scratch / "zero").rglob("*model_states.pt")), weights_only=False)
    model.require_memory(state["module"], report)
    ckpttool.convert(scratch / "zero", scratch / "export", "hf", config=model.config)
    model.require_files(scratch / "export")


def trainer_to_dcp(model, scratch):
    """The save has one group in transformers' order, and each first moment is a copy of its weight."""
    facts, save = model.facts, shutil.copytree(model.files, scratch / "checkpoint-1", copy_function=os.symlink)
    left_out = {*facts["ties"], *facts["frozen"]}
    trained = {name: model.memory[name] for name in facts["parameters"] if name not in left_out}
    state = [{"step": torch.tensor(1.0), "exp_avg": weight, "exp_avg_sq": weight} for weight in trained.values()]
    group = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.0, "params": list(range(len(state)))}
    torch.save({"state": dict(enumerate(state)), "param_groups": [group]}, save / "optimizer.pt")
    torch.save({"last_epoch": 1, "base_lrs": [0.1], "_last_lr": [0.1]}, save / "scheduler.pt")
    (save / "trainer_state.json").write_text('{"global_step": 1}')
    report = ckpttool.convert(save, scratch / "moved", "dcp")
    model.require_memory(read_by_torch(scratch / "moved/pytorch_model_fsdp_0")["model"], report)
    moments = read_by_torch(scratch / "moved/optimizer_0")["optimizer"]["state"]
    require_same({name: own["exp_avg"] for name, own in moments.items()}, trained)


def verify(model, scratch):
    findings = ckpttool.verify(model.files, quick=True).findings
    assert not findings, str(findings[0])


ROUTES = {job_to_files: "deep", files_to_dcp: "rich", through_deepspeed: "rich", trainer_to_dcp: "rich", verify: "deep"}


def outcomes(saved, names, scratch):
    """Yields the class, the route, the outcome and its cause. At the end transformers loads each export."""
    warnings.simplefilter("ignore")
    (exports := scratch / "exports").mkdir()
    for name in names:
        models = {variant: Saved(saved / name / variant) for variant in set(ROUTES.values())}
        for route, variant in ROUTES.items():
            if route is trainer_to_dcp and (saved / name / "rich/probes.json").read_text() == "null":
                continue  # the slowest route is taken by the generative classes alone
            (own := scratch / "own").mkdir()
            try:
                route(models[variant], own)
                yield name, route.__name__, EXACT, ""
            except (ckpttool.CkpttoolError, AssertionError) as error:
                yield name, route.__name__, WRONG if isinstance(error, AssertionError) else REFUSED, str(error)
            if route is through_deepspeed and (own / "export").exists():
                (own / "export").rename(exports / name)
            shutil.rmtree(own)
    for name, wrong in json.loads(
        judge("torch", "field/load_architectures.py", saved, exports).splitlines()[-1]
    ).items():
        yield name, "from_pretrained", WRONG if wrong else EXACT, str(wrong[:3])


if __name__ == "__main__":
    saved, counts, failing = Path(sys.argv[1]), Counter(), set()
    names = sys.argv[2:] or sorted(path.parent.parent.name for path in saved.glob("*/deep/facts.json"))
    with tempfile.TemporaryDirectory() as scratch:
        for name, route, outcome, cause in outcomes(saved, names, Path(scratch)):
            counts[route, outcome] += 1
            if outcome != EXACT:
                failing.add(name)
                print(name, route, outcome, cause[:300], flush=True)
    print(*(f"{route}: {count} {outcome}" for (route, outcome), count in sorted(counts.items())), sep="\n")
    print(f"{len(names) - len(failing)} of {len(names)} classes are exact on every route")
