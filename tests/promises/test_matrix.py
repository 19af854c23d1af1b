"""The matrix in docs/families.md says what the conformance tests judge today."""

from tests.matrix import PAGE, TABLE, matrix


def test_the_matrix_is_not_stale(tmp_path):
    assert TABLE.search(PAGE.read_text())[0] == matrix(tmp_path), "run `python -m tests.matrix`"
