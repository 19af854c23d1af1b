"""Per-rank FSDP files: finding them, their faults, and what a reshard carries."""

import json
import shutil

import numpy as np
import pytest
import torch

import ckpttool
from ckpttool.containers.pickle.plain import plain
from ckpttool.containers.torch.read import read_torch
from ckpttool.containers.torch.write import torch_file
from ckpttool.core.arrays.lazy import constant
from ckpttool.core.arrays.views import narrow
from ckpttool.engine.fetch import fetch
from ckpttool.formats.fsdp.optimizer import matched
from ckpttool.storage.files import entry_at
from tests import damage
from tests.checks import test_faults
from tests.checks.test_faults import Subject, assert_fails_naming, one
from tests.containers.torch.test_torch_files import write
from tests.corpus import ROOT, case, differing, each, exported, healthy_cases, snapshot

FSDP2, FSDP1, HSDP = (case(f"fsdp_ranks/{name}") for name in ("fsdp2-dp3", "fsdp1-dp3-tied", "hsdp-2x2-tied"))
ACTOR, TRACKER = "global_step_3/actor", "latest_checkpointed_iteration.txt"
EMBEDDING = "model.embed_tokens.weight"


def edit(root, pattern, change):
    path = one(root, pattern)
    saved = read_torch(entry_at(str(path))).value
    change(saved)
    write(root / "edited", torch_file("", saved)).replace(path)
    return [path.name]


def later_optimizer(root, subject):
    def advance(saved):
        for fields in saved["state"].values():
            fields["step"] = constant(np.array(5, np.float32))

    return edit(root, "optim*rank_1.pt", advance)


def short_moment(root, subject):
    def shorten(saved):
        fields = saved["state"][1]
        if subject.case == FSDP2.name:
            fields = fields["exp_avg"].args[3][1]
        key = "_local_tensor" if subject.case == FSDP2.name else "exp_avg"
        fields[key] = narrow(fields[key], 0, 0, fields[key].shape[0] - 1)

    return edit(root, "optim*rank_1.pt", shorten)


def copied_rank(root, subject):
    target, source = (one(root, pattern) for pattern in subject.files)
    damage.rewrite(target, source.read_bytes())
    return [target.name]


def swap_optimizers(root, subject):
    damage.swap(one(root, "optim*rank_0.pt"), one(root, "optim*rank_1.pt"))
    return ["optim_world_size_3_rank_[01]"]


def changed_replica(root, subject):
    def change_the_tied_head(saved):
        head = saved["lm_head.weight"].args[3][1]
        values = fetch(head["_local_tensor"])
        values[0, 0] += 1
        head["_local_tensor"] = constant(values)

    if subject.replicated:
        return test_faults.changed_replica(root, subject)
    return [*edit(root, subject.files[0], change_the_tied_head), EMBEDDING]


def flip_pickle(root, subject):
    path = one(root, subject.files[0])
    damage.flip(path, path.read_bytes().index(b"embed_tokens"))
    return [path.name]


DAMAGES = test_faults.DAMAGES | {
    "flipped pickle": flip_pickle,
    "swapped model files": test_faults.swap_ranks,
    "swapped optimizer files": swap_optimizers,
    "optimizer file from another step": later_optimizer,
    "scheduler from another step": lambda root, _: edit(
        root, "extra*rank_1.pt", lambda saved: saved["lr_scheduler"].update(last_epoch=5)
    ),
    "missing weight": lambda root, _: edit(root, "model*rank_1.pt", lambda saved: saved.pop(EMBEDDING)),
    "changed replica": changed_replica,
    "short moment": short_moment,
    "one rank's file twice": copied_rank,
}
FILES = ("model*rank_1.pt", "model*rank_0.pt"), "fsdp_config.json", ("*rank_2.pt", "fsdp_config.json", "latest*")
SUBJECTS = {"FSDP1": Subject(FSDP1.name, *FILES), "FSDP2": Subject(FSDP2.name, *FILES, HSDP.name)}


def documented_matrix():
    section = (ROOT / "docs/formats/fsdp.md").read_text().partition("| Damage | FSDP1 | FSDP2 |\n")[2]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in section.split("\n\n")[0].splitlines()[1:]]
    assert rows
    return [(fault, name, cell) for fault, *cells in rows for name, cell in zip(SUBJECTS, cells, strict=True)]


@pytest.mark.parametrize(("fault", "name", "caught"), documented_matrix())
@pytest.mark.parametrize("sealed", [False, True])
@pytest.mark.slow
def test_the_fault_matrix(fault, name, caught, sealed, tmp_path):
    root = test_faults.copy_for(fault, SUBJECTS[name], tmp_path)
    assert not sealed or ckpttool.verify(root, seal=True).seal_written
    names = DAMAGES[fault](root, SUBJECTS[name])
    if caught == "seal" and not sealed:
        assert ckpttool.verify(root).ok
        return
    assert_fails_naming(root, names)
    if sealed or fault != "NaN under a valid CRC":
        with pytest.raises(ckpttool.DamagedError):
            ckpttool.reshard(root, tmp_path / "out", dp=2)
        assert list(tmp_path.iterdir()) == [root]


@each(healthy_cases("fsdp_ranks"))
@pytest.mark.parametrize("dp", [1, 5])
def test_a_reshard_keeps_every_bit(case, dp, tmp_path):
    report = ckpttool.reshard(case.checkpoint, tmp_path / "out", dp=dp, settings={"replicate": 1})
    assert report.resume[ckpttool.Part.RNG].fate == "remapped"
    assert ckpttool.verify(tmp_path / "out", resumable=True).findings == ()
    assert differing(exported(tmp_path / "out", tmp_path), case.truth()) == []
    assert ckpttool.diff(case.checkpoint, tmp_path / "out").equal
    assert json.loads((tmp_path / "out" / ACTOR / "fsdp_config.json").read_text())["world_size"] == dp


def test_fsdp1_grows_from_one_rank_only_like_a_sharded_save(tmp_path):
    ckpttool.reshard(FSDP1.checkpoint, tmp_path / "one", dp=1)
    with pytest.raises(ckpttool.UsageError, match="--like"):
        ckpttool.reshard(tmp_path / "one", tmp_path / "two", dp=2)
    ckpttool.reshard(tmp_path / "one", tmp_path / "two", dp=2, like=FSDP1.checkpoint)
    assert differing(exported(tmp_path / "two", tmp_path), FSDP1.truth()) == []


@pytest.mark.parametrize("path", ["", TRACKER, "global_step_3", ACTOR, f"{ACTOR}/optim_world_size_3_rank_1.pt"])
def test_any_path_finds_the_checkpoint(path):
    report = ckpttool.inspect(FSDP2.checkpoint / path)
    assert (report.format, report.step, report.topology.dp) == ("fsdp", 3, 3)


def test_a_run_without_actor_or_config_or_record_of_its_wrapping(tmp_path):
    root = FSDP1.copy(tmp_path)
    (root / ACTOR).rename(root / "moved")
    (root / "moved").replace(root / "global_step_3")
    (root / "global_step_3/fsdp_config.json").unlink()
    shutil.rmtree(root / "global_step_3/huggingface")
    edit(root, "model*rank_0.pt", lambda saved: vars(saved).clear())
    ckpttool.reshard(root, tmp_path / "out", dp=2)
    assert (tmp_path / "out/global_step_3/optim_world_size_2_rank_1.pt").exists()
    assert differing(exported(tmp_path / "out", tmp_path), FSDP1.truth()) == []


def test_the_critic_the_dataloader_and_the_tokenizer_follow(tmp_path):
    root = HSDP.copy(tmp_path)
    shutil.copytree(case("fsdp_ranks/fsdp1-dp3-tied").checkpoint / ACTOR, root / "global_step_3/critic")
    torch.save({"_num_yielded": 3}, root / "global_step_3/data.pt")
    (root / ACTOR / "huggingface/tokenizer.json").write_text("{}")
    assert ckpttool.verify(root).findings == ()
    report = ckpttool.reshard(root, tmp_path / "out", dp=6)
    assert report.resume[ckpttool.Part.DATA].fate == "kept"
    for name in ("global_step_3/data.pt", f"{ACTOR}/huggingface/tokenizer.json", TRACKER):
        assert snapshot(tmp_path / "out")[name] == snapshot(root)[name]
    assert ckpttool.inspect(tmp_path / "out/global_step_3/critic").topology.dp == 6
    assert differing(exported(tmp_path / "out/global_step_3/critic", tmp_path), FSDP1.truth()) == []
    ckpttool.convert(root, tmp_path / "hf", "hf")
    assert (tmp_path / "hf/tokenizer.json").exists()
    spot = damage.spots(root / "global_step_3/critic", "model")[0]
    damage.flip(spot.path, spot.offset)
    assert_fails_naming(root, ["critic"])


def test_buffers_that_differ_are_named_and_do_not_fail(tmp_path):
    root = FSDP2.copy(tmp_path)
    edit(root, "model*rank_1.pt", lambda saved: saved.update({"model.token_counts": constant(np.zeros(37, np.int64))}))
    assert ckpttool.verify(root).ok
    assert "token_counts" in " ".join(ckpttool.reshard(root, tmp_path / "out", dp=2).assumptions)
    assert differing(exported(tmp_path / "out", tmp_path), FSDP2.truth()) == []


def test_latest_passes_over_a_crashed_save_and_mends_the_tracker(tmp_path):
    root = FSDP2.copy(tmp_path)
    (root / "global_step_10/actor").mkdir(parents=True)
    (root / TRACKER).write_text("10")
    assert not ckpttool.verify(root).ok
    assert ckpttool.latest(root, set_pointer=True).path == str(root / "global_step_3")
    assert (root / TRACKER).read_text() == "3"


def test_slots_are_named_only_if_one_choice_fits():
    weights = {("a",): 4, ("b",): 4, ("c",): 2}
    assert matched([[0, 1], [2]], {0: 4, 1: 4, 2: 2}, weights) == {0: ("a",), 1: ("b",), 2: ("c",)}
    assert matched([[0, 1]], {0: 4, 1: 2}, weights) is None
    assert matched([[0, 1, 2]], {0: 2}, weights) is None


@pytest.mark.parametrize(
    ("source", "options", "told"),
    [
        (HSDP, {"dp": 3}, "--set replicate"),
        (FSDP2, {"tp": 2}, "--tp does not apply"),
        (FSDP2, {"dtype": "bf16"}, "--weights-only"),
        (FSDP2, {"like": FSDP1.checkpoint}, "another model"),
        (FSDP2, {"param_order": [EMBEDDING]}, "--param-order must name"),
        (case("dcp/fsdp2-dp3"), {}, "--like PATH"),
    ],
)
def test_refusals_name_the_option(source, options, told, tmp_path):
    with pytest.raises(ckpttool.UsageError, match=told):
        ckpttool.convert(source.checkpoint, tmp_path / "out", "fsdp", **options)
    assert list(tmp_path.iterdir()) == []


def test_a_hugging_face_model_becomes_the_weights_of_a_job(tmp_path):
    ckpttool.convert(FSDP1.checkpoint, tmp_path / "hf", "hf")
    ckpttool.convert(tmp_path / "hf", tmp_path / "out", "fsdp", like=FSDP1.checkpoint, dp=2)
    assert ckpttool.diff(FSDP1.checkpoint, tmp_path / "out", only="model").equal


@each(healthy_cases("fsdp_ranks"))
def test_at_the_same_size_tensors_are_pickled_as_torch_pickled_them(case, tmp_path):
    def pickled(root):
        def without_hashes(value):
            if isinstance(value, dict):
                return {key: without_hashes(inner) for key, inner in value.items() if key != "_hash"}
            return list(map(without_hashes, value)) if isinstance(value, list) else value

        paths = sorted(root.rglob("*_rank_1.pt"))
        saved = [read_torch(entry_at(str(path))).value for path in paths]
        return without_hashes(plain(saved, lambda array: (array.shape, fetch(array).tobytes())))

    ckpttool.reshard(case.checkpoint, tmp_path / "out")
    assert pickled(tmp_path / "out") == pickled(case.checkpoint)
