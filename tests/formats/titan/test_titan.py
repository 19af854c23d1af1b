"""torchtitan's own checkpointer: the places of shards, and what a reshard carries."""

import pickle
from dataclasses import replace

import pytest
import torch
from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset
from torch.distributed.tensor.placement_types import Replicate, Shard, _StridedShard

import ckpttool
from ckpttool.core.arrays.dtypes import FLOAT32
from ckpttool.formats.titan.index import Cut, Index, Mesh, Spread, read_index
from ckpttool.formats.titan.target import Target
from ckpttool.storage.files import entry_at
from tests import damage
from tests.checks.test_faults import assert_fails_naming
from tests.corpus import case, config_file, differing, exported
from tests.formats.megatron.files import edit, joined

SOURCE = case("further/torch_checkpointing/dp2")
TO = "torch_checkpointing"


def index_of(run):
    return read_index(entry_at(str(next(run.rglob("metadata.pkl")))))


@pytest.mark.parametrize(
    "placements",
    [(Shard(0), Shard(1)), (Replicate(), Shard(0)), (Shard(0), Shard(0)), (_StridedShard(0, split_factor=2), Shard(0))],
)
@pytest.mark.parametrize("rows", [12, 14])
def test_shards_lie_where_torch_has_them(placements, rows):
    cuts = tuple(Cut(p.dim, getattr(p, "split_factor", None)) if hasattr(p, "dim") else None for p in placements)
    spread = Spread(FLOAT32, (rows, 5), Mesh((3, 2), tuple(range(6))), cuts)
    for rank, position in spread.mesh.positions.items():
        shape, start = _compute_local_shape_and_global_offset((rows, 5), (3, 2), list(position), placements)
        assert spread.box_of(rank) == (start, shape)


@pytest.mark.parametrize(("dp", "replicate"), [(1, 1), (5, 1), (4, 2)])
def test_a_reshard_keeps_every_bit(dp, replicate, tmp_path):
    ckpttool.reshard(SOURCE.checkpoint, out := tmp_path / "out", dp=dp, settings={"replicate": replicate})
    assert ckpttool.verify(out).findings == ()
    assert differing(exported(out, tmp_path), SOURCE.truth()) == []
    assert ckpttool.diff(SOURCE.checkpoint, out).equal
    assert (out / f"step-3/train_state_{dp - 1}.pt").exists()


@pytest.mark.parametrize("like", [None, SOURCE.checkpoint])
def test_a_conversion_has_the_index_of_the_real_job(like, tmp_path):
    def entries(run):
        items = pickle.loads((run / "step-3/metadata.pkl").read_bytes())["metadata"]
        return {(item, path): own for item in items for path, own in items[item]["nested_path_to_metadata"].items()}

    options = {"config": config_file(SOURCE, tmp_path), "dp": 2}
    ckpttool.convert(SOURCE.checkpoint, tmp_path / "dcp", "dcp", **options)
    ckpttool.convert(tmp_path / "dcp", out := tmp_path / "out", TO, like=like, **options)
    ours, theirs = entries(out), entries(SOURCE.checkpoint)
    assert ours.keys() == theirs.keys()
    assert [key for key, (group,) in theirs.items() if group not in ours[key]] == []
    assert differing(exported(out, tmp_path), SOURCE.truth()) == []


def job_with_tp_and_pp(folder):
    """The same state on 2 x 2 x 2 ranks, as PP, FSDP and TP."""
    stages = [Mesh((2, 2), tuple(range(first, first + 4)), ("dp_shard", "tp")) for first in (0, 4)]
    spreads = {
        item: {
            key: replace(s, mesh=Mesh((8,), tuple(range(8))))
            if s.is_plain
            else replace(s, mesh=stages["lm_head" in key], cuts=(Cut(s.cuts[0].axis, 2), s.cuts[0]))
            for key, s in own.items()
        }
        for item, own in index_of(SOURCE.checkpoint).items.items()
    }
    leaves = damage.read(SOURCE.checkpoint).native.leaves
    items = {item: {path[1]: value for path, value in leaves.items() if path[0] == item} for item in spreads}
    folder.mkdir()
    for file in Target(2, like=Index(8, spreads)).files(items, spreads, ""):
        (folder / file.path).write_bytes(joined(file.segments()))
    return folder


def with_dataloaders(tmp_path):
    root = SOURCE.copy(tmp_path)
    for rank in range(2):
        torch.save({"dp_world_size": 2, f"dp_rank_{rank}": {"at": rank}}, root / f"step-3/dataloader_{rank}.pt")
    return root


def test_like_gives_the_meshes_and_each_rank_its_dataloader(tmp_path):
    like, out = job_with_tp_and_pp(tmp_path / "like"), tmp_path / "out"
    report = ckpttool.reshard(with_dataloaders(tmp_path), out, like=like)
    assert str(ckpttool.inspect(out).topology) == "TP 2 x PP 2 x DP 2"
    assert report.resume[ckpttool.Part.DATA].fate == "kept"
    loaders = [torch.load(out / f"step-3/dataloader_{rank}.pt") for rank in range(8)]
    assert ["dp_rank_1" in own for own in loaders] == [False, False, True, True] * 2
    ckpttool.reshard(out, tmp_path / "back", dp=2)
    assert differing(exported(tmp_path / "back", tmp_path), SOURCE.truth()) == []


def test_dataloaders_do_not_follow_to_another_dp(tmp_path):
    root = with_dataloaders(tmp_path)
    with pytest.raises(ckpttool.UsageError, match="--allow-loss data"):
        ckpttool.reshard(root, tmp_path / "out", dp=3)
    report = ckpttool.reshard(root, tmp_path / "out", dp=3, allow_loss="data")
    assert report.launch["checkpointer.exclude_from_loading"] == "dataloader"
    assert not list((tmp_path / "out").rglob("dataloader*"))


def test_a_hugging_face_model_starts_a_job(tmp_path):
    ckpttool.convert(SOURCE.checkpoint, tmp_path / "hf", "hf", config=config_file(SOURCE, tmp_path))
    ckpttool.convert(tmp_path / "hf", tmp_path / "out", TO, dp=2)
    assert ckpttool.diff(SOURCE.checkpoint, tmp_path / "out/step-0", only="model").equal


def test_a_rank_at_another_step_fails(tmp_path):
    root = SOURCE.copy(tmp_path)
    edit(root / "step-3/train_state_1.pt", lambda saved: saved.update(ntokens_seen=1))
    assert ckpttool.verify(root).findings == ()
    edit(root / "step-3/train_state_1.pt", lambda saved: saved.update(step=2))
    assert_fails_naming(root, ["train_state_1.pt"])


def test_latest_passes_over_a_save_in_progress(tmp_path):
    root = SOURCE.copy(tmp_path)
    (root / "tmp_step-4").mkdir()
    (root / "tmp_step-4/model_0.pt").write_bytes(b"PK")
    assert ckpttool.latest(root).path == str(root / "step-3")


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"tp": 2}, "--tp needs --like"),
        ({"dp": 3, "like": SOURCE.checkpoint}, "--like has DP 2"),
        ({"like": case("dcp/torchtitan-0.4-dp2").checkpoint}, "--like must be a save of"),
    ],
)
def test_refusals_name_the_option(options, told, tmp_path):
    with pytest.raises(ckpttool.UsageError, match=told):
        ckpttool.reshard(SOURCE.checkpoint, tmp_path / "out", **options)
