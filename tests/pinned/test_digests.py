import pytest

from tests.pinned.writes import SOURCES, digests_of, pinned

pytestmark = pytest.mark.slow

PINNED = pinned()


@pytest.mark.parametrize("name", SOURCES)
def test_the_writers_make_the_pinned_files_and_reports(name, tmp_path):
    assert digests_of(name, tmp_path) == PINNED[name]
