"""Real jobs are killed in the middle of a save, and go on through a `CheckpointGuard`."""

import json
import re
import sys
import sysconfig

import pytest

from tests.corpus import ROOT
from tests.judges import judge
from tests.manual import PAGES, blocks


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("guarded")
    (scratch / "snippets.json").write_text(json.dumps(blocks(PAGES["docs/guides/guard.md"], "python")))
    paths = [sys.executable, ROOT, sysconfig.get_path("purelib")]
    return json.loads(judge("deepspeed", "field/guarded_job.py", scratch, *paths).splitlines()[-1])


@pytest.mark.parametrize("job", ["trainer", "with_lightning", "with_dcp", "with_deepspeed"])
def test_the_job_goes_on_from_the_last_good_save_and_keeps_two(results, job):
    whole, killed, torn, again, left = results[job]
    assert len(whole) == 8 and (killed, torn, again) == (whole[:6], whole[4:6], whole[4:])
    assert {int(step) for name in left for step in re.findall(r"(?:step=?|checkpoint-)(\d+)", name)} == {6, 8}


def test_the_snippets_of_the_guide_run_and_seal_their_saves(results):
    assert results["snippets"] == [1, 1, 1]


def test_lightnings_own_rotation_does_not_go_with_keep(results):
    assert "save_top_k deletes saves unchecked" in results["refused"]
