"""What the host concludes from a pair of moments never hides what a pass of its own would find."""

import itertools
import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

from ckpttool.core.arrays.formulas import Counterpart, Relation
from ckpttool.engine.gather import Gatherer
from ckpttool.engine.kernels import NUMPY
from ckpttool.engine.screening import screened_moments, screened_together

LIMIT = 1.17
ODD = [sign * value for value in (0, 1e-44, 1e-30, 1e-19, 1e-4, 1, 1e5, 1e19, 1e30, np.inf, np.nan) for sign in (1, -1)]


def screened(squares, means):
    return screened_moments(squares, means, LIMIT, np.empty(len(means), "f4"))


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.float16, np.float64])
@pytest.mark.parametrize("others", [(1e-2, 1e-3), (1.1, 1), (0, 0), (0, 1)])
@pytest.mark.parametrize("count", [1, 300])
def test_one_odd_element_is_never_understated(dtype, others, count):
    for mean, square in itertools.product(ODD, ODD):
        with np.errstate(all="ignore"):
            means, squares = (
                np.array([usual] * count + [odd], dtype) for usual, odd in zip(others, (mean, square), strict=True)
            )
        own, theirs = screened(squares, means)
        assert own.agrees == (not len(NUMPY.large_ratios(means, squares, LIMIT, np.empty(count + 1, "f4"))))
        true = NUMPY.extremes(squares)
        is_overstated = 0 < true.largest <= own.extremes.largest < math.inf and own.extremes.negative == true.negative
        assert is_overstated or str(own.extremes) == str(true), (mean, square)
        if theirs.extremes and not math.isnan(theirs.extremes.largest):
            assert 0 < NUMPY.extremes(means).largest <= theirs.extremes.largest, (mean, square)


def test_healthy_moments_need_no_pass_of_their_own():
    means = np.random.default_rng(0).normal(0, 1e-3, 1000).astype("f4")
    own, theirs = screened(np.square(means) * 4, means)
    assert own.agrees and own.extremes.largest < 1e12 and theirs.extremes.largest < 1e6  # where the checks would look


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_a_huge_square_shows_though_its_mean_all_but_cancels_it(steps):
    for mean in np.random.default_rng(0).uniform(1e6, 1e18, 200).astype("f4"):
        square = ((mean * mean).view("u4") + np.uint32(steps)).view("f4")
        own, _ = screened(np.array([1e-6] * 300 + [square], "f4"), np.array([1e-4] * 300 + [mean], "f4"))
        assert own.extremes.largest >= square


@pytest.mark.parametrize("odd", ODD)
@pytest.mark.parametrize("where", range(5))
def test_a_band_is_told_nothing_false_by_its_neighbours(odd, where):
    bands = [np.full(4, value, "f4") for value in (1e-3, 1e-2, 0, 0, 0.5, 0)]
    bands[where][1] = odd
    partners, wanted = [None, bands[0], None, bands[2], None, None], Counterpart("", None, Relation.BOUNDS, LIMIT)
    found = screened_together(bands, partners, [None, wanted] * 2 + [None] * 2, Gatherer())
    for values, partner, (extremes, agrees) in zip(bands, partners, found, strict=True):
        assert not agrees or not len(NUMPY.large_ratios(partner, values, LIMIT, np.empty(4, "f4")))
        if extremes:
            true = NUMPY.extremes(values)
            assert 0 < true.largest <= extremes.largest < math.inf and true.negative <= extremes.negative
    assert where == 4 or found[4].extremes
