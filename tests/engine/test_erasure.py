import itertools

import numpy as np
import pytest

from ckpttool.engine import erasure


@pytest.mark.parametrize(("columns", "shares", "cell"), [(1, 1, 512), (3, 2, 512), (16, 1, 4096), (5, 16, 32768)])
def test_isa_l_called_directly_gives_what_pyeclib_encodes_and_decodes(columns, shares, cell, monkeypatch):
    cells = np.random.default_rng(columns).integers(256, size=(columns + shares, 4 * cell), dtype=np.uint8)
    data, direct = cells[:columns, : 3 * cell], cells[columns:, : 3 * cell]
    (coder := erasure.Coder(columns, shares, cell)).encode(data, direct)
    monkeypatch.setattr(erasure, "_ISA_L", ())
    erasure.Coder(columns, shares, cell).encode(data, theirs := np.zeros_like(direct))
    assert np.array_equal(direct, theirs)
    for left in itertools.islice(itertools.combinations(reversed(range(len(cells))), columns), 5):
        sound = {number: cells[number, cell : 2 * cell].tobytes() for number in left}
        assert coder.data(sound) == data[:, cell : 2 * cell].tobytes()
