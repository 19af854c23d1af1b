"""Seeded property tests: any stack of views over any tiling gives what NumPy gives."""

import random
from math import prod

import numpy as np
import pytest

from ckpttool.core.arrays.boxes import Box, bands, ceil_split, even_split, flat_boxes
from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.dtypes import DTYPES, dtype_of
from ckpttool.core.arrays.lazy import Stored, constant
from ckpttool.core.arrays.records import InMemory, Record
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.arrays.tiling import Tile, concatenate, pad, tiled
from ckpttool.core.arrays.views import crop, permute, select, stack
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Code
from ckpttool.engine import gather, shared_blocks, strided
from ckpttool.engine.fetch import fetch
from ckpttool.engine.gather import WINDOW, Gatherer

seeds = pytest.mark.parametrize("seed", range(10))


def random_shape(rng, most=6):
    return tuple(rng.randint(1, most) for _ in range(rng.randint(0, 4)))


def random_box(rng, shape):
    start = tuple(rng.randrange(size) if size else 0 for size in shape)
    return Box(start, tuple(rng.randint(1, size - low) if size else 0 for size, low in zip(shape, start, strict=True)))


def random_tiling(rng, box, depth=3):
    axes = [axis for axis, size in enumerate(box.shape) if size > 1]
    if not axes or not depth:
        return [box]
    axis = rng.choice(axes)
    low, high = box.start[axis], box.stop[axis]
    cut = rng.randrange(low + 1, high)
    halves = box.along(axis, low, cut), box.along(axis, cut, high)
    return [part for half in halves for part in random_tiling(rng, half, depth - rng.randint(1, depth))]


def stored_in_any_order(rng, values):
    """With its axes in a random order in storage, and junk in front."""
    order = rng.sample(range(values.ndim), values.ndim)
    laid = np.array(values.transpose(order), order="C")
    strides = tuple(s // values.itemsize for s in laid.transpose(np.argsort(order)).strides) if order else ()
    data = b"\xff" * (3 * values.itemsize + 1) + laid.tobytes()
    return Stored(dtype_of(values.dtype), values.shape, Record(InMemory(data), 1, len(data) - 1), 3, strides)


def sharded(rng, values):
    boxes = random_tiling(rng, Box.whole(values.shape))
    rng.shuffle(boxes)
    tiles = [Tile(box.start, stored_in_any_order(rng, values[(*box.slices, ...)])) for box in boxes]
    return tiled(dtype_of(values.dtype), values.shape, tiles)


def factored(rng, size):
    shape = []
    for _ in range(rng.randint(0, 3)):
        shape.append(rng.choice([n for n in range(1, size + 1) if size % n == 0]))
        size //= shape[-1]
    return (*shape, size) if size > 1 or rng.random() < 0.5 else tuple(shape)


def random_view(rng, array, values):
    kind = rng.choice(["reshape", "reshape", "permute", "crop", "select", "concatenate", "stack", "pad", "cast"])
    axis = rng.randrange(values.ndim) if values.ndim else None
    if kind == "reshape" or axis is None:
        shape = factored(rng, values.size)
        return reshape(array, shape), values.reshape(shape)
    if kind == "permute":
        axes = rng.sample(range(values.ndim), values.ndim)
        return permute(array, axes), values.transpose(axes)
    if kind == "crop":
        box = random_box(rng, values.shape)
        return crop(array, box), values[box.slices]
    if kind == "select":
        index = rng.randrange(values.shape[axis])
        return select(array, axis, index), np.asarray(values.take(index, axis))
    if kind == "pad":
        widths = [(0, 2 * (i == axis)) for i in range(values.ndim)]
        return pad(array, axis, values.shape[axis] + 2), np.pad(values, widths)
    if kind == "cast":
        dtype = DTYPES[rng.choice(["float64", "int32"])]
        return cast(array, dtype), values.astype(dtype.numpy)
    ours, numpys = (stack, np.stack) if kind == "stack" else (concatenate, np.concatenate)
    return ours([array, sharded(rng, -values)], axis), numpys([values, -values], axis)


@seeds
def test_stacks_of_views_agree_with_numpy(seed):
    rng = random.Random(seed)
    for _ in range(40):
        shape = random_shape(rng, 5)
        values = np.arange(1, prod(shape) + 1, dtype=np.int32).reshape(shape)
        array = sharded(rng, values)
        for _ in range(rng.randint(1, 5)):
            array, values = random_view(rng, array, values)
        box = random_box(rng, values.shape)
        np.testing.assert_array_equal(fetch(array), values, strict=True)
        np.testing.assert_array_equal(fetch(array, box), values[box.slices])
        start = rng.randrange(values.size)
        out = np.empty(rng.randint(0, values.size - start), values.dtype)
        Gatherer().fill_range(array, start, out)
        np.testing.assert_array_equal(out, values.reshape(-1)[start : start + len(out)])


@seeds
def test_shared_blocks_give_the_same_whatever_their_borders_cut(seed, monkeypatch):
    rng = random.Random(seed)
    for _ in range(40):
        block = rng.choice([16, 48, 256])
        for module in (gather, shared_blocks):
            monkeypatch.setattr(module, "BLOCK", block)
        monkeypatch.setattr(strided, "_WORTH_SKIPPING", rng.choice([8, 1 << 20]))
        values = np.arange(prod(shape := random_shape(rng, 9)), dtype=np.int32).reshape(shape)
        array = sharded(rng, values)
        for _ in range(rng.randint(0, 3)):
            array, values = random_view(rng, array, values)
        box = random_box(rng, values.shape)
        with Gatherer(shared_bytes=3 * block).values(array, box) as found:
            np.testing.assert_array_equal(found, values[box.slices].reshape(-1))


@pytest.mark.parametrize("shape", [(3, WINDOW), (700, 900), (90, 80, 100)])
def test_strided_pieces_larger_than_a_window(shape):
    rng = random.Random(0)
    values = np.arange(prod(shape), dtype=np.int32).reshape(shape)
    for _ in range(3):
        box = random_box(rng, shape)
        np.testing.assert_array_equal(fetch(sharded(rng, values), box), values[box.slices])
    np.testing.assert_array_equal(fetch(permute(constant(values), reversed(range(len(shape))))), values.T)


@seeds
def test_flat_boxes_and_bands_walk_in_row_major_order(seed):
    rng = random.Random(seed)
    for _ in range(100):
        shape = random_shape(rng)
        values = np.arange(prod(shape)).reshape(shape)
        start, stop = sorted(rng.randint(0, values.size) for _ in range(2))
        boxes = list(flat_boxes(shape, start, stop))
        assert [n for box in boxes for n in values[box.slices].flat] == list(range(start, stop))
        assert len(boxes) <= max(1, 2 * len(shape) - 1)
        box, most = random_box(rng, shape), rng.randint(1, 30)
        assert [n for band in bands(box, most) for n in values[band.slices].flat] == list(values[box.slices].flat)
        assert all(band.size <= most for band in bands(box, most))


@seeds
def test_intersection_is_the_shared_elements(seed):
    rng = random.Random(seed)
    for _ in range(100):
        shape = random_shape(rng)
        values = np.arange(prod(shape)).reshape(shape)
        a, b = random_box(rng, shape), random_box(rng, shape)
        both = a.intersect(b)
        assert (set(values[both.slices].flat) if both else set()) == set(values[a.slices].flat) & set(
            values[b.slices].flat
        )


@seeds
def test_coverage_agrees_with_counting(seed):
    rng = random.Random(seed)
    for _ in range(150):
        shape = random_shape(rng)
        boxes = random_tiling(rng, Box.whole(shape))
        if rng.random() < 0.5:
            boxes.pop(rng.randrange(len(boxes)))
        if rng.random() < 0.5:
            boxes.append(random_box(rng, shape))
        counts = np.zeros(shape, int)
        for box in boxes:
            counts[box.slices] += 1
        array = tiled(DTYPES["int8"], shape, [Tile(b.start, constant(np.zeros(b.shape, np.int8))) for b in boxes])
        fault = array.coverage_fault() if hasattr(array, "coverage_fault") else None
        wrong = np.flatnonzero(counts != 1)
        if not len(wrong):
            assert fault is None
            continue
        assert fault.code is (Code.COVERAGE_OVERLAP if counts.flat[wrong[0]] else Code.COVERAGE_GAP)
        assert f"element {[int(i) for i in np.unravel_index(wrong[0], shape)]} of" in fault.message


def test_a_gap_is_never_handed_out_as_values():
    with pytest.raises(DamagedError, match=r"no chunk holds element \[2\]"):
        fetch(tiled(DTYPES["int8"], (3,), [Tile((0,), constant(np.zeros(2, np.int8)))]))


def test_splits_are_those_of_torch_and_numpy():
    assert [ceil_split(37, 3, i) for i in range(3)] == [(0, 13), (13, 26), (26, 37)]
    assert [ceil_split(4, 3, i) for i in range(3)] == [(0, 2), (2, 4), (4, 4)]
    for length in range(12):
        parts = np.array_split(np.arange(length), 5)
        assert [list(range(*even_split(length, 5, i))) for i in range(5)] == [list(part) for part in parts]
