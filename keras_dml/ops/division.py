"""Quotients and remainders. A driver divides floats by a reciprocal, and DirectML is inexact for int64."""

import functools
import math
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from keras_dml import torch_compat
from keras_dml.dispatch.registry import kernel
from keras_dml.kernels.codegen.formulas import LARGE_DIVISOR
from keras_dml.kernels.ir.nodes import Op
from keras_dml.ops import bounds
from keras_dml.ops.elementwise import (
    Operand,
    apply,
    cast,
    computing,
    constant,
    in_float32,
    operand,
    promote,
    select,
    then,
)
from keras_dml.primitives import lowering, pointwise
from keras_dml.primitives.base import expanded
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten

# Less than 1 by more than float32's errors, so that an estimated quotient never overshoots.
_SHORT = 1 - 2**-20
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class _DividingThread(threading.local):
    is_rough = False


_thread = _DividingThread()


def rough(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Mark a formula in which a quotient's last bit cannot matter. Its divisions are the driver's, in one dispatch."""

    @functools.wraps(function)
    def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        before = _thread.is_rough
        try:
            _thread.is_rough = True
            return function(*args, **kwargs)
        finally:
            _thread.is_rough = before

    return run


def is_rough() -> bool:
    """Whether divisions are `rough`, as in a gradient. A forward pass that is repeated has gradients enabled."""
    return _thread.is_rough or (torch_compat.is_in_backward() and not torch.is_grad_enabled())


@expanded("quotient", fused=lowering.elementwise(Op.QUOTIENT))
def _quotient(a: Tensor, b: Tensor) -> Tensor:
    """a / b in float32. A product with a reciprocal may just miss a whole number, which gives the dividend back."""
    rough = apply(pointwise.div, a, b)
    whole = apply(pointwise.rint, rough)
    return select(apply(pointwise.eq, apply(pointwise.mul, whole, b), a, dtype=torch.bool), whole, rough)


@expanded("any_quotient", fused=lowering.elementwise(Op.ANY_QUOTIENT))
def _any_quotient(a: Tensor, b: Tensor) -> Tensor:
    """The same, for a divisor that may be so large that its reciprocal is subnormal."""
    is_large = apply(pointwise.gt, apply(pointwise.absolute, b), constant(LARGE_DIVISOR, b), dtype=torch.bool)
    scale = select(is_large, constant(0.25, b), constant(1.0, b))
    return _quotient(apply(pointwise.mul, a, scale), then(pointwise.mul, scale, b))


def quotient(a: Operand, b: Operand, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A quotient of floats. One that is a whole number is exact, unless the divisor is a Python fraction.

    In float16, the reciprocal of a small divisor would overflow, and rounding from float32 needs no correction.
    """
    computing(dtype)
    x = operand(a, torch.float32, device)
    y = operand(b, torch.float32, device)
    if dtype is torch.float16 or is_rough():
        return cast(apply(pointwise.div, x, y), dtype)
    if isinstance(b, Tensor) or abs(b) > LARGE_DIVISOR:
        return _any_quotient(x, y)
    is_plain = not float(b).is_integer() or abs(math.frexp(b)[0]) in (0, 0.5)  # A power of two has an exact reciprocal.
    return apply(pointwise.div, x, y) if is_plain else _quotient(x, y)


def _integers(a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    """A dividend and a divisor, as int32 or int64."""
    dtype, device = promote(a, b)
    if dtype is torch.bool or dtype.is_floating_point:
        raise Unsupported(f"DirectML's rounded division of {dtype} is inexact")
    dividend, divisor = (cast(operand(x, dtype, device), computing(dtype)) for x in (a, b))
    if isinstance(b, Tensor):
        bounds.require(divisor != 0, "an integer division by zero")
    elif not b % 2 ** (8 * dtype.itemsize):
        raise Unsupported("the divisor is zero")
    return dividend, divisor


def _truncated(a: Tensor, b: Tensor) -> Tensor:
    """The quotient, rounded toward zero. For int64 it is a long division, each of whose steps settles 19 bits."""
    if a.dtype is torch.int32:
        return apply(pointwise.div, a, b)
    scale = _SHORT / b.float()
    negated = -b
    steps = []
    rest = a
    for _ in range(4):
        steps.append((rest.float() * scale).long())
        rest = rest + steps[-1] * negated
    once_more = rest * -rest.sign() <= negated * b.sign()  # Negative magnitudes cannot overflow.
    return sum(steps, torch.where(once_more, rest.sign() * b.sign(), 0))


def _rounds_up(rest: Tensor, b: Tensor) -> Tensor:
    return (rest.sign() * b.sign()) < 0


def rounded(a: Operand, b: Operand, mode: str) -> Tensor:
    if mode not in ("floor", "trunc"):
        raise Unsupported("the rounding mode is unknown")
    x, y = _integers(a, b)
    quotient = _truncated(x, y)
    if mode == "floor":
        quotient = quotient - cast(_rounds_up(x - quotient * y, y), x.dtype)
    return cast(quotient, promote(a, b)[0])


@kernel(aten.floor_divide.default, note="Integers, exactly.")
def floor_divide(a: Operand, b: Operand) -> Tensor:
    return rounded(a, b, "floor")


@kernel(aten.fmod.Tensor, note="Integers, exactly.")
def fmod(a: Operand, b: Operand) -> Tensor:
    x, y = _integers(a, b)
    return cast(x - _truncated(x, y) * y, promote(a, b)[0])


@in_float32
def _below_power_of_two(x: Tensor, power: float) -> Tensor:
    """Every step is exact. A zero has the sign of x, as on the CPU."""
    rest = x - (x * (1 / power)).trunc() * power
    return torch.where(rest < 0, rest + power, torch.where(rest == 0, x * 0, rest))


@kernel(aten.remainder.Tensor, aten.remainder.Scalar_Tensor, note="Integers, and floats by a power of two, exactly.")
def remainder(a: Operand, b: Operand) -> Tensor:
    is_power = isinstance(b, (int, float)) and 1 <= b < 2**16 and math.log2(b).is_integer() and b == int(b)
    if is_power and isinstance(a, Tensor) and a.is_floating_point():
        return _below_power_of_two(a, b)
    x, y = _integers(a, b)
    if x.dtype is torch.int32:
        return cast(apply(pointwise.remainder, x, y), promote(a, b)[0])
    rest = x - _truncated(x, y) * y
    return torch.where(_rounds_up(rest, y), rest + y, rest)
