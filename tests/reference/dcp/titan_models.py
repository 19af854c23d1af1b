"""Every model that torchtitan (0.2.2 or 0.4.0) ships with a Hugging Face adapter, on one CPU rank.

    titan_models.py save ROOT            a folder in ROOT for each model
    titan_models.py load ROOT JOBS.json  {label: [model, folder that holds step-N]}; prints the faults of each

Model, optimizer, scheduler, CheckpointManager and adapter are torchtitan's. The gradients are seeded
noise, so no GPU kernel is needed. A saved folder has `checkpoint/`, `config.json`, the live tensors as
`truth.safetensors`, those after one more step as `next.safetensors`, and in `hf.safetensors` what the adapter makes
of the weights and of each moment.
"""

from __future__ import annotations

import json
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import harness
import titan
import titan_flavours
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoConfig

STEPS = 3


class Job(titan.Job):
    def __init__(self, name: str, folder: Path, seed: int) -> None:
        self.args, self.dp_rank, self.step = SimpleNamespace(dp=1, own_checkpointer=False), 0, 0
        self.model, self.adapter = titan_flavours.build(titan_flavours.FLAVOURS[name])
        torch.manual_seed(seed)
        for tensor in self.model.state_dict().values():
            tensor.normal_() if tensor.is_floating_point() else tensor.random_(3)
        self.manager = (self.manager_0_4 if titan.FUSED else self.manager_0_2)(str(folder))

    def train(self, steps: int) -> None:
        for _ in range(steps):
            torch.manual_seed(self.step)
            for parameter in self.model.parameters():
                parameter.grad = torch.randn_like(parameter)
            self.optimizers.step()
            self.schedulers.step()
            self.step += 1

    def live(self) -> harness.Tensors:
        return harness.live_state(self.model, self.optimizers.optimizers[0])

    def as_hf(self) -> Iterator[tuple[str, torch.Tensor]]:
        weights, state = self.model.state_dict(), self.optimizers.optimizers[0].state
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        for role in ("model", *harness.MOMENTS):
            own = weights | {name: state[p][role] for name, p in parameters.items() if role != "model"}
            for name, value in self.adapter.to_hf(own).items():
                # 0.2 names gpt-oss's experts as MXFP4 files do, which have the output size first.
                value = value.transpose(1, 2) if name.endswith("_blocks") else value
                yield f"{role}/{name.removesuffix('_blocks')}", harness.full(value)


def save(root: Path) -> None:
    for name, flavour in titan_flavours.FLAVOURS.items():
        job = Job(name, root / name / "checkpoint", seed=1)
        job.train(STEPS)
        job.manager.save(STEPS)
        save_file(job.live(), root / name / "truth.safetensors")
        save_file(dict(job.as_hf()), root / name / "hf.safetensors")
        job.train(1)
        save_file(job.live(), root / name / "next.safetensors")
        if flavour.config.get("model_type") in CONFIG_MAPPING:
            AutoConfig.for_model(**json.loads(json.dumps(flavour.config))).save_pretrained(root / name)
        else:
            (root / name / "config.json").write_text(json.dumps(flavour.config))


def faults(root: Path, name: str, folder: Path) -> list[str]:
    """A whole run must also take the next step as the source did. No Hugging Face file has a bias for balance alone."""
    job, truth = Job(name, folder, seed=2), load_file(root / name / "truth.safetensors")
    assert job.manager.load()
    exported = any(key.endswith(("correction_bias", "gate.bias")) for key in load_file(root / name / "hf.safetensors"))
    reset = {key: torch.zeros_like(value) for key, value in truth.items() if "expert_bias" in key and not exported}
    if not job.step:
        return harness.differences(harness.live_state(job.model, None), _weights(truth | reset))
    found = harness.differences(job.live(), truth | reset)
    job.train(1)
    return found + harness.differences(job.live(), load_file(root / name / "next.safetensors") | reset)


def _weights(state: harness.Tensors) -> harness.Tensors:
    return {key: value for key, value in state.items() if key.startswith("model/")}


def load(root: Path, jobs: Path) -> None:
    for label, (name, folder) in json.loads(jobs.read_text()).items():
        try:
            found = faults(root, name, Path(folder))
        except BaseException:  # DCP's own error is no Exception
            found = [traceback.format_exc()[-600:]]
        print(f"## {json.dumps([label, found])}", flush=True)


if __name__ == "__main__":
    titan.import_torchtitan()
    harness.launch(1, {"save": save, "load": load}[sys.argv[1]], *map(Path, sys.argv[2:]))
