"""Reductions, orderings, softmax and matrix products, over axes, ranks, layouts and extreme values."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops import strategies as some
from tests.ops.comparing import LAYOUTS, check
from tests.ops.fallbacks import NO_KERNEL
from tests.ops.strategies import seeded, values


@pytest.mark.on_cpu("var std", "no degrees of freedom")
@pytest.mark.parametrize("name", ["sum", "mean", "amax", "amin", "all", "any", "nansum", "var", "std", "logsumexp"])
@seeded(30)
@given(data=st.data(), extreme=st.booleans(), keepdim=st.booleans(), layout=some.layouts)
def test_over_several_axes(device, name, data, extreme, keepdim, layout):
    x = data.draw(some.tensors(extreme=extreme))
    dims = data.draw(st.lists(some.axes(x), min_size=1, max_size=3, unique=True))
    check(device, getattr(torch, name), x, dim=dims, keepdim=keepdim, layout=layout)


ALONG = {
    **{name: getattr(torch, name) for name in ["argmax", "argmin", "max", "min", "cumsum", "count_nonzero"]},
    **{name: getattr(torch, name) for name in ["softmax", "log_softmax"]},
    "sort": lambda x, dim: x.sort(stable=True, dim=dim),
    "descending": lambda x, dim: x.argsort(stable=True, dim=dim, descending=True),
    "topk": lambda x, dim: x.topk(2, dim).values,
    "norm": lambda x, dim: torch.linalg.vector_norm(x, dim=dim),
    "flip": lambda x, dim: x.flip(dim),
    "roll": lambda x, dim: x.roll(-2, dim),
    "cat": lambda x, dim: torch.cat([x, x == 1, x], dim),
    "repeat_interleave": lambda x, dim: x.repeat_interleave(2, dim),
}


@pytest.mark.on_cpu("max min sort scatter", "is a scalar")
@pytest.mark.on_cpu("argmax argmin", "bool has no argmax")  # The CPU allows it along an axis of length 1.
@pytest.mark.parametrize("name", ALONG)
@seeded(25)
@given(data=st.data(), extreme=st.booleans(), layout=some.layouts)
def test_along_an_axis(device, name, data, extreme, layout):
    x = data.draw(some.tensors(extreme=extreme))
    check(device, ALONG[name], x, data.draw(some.axes(x)), layout=layout)


def test_log_softmax_beside_nan_or_infinity(device):
    rows = torch.tensor([[0, 1, torch.nan], [0, torch.inf, 1], [-torch.inf, 0, 1], [-torch.inf, -torch.inf, 0]])
    check(device, torch.log_softmax, rows, 1)


def test_int64_is_ordered_across_its_two_words(device):
    highs = (0, -1, 1, 2**31 - 1, -(2**31))
    lows = (0, 5, 2**31 - 1, 2**31, 2**32 - 1)
    pairs = torch.cartesian_prod(*[torch.tensor([high * 2**32 + low for high in highs for low in lows])] * 2)

    def function(x):
        a, b = x.unbind(1)
        compared = a < b, a <= b, a > b, a >= b, a > 5, a <= -3, a < 2**31, a >= 2**24 - 1
        bounded = a.maximum(b), a.minimum(b), a.clamp(-9, 2**31 + 7), a.relu()
        return compared, bounded, x.amax(1), x.amin(1), x.argmax(1), x.min(1), a.sort(stable=True)

    check(device, function, pairs)


@pytest.mark.on_cpu("cumprod", NO_KERNEL)  # For the gradient.
@seeded(25)
@given(data=st.data(), layout=some.layouts)
def test_product(device, data, layout):
    x = data.draw(some.tensors(data.draw(some.shapes(max_rank=5)), torch.float32))
    check(device, torch.prod, x, data.draw(some.axes(x)), layout=layout)


@seeded(40)
@given(data=st.data(), batch=some.shapes(max_rank=4), sizes=some.shapes(3, 3), dtype=some.dtypes, layout=some.layouts)
def test_matmul(device, data, batch, sizes, dtype, layout):
    extreme = not dtype.is_floating_point
    a, b = (
        data.draw(some.tensors([*data.draw(some.broadcasting(batch)), *matrix], dtype, extreme))
        for matrix in (sizes[:2], sizes[1:])
    )
    check(device, torch.matmul, a, b, layout=layout)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int8, torch.uint8], ids=str)
def test_large_integer_matmul_is_exact_on_the_device(device, dtype):
    a = values([120, 300], dtype, 1, extreme=True)
    b = values([300, 130], dtype, 2, extreme=True)
    check(device, torch.mm, a, b)


@seeded(20)
@given(x=some.tensors(extreme=True), edges=some.tensors([6]), right=st.booleans())
def test_bucketize(device, x, edges, right):
    check(device, torch.bucketize, x, edges.detach().sort().values, right=right)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool], ids=str)
def test_attention_takes_a_mask_and_is_causal(device, dtype):
    query = values([2, 2, 4, 3]).requires_grad_()
    mask = values([4, 4], dtype).fill_diagonal_(1)

    def attend(query, mask):
        if not query.is_cpu:
            return torch.nn.functional.scaled_dot_product_attention(query, query, query, mask, is_causal=True)
        both = mask.masked_fill(torch.ones(4, 4).triu(1).bool(), False if dtype is torch.bool else -torch.inf)
        return torch.nn.functional.scaled_dot_product_attention(query, query, query, both)

    check(device, attend, query, mask)


@pytest.mark.engine("direct3d")
def test_attention_with_grouped_queries(device):
    query, key = values([2, 4, 5, 3]).requires_grad_(), values([2, 2, 5, 3], seed=1).requires_grad_()
    check(device, torch.nn.functional.scaled_dot_product_attention, query, key, key, enable_gqa=True, scale=0.3)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8, torch.bool], ids=str)
def test_a_product_of_integers_is_exact_on_the_device(device, dtype):
    def function(x):
        return x.prod(), x.prod(1), x.prod(0, True, dtype=dtype), x[:1].prod(0), x[0, 0].prod(0, True)

    check(device, function, values([3, 7], dtype, extreme=True) | (dtype is not torch.bool))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [[1, 1], [7, 1], [256, 5], [257, 5]])
def test_sums_of_columns(device, shape, layout):
    for keepdim in (False, True):
        check(device, torch.sum, values(shape).requires_grad_(), 0, keepdim, layout=layout)
    check(device, torch.sum, torch.tensor([[1, 1, torch.inf, torch.inf], [2, torch.nan, 1, -torch.inf]]), 0)


@pytest.mark.parametrize("shape", [(1, 5003, 1), (2, 4096, 3)])
def test_a_long_running_sum_is_taken_in_parts(shape, device, counters):
    x = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(0)).float()
    x[0, 4000, 0], x[0, 4050, 0] = torch.inf, -torch.inf
    given, before = x.to(device), counters()
    torch.testing.assert_close(given.cumsum(1).cpu(), x.cumsum(1), rtol=0, atol=0, equal_nan=True)
    assert (counters() - before).dispatches > 2


@pytest.mark.parametrize("keepdim", [False, True])
def test_one_term_is_copied_and_not_searched(keepdim, device, counters):
    x = torch.tensor([[3_000_000_000], [0], [-(2**63)]])
    for work in (torch.amax, torch.any, torch.all, lambda y, *_: torch.isin(y, y[0])):
        on_adapter = x.to(device)
        work(on_adapter, 1, keepdim).cpu()
        before = counters()
        found = work(on_adapter, 1, keepdim).cpu()
        assert (counters() - before).dispatches <= 4
        torch.testing.assert_close(found, work(x, 1, keepdim))
