"""A new check is one class and one line in a list. `verify` and every write then run it."""

import pytest
import torch

import ckpttool
from ckpttool import Check, Code, Finding, Status
from ckpttool.checks.base import Checker, Verdict
from ckpttool.checks.suite import CHECKS


class NoThirteen(Checker):
    line, reads_data, stops_writes = Check.VALUES, True, True

    def on_band(self, band):
        if (band.values == 13).any():
            self.findings.add(Finding(Code.VALUE_NONFINITE, "unlucky", None, (band.placement.tensor.key,)))


class NoThirteenRows(Checker):
    line, stops_writes = Check.COVERAGE, True

    def verdict(self):
        keys = [key for key, tensor in self.checkpoint.tensors.items() if tensor.shape[0] == 13]
        return Verdict(self.line, [Finding(Code.COVERAGE_GAP, "unlucky", None, (key,)) for key in keys])


@pytest.fixture(params=[NoThirteen, NoThirteenRows])
def toy(request):
    CHECKS.append(request.param)
    yield request.param
    CHECKS.remove(request.param)


def saved(path, number):
    torch.save({"a.weight": torch.ones(2, 2), "b.weight": torch.full((number, 2), float(number))}, path)
    return path


def test_it_fails_verify_and_stops_a_write(toy, tmp_path):
    source = saved(tmp_path / "in.pt", 13)
    report = ckpttool.verify(source)
    assert [(finding.message, finding.tensors) for finding in report.findings] == [("unlucky", ("model/b.weight",))]
    quick = ckpttool.verify(source, quick=True).checks[toy.line].status
    assert quick is (Status.NOT_CHECKED if toy.reads_data else Status.FAILED)
    with pytest.raises(ckpttool.DamagedError, match=r"unlucky \(model/b.weight\)"):
        ckpttool.convert(source, tmp_path / "out", "dcp", dp=2)
    assert list(tmp_path.iterdir()) == [source]


def test_it_lets_a_sound_checkpoint_through(toy, tmp_path):
    ckpttool.convert(saved(tmp_path / "in.pt", 12), tmp_path / "out", "dcp", dp=2)
    assert ckpttool.verify(tmp_path / "out").ok
