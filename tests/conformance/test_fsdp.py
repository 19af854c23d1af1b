"""Real FSDP1 and FSDP2 jobs resume the per-rank files that ckpttool writes, each rank from its own three."""

import pytest
import torch

import ckpttool
from tests.conformance.batches import assert_exit, run_batch
from tests.corpus import Case, case, differing, exported

FSDP2, HSDP, FSDP1, NO_MESH = (
    case(f"fsdp_ranks/{name}") for name in ("fsdp2-dp3", "hsdp-2x2-tied", "fsdp1-dp3-tied", "fsdp1-sharded-tensor-dp3")
)
RESHARDS = {
    "fsdp2-grows": (FSDP2, 4, 1),
    "fsdp2-shrinks": (FSDP2, 2, 1),
    "fsdp2-to-one": (FSDP2, 1, 1),
    "fsdp2-to-hsdp": (FSDP2, 4, 2),
    "hsdp-to-fsdp2": (HSDP, 3, 1),
    "fsdp1-grows": (FSDP1, 4, 1),
    "fsdp1-shrinks": (FSDP1, 2, 1),
    "fsdp1-to-one": (FSDP1, 1, 1),
    "fsdp1-to-hsdp": (FSDP1, 4, 2),
    "sharded-tensor-grows": (NO_MESH, 4, 1),
    "sharded-tensor-shrinks": (NO_MESH, 2, 1),
}
CONVERSIONS = ("to-dcp", "dcp-to-fsdp2", "dcp-to-fsdp1")
VARIANTS = ("orig-params", "nested-frozen", "two-groups")


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fsdp")


@pytest.fixture(scope="module")
def judged(scratch):
    commands = {variant: ["save_fsdp_variant.py", scratch / variant, variant] for variant in VARIANTS}
    commands["orig-params-dp2"] = ["save_fsdp_variant.py", scratch / "orig-params-dp2", "orig-params", "--dp", 2]

    def resume(label, source, dp, *more):
        commands[label] = ["resume_fsdp.py", scratch / label, "--case", source.folder, "--dp", dp, *more]

    for label, (source, dp, replicate) in RESHARDS.items():
        ckpttool.reshard(source.checkpoint, scratch / label, dp=dp, settings={"replicate": replicate})
        resume(label, source, dp, "--replicate", replicate)
    ckpttool.convert(NO_MESH.checkpoint, scratch / "to-dcp", "dcp", dp=2)
    resume("to-dcp", NO_MESH, 2, "--wrapper", "fsdp2")
    for label, source in (("dcp-to-fsdp2", HSDP), ("dcp-to-fsdp1", FSDP1)):
        ckpttool.convert(source.checkpoint, scratch / f"{label}-source", "dcp")
        options = {"like": source.checkpoint, "dp": 2, "settings": {"replicate": 1}}
        ckpttool.convert(scratch / f"{label}-source", scratch / label, "fsdp", **options)
        resume(label, source, 2)

    # A control: flat moments in the wrong ranks' files load without a word.
    ckpttool.reshard(FSDP1.checkpoint, scratch / "control", dp=2)
    first, second = sorted((scratch / "control").rglob("optim_*"))
    first.write_bytes(second.read_bytes())
    resume("control", FSDP1, 2)
    return run_batch("torch", commands, scratch, "field/batch_fsdp.py")


@pytest.mark.parametrize("label", [*RESHARDS, *CONVERSIONS])
def test_the_job_resumes(label, judged):
    assert_exit(judged, label)


def test_misplaced_moments_would_be_noticed(judged):
    assert_exit(judged, "control", 1)
    assert "exp_avg" in judged["control"][1]


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_optimizers_get_the_names_that_torch_gives(variant, judged, scratch, tmp_path):
    assert_exit(judged, variant)
    saved = Case(scratch / variant)
    assert ckpttool.verify(saved.checkpoint).findings == ()
    assert differing(exported(saved.checkpoint, tmp_path), saved.truth()) == []
    ckpttool.reshard(saved.checkpoint, tmp_path / "out", dp=2)
    assert differing(exported(tmp_path / "out", tmp_path), saved.truth()) == []


def test_original_parameters_are_sliced_as_torch_slices_them(judged, scratch, tmp_path):
    def slices(folder):
        states = [torch.load(path)["state"] for path in sorted(folder.glob("optim_*"))]
        return [{slot: fields["exp_avg"].shape for slot, fields in state.items()} for state in states]

    assert_exit(judged, "orig-params-dp2")
    ckpttool.reshard(scratch / "orig-params/checkpoint", tmp_path / "out", dp=2)
    assert slices(tmp_path / "out") == slices(scratch / "orig-params-dp2/checkpoint") != []
