"""Roots, exponentials, trigonometry and rounding."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from keras_dml.dispatch.registry import kernel
from keras_dml.ops.division import rough
from keras_dml.ops.elementwise import (
    Operand,
    apply,
    cast,
    computing,
    constant,
    equal,
    floating,
    follow,
    in_float32,
    operand,
    promote,
    select,
)
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten, primitive
from keras_dml.tensors import idioms, memory

Unary = Callable[[Tensor], Tensor]


def _native(name: str) -> Unary:
    run = primitive(getattr(aten, name).out)
    return lambda x: apply(run, x)


def _floating(name: str, function: Unary, note: str) -> None:
    kernel(getattr(aten, name).default, note=note)(in_float32(rough(function), promoting=True))


for _name in ("sqrt", "exp", "log", "sigmoid"):
    _floating(_name, _native(_name), "Native, in float32.")


def _within_a_turn(function: Unary) -> Unary:
    return lambda x: function(follow(idioms.ANGLE, x))


def _tan(x: Tensor) -> Tensor:
    """Near a pole, the rounding of a reduced angle would show. So one that Direct3D answers for is left as it is."""
    return _native_tan(select(x.abs() < 100 * math.pi, x, follow(idioms.ANGLE, x)))


_native_tan = _native("tan")
_TURNS = "Whole turns are taken off a large angle: Direct3D promises nothing past 100 pi."
for _name in ("sin", "cos"):
    _floating(_name, _within_a_turn(_native(_name)), _TURNS)
_floating("tan", _tan, _TURNS)


def _keeping_zeros(function: Unary) -> Unary:
    return lambda x: select(apply(equal, x, constant(0, x), dtype=torch.bool), x, function(x))


for _name in ("tanh", "erf"):
    _floating(_name, _keeping_zeros(_native(_name)), "Native, in float32. A zero keeps its sign.")

_floating("rsqrt", lambda x: 1 / x.sqrt(), "A quotient: the native kernel is a power, and wrong for zeros.")
_floating("log2", lambda x: x.log() / math.log(2), "A natural logarithm, scaled.")
_floating("log10", lambda x: x.log() / math.log(10), "A natural logarithm, scaled.")


def _near_zero(x: Tensor, coefficients: list[float], elsewhere: Tensor) -> Tensor:
    """x times a polynomial in x where x is small, since there the plain formula cancels to nothing."""
    series = x * coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        series = (series + coefficient) * x
    return torch.where(x.abs() < 0.05, series, elsewhere)


_SERIES = "A series near 0, where the native kernel has no correct digit."
_floating("log1p", lambda x: _near_zero(x, [1, -1 / 2, 1 / 3, -1 / 4], (x + 1).log()), _SERIES)
_floating("expm1", lambda x: _near_zero(x, [1, 1 / 2, 1 / 6, 1 / 24], x.exp() - 1), _SERIES)


def _rounding(function: Unary) -> Unary:
    def rounded(x: Tensor) -> Tensor:
        """Integers are returned as they are."""
        if x.dtype is torch.bool:
            raise Unsupported("bool cannot be rounded")
        return in_float32(function)(x) if x.is_floating_point() else memory.clone(x)

    return rounded


for _name in ("floor", "ceil", "round"):
    kernel(getattr(aten, _name).default)(_rounding(_native(_name)))
kernel(aten.trunc.default)(_rounding(lambda x: torch.where(x < 0, x.ceil(), x.floor())))


@kernel(aten.round.decimals, note="Missing natively.")
@in_float32
def round_to(x: Tensor, decimals: int) -> Tensor:
    if decimals:
        raise Unsupported("DirectML's division is not exact enough to round to decimals")
    return x.round()


def _signed(magnitude: Tensor, like: Tensor) -> Tensor:
    return torch.where(signbit(like), -magnitude, magnitude)


def _atan(x: Tensor) -> Tensor:
    """Cephes's reduction to [0, tan(pi / 8)], and its polynomial."""
    size = x.abs()
    far, near = size > 1 + math.sqrt(2), size < math.sqrt(2) - 1
    small = torch.where(far, -1 / size, torch.where(near, size, (size - 1) / (size + 1)))
    square = small * small
    series = (
        ((square * 8.05374449538e-2 - 1.38776856032e-1) * square + 1.99777106478e-1) * square - 0.333329491539
    ) * square
    angle = series * small + small
    return _signed(torch.where(far, angle + math.pi / 2, torch.where(near, angle, angle + math.pi / 4)), x)


_INVERSE = "A polynomial: the native kernel has four correct decimals."
_floating("atan", _atan, _INVERSE)
_floating("asin", lambda x: _atan(x / ((1 - x) * (1 + x)).sqrt()), _INVERSE)
_floating("acos", lambda x: _atan(((1 - x) / (1 + x)).sqrt()) * 2, _INVERSE)


def _sinh(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 1, (x.expm1() - (-x).expm1()) * 0.5, _signed(_cosh(x) - (-x.abs()).exp(), x))


def _cosh(x: Tensor) -> Tensor:
    root = (x.abs() * 0.5).exp()  # exp(x) itself overflows before the result does.
    return root * 0.5 * root + (-x.abs()).exp() * 0.5


def _asinh(x: Tensor) -> Tensor:
    size, square = x.abs(), x * x
    near = (size + square / ((square + 1).sqrt() + 1)).log1p()
    return _signed(torch.where(size > 1e4, size.log() + math.log(2), near), x)


def _acosh(x: Tensor) -> Tensor:
    excess = x - 1
    near = (excess + excess.sqrt() * (x + 1).sqrt()).log1p()
    return torch.where(x > 1e4, x.log() + math.log(2), near)


for _name, _function in (("sinh", _sinh), ("cosh", _cosh), ("asinh", _asinh), ("acosh", _acosh)):
    _floating(_name, _function, "A formula, in float32.")
_floating("atanh", lambda x: (x.log1p() - (-x).log1p()) * 0.5, "A formula, in float32.")
kernel(aten.frac.default, note="Missing natively.")(in_float32(lambda x: x - x.trunc()))


@rough
def signbit(x: Tensor) -> Tensor:
    """Whether a number, -0.0 included, is negative. The sign of a NaN cannot be seen."""
    return (x < 0) | (1 / x < 0)


def _pair(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Operand, Operand], Tensor]:
    def promoted(a: Operand, b: Operand) -> Tensor:
        """A formula, in float32."""
        dtype, device = promote(a, b)
        computing(dtype)
        return cast(function(operand(a, torch.float32, device), operand(b, torch.float32, device)), floating(dtype))

    return promoted


@kernel(aten.atan2.default)
@_pair
def atan2(y: Tensor, x: Tensor) -> Tensor:
    rise, run = y.abs(), x.abs()
    ratio = torch.where(rise == run, rise.sign(), rise / run)  # Two zeros, or two infinities.
    angle = ratio.atan()
    return _signed(torch.where(signbit(x), math.pi - angle, angle), y)


@kernel(aten.xlogy.Tensor)
@_pair
def xlogy(x: Tensor, y: Tensor) -> Tensor:
    return (x * y.log()).masked_fill((x == 0) & (y == y), 0)


@kernel(aten.logaddexp.default)
@_pair
def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a.isinf() & (a == b), a, torch.fmax(a, b) + (-(a - b).abs()).exp().log1p())
