"""`prepare` where there are no links."""

import pytest

import ckpttool
from tests.operations.runs.test_prepare import ZERO, crashed

pytestmark = pytest.mark.slow


def test_a_save_that_the_pointer_does_not_name_is_written_again_once(s3, tmp_path):
    run = s3.upload(crashed(ZERO, tmp_path), f"{s3.url}/run")
    first, again = (ckpttool.prepare(run, f"{s3.url}/work") for _ in range(2))
    assert (first.action, again.action, again.path) == ("resharded", "reused", first.path)
    assert s3.snapshot(first.path)["latest"] == b"global_step3"
    assert ckpttool.diff(f"{run}/global_step3", first.path).equal
