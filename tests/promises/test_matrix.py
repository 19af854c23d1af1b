"""The matrix in docs/families.md says what the conformance tests judge today."""

import pytest

from tests.corpus import OUTSIDE
from tests.matrix import PAGE, TABLE, matrix


@pytest.mark.skipif(
    not OUTSIDE.is_dir(), reason="some cells need the nanotron 1.5 cases, which are not in the repository"
)
def test_the_matrix_is_not_stale(tmp_path):
    assert TABLE.search(PAGE.read_text())[0] == matrix(tmp_path), "run `python -m tests.matrix`"
