"""Seeded property test: through a random chain of topologies and back, nothing changes.

DeepSpeed and nanotron have such chains in their own `test_reshard.py`, from every case.
"""

import random

import pytest

import ckpttool
from tests.corpus import case, differing, exported

pytestmark = pytest.mark.slow

DP = [1, 2, 3, 4, 6]
CHOICES = {
    "dcp/fsdp2-dp2-tp2": {"dp": DP, "tp": [1, 2, 3], "pp": [1, 2, 3]},
    "dcp/torchtitan-0.4-dp2": {"dp": DP, "tp": [1, 2], "pp": [1, 2]},
    "dcp/oddities": {"dp": DP},
    "megatron/v021-llama-tp2-pp2": {"dp": DP, "tp": [1, 2, 4], "pp": [1, 2, 4]},
    "megatron/v016-tied-tp2-dp2": {"dp": DP, "tp": [1, 2], "pp": [1, 2]},
    "megatron/v021-moe-dp2-ep2": {"dp": [4, 12], "ep": [1, 2, 4], "pp": [1, 2]},
}


def settings_for(rng, name, source, topology):
    if not name.startswith("megatron"):
        return {}
    rows = source["model/embedding.word_embeddings.weight"].shape[0]  # hold the padded vocabulary
    layout = rng.choice(["fully_reshardable", "dp_reshardable"])
    return {"make_vocab_size_divisible_by": rows // topology.get("tp", source.topology.tp), "optimizer_format": layout}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", CHOICES)
def test_a_chain_of_reshards_changes_nothing(name, seed, tmp_path):
    rng, origin = random.Random(f"{name}/{seed}"), case(name).checkpoint
    source, fingerprint = ckpttool.open(origin), ckpttool.inspect(origin, fingerprint=True).fingerprint
    chain = [{axis: rng.choice(sizes) for axis, sizes in CHOICES[name].items()} for _ in range(3)]
    recorded = {axis: getattr(source.topology, axis) for axis in CHOICES[name]}
    home = {axis: 1 if size is None else size for axis, size in recorded.items()}
    path = origin
    for link, topology in enumerate([*chain, home]):
        ckpttool.reshard(
            path, path := tmp_path / str(link), **topology, settings=settings_for(rng, name, source, topology)
        )
        assert ckpttool.inspect(path, fingerprint=True).fingerprint == fingerprint, chain
    report = ckpttool.diff(origin, path)
    assert (report.tensors, report.state) == ((), ()), chain
    assert ckpttool.verify(path).findings == ()
    assert differing(exported(path, tmp_path), exported(origin, tmp_path)) == []
