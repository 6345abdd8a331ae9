"""Elementwise operators, over dtype pairs, broadcasting, scalars, layouts and extreme values."""

import itertools
import math
import operator

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.ops import strategies as some
from tests.ops.comparing import ANGLES, HALF_STEP, check
from tests.ops.fallbacks import has_float64
from tests.ops.strategies import seeded, values

BINARY = "add sub mul div eq ne lt ge maximum minimum fmax logical_and logical_xor bitwise_or bitwise_xor atan2 xlogy"
OPERATORS = "add sub mul truediv lt eq and_"
UNARY = (
    "neg abs sign reciprocal sqrt rsqrt exp log log2 log1p expm1 sin cos tanh sigmoid erf asin acos atan sinh cosh "
    "asinh acosh atanh floor ceil round trunc frac isnan isinf isfinite isposinf nan_to_num logical_not "
    "bitwise_not square"
)
ACTIVATIONS = (
    "relu relu6 leaky_relu elu selu celu gelu silu mish softplus softsign logsigmoid hardtanh hardsigmoid hardswish "
    "hardshrink softshrink tanhshrink"
)


def unary_tolerance(name, x):
    return ANGLES if name in ("sin", "cos") and x.dtype is not torch.float16 else None


def within_float16(x):
    """An integer that float16 cannot hold becomes infinity on the CPU, and may become 65504 on the adapter."""
    return x.clamp(-60001, 60001) if x.dtype in (torch.int32, torch.int64) else x


@st.composite
def pairs(draw, extreme=True):
    shape = draw(some.shapes())
    both = [draw(some.tensors(each, extreme=extreme)) for each in (shape, draw(some.broadcasting(shape)))]
    both = [within_float16(x) for x in both] if torch.float16 in (x.dtype for x in both) else both
    return both[:: draw(st.sampled_from([1, -1]))]


@pytest.mark.parametrize("name", BINARY.split())
@seeded(25)
@given(pair=pairs(), layout=some.layouts)
def test_binary(device, name, pair, layout):
    check(device, getattr(torch, name), *pair, layout=layout)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "maximum", "atan2", "logaddexp"])
@seeded(10)
@given(data=st.data(), shape=some.shapes(), layout=some.layouts)
def test_broadcast_gradients(device, name, data, shape, layout):
    a, b = (data.draw(some.tensors(data.draw(some.broadcasting(shape)), torch.float32)) for _ in range(2))
    check(device, getattr(torch, name), a, b, layout=layout)


@pytest.mark.parametrize("name", OPERATORS.split())
@seeded(30)
@given(x=some.tensors(extreme=True), scalar=some.scalars, first=st.booleans(), as_tensor=st.booleans())
def test_scalar_on_either_side(device, name, x, scalar, first, as_tensor):
    function = getattr(operator, name)
    other = torch.tensor(scalar) if as_tensor else scalar  # It stays on the CPU.
    check(device, lambda y: function(other, y) if first else function(y, other), x)


@pytest.mark.parametrize("name", ["add_", "sub_", "mul_", "div_", "copy_", "lt_", "logical_or_", "clamp_min_"])
@seeded(20)
@given(pair=pairs(), layout=some.layouts)
def test_in_place(device, name, pair, layout):
    assume(name != "copy_" or not pair[1].is_floating_point() or pair[0].is_floating_point())  # NaN has no integer.
    check(device, lambda x, y: getattr(x, name)(y), *pair, layout=layout)


@pytest.mark.on_cpu("add mul eq maximum", "`out` has another dtype")
@pytest.mark.parametrize("name", ["add", "mul", "eq", "maximum"])
@seeded(15)
@given(pair=pairs(), dtype=some.dtypes, layout=some.layouts, sized=st.booleans())
def test_out(device, name, pair, dtype, layout, sized):
    out = torch.zeros(torch.broadcast_shapes(*(x.shape for x in pair)) if sized else 0, dtype=dtype)
    check(device, getattr(torch, name), *pair, out=out, layout=layout)


@pytest.mark.parametrize("name", UNARY.split())
@seeded(6)
@given(x=some.tensors(extreme=True), layout=some.layouts)
def test_unary(device, name, x, layout):
    assume(x.is_floating_point() or name not in ("sin", "cos"))  # docs/limits.md: huge angles.
    check(device, getattr(torch, name), x, layout=layout, tolerance=unary_tolerance(name, x))


@pytest.mark.parametrize("name", UNARY.split())
def test_unary_at_special_values(device, name):
    x = torch.tensor([*some.SPECIAL, 0.5, 1.5, 2.5, -0.5, 20.0, -20.0, 80.0, -95.0, 1e-5])
    x = x + 0.0 if name == "rsqrt" else x  # docs/limits.md: the sign of zero.
    check(device, getattr(torch, name), x, tolerance=unary_tolerance(name, x))


@pytest.mark.parametrize("name", ["log1p", "expm1", "sinh", "asinh", "atanh", "asin", "atan"])
def test_relative_precision_near_zero(device, name):
    x = torch.logspace(-8, -0.5, 60) * torch.tensor([1.0, -1.0]).repeat(30)
    torch.testing.assert_close(getattr(torch, name)(x.to(device)).cpu(), getattr(torch, name)(x), rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", ["tanh", "erf", "sigmoid"])
def test_absolute_precision(device, name):
    x = torch.linspace(-4, 4, 4001)
    torch.testing.assert_close(getattr(torch, name)(x.to(device)).cpu(), getattr(torch, name)(x), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ACTIVATIONS.split())
def test_activation(device, name):
    finite = torch.tensor([0.0, 0.5, -0.5, 1.0, -1.0, 2.0, -2.0, 6.0, 30.0, -30.0, 100.0, -100.0, 1e4, -1e4])
    check(device, getattr(F, name), finite.requires_grad_())
    with torch.backends.mkldnn.flags(enabled=False):  # With AVX-512 alone, oneDNN's GELU of infinity is NaN.
        check(device, getattr(F, name), torch.tensor([torch.nan, torch.inf, -torch.inf]))


def test_power_at_special_values(device):
    special = torch.tensor([*some.SPECIAL, 2.0, -2.0, 3.0, -3.0, 0.5, -0.5])
    check(device, torch.pow, special[:, None], special)
    for scalar in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.5, 11):
        check(device, lambda x, scalar=scalar: (x**scalar, scalar**x), special + 0.0 if scalar == -0.5 else special)


def test_atan2_at_special_values(device):
    special = torch.tensor([*some.SPECIAL, 2.0, -1e-20, 1e20])
    check(device, torch.atan2, special[:, None], special)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_remainder_by_a_power_of_two_is_exact_on_the_device(device, dtype):
    x = torch.cat([torch.tensor([*some.SPECIAL, -1e-9, -8.0, 3e9]), values([500], torch.float32, 0) * 9]).to(dtype)
    tolerance = HALF_STEP if dtype is torch.float16 else 0  # A negative x's remainder has more digits than x.
    check(device, lambda x: (x % 1.0, x % 4, 1 / (x % 2) > 0), x.requires_grad_(), tolerance=tolerance)


@pytest.mark.parametrize("dtype", some.INTEGERS, ids=str)
def test_integer_division_is_exact(device, dtype):
    info = torch.iinfo(dtype)
    a, b = (values([3000], dtype, seed, extreme=True) >> values([3000], dtype, seed + 2).abs() * 3 for seed in (0, 1))
    edges = torch.tensor([info.min, info.min + 1, info.max, info.max - 1, 1, 2, 3, 0], dtype=dtype)
    a = torch.cat([a, edges.repeat(8)])
    b = torch.cat([b, edges.repeat_interleave(8)])
    b = b.masked_fill(b == 0, 5)
    check(device, lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a // 7, 100 % b), a, b)


def casts():
    for source, target in itertools.permutations([*some.DTYPES, torch.float64], 2):
        inexact = source is torch.float64 and not target.is_floating_point
        inexact |= target is torch.float64 and source in (torch.int64, torch.int32)
        yield pytest.param(source, target, marks=[pytest.mark.on_cpu("_to_copy", "cannot cast .*float64")] * inexact)


@pytest.mark.parametrize(("source", "target"), list(casts()), ids=str)
def test_cast(device, source, target):
    if torch.float64 in (source, target) and not has_float64():
        pytest.skip("it needs an adapter with float64")
    x = values(
        [3, 40], source, extreme=not source.is_floating_point or target.is_floating_point or target is torch.bool
    )
    x = x.abs() if source.is_floating_point and target is torch.uint8 else x
    x, tolerance = (within_float16(x), HALF_STEP) if target is torch.float16 else (x, 0)
    check(device, lambda y: y.to(target), x, layout="gapped", tolerance=tolerance)


def test_float16_overflows_to_an_end_of_its_range_and_keeps_infinity(device):
    x = torch.tensor([6e4, -6e4, torch.inf, -torch.inf]).half()
    check(device, lambda x: (x * 2, x + x, x[:, None].expand(4, 2).sum(1)), x)
    assert torch.tensor([2**40, -(2**20)]).to(device).half().cpu().clamp(-65504, 65504).tolist() == [65504, -65504]


@pytest.mark.on_cpu("clamp", "the dtype is bool|out of the range of torch.uint8")
@seeded(40)
@given(data=st.data(), pair=pairs(), layout=some.layouts)
def test_where_and_clamp(device, data, pair, layout):
    mask = data.draw(some.tensors(data.draw(some.broadcasting(pair[0].shape)), torch.bool))
    check(device, torch.where, mask, *pair, layout=layout)
    check(device, torch.masked_fill, pair[0], mask, data.draw(some.scalars), layout=layout)
    check(device, torch.clamp, pair[0], data.draw(some.scalars), data.draw(some.scalars), layout=layout)


def test_expanded_operands(device):
    def function(x, y):
        return x.expand(4, 2, 3) * y.expand(4, 2, 3), x.expand(4, 2, 3).exp(), y.expand(4, 2, 3).long()

    check(device, function, values([2, 1]).requires_grad_(), values([3], torch.int32), layout="offset")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32], ids=str)
def test_shifts_stay_on_the_device(device, dtype):
    x = values([40, 1], dtype, extreme=True)
    counts = torch.arange(-2, 36).to(dtype)
    x[:2, 0] = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max])
    check(device, lambda a, b: (a << b, a >> b, a << 4, a >> 3, a.bitwise_right_shift(b)), x, counts)


def test_the_reciprocal_root_of_a_zero_has_its_sign(device):
    assert torch.tensor([0.0, -0.0], device=device).rsqrt().tolist() == [math.inf, -math.inf]
