"""The bounds hold for any gradients that torch's Adam is given, and are nearly reached by the worst."""

import math

import pytest
import torch

from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT32
from ckpttool.training.optimizers.bounds import Decays


@pytest.mark.parametrize(("betas", "ratio"), [((0.9, 0.95), 1.16), ((0.9, 0.999), 7.27), ((0.0, 0.75), 2.0)])
def test_the_ratio(betas, ratio):
    assert round(Decays(*betas).ratio(FLOAT32), 2) == ratio


def test_there_is_none_where_the_mean_outlasts_the_square():
    assert Decays(0.99, 0.9).ratio(FLOAT32) == math.inf


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])
@pytest.mark.parametrize("pair", [(0.9, 0.95), (0.9, 0.999), (0.5, 0.9)])
def test_no_gradients_break_them(pair, dtype):
    """Gradients that grow by b2 / b1 in each step are the worst. Others are wild, sparse, or underflow."""
    torch.manual_seed(0)
    betas, weight = Decays(*pair), torch.zeros(4, 500, dtype=getattr(torch, dtype.name), requires_grad=True)
    optimizer, worst, before = torch.optim.Adam([weight], 1.0, pair, eps=1e-30), 0, 0
    for step in range(60):
        wild = torch.randn(500) * 10 ** (4 * torch.randn(500)).clamp(max=8)
        growing = 1e-9 * (1 + torch.rand(1).item() / 100) * torch.full((500,), pair[1] / pair[0]) ** step
        rows = [growing, wild, wild * (torch.rand(500) < 0.05), 1e-22 * torch.randn(500)]
        weight.data.zero_()
        weight.grad = torch.stack(rows).to(weight.dtype)
        optimizer.step()
        mean, square = (optimizer.state[weight][slot].double() for slot in ("exp_avg", "exp_avg_sq"))
        worst = max(worst, (mean.abs() / (square + betas.lost(dtype)).sqrt()).max())
        assert (square + betas.lost(dtype) >= betas.kept(dtype, 1) * before).all()
        assert weight[:3].abs().max() <= betas.stride(dtype)
        before = square
    assert 0.98 * betas.ratio(FLOAT32) < worst <= betas.ratio(dtype)
