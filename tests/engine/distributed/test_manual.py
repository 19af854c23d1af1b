"""The manual's commands that need a launcher or an object store."""

import shlex

import pytest

from tests import manual
from tests.corpus import snapshot
from tests.engine.distributed.test_ranks import torchrun

pytestmark = pytest.mark.slow


def test_the_transcripts_under_torchrun(examples):
    launched = [
        step for page in manual.PAGES.values() for step in manual.steps(page) if step.line.startswith("torchrun")
    ]
    assert launched
    for step in launched:
        words = shlex.split(step.line)
        assert words[:3] == ["torchrun", "--nproc-per-node", "3"]  # the helper's own, which adds loopback
        assert step.shows(printed := torchrun(*words[3:]).stdout), printed


def test_the_commands_for_object_stores(examples, s3, run):
    for path, data in snapshot(examples / "run").items():
        s3.client.put_object(Bucket=s3.url.removeprefix("s3://"), Key=f"run/{path}", Body=data)
    manual.follow(manual.PAGES["docs/object-stores.md"].partition("\n## ")[0].replace("s3://bucket", s3.url), run)
    assert (examples / "model/config.json").is_file()
