"""Infinities, NaN, signed zeros and the ends of a dtype's range give the CPU's results, eagerly and fused."""

import math

import pytest
import torch
from torch.nn import functional as F

from tests.compiler.fusion.comparing import fused

INF = math.inf
NAN = math.nan
MAX = torch.finfo().max
EDGES = torch.tensor([MAX, INF, NAN, -INF, -MAX, 0.0, -0.0, torch.finfo().tiny, 1.0])


def results(function, inputs, device):
    """Pairs of a result and the CPU's, first eager and then fused."""
    expected = function(*inputs)
    given = [x.to(device) for x in inputs]
    for actual in (function(*given), fused(function, given)(given)):
        yield from zip((x.detach().cpu() for x in actual), expected, strict=True)


def assert_as_on_cpu(function, *inputs, device, tolerance=0.0):
    for actual, expected in results(function, inputs, device):
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=0, equal_nan=True)


def draws(*shape, high):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(0))


def gradient(function, shape):
    """From the result's gradient and other arguments, to the gradient of a function's first argument."""

    def backward(upstream, *others):
        x = upstream.new_ones(shape).requires_grad_()
        return torch.autograd.grad(function(x, *others), x, upstream)

    return backward


LOOKUPS = {
    "embedding": lambda table, index: F.embedding(index, table),
    "index_select": lambda table, index: table.index_select(0, index),
    "index": lambda table, index: table[index],
    "gather": lambda table, index: table.gather(0, index[:, None].expand(-1, 5)),
    "bag": lambda table, index: F.embedding_bag(index[:, None], table, mode="sum"),
}


@pytest.mark.parametrize("count", [6, 300])
@pytest.mark.parametrize("name", LOOKUPS)
def test_an_infinite_gradient_stays_in_its_row(name, count, device):
    index = draws(count, high=7)
    index[:4] = torch.tensor([2, 2, 5, 2])
    upstream = draws(count, 5, high=9).float()
    upstream[:2] = torch.tensor([[INF, -INF, NAN, INF, MAX], [INF, 1, 1, -INF, MAX]])
    assert_as_on_cpu(gradient(LOOKUPS[name], (9, 5)), upstream, index, device=device)


def test_a_whole_block_of_infinities_is_counted(device):
    upstream = torch.tensor([INF, -INF, NAN]).repeat(256, 1)
    assert_as_on_cpu(gradient(LOOKUPS["embedding"], (2, 3)), upstream, torch.zeros(256).long(), device=device)


RESAMPLING = {
    "shrinking": lambda x: F.interpolate(x, size=(2, 2)),
    "growing": lambda x: F.interpolate(x, size=(7, 7)),
    "reflecting": lambda x: F.pad(x, (2, 1, 1, 2), "reflect"),
    "averaging": lambda x: F.adaptive_avg_pool2d(x, 4),
}


@pytest.mark.parametrize("name", RESAMPLING)
def test_resampling_makes_no_nan_of_an_infinity(name, device):
    x = torch.ones(1, 1, 5, 5)
    x[..., 0, 0] = INF
    resample = RESAMPLING[name]
    backward = gradient(resample, x.shape)
    assert_as_on_cpu(lambda x: [resample(x), *backward(resample(x))], x, device=device, tolerance=1e-6)


@pytest.mark.parametrize("length", [2, 5, 40])
def test_infinity_lies_between_the_largest_number_and_nan(length, device):
    def orders(x):
        extremes = [x.argmax(1), x.argmin(1), x.T.argmax(0), x.argmax(), *x.max(1), *x.min(1)]
        tops = [x.topk(2, largest=largest).values for largest in (True, False)]
        return [*extremes, *tops, *x.sort(stable=True), *x.sort(stable=True, descending=True)]

    assert_as_on_cpu(orders, EDGES[draws(200, length, high=len(EDGES))], device=device)


def test_nan_is_above_infinity_in_a_large_tensor(device):
    x = torch.zeros(1025, 1024)
    x[-1, :3] = torch.tensor([MAX, INF, NAN])
    assert x.to(device).argmax(1)[-1].item() == 2


def test_max_pooling_prefers_the_lowest_number_to_minus_infinity(device):
    def pooled(x):
        x = x.detach().requires_grad_()
        values, places = F.max_pool2d(x, (1, 2), return_indices=True)
        return [values.detach(), places, *torch.autograd.grad(values, x, torch.ones_like(values))]

    x = torch.tensor([[[[-INF, -MAX, -MAX, -INF, MAX, INF, -2, -1, -INF, -INF]]]])
    assert_as_on_cpu(pooled, x, device=device)


UNARY = "neg ceil floor round trunc frac expm1 log1p sqrt sin tan tanh erf asin atan sinh asinh atanh"
KEEPING_SIGNS = {
    **{name: getattr(torch, name) for name in UNARY.split()},
    "relu6": F.relu6,
    "logsigmoid": F.logsigmoid,
    "clamp": lambda x: x.clamp(min=0),
    "minus 0": lambda x: x - 0,
    "0 minus": lambda x: 0 - x,
    "odd power": lambda x: x**11,
    "sum": lambda x: x[:, None].expand(-1, 2).sum(1),
    "padding": lambda x: F.pad(x, (1, 1), value=-0.0),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_zeros_have_the_cpus_signs(dtype, device):
    x = torch.tensor([0.0, -0.0, 0.25, -0.25, 0.5, -0.5, 1, -1, 200], dtype=dtype)
    pairs = results(lambda x: [function(x) for function in KEEPING_SIGNS.values()], [x], device)
    for name, (actual, expected) in zip([*KEEPING_SIGNS] * 2, pairs, strict=True):
        zeros = expected == 0
        assert zeros.any() and actual[zeros].signbit().tolist() == expected[zeros].signbit().tolist(), name


def test_the_angle_of_a_negated_zero(device):
    assert_as_on_cpu(lambda x: [torch.atan2(-x, x - 1)], torch.tensor([0.0, -0.0]), device=device, tolerance=1e-6)


def test_cumprod_overflows_only_where_its_result_does(device):
    rows = [[1e-30, 1e30, 1e30, 1e-30], [1e30, 1e-30, 1e-30, 1e30], [1e30, -1e30, 1e-30, 2], [0, 1e30, 1e30, 1]]
    x = torch.tensor([*rows, [MAX, 0.25, -INF, 2], [2, NAN, 0, 1], [1e-30, 1e-30, 1e30, -0.0]])
    assert_as_on_cpu(lambda x: [x.cumprod(1)], x, device=device, tolerance=1e-6)


def test_a_long_cumprod_keeps_its_range(device):
    x = torch.tensor([1.4, 1 / 1.4, 1.4]).repeat_interleave(torch.tensor([250, 500, 500]))
    assert_as_on_cpu(lambda x: [x.cumprod(0)], x, device=device, tolerance=1e-4)


def test_the_gradient_of_cumprod_overflows_only_where_it_must(device):
    x = torch.tensor([[1e-30, 1e-5, 1e30, 1e30], [1e-30, 0, 1e30, 1e30], [2, 0, 3, 0]])
    leaves = x.to(device).requires_grad_(), x.double().requires_grad_()
    actual, expected = (torch.autograd.grad(y.cumprod(1).sum(), y)[0].cpu().float() for y in leaves)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)


HALF_PRODUCTS = {
    "mm": lambda x: x @ x.T,
    "bmm": lambda x: x.view(2, 2, 4) @ -x.view(2, 4, 2),
    "linear": lambda x: F.linear(x, x, x[0]),
    "convolution": lambda x: F.conv2d(x[None, None], x[None, None, :2, :2]),
    "depthwise": lambda x: F.conv2d(x.view(1, 2, 2, 4), x.view(2, 1, 2, 4), groups=2),
    "transposed": lambda x: F.conv_transpose2d(x[None, None], x[None, None]),
}


@pytest.mark.parametrize("name", HALF_PRODUCTS)
def test_a_float16_product_overflows_to_infinity(name, device):
    x = torch.full((4, 4), 300.0, dtype=torch.float16)
    assert HALF_PRODUCTS[name](x).isinf().all()
    assert_as_on_cpu(lambda x: [HALF_PRODUCTS[name](x)], x, device=device)


def test_a_float16_mask_stays_finite_beside_an_overflow(device):
    x = torch.tensor([[300.0], [0.0]], dtype=torch.float16)
    mask = torch.tensor([0.0, -65504.0], dtype=torch.float16)
    assert_as_on_cpu(lambda x, mask: [x @ x.T + mask], x, mask, device=device)
