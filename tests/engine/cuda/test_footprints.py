import random

import numpy as np
import pytest

from ckpttool.core.arrays.boxes import Box
from ckpttool.core.arrays.dtypes import FLOAT32
from ckpttool.core.arrays.lazy import Piece, Stored, zeros
from ckpttool.core.arrays.records import Record
from ckpttool.engine.cuda.uploads import AlreadyUploaded, Uploads

RECORD = Record("file", 0, 1 << 20)


def elements(piece):
    return set((piece.offset + np.tensordot(piece.strides, np.indices(piece.box.shape), 1)).ravel().tolist())


def is_granted(uploads, pieces):
    try:
        uploads.claim(pieces)
    except AlreadyUploaded:
        return False
    return True


@pytest.mark.parametrize("seed", range(5))
def test_no_element_is_granted_twice(seed):
    pick = random.Random(seed)
    for _ in range(100):
        uploads, taken = Uploads(), set()
        for _ in range(12):
            axes = [(pick.randint(1, 4), pick.choice((0, 1, 2, 3, 8, 12, 24))) for _ in range(pick.randint(1, 3))]
            shape, strides = zip(*axes, strict=True)
            if is_granted(uploads, [piece := Piece(Box.whole(shape), RECORD, pick.randrange(200), strides)]):
                assert taken.isdisjoint(elements(piece))
                taken |= elements(piece)
        assert taken


@pytest.mark.parametrize("cell", [(1, 1, 1), (6, 8, 5), (2, 4, 10), (3, 1, 2), (6, 2, 10)])
def test_each_box_of_a_grid_is_granted_once(cell):
    array, uploads = Stored(FLOAT32, (6, 8, 10), RECORD, offset=7), Uploads()
    starts = list(np.ndindex(*(size // step for size, step in zip(array.shape, cell, strict=True))))
    random.Random(0).shuffle(starts)
    boxes = [Box(tuple(np.multiply(start, cell).tolist()), cell) for start in starts]
    assert all(is_granted(uploads, array.pieces(box)) for box in boxes)
    assert not any(is_granted(uploads, array.pieces(box)) for box in boxes)


def test_padding_is_always_granted():
    padding, uploads = zeros(FLOAT32, (4,)), Uploads()
    assert all(is_granted(uploads, padding.pieces(padding.box)) for _ in range(2))
