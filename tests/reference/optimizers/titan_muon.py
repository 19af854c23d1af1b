"""torchtitan 0.4's Llama 3 under its DistMuon, with AdamW for the rest. The gradients are seeded noise.

titan_muon.py save CASE                 writes fixtures/optimizers/muon-titan, on two ranks
titan_muon.py resume CASE FOLDER ...    resumes each on one rank, and prints how far its next steps are off
"""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).parent.parent / "dcp"))
import harness
import titan
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import distribute_tensor

STEPS, MATRICES = 3, r"layers\.\d+\.(attention|feed_forward)\."
CONFIG = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 24, "vocab_size": 16, "num_hidden_layers": 1}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4, "max_position_embeddings": 64}


class Job(titan.Job):
    def __init__(self, folder, ranks, seed):
        super().__init__(CONFIG, SimpleNamespace(pp=1, dp=ranks, tp=1, seed=seed, own_checkpointer=False), str(folder))

    def before_adamw(self):
        from torchtitan.components.optim.optimizer import DistMuon
        from torchtitan.distributed.flex_shard import BucketConfig, ComputeLayout, Owned

        layout = ComputeLayout(shardings_by_mesh_axis={"dp": Owned()}, compute_dtype=torch.bfloat16)
        layouts = {name: layout for name, _ in self.model.named_parameters() if re.search(MATRICES, name)}
        buckets = [BucketConfig(patterns=("*",))]
        return [DistMuon.Config(pattern=MATRICES, compute_sharding_by_fqn=layouts, bucket_configs=buckets, lr=titan.LR)]

    def train(self, steps):
        for _ in range(steps):
            torch.manual_seed(self.step)
            for p in self.model.parameters():
                p.grad = distribute_tensor(torch.randn(p.shape), p.device_mesh, p.placements, src_data_rank=None)
            self.optimizers.step()
            self.schedulers.step()
            self.step += 1
        return {name: p.full_tensor().detach().clone() for name, p in self.model.named_parameters()}


def save(case):
    job = Job(case / "checkpoint", 2, seed=1)
    truth = {f"model/{name}": weight for name, weight in job.train(STEPS).items()}
    job.manager.save(STEPS)
    truth |= {f"next/{name}": weight for name, weight in job.train(STEPS).items()}
    if job.dp_rank == 0:
        save_file(truth, case / "truth.safetensors")
        (case / "config.json").write_text(json.dumps(CONFIG))


def resume(case, *folders):
    truth = load_file(case / "truth.safetensors")
    for folder in folders:
        job = Job(folder, 1, seed=2)
        assert job.manager.load()
        assert all(torch.equal(weight, truth[f"model/{name}"]) for name, weight in job.train(0).items())
        after = job.train(STEPS).items()
        gaps = ((w - truth[f"next/{n}"]).norm() / (truth[f"next/{n}"] - truth[f"model/{n}"]).norm() for n, w in after)
        print(f"## {json.dumps([folder.name, float(max(gaps))])}", flush=True)


if __name__ == "__main__":
    titan.import_torchtitan()
    ranks, work = {"save": (2, save), "resume": (1, resume)}[sys.argv[1]]
    harness.launch(ranks, work, *map(Path, sys.argv[2:]))
