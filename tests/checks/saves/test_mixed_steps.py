"""One rank's file from an earlier step, with no other save to compare it with."""

import os
import shutil

import pytest

import ckpttool
from tests.checks.sharded import Job, codes

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

NOW = 1e9


def stamped(folder, time_of):
    for rank, file in enumerate(sorted(folder.glob("*.distcp"))):
        os.utime(file, (NOW, NOW + time_of(rank)))
    return folder


def test_a_file_that_is_old_is_named_and_fails_if_its_counter_lags(tmp_path):
    job = Job()
    before, now = (job.train(2).save(tmp_path / name, 16) for name in ("before", "now"))
    failed = 0
    for stale, file in enumerate(sorted(now.glob("*.distcp"))):
        own = file.read_bytes()
        shutil.copyfile(before / file.name, file)
        report = ckpttool.verify(stamped(now, lambda rank, stale=stale: -3600 * (rank == stale)), quick=True)
        assert {finding.file for finding in report.findings} == {str(file)}
        failed += not report.ok
        file.write_bytes(own)
    assert failed == 11  # the files that hold a counter


@pytest.mark.parametrize(
    "time_of", [lambda rank: 600 * rank, lambda rank: 3600 * (rank == 3), lambda rank: -20 * (not rank)]
)
def test_a_slow_copy_or_a_quick_rank_is_no_fault(time_of, tmp_path):
    assert codes(stamped(Job().train(2).save(tmp_path, 8), time_of)) == {}


def test_a_copy_that_paused_only_warns(tmp_path):
    assert codes(stamped(Job().train(2).save(tmp_path, 8), lambda rank: 3600 * (rank > 1))) == {"file-older": ()}


@pytest.mark.parametrize("ranks", [2, 4, 16])
@pytest.mark.parametrize("idle", ["embed.", "layers.1.", "layers.0.a", "experts."])
def test_parameters_that_went_unused_only_warn(idle, ranks, tmp_path):
    assert list(codes(Job().train(2).train(1, idle).save(tmp_path, ranks))) == ["step-unexpected"]


def test_so_do_unused_experts_that_have_a_rank_to_themselves(tmp_path):
    saved = Job().train(2).train(1, "experts.").save_by(tmp_path, lambda key: int("experts." in key))
    assert list(codes(saved)) == ["step-unexpected"]
