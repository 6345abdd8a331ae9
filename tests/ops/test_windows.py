"""`unfold`, `fold`, and pooling with `ceil_mode`, dilation or a divisor stay on the adapter, forward and backward."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.ops import strategies as some
from tests.ops.comparing import check
from tests.ops.replaying import check_fused
from tests.ops.strategies import seeded, values
from tests.ops.test_geometry import ints

RANKS = [1, 2, 3]


def window(data, rank):
    """A size, a stride and a padding that pooling takes."""
    size = ints(data, rank, 1, 4)
    return size, ints(data, rank, 1, 4), [data.draw(st.integers(0, width // 2)) for width in size]


@seeded(25)
@given(data=st.data(), layout=some.layouts, batch=st.sampled_from([(), (2,)]), dtype=st.sampled_from(some.FLOATS))
def test_unfold_and_fold(device, data, layout, batch, dtype):
    lengths = ints(data, 2, 5, 9)
    options = ints(data, 2, 1, 3), ints(data, 2, 1, 2), ints(data, 2, 0, 3), ints(data, 2, 1, 4)
    x = values([*batch, 2, *lengths], dtype, extreme=data.draw(st.booleans())).requires_grad_()
    check(device, F.unfold, x, *options, layout=layout)
    check(device, F.fold, F.unfold(x, *options).detach().requires_grad_(), lengths, *options, layout=layout)


@pytest.mark.parametrize(
    ("shape", "options"),
    [([2, 3, 224, 224], {"kernel_size": 16, "stride": 16}), ([4, 64, 56, 56], {"kernel_size": 3, "padding": 1})],
    ids=["patches", "neighbours"],
)
def test_unfold_and_its_gradient_at_real_sizes(device, shape, options):
    check(device, F.unfold, values(shape).requires_grad_(), **options)


def test_unfold_gives_a_copy(device):
    x = torch.ones(1, 2, 3, 3, device=device)
    F.unfold(x, 1).zero_()
    assert x.sum().item() == 18


@pytest.mark.parametrize("rank", RANKS)
@seeded(20)
@given(data=st.data(), layout=some.layouts, ceil_mode=st.booleans(), extreme=st.booleans())
def test_dilated_max_pooling(device, rank, data, layout, ceil_mode, extreme):
    x = values([*ints(data, data.draw(st.integers(1, 2)), 1, 2), *ints(data, rank, 7, 9)], extreme=extreme)
    dilation = [*ints(data, rank - 1, 1, 2), 2]
    pool = getattr(F, f"max_pool{rank}d")
    check(device, pool, x.round().requires_grad_(), *window(data, rank), dilation, ceil_mode, True, layout=layout)


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("dtype", some.FLOATS)
@pytest.mark.parametrize("options", [{"ceil_mode": True}, {"dilation": 2}], ids=["ceil_mode", "dilation"])
def test_the_cpus_choice_among_nans_and_infinities(device, rank, dtype, options):
    """It is the last NaN, or else the first maximum, and never the padding."""
    x = values([2, 3, *[8] * rank], dtype, extreme=True)
    x[0, 0] = -math.inf
    x[0, 1] = math.nan
    x[0, 2] = torch.where(x[0, 2] > 1, torch.finfo(dtype).min, -math.inf)
    check(device, getattr(F, f"max_pool{rank}d"), x.requires_grad_(), 3, 2, 1, return_indices=True, **options)


@pytest.mark.parametrize("rank", RANKS)
@seeded(25)
@given(data=st.data(), layout=some.layouts, flags=st.tuples(*[st.booleans()] * 3))
def test_average_pooling(device, rank, data, layout, flags):
    ceil_mode, with_padding, extreme = flags
    divisor = [data.draw(st.sampled_from([None, 1, 5, -2]))] if rank > 1 else []
    assume(ceil_mode or any(divisor))
    x = values([*ints(data, data.draw(st.integers(1, 2)), 1, 2), *ints(data, rank, 4, 8)], extreme=extreme)
    pool = getattr(F, f"avg_pool{rank}d")
    check(device, pool, x.requires_grad_(), *window(data, rank), ceil_mode, with_padding, *divisor, layout=layout)


def test_ceil_mode_drops_a_window_that_starts_in_the_padding(device):
    x = values([2, 3, 5, 5], extreme=True).requires_grad_()
    check(device, F.max_pool2d, x, 2, 2, 1, ceil_mode=True, return_indices=True)
    check(device, F.avg_pool2d, x, 2, 2, 1, ceil_mode=True, count_include_pad=False)


def test_a_divisor_of_one_gives_exact_sums(device):
    check(device, F.avg_pool2d, values([2, 3, 20, 20]).round(), 7, 1, 3, divisor_override=1, tolerance=0)


def test_pooling_at_a_real_size(device):
    x = values([2, 64, 112, 112]).requires_grad_()
    check(device, F.max_pool2d, x, 3, 2, ceil_mode=True)
    check(device, F.avg_pool2d, x, 3, 2, ceil_mode=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.unfold(x, 5),
        lambda x: F.unfold(x, 2, stride=0),
        lambda x: F.unfold(x, 2, padding=-1),
        lambda x: F.fold(x[0], (3, 3), 3),
        lambda x: F.avg_pool2d(x, 2, divisor_override=0),
        lambda x: F.avg_pool3d(x, 5, 2, 2, ceil_mode=True, divisor_override=1),
        lambda x: F.max_pool2d(x, 3, dilation=2),
        lambda x: F.max_pool2d(x, 2, padding=2, dilation=2),
    ],
)
def test_invalid_windows_raise_the_cpus_error(device, function):
    x = values([1, 4, 4, 4])
    with pytest.raises(RuntimeError) as expected:
        function(x)
    with pytest.raises(RuntimeError) as actual:
        function(x.to(device))
    assert str(actual.value) == str(expected.value)


@pytest.mark.on_cpu("max_pool2d_with_indices", "nothing but padding")
def test_a_window_of_padding_alone(device):
    check(device, F.max_pool2d, values([1, 1, 1, 1]), 2, 1, 1, 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.fold(F.unfold(x, 3, 2, 1, 2) * 2, (8, 8), 3, 2, 1, 2),
        lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True, return_indices=True),
        lambda x: F.max_pool3d(x, 2, 1, 1, dilation=2),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        lambda x: F.avg_pool3d(x, 2, divisor_override=3),
    ],
    ids=["fold", "max ceil_mode", "max dilation", "average ceil_mode", "average divisor"],
)
def test_fused(device, function):
    check_fused(device, function, values([2, 3, 8, 8], extreme=True).requires_grad_())
