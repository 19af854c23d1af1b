"""A file that was left from the save before fails, and what may rightly repeat does not."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from ckpttool.checks.saves.previous import against_previous
from ckpttool.engine.workers import Workers
from tests import damage
from tests.checks.sharded import Job
from tests.corpus import FIXTURES, case

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def index_of(save):
    return damage.locate(save).read(damage.ReadOptions(resolve=False))


def compared(now, before):
    findings = against_previous(index_of(now), index_of(before), Workers.within())
    return [(finding.code.value, finding.file and finding.file.rpartition("/")[2]) for finding in findings]


@pytest.mark.parametrize("optimizer", [True, False], ids=["with optimizer", "weights only"])
def test_each_rank_file_of_the_save_before_is_named(optimizer, tmp_path):
    job = Job()
    before, now = (job.train(2).save(tmp_path / name, 4, optimizer) for name in ("before", "now"))
    assert compared(now, before) == []
    for file in sorted(now.glob("*.distcp")):
        own = file.read_bytes()
        shutil.copyfile(before / file.name, file)
        assert compared(now, before) == [("file-stale", file.name)]
        file.write_bytes(own)


def test_a_learning_rate_of_zero_is_no_fault(tmp_path):
    job = Job()
    before = job.train(2).save_apart(tmp_path / "before")
    job.optimizer.param_groups[0]["lr"] = 0.0
    assert compared(job.train(2).save_apart(tmp_path / "now"), before) == []


def test_a_file_of_weights_that_stood_still_under_a_moving_optimizer_is_stale(tmp_path):
    job = Job()
    before, now = (job.train(2).save_apart(tmp_path / name) for name in ("before", "now"))
    shutil.copyfile(before / "__0_0.distcp", now / "__0_0.distcp")
    assert compared(now, before) == [("file-stale", "__0_0.distcp")]


@pytest.mark.parametrize("idle_from", [0, 2])
@pytest.mark.parametrize("idle", ["layers.1.", "experts.1.", "embed."])
def test_a_rank_whose_parameters_are_frozen_or_unused_is_not_stale(idle, idle_from, tmp_path):
    job = Job()
    job.train(idle_from).train(2, idle=idle)
    before = job.save_by(tmp_path / "before", lambda key: int(idle in key))
    now = job.train(2, idle=idle).save_by(tmp_path / "now", lambda key: int(idle in key))
    assert (now / "__1_0.distcp").read_bytes() == (before / "__1_0.distcp").read_bytes()
    assert compared(now, before) == []


@pytest.mark.parametrize("name", ["dcp/fsdp2-dp2-tp2", "megatron/v021-llama-tp2-pp2", "nanotron/v12-tp2-dp2-zero1"])
def test_a_copy_of_the_save_before_only_warns(name, tmp_path):
    assert compared(case(name).copy(tmp_path), case(name).checkpoint) == [("save-repeated", None)]


def test_one_changed_element_of_a_safetensors_file_is_no_repeat(tmp_path):
    weight = torch.randn(100, 100)
    for name in ("first", "second"):
        save_file({"a.weight": weight}, tmp_path / f"{name}.safetensors")
    weight[20, 20] += 1
    save_file({"a.weight": weight}, tmp_path / "third.safetensors")
    assert compared(tmp_path / "second.safetensors", tmp_path / "first.safetensors") == [("save-repeated", None)]
    assert compared(tmp_path / "third.safetensors", tmp_path / "second.safetensors") == []


@pytest.mark.parametrize("name", ["trainer", "trainer-lora"])
def test_the_saves_of_a_real_run_differ(name):
    run = FIXTURES / "trainers" / name / "run"
    assert compared(run / "checkpoint-6", run / "checkpoint-4") == []


@pytest.mark.parametrize(
    ("name", "stale"),
    [
        ("deepspeed/zero3_bf16_dp3", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"),
        ("megatron/v021-llama-tp2-pp2", "__0_0.distcp"),
        ("nanotron/v12-tp2-dp2-zero1", "optimizer_pp-0-of-1_dp-0-of-2_tp-0-of-2_exp-0-of-1.pt"),
    ],
)
def test_a_save_that_only_one_rank_finished_names_the_others(name, stale, tmp_path):
    (later,) = (FIXTURES / "later_step" / name).iterdir()
    (written,) = (now := case(name).copy(tmp_path)).rglob(later.name)
    shutil.copyfile(later, written)
    found = compared(now, case(name).checkpoint)
    assert ("file-stale", stale) in found
    assert ("file-stale", later.name) not in found
